"""The task log's view of a run: one collapsible group for each step."""

from __future__ import annotations

import json
from typing import Any, Protocol

from airflow_provider_agents.journal.entries import Entry, Usage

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

    def started(self, label: str, args: Any) -> None:
        self.log.info("Running %s: %s", label, _one_line(args))

    def finished(self, entry: Entry, details: dict[str, Any]) -> None:
        self.live += 1
        status = "" if entry.ok else ", not successful"
        tokens = (
            f", {entry.usage.input_tokens} tokens in, {entry.usage.output_tokens} out"
            if entry.kind == "model" and entry.usage
            else ""
        )
        title = f"{_one_line(entry.label)} ({entry.seconds:.2f} s{tokens}{status})"
        if not details:
            self.log.info("Got %s", title)
            return
        self.log.info("::group::%s", title)
        self.log.info("%s", "\n".join(f"{name}: {_clip(value, _BODY_CHARS)}" for name, value in details.items()))
        self.log.info("::endgroup::")

    def skipped(self, entry: Entry) -> None:
        self.replayed += 1
        self.log.info("Replayed %s from try %d", _one_line(entry.label), entry.try_number)

    def asked(self, subject: str, text: str, commands: list[str]) -> None:
        self.log.info("Waiting for a person. %s\n%s", subject, _clip(text, _BODY_CHARS))
        self.log.info("Answer under Required Actions, or with one of:\n%s", "\n".join(commands))

    def summary(self, usage: Usage, seconds: float) -> None:
        cost = "cost unknown" if usage.cost is None else f"${usage.cost:.4f}"
        self.log.info(
            "%s",
            f"Ran {self.live} steps and replayed {self.replayed} in {seconds:.1f} s. Over all tries: "
            f"{usage.requests} model requests, {usage.tool_calls} tool calls, {usage.input_tokens} input and "
            f"{usage.output_tokens} output tokens, {cost}.",
        )


def _one_line(value: Any) -> str:
    return " ".join(_clip(value, _TITLE_CHARS).split())


def clip(value: Any, limit: int = _BODY_CHARS) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return f"{text[:limit]}… ({len(text) - limit} more characters)" if len(text) > limit else text


def _clip(value: Any, limit: int) -> str:
    text = clip(value, limit)
    # The log viewer acts on these markers wherever they appear.
    for marker in ("::group::", "::endgroup::", "##[group]", "##[endgroup]"):
        text = text.replace(marker, f"{marker[0]} {marker[1:]}")
    return text
