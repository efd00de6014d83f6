"""What agent tasks use, as counters in Airflow's metrics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow.sdk.observability import stats

from airflow_provider_agents.journal.entries import Charge

_MICRO = 10**6


class Metrics:
    """The counters of one task instance. A task instance that a test or a comparison stands in for has none."""

    def __init__(self, ti: Any) -> None:
        self._tags: Mapping[str, str] | None = getattr(ti, "stats_tags", None)
        self._unsent = 0.0
        """Counters take whole numbers, and a request can cost a few millionths of a dollar."""

    def charged(self, charge: Charge) -> None:
        usage = charge.usage
        whole, self._unsent = divmod(self._unsent + float((usage.cost or 0) * _MICRO), 1)
        counts = {
            "requests": usage.requests,
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cost_microdollars": int(whole),
            "unpriced_requests": charge.unpriced,
        }
        self._send(counts, model=charge.model or "unknown")

    def replayed(self, steps: int) -> None:
        self._send({"replayed_steps": steps})

    def _send(self, counts: Mapping[str, int], **tags: str) -> None:
        for name, count in counts.items():
            if count and self._tags is not None:
                stats.incr(f"agents.{name}", count, tags={**self._tags, **tags})
