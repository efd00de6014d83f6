"""What a row's log says of its packs. The steps of a pack's rows are written in one go with its reply.

Each row gets the reply that it would have had alone, so validation, review, reuse and recordings know only rows.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from pydantic_ai import ModelResponse

from airflow_provider_agents.journal.entries import Entry, Usage
from airflow_provider_agents.tables.journal import TableJournal
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.tables.row_log import RowLog

QUEUED = "queued"
SET_BACK = "unanswered:pack"
SHARE = "airflow_agents_share"
"""Metadata of a reply that was taken from a packed one: its part of what that cost."""


@dataclass(frozen=True)
class Standing:
    """What a row's next request may be like."""

    most_rows: int | None = None
    was_missed: bool = False
    """Whether a reply has answered its neighbours, and not this row."""
    pack: str | None = None
    """The id of the pack with which it waits for a batch."""
    pack_size: int = 0

    @classmethod
    def of(cls, log: RowLog) -> Standing:
        """What came before an answer that was set aside, as one is that the table refuses, no longer counts."""
        is_answered = False
        for step in reversed(log.steps.entries):
            is_active = log.find(step.step, step.scope) is step
            if is_packed(step) and not is_active:
                break
            is_answered |= is_packed(step)
            if step.step in (QUEUED, SET_BACK) and is_active:
                standing = cls(**step.data["standing"]) if step.data else cls(most_rows=1)
                return cls(was_missed=standing.was_missed) if is_answered else standing
        return cls()

    def after_a_miss(self) -> Standing:
        return Standing(1 if self.was_missed else self.most_rows, was_missed=True)

    def as_data(self) -> dict[str, Any]:
        return {"standing": asdict(self)}


class PackLog(RowLog):
    """The steps of one packed request."""

    def __init__(self, table: TableJournal, pack: Row) -> None:
        super().__init__(table, pack)
        self.steps_of_rows: list[Entry] = []

    async def _store(self, entry: Entry, verify: bool) -> None:
        await self._table.add_together([entry, *self.steps_of_rows] if entry.kind == "model" else [entry])


def shares_of(usage: Usage, rows: int) -> list[Usage]:
    """Divide what a request used among its rows, so that the parts add up."""
    return [
        Usage(
            requests=usage.requests * (index == 0),
            input_tokens=(usage.input_tokens + index) // rows,
            output_tokens=(usage.output_tokens + index) // rows,
            cost=usage.cost and usage.cost / rows,
        )
        for index in range(rows)
    ]


def is_packed(step: Entry) -> bool:
    return step.kind == "model" and isinstance(step.data, dict) and SHARE in step.reply.get("metadata", ())


def paid_for(step: Entry) -> Usage | None:
    """Return what a step used, by itself or as its part of a packed request."""
    if is_packed(step) and not step.reused:
        return Usage(**step.reply["metadata"][SHARE])
    return Usage(**step.data[SHARE]) if step.step == SET_BACK and SHARE in step.data else step.usage


def price_of(reply: ModelResponse) -> Usage:
    """Return what a cached reply cost when it was bought."""
    share = (reply.metadata or {}).get(SHARE)
    return Usage.of(reply.usage, requests=1) if share is None else Usage(**share)
