"""One task instance's run, read from Airflow's database."""

from __future__ import annotations

import difflib
import itertools
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel

from airflow_provider_agents import address
from airflow_provider_agents.compat import database
from airflow_provider_agents.errors import JournalError
from airflow_provider_agents.history.questions import open_question
from airflow_provider_agents.history.steps import Step, nested, step_of, text_of, too_large
from airflow_provider_agents.hitl.questions import Answer, Question
from airflow_provider_agents.journal.entries import Entry, Usage
from airflow_provider_agents.journal.log import StepIndex
from airflow_provider_agents.journal.reader import JournalReader
from airflow_provider_agents.tables.journal import Batch, Progress

STEPS_PER_PAGE = 100
_BATCHES_PER_PAGE = 10
_MOST_DIFF_LINES = 2000


class NoRun(Exception):
    """The reason why a task instance has no run to show."""


class Spend(BaseModel):
    """What some steps used, in tokens and in time."""

    usage: Usage = Usage()
    seconds: float = 0
    steps: int = 0

    def add(self, step: Step) -> None:
        self.usage += step.usage or Usage()
        self.steps += 1
        if step.kind != "agent":  # A child's time is in its own steps.
            self.seconds += step.seconds


class RunView(BaseModel):
    """A task instance's run, as the page and `airflow agents show` present it."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    state: str | None
    tries: int
    seconds: float | None = None
    """From the first step to the last, waits included. None once the steps are erased."""
    result: str | None = None
    failure: Step | None = None
    """What the last try failed in, and why."""
    exports: dict[str, str] = {}
    usage: Usage = Usage()
    by_agent: dict[str, Spend] = {}
    replayed: Spend = Spend()
    """The steps of earlier tries that the last one did not have to run."""
    progress: Progress | None = None
    reused_rows: int = 0
    reuse_saved: Usage = Usage()
    question: Question | None = None
    changes: str = ""
    """How the output under review differs from the one before."""
    notes: list[str] = []
    steps: list[Step] = []
    page: int = 1
    pages: int = 1


def read(ti: Any, page: int | None = None) -> RunView:
    """Return the run with one page of its steps, or all of them. Page 0 is the last."""
    run = RunView(tries=ti.try_number, state=ti.state, **address.identity(ti))
    try:
        if (reader := JournalReader.open(database.StoredState(ti))) is None:
            raise NoRun(_why_not(ti))
        question = open_question(ti) if ti.state == "awaiting_input" else None
        _ViewBuilder(reader, run).fill(page, question)
    except JournalError as error:
        raise NoRun(str(error)) from error
    return run


def _why_not(ti: Any) -> str:
    if "agent" not in (ti.custom_operator_name or ti.operator or "").lower():
        return "This task has not run an agent, so there is nothing to show."
    if ti.state in ("success", "failed"):
        return "This task has no journal. Airflow deletes task state after 30 days by default, so it may have expired."
    if ti.state in ("skipped", "upstream_failed", "removed"):
        return "This task did not run."
    return "This task has not started its agent yet."


class _ViewBuilder:
    def __init__(self, reader: JournalReader, run: RunView) -> None:
        self.reader = reader
        self.head = reader.head
        self.run = run
        self.times: list[float] = []

    def fill(self, page: int | None, question: Question | None) -> None:
        run = self.run
        head = self.head
        end = self.reader.end()
        run.question = question
        run.by_agent = {agent: Spend(usage=usage) for agent, usage in head.carried.items()}
        if head.carried:
            run.notes.append("The steps were erased when the run ended, as keep_transcript=False asks.")
        if head.table and not head.carried:
            self._table(end, page)
        else:
            self._single(end, page)
        if self.reader.missing:
            run.notes.append(f"{self.reader.missing} steps have expired or were deleted, and are not counted.")
        run.usage = sum((spend.usage for spend in run.by_agent.values()), Usage())
        if head.failure:
            run.failure = step_of(head.failure.model_copy(update={"try_number": head.try_number}))
            self._time(head.failure)
        if self.times and not head.carried:
            run.seconds = (time.time() if run.state == "running" else max(self.times)) - min(self.times)

    def _single(self, end: int, page: int | None) -> None:
        run = self.run
        index = StepIndex()
        steps: list[tuple[Entry, Step]] = []
        last_draft = None
        for entry in self._with_kept_answers(self._entries(self.head.first, end)):
            if entry.kind == "answer" and entry.step.startswith("answer:review:") and entry.data:
                last_draft = entry
            # Only a rewind's data is needed from here on, and a long run's would fill the API server's memory.
            light = entry if entry.kind == "rewind" else entry.model_copy(update={"data": None})
            index.add(light)
            if step := step_of(entry):
                steps.append((light, step))
        invalidated = set(map(id, index.invalidated))
        for entry, step in steps:
            step.withdrawn = id(entry) in invalidated
            if step.usage or step.seconds:
                run.by_agent.setdefault(step.agent, Spend()).add(step)
            if index.find(entry.step, entry.scope) is entry and step.try_number < self.head.try_number:
                run.replayed.add(step)
        if index.find("result") is None:
            run.result = None
        run.steps = nested(steps)[self._page(len(steps), STEPS_PER_PAGE, page)]
        if run.question and run.question.kind == "review" and last_draft:
            run.changes = _difference(last_draft.data.get("content"), run.question.content)

    def _with_kept_answers(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Once the steps are erased, only the result says who answered what."""
        for entry in entries:
            if entry.kind == "result" and entry.index == self.head.first and entry.data:
                for answer in entry.data["answers"]:
                    facts = {"kind": "answer", "step": answer["code"], "data": answer}
                    yield entry.model_copy(update={**facts, "at": Answer.model_validate(answer).at})
            yield entry

    def _table(self, end: int, page: int | None) -> None:
        """Read one page, and the last batch for its totals."""
        run = self.run
        first = self.head.first
        last = [entry for entry in self._entries(max(first, end - 4), end) if entry.kind == "rows"]
        next(self._entries(first, min(first + 1, end)), None)  # For the time that the run began.
        if last:
            batch = Batch.model_validate(last[-1].data)
            run.by_agent = {n: Spend(usage=u, seconds=batch.seconds.get(n, 0)) for n, u in batch.usage.items()}
            run.progress = None if run.result else batch.progress
            run.reused_rows = batch.progress.reused
            run.reuse_saved = batch.progress.saved
        span = range(first, end)[self._page(end - first, _BATCHES_PER_PAGE, page)]
        result = run.result
        batches = (entry for entry in self._entries(span.start, span.stop) if entry.kind == "rows")
        entries = (step for entry in batches for step in Batch.model_validate(entry.data).steps)
        run.steps = sorted(filter(None, map(step_of, entries)), key=_first_seen())
        run.result = result

    def _time(self, entry: Entry) -> None:
        self.times += [entry.at.timestamp(), entry.at.timestamp() + entry.seconds]

    def _page(self, count: int, size: int, page: int | None) -> slice:
        if page is None:
            return slice(None)
        self.run.pages = max(1, math.ceil(count / size))
        self.run.page = min(page or self.run.pages, self.run.pages)
        return slice((self.run.page - 1) * size, self.run.page * size)

    def _entries(self, start: int, stop: int) -> Iterator[Entry]:
        """Yield entries, and note in passing their times and the result."""
        for entry in self.reader.entries(start, stop):
            self._time(entry)
            if entry.kind == "result" and entry.reference:
                self.run.result = too_large(entry.reference)
            elif entry.kind == "result":
                self.run.result = text_of(entry.data.get("output"))
                self.run.exports = entry.data.get("exports", {})
            yield entry


def _first_seen() -> Any:
    order: dict[str | None, int] = {}
    return lambda step: order.setdefault(step.row, len(order))


def _difference(before: Any, after: Any) -> str:
    old, new = (text_of(draft, 10**6).splitlines() for draft in (before, after))
    if max(len(old), len(new)) > _MOST_DIFF_LINES:
        return "The outputs are too long to compare."
    return "\n".join(itertools.islice(difflib.unified_diff(old, new, lineterm=""), 2, None)) or "Nothing changed."


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"
