"""One task instance's run, read from Airflow's database."""

from __future__ import annotations

import difflib
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel

from airflow_provider_agents import address
from airflow_provider_agents.compat import database
from airflow_provider_agents.errors import JournalError
from airflow_provider_agents.history.steps import Step, nested, step_of, text_of
from airflow_provider_agents.human.questions import KEY, Answer, Question
from airflow_provider_agents.journal.entries import Entry, Head, Usage, unseal
from airflow_provider_agents.journal.journal import HEAD, step_key
from airflow_provider_agents.journal.rows import Batch, Progress
from airflow_provider_agents.journal.store import PREFIX

STEPS_PER_PAGE = 100
_BATCHES_PER_PAGE = 10
_KEYS_PER_READ = 50
_MOST_DIFF_LINES = 2000


class NoRun(Exception):
    """Says why there is nothing to show."""


class Spend(BaseModel):
    usage: Usage = Usage()
    seconds: float = 0
    steps: int = 0

    def add(self, step: Step) -> None:
        self.usage, self.steps = self.usage + (step.usage or Usage()), self.steps + 1
        self.seconds += step.seconds * (step.kind != "agent")  # A child's time is in its own steps.


class Run(BaseModel):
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
    question: Question | None = None
    changes: str = ""
    """How the output under review differs from the one before."""
    notes: list[str] = []
    steps: list[Step] = []
    page: int = 1
    pages: int = 1


def read(ti: Any, page: int | None = None) -> Run:
    """Return the run with one page of its steps, or all of them. Page 0 is the last."""
    store = database.StoredState(ti)
    if (stored := store.get(PREFIX + HEAD)) is None:
        raise NoRun(_why_not(ti))
    try:
        head = unseal(Head, stored, "its head")
        run = Run(tries=ti.try_number, state=ti.state, **address.identity(ti))
        _Reader(store, head, run).fill(page)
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


class _Reader:
    def __init__(self, store: database.StoredState, head: Head, run: Run) -> None:
        self.store, self.head, self.run = store, head, run
        self.times: list[float] = []

    def fill(self, page: int | None) -> None:
        run, head = self.run, self.head
        end = self._end()
        run.by_agent = {agent: Spend(usage=usage) for agent, usage in head.carried.items()}
        if head.carried:
            run.notes.append("The steps were erased when the run ended, as keep_transcript=False asks.")
        if head.table and not head.carried:
            self._table(end, page)
        else:
            self._single(end, page)
        run.usage = sum((spend.usage for spend in run.by_agent.values()), Usage())
        if head.failure:
            run.failure = step_of(head.failure.model_copy(update={"try_number": head.try_number}))
            self._time(head.failure)
        if self.times and not head.carried:
            run.seconds = (time.time() if run.state == "running" else max(self.times)) - min(self.times)

    def _single(self, end: int, page: int | None) -> None:
        run, steps, drafts = self.run, [], []
        standing: dict[tuple[str, str], Step] = {}
        for entry in self._with_kept_answers(self._entries(self.head.first, end)):
            for scope, name in entry.data if entry.kind == "rewind" else ():
                if (scope, name) == ("", "result"):
                    run.result = None
                if gone := standing.pop((scope, name), None):
                    gone.withdrawn = True
            if entry.kind == "answer" and entry.step.startswith("answer:review:"):
                drafts = [entry.data.get("content")]
            if step := step_of(entry):
                standing[entry.scope, entry.step] = step
                steps.append((entry.model_copy(update={"data": None}), step))
                if step.usage or step.seconds:
                    run.by_agent.setdefault(step.agent, Spend()).add(step)
        for step in standing.values():
            if step.try_number < self.head.try_number and step.kind != "rewind":
                run.replayed.add(step)
        run.steps = nested(steps)[self._page(len(steps), STEPS_PER_PAGE, page)]
        if run.state == "awaiting_input" and (stored := self.store.get(PREFIX + KEY)):
            run.question = Question.load(stored)
            if run.question.kind == "review" and drafts:
                run.changes = _difference(drafts[0], run.question.content)

    def _with_kept_answers(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Once the steps are erased, only the result says who answered what."""
        for entry in entries:
            if entry.kind == "result" and entry.index == self.head.first:
                for answer in entry.data["answers"]:
                    facts = {"kind": "answer", "step": answer["code"], "data": answer}
                    yield entry.model_copy(update={**facts, "at": Answer.model_validate(answer).at})
            yield entry

    def _table(self, end: int, page: int | None) -> None:
        """Read one page, and the last batch for its totals."""
        run, first = self.run, self.head.first
        last = [entry for entry in self._entries(max(first, end - 4), end) if entry.kind == "rows"]
        next(self._entries(first, min(first + 1, end)), None)  # For the time that the run began.
        if last:
            batch = Batch.model_validate(last[-1].data)
            run.by_agent = {n: Spend(usage=u, seconds=batch.seconds.get(n, 0)) for n, u in batch.usage.items()}
            run.progress = None if run.result else batch.progress
        span = range(first, end)[self._page(end - first, _BATCHES_PER_PAGE, page)]
        result, batches = run.result, (entry for entry in self._entries(span.start, span.stop) if entry.kind == "rows")
        entries = (step for entry in batches for step in Batch.model_validate(entry.data).steps)
        run.steps = sorted(filter(None, map(step_of, entries)), key=_first_seen())
        run.result = result

    def _time(self, entry: Entry) -> None:
        self.times += [entry.at.timestamp(), entry.at.timestamp() + entry.seconds]

    def _page(self, count: int, size: int, page: int | None) -> slice:
        if page is None:
            return slice(None)
        self.run.pages = max(1, -(-count // size))
        self.run.page = min(page or self.run.pages, self.run.pages)
        return slice((self.run.page - 1) * size, self.run.page * size)

    def _end(self) -> int:
        """While a try runs, or after a kill, the head's end is only a lower bound."""
        end, stride = self.head.end, 0 if self.head.closed else 1
        while stride:
            stored = self.store.get(PREFIX + step_key(end + stride - 1))
            there = stored is not None and unseal(Entry, stored, "a step").journal == self.head.id
            end, stride = (end + stride, stride * 2) if there else (end, stride // 2)
        return end

    def _entries(self, start: int, stop: int) -> Iterator[Entry]:
        missing = 0
        for first in range(start, stop, _KEYS_PER_READ):
            indexes = range(first, min(first + _KEYS_PER_READ, stop))
            for index, stored in zip(indexes, self.store.many([PREFIX + step_key(n) for n in indexes]), strict=True):
                if stored is None:
                    missing += 1
                    continue
                entry = unseal(Entry, stored, f"step {index}")
                self._time(entry)
                if entry.kind == "result":
                    self.run.result, self.run.exports = text_of(entry.data.get("output")), entry.data.get("exports", {})
                yield entry
        if missing:
            self.run.notes.append(f"{missing} steps have expired or were deleted, and are not counted.")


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
