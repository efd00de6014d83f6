"""The task log's view of a run: one collapsible group for each step."""

from __future__ import annotations

import json
from collections import deque
from typing import Any, Protocol

from airflow_provider_agents.errors import described
from airflow_provider_agents.journal.entries import Entry, Usage
from airflow_provider_agents.journal.values import Mask

FAILURE = "failure"
_UNFINISHED: dict[str, Any] = {"data": None, "usage": None, "turn": 0, "fingerprint": {}, "checkpoints": {}}
_TITLE_CHARS = 160
_BODY_CHARS = 2000


class Logger(Protocol):
    def info(self, message: str, /, *args: Any) -> Any: ...
    def warning(self, message: str, /, *args: Any) -> Any: ...


class Report:
    def __init__(self, log: Logger) -> None:
        self.log = log
        self.live = 0
        self.replayed = 0
        self._raised: deque[tuple[BaseException, Entry]] = deque(maxlen=100)

    def started(self, label: str, args: Any) -> None:
        self.log.info("Running %s: %s", label, _one_line(args))

    def finished(self, entry: Entry, details: dict[str, Any]) -> None:
        self.live += 1
        status = "" if entry.ok else ", not successful"
        usage = entry.usage if entry.kind == "model" else None
        tokens = f", {usage.input_tokens} tokens in, {usage.output_tokens} out" if usage else ""
        title = f"{_one_line(entry.label)} ({entry.seconds:.2f} s{tokens}{status})"
        if not details:
            self.log.info("Got %s", title)
            return
        self.log.info("::group::%s", title)
        self.log.info("%s", "\n".join(f"{name}: {_inert(value, _BODY_CHARS)}" for name, value in details.items()))
        self.log.info("::endgroup::")

    def raised(self, step: Entry, error: BaseException) -> None:
        self._raised.append((error, step))

    def failure(self, error: BaseException, mask: Mask) -> Entry:
        """Describe an error, with the innermost step that raised it."""
        causes = error, error.__cause__
        whole = Entry(kind="operation", step="", label="the run")
        step = next((step for raised, step in self._raised if raised in causes), whole)
        return failed(step, mask(described(error)))

    def skipped(self, entry: Entry) -> None:
        self.replayed += 1
        self.log.info("Replayed %s from try %d", _one_line(entry.label), entry.try_number)

    def asked(self, subject: str, text: str, commands: list[str]) -> None:
        self.log.info("Waiting for a person. %s\n%s", subject, _inert(text, _BODY_CHARS))
        self.log.info("Answer under Required Actions, or with one of:\n%s", "\n".join(commands))

    def summary(self, usage: Usage, seconds: float) -> None:
        text = "Ran %d steps and replayed %d in %.1f s. Over all tries: %s."
        self.log.info(text, self.live, self.replayed, seconds, usage)


def failed(step: Entry, why: str) -> Entry:
    """The entry that shows people an unfinished step, and that no replay finds."""
    shown = {**step.shown, "Error": clip(why)}
    return step.model_copy(update={"kind": "operation", "step": FAILURE, "ok": False, "shown": shown, **_UNFINISHED})


def _one_line(value: Any) -> str:
    return " ".join(_inert(value, _TITLE_CHARS).split())


def clip(value: Any, limit: int = _BODY_CHARS) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return f"{text[:limit]}… ({len(text) - limit} more characters)" if len(text) > limit else text


def _inert(value: Any, limit: int) -> str:
    text = clip(value, limit)
    # The log viewer acts on these markers wherever they appear.
    for marker in ("::group::", "::endgroup::", "##[group]", "##[endgroup]"):
        text = text.replace(marker, f"{marker[0]} {marker[1:]}")
    return text
