"""The journal of a table task. Each row has a log of its own, and many rows' steps share one write."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any

from pydantic import BaseModel

from airflow_provider_agents.errors import JournalError, RunStopped
from airflow_provider_agents.journal import billing
from airflow_provider_agents.journal.archive import ArchivedState
from airflow_provider_agents.journal.entries import FAILURE, FORMAT, INPUTS, Entry, Usage, dumps, seal
from airflow_provider_agents.journal.journal import Journal
from airflow_provider_agents.journal.log import MAX_STEP_BYTES, LogContext, StepIndex
from airflow_provider_agents.journal.store import StateStore
from airflow_provider_agents.storage.spool import Spool, SpooledIndex
from airflow_provider_agents.tables.batching import Batcher
from airflow_provider_agents.tables.ledger import Progress
from airflow_provider_agents.tables.outcome import INFERRED_BY, Outcome
from airflow_provider_agents.tables.row import ROW_WORDS, Row
from airflow_provider_agents.tables.row_index import RowIndexBuilder, index_key
from airflow_provider_agents.values.data import digest, size_of

HELD = "held"
"""The step of an entry with rows that wait for a person."""
LABELS = "labels"
"""The step of an entry with rows that people have decided."""
REUSED = "reused"
"""The step of an entry with the results of rows that were reused or inferred. It is cheaper than a step for each."""
_COUNTS = ("requests", "input_tokens", "output_tokens", "cost")
_SAVED = attrgetter(*_COUNTS)


class RowSteps(BaseModel, defer_build=True):
    """The data of a `rows` entry. It repeats the totals, so that the last one tells them all."""

    steps: list[Entry]
    usage: dict[str, Usage]
    seconds: dict[str, float]
    progress: Progress
    model: str = ""
    """The root agent's, for the bill of rows that asked none."""


class _StepsByRow:
    """Rows' steps as JSON data, on disk. Each links to the one before it in its row."""

    def __init__(self) -> None:
        self._steps: Spool[tuple[dict[str, Any], int | None]] = Spool()
        self._last = SpooledIndex()

    def add(self, step: dict[str, Any]) -> None:
        path = log_path(step.get("scope", ""))
        self._last[path] = self._steps.append((step, self._last.get(path)))

    def newest_first(self, row: Row) -> Iterator[dict[str, Any]]:
        index = self._last.get(row.path) if self._last else None
        while index is not None:
            step, index = self._steps[index]
            yield step

    def has_result(self, row: Row) -> bool:
        return bool(next(self.newest_first(row), {}).get("kind") == "result")

    def has_begun(self, row: Row) -> bool:
        """Whether a row is finished or under way. One that failed is neither."""
        return next(self.newest_first(row), {"step": FAILURE})["step"] != FAILURE

    def was_asked(self, row: Row) -> bool:
        """Whether it has any step but the results that a cascade inferred."""
        return not all(map(is_inferred, self.newest_first(row)))


class TableJournal(Journal):
    """A journal whose entries hold many rows' steps. It keeps none of those in memory.

    When the task wakes from a wait, it reads only its inputs and totals, until `load_rows` is called. So a look at a
    batch, or one question of a review, takes no longer for a large table.
    """

    def __init__(self, state: StateStore, context: LogContext) -> None:
        self._archive = ArchivedState(state, context.archives, lambda: self.head, lambda: self.store.require_current())
        super().__init__(self._archive, context)
        self.progress: Callable[[], Progress] = Progress
        self.recorded_progress = Progress()
        self._turn = asyncio.Lock()
        self.model = billing.UNKNOWN_MODEL
        self.refuses_writes = ""
        """The name of what rules out a call that is unsafe to repeat, if anything does."""
        self.output_columns: dict[str, type] = {}
        """For lineage."""
        self.keeps_times = False
        """Whether a result is recorded with the time at which its row was first asked."""
        self.rows = _StepsByRow()
        """What was recorded before this process ran its rows."""
        self.replaced: tuple[str, _StepsByRow] | None = None
        """The id and the steps of the failed run that a clear has just replaced, in a task that is not durable."""
        self._has_rows = True
        self._last_totals: list[int] = []
        self._usage: dict[str, Usage] = {}
        self._seconds: dict[str, float] = {}
        self._stops: dict[str, str] = {}
        """What a person is to be told, by the hash of the step that stopped a row."""
        self._batcher: Batcher[tuple[Entry, bool]] = Batcher(self._write_steps, MAX_STEP_BYTES // 2)
        self._index = RowIndexBuilder()

    async def load_rows(self) -> None:
        if self._has_rows:
            return
        as_woken = self.steps, self._usage, self._seconds, self._last_totals
        self._has_rows = True
        self._forget()
        try:
            await super()._load_entries()
            await self.load_references()
        except BaseException:  # The end of the try stores the totals, which must not be those of a part.
            self._has_rows = False
            self.steps, self._usage, self._seconds, self._last_totals = as_woken
            raise

    async def close(self) -> None:
        inputs = self.find(INPUTS)
        self.head.wake_from = [*([inputs.index] if inputs else []), *self._last_totals]
        if self._opened and self._has_rows and not self.store.is_superseded:
            with suppress(JournalError):  # Readers do without it.
                await self._save_index()
        await super().close()

    async def conclude(self, result: Entry, *, keep_steps: bool) -> None:
        if not keep_steps:
            await self.store.in_turn("end the archive in", self._archive.stop)
        await super().conclude(result, keep_steps=keep_steps)

    def share_limits(self, shards: int) -> None:
        self._archive.share_limits(shards)

    def usage_by_agent(self) -> dict[str, Usage]:
        return dict(self._usage or self.head.carried)

    def note_replayed_row(self, row: Row) -> None:
        """Count what a retry has saved. After a wait, replay is only how the same try goes on."""
        paid = () if self.attempt.resumed else (step.get("usage") for step in self.rows.newest_first(row))
        for usage in filter(None, paid):
            if usage.get("requests"):
                saving = billing.saved_by_replay(self.model, Usage(**usage))
                billing.bill_of(self.head, saving.day).add(saving)

    async def record_progress(self) -> None:
        await self._write_steps([])

    async def add_row_step(self, entry: Entry, verify: bool) -> None:
        await self._batcher.put((entry, verify), size=size_of(entry.as_stored().data))

    async def add_row_steps(self, entries: Iterable[Entry]) -> None:
        writes = {self._batcher.add((it, False), size=await self._set_large_data_aside(it)) for it in entries}
        await asyncio.gather(*map(asyncio.shield, writes))

    async def add_together(self, entries: list[Entry]) -> None:
        """Record steps of several rows in one write, so that a crash leaves all of them or none."""
        size = sum(size_of([entry.as_stored().data, entry.shown]) for entry in entries)
        await self._batcher.put(*((entry, False) for entry in entries), size=size)

    async def add_reused(self, outcomes: list[Outcome]) -> None:
        """Record outcomes that needed no step. One model's fingerprints differ only in the part `row`."""
        for model in {it.model for it in outcomes}:
            its = [it for it in outcomes if it.model == model]
            rows = [
                [it.row.path, it.fingerprint["row"], it.output, *(_SAVED(it.saved) if it.saved else ())] for it in its
            ]
            data: dict[str, Any] = {"fingerprint": its[0].fingerprint, "model": model, "rows": rows}
            data["asked_at"] = [it.asked_at for it in its] if self.keeps_times else []
            kept = (it.row for it in its if it.row.is_kept and it.row.values and not it.is_inferred)
            data["kept"] = {row.path: [self.mask(row.label), row.values] for row in kept}
            await self._add_bulky(Entry(kind="operation", step=REUSED, label="the reused rows", data=data))

    async def hold(self, rows: list[Any]) -> int:
        """Record rows that wait for a person, and return the index by which `read_held` finds them."""
        return await self._add_bulky(Entry(kind="operation", step=HELD, label="the rows that wait", data=rows))

    async def add_labels(self, labels: dict[str, Any]) -> None:
        entry = Entry(kind="operation", step=LABELS, label="the decided rows", data=labels)
        await self._add_bulky(entry)
        self._remember(entry)

    async def save_checks(self, findings: dict[str, Any]) -> None:
        if findings != self.head.checks:
            self.head.checks = findings
            await self._save_head()

    async def read_held(self, index: int) -> Any:
        await self._fetch_data(entry := await self._read_required(index))
        return entry.data

    def note_stop(self, entry: Entry, message: str) -> None:
        self._stops[step_id(entry)] = message

    def report_stopped_rows(self) -> RunStopped | None:
        """Return one error for all the rows that wait for a person. Clearing the task waives these, and no others."""
        if not self._stops:
            return None
        self.head.stopped_rows = list(self._stops)
        return RunStopped("\n".join(self._stops.values()))

    async def _add_bulky(self, entry: Entry) -> int:
        await self._set_large_data_aside(entry)
        await self._write(entry, verify=False)
        return entry.index

    async def _load_entries(self) -> None:
        head = self.head
        if self.attempt.resumed and head.closed and head.wake_from and not head.is_obsolete:
            self._has_rows = False
            for index in head.wake_from:
                self._remember(await self._read_required(index))
        else:
            head.held = []
            await super()._load_entries()

    async def _read_required(self, index: int) -> Entry:
        if (entry := await self._read(index)) is None:
            await self._refuse_gap(index)
        assert entry
        return entry

    async def _claim(self) -> None:
        if not self.head.table:
            self.head.table, self.head.table_format = True, FORMAT
        await super()._claim()
        await self._discard_archive()

    async def _delete_erased(self) -> None:
        await self._discard_archive()
        await super()._delete_erased()

    async def _discard_archive(self) -> None:
        if self.head.first or self.head.generation:
            await self.store.in_turn("delete the archive from", self._archive.discard_if_erased)

    async def _write_steps(self, items: list[tuple[Entry, bool]]) -> None:
        async with self._turn:  # Each entry's totals follow from the last one's.
            await self._write_steps_in_turn(items)

    async def _write_steps_in_turn(self, items: list[tuple[Entry, bool]]) -> None:
        steps = [step for step, _ in items]
        usage = self.usage_by_agent()
        spent = Usage()
        for step in steps:
            step.index = self.head.end
            step.try_number = self.head.try_number
            if isinstance(step.data, dict):  # The time of a child's call is in the child's own steps.
                self._seconds[step.agent] = self._seconds.get(step.agent, 0) + step.seconds
            if step.usage:
                usage[step.agent] = usage.get(step.agent, Usage()) + step.usage
                spent += step.usage
        stored = [step.as_stored() for step in steps]
        self.recorded_progress = self.progress()
        totals: dict[str, Any] = {"usage": usage, "seconds": self._seconds, "progress": self.recorded_progress}
        data = json.loads(dumps(RowSteps.model_construct(steps=stored, model=self.model, **totals)))
        label = f"a batch with {steps[0].label}" if steps else "the table's progress"
        entry = Entry(kind="rows", step="rows", label=label, data=data, usage=spent)
        await self._write(entry, verify=any(verify for _, verify in items))
        self._usage = usage
        self._last_totals = [entry.index]
        self._index.add(entry.index, data["steps"])

    def _remember(self, entry: Entry) -> None:
        if entry.kind == "answer":
            self._index.answers.append(entry.index)
        if entry.kind == "rows":
            self._remember_steps(entry)
        elif entry.step in (HELD, LABELS, REUSED):
            self.head.checkpointed |= entry.reference is not None
            if entry.step == LABELS and entry.index not in self.head.labels:
                self.head.labels.append(entry.index)
            for step in results_in(entry) if entry.step == REUSED and entry.data else ():
                self.rows.add(step)
        else:
            super()._remember(entry)

    def _remember_steps(self, entry: Entry) -> None:
        totals = RowSteps.model_validate(entry.data | {"steps": []})
        self._usage, self._seconds, self._last_totals = totals.usage, totals.seconds, [entry.index]
        if not self._has_rows:
            self.progress = lambda: totals.progress
        self._index.add(entry.index, entry.data["steps"])
        for step in entry.data["steps"]:
            self.head.checkpointed |= "reference" in step
            self.context.datasets.update(map(tuple, step.get("datasets", ())))
            self.rows.add(step)

    def _restart(self) -> None:
        self.replaced = None if self.head.is_obsolete else (self.head.id, self.rows)
        super()._restart()
        self._forget()

    def _forget(self) -> None:
        self.steps, self.rows, self._index = StepIndex(), _StepsByRow(), RowIndexBuilder()
        self._usage, self._seconds, self._last_totals = {}, {}, []

    async def _save_index(self) -> None:
        head = self.head
        count = 0 if self.result_of_erased_steps() else self._index.record_count
        if count and head.end == self.inherited and head.index_records:
            return
        before, head.index_records = head.index_records, max(head.index_records, count)
        for key, record in self._index.records(head) if count else ():
            await self.store.set(key, seal(record, compress=True), "the index of rows")
        for number in range(count, before):
            await self.store.delete(index_key(number), "the index of rows")
        head.index_records = count


def results_in(reused: Entry) -> Iterator[dict[str, Any]]:
    """Yield the `result` steps that such an entry stands for."""
    shared = reused.model_dump(include={"index", "try_number"}) | {"kind": "result", "step": "result", "label": ""}
    times, kept = iter(reused.data.get("asked_at", ())), reused.data.get("kept", {})
    for path, prompt, output, *counts in reused.data["rows"]:
        data = {"output": output, "is_reused": bool(counts), "model": reused.data.get("model", "")}
        yield shared | {
            **({"row": kept[path][0], "words": {ROW_WORDS: kept[path][1]}} if path in kept else {}),
            "scope": path,
            "fingerprint": reused.data["fingerprint"] | {"row": prompt},
            "reused": dict(zip(_COUNTS, counts, strict=False)),
            "data": data | {"asked_at": next(times, None)},
        }


def log_path(scope: str) -> str:
    """Return the path of the row, or of the part, whose log has the steps of a scope."""
    return "/".join(scope.split("/")[:2])


def is_inferred(step: dict[str, Any]) -> bool:
    return step["kind"] == "result" and bool((step.get("data") or {}).get("model", "").startswith(INFERRED_BY))


def step_id(entry: Entry) -> str:
    return digest(entry.index, entry.scope, entry.step)
