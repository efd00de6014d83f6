"""The journal of a table task. Each row has a journal of its own, and many rows' steps share one write."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from pydantic import BaseModel
from pydantic_core import from_json

from airflow_provider_agents.journal.entries import Entry, Usage, dumps
from airflow_provider_agents.journal.journal import MAX_STEP_BYTES, Attempt, Journal
from airflow_provider_agents.journal.store import StateStore
from airflow_provider_agents.journal.values import Mask, size_of

T = TypeVar("T")


class Batches(Generic[T]):
    """Hands over together all the items that arrived while the last batch was being handled."""

    def __init__(self, handle: Callable[[list[T]], Awaitable[None]], most: int) -> None:
        self._handle, self._most = handle, most
        self._turn = asyncio.Lock()
        self._open: tuple[list[T], asyncio.Task[None]] | None = None
        self._size = 0

    async def put(self, item: T, size: int = 1) -> None:
        if self._open is None or self._size + size > self._most:
            items: list[T] = []
            self._open, self._size = (items, asyncio.create_task(self._flush(items))), 0
        self._open[0].append(item)
        self._size += size
        await asyncio.shield(self._open[1])

    async def _flush(self, items: list[T]) -> None:
        async with self._turn:
            if self._open and self._open[0] is items:
                self._open = None
            await self._handle(items)


class Progress(BaseModel, defer_build=True):
    rows: int = 0
    done: int = 0
    errors: int = 0


class Batch(BaseModel, defer_build=True):
    """The data of a `rows` entry. It repeats the totals, so that the last one tells them all."""

    steps: list[Entry]
    usage: dict[str, Usage]
    seconds: dict[str, float]
    progress: Progress


def row_of(entry: Entry) -> str:
    return "/".join(entry.scope.split("/")[:2])


class TableJournal(Journal):
    """Keeps in memory nothing that this try wrote, and of an earlier try's finished row little but the result."""

    def __init__(self, state: StateStore, attempt: Attempt, mask: Mask) -> None:
        super().__init__(state, attempt, mask)
        self.progress = Progress()
        self._earlier: dict[str, list[tuple[str, str]]] = {}
        self._usage: dict[str, Usage] = {}
        self._seconds: dict[str, float] = {}
        self._batches: Batches[tuple[Entry, bool]] = Batches(self._write, MAX_STEP_BYTES // 2)

    async def save_head(self, *, verify: bool = False) -> None:
        self.head.table = True
        await super().save_head(verify=verify)

    def usage_by_agent(self) -> dict[str, Usage]:
        return dict(self._usage or self.head.carried)

    def row(self, path: str, label: str) -> Journal:
        earlier = [Entry.model_validate(from_json(text)) for _, text in self._earlier.pop(path, ())]
        return _RowJournal(self, path, label, earlier)

    async def _write(self, items: list[tuple[Entry, bool]]) -> None:
        steps, usage, spent = [step for step, _ in items], self.usage_by_agent(), Usage()
        for step in steps:
            step.index, step.try_number = self.head.end, self.head.try_number
            if isinstance(step.data, dict):  # The time of a child's call is in the child's own steps.
                self._seconds[step.agent] = self._seconds.get(step.agent, 0) + step.seconds
            if step.usage:
                usage[step.agent], spent = usage.get(step.agent, Usage()) + step.usage, spent + step.usage
        data = from_json(dumps(Batch(steps=steps, usage=usage, seconds=self._seconds, progress=self.progress)))
        entry = Entry(kind="rows", step="rows", label=f"a batch with {steps[0].label}", data=data, usage=spent)
        await self.append(entry, verify=any(verify for _, verify in items))
        self._usage = usage

    def _apply(self, entry: Entry) -> None:
        if entry.kind != "rows":
            super()._apply(entry)
        elif not self._opened:
            batch = Batch.model_validate(entry.data)
            self._usage, self._seconds = batch.usage, batch.seconds
            for step in batch.steps:
                kept = self._earlier.setdefault(row_of(step), [])
                if step.kind == "result":
                    kept[:] = [(kind, text) for kind, text in kept if kind == "intent"]
                kept.append((step.kind, dumps(step)))

    def _restart(self) -> None:
        super()._restart()
        self._earlier, self._usage, self._seconds = {}, {}, {}


class _RowJournal(Journal):
    """A fault in it stops this row alone."""

    def __init__(self, table: TableJournal, path: str, label: str, earlier: list[Entry]) -> None:
        self.store, self.attempt, self.mask, self.head = table.store, table.attempt, table.mask, table.head
        self.inherited, self._fault = table.inherited, None
        self.entries, self.withdrawn, self._standing = [], [], {}
        self._table, self._path, self._label = table, path, label
        for entry in earlier:
            self._apply(entry)
        for entry in self.standing():
            if not self.attempt.durable or (entry.kind == "intent" and entry.index in self.head.waived):
                self.withdrawn.append(self._standing.pop((entry.scope, entry.step)))

    async def _store(self, entry: Entry, verify: bool) -> None:
        entry.scope, entry.row = entry.scope or self._path, self._label
        await self._table._batches.put((entry, verify), size_of(entry.data))
