"""One task instance's journal: an append-only list of entries, and the rules for continuing it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from airflow_provider_agents.errors import AgentConfigError, JournalError, RunStopped, UnrecordableStep
from airflow_provider_agents.journal.entries import START_AFRESH, Entry, Head, Usage, seal, unseal
from airflow_provider_agents.journal.store import PREFIX, StateStore, Store
from airflow_provider_agents.journal.values import Mask, size_of

HEAD = "journal"
MAX_STEP_BYTES = 8 * 2**20
_ENVELOPE_BYTES = 2**16
_LOOKAHEAD = 8


@dataclass(frozen=True)
class Attempt:
    try_number: int
    max_tries: int
    """Airflow raises this when a task is cleared, and leaves it alone on a retry."""
    durable: bool
    resumed: bool = False


class Journal:
    def __init__(self, state: StateStore, attempt: Attempt, mask: Mask) -> None:
        self.store = Store(state)
        self.attempt = attempt
        self.mask = mask
        self.head = Head()
        self.entries: list[Entry] = []
        self.withdrawn: list[Entry] = []
        self.inherited = 0
        """Entries with a lower index were written before this process began."""
        self.spent = Usage()
        self._standing: dict[tuple[str, str], Entry] = {}
        self._fault: Exception | None = None
        self._opened = False

    async def open(self) -> None:
        """Load what earlier tries wrote, and decide how much of it still stands."""
        attempt = self.attempt
        try:
            found = await self._load()
        except JournalError:
            if attempt.durable or attempt.resumed:
                raise
            self._restart()
            found = False
        if attempt.resumed and not found:
            raise RunStopped(
                "The task's journal was deleted or expired while it waited, so the answer has nothing to apply to. "
                "Clear the task to run it from the start."
            )
        cleared = found and self.head.max_tries != attempt.max_tries
        if self.head.succeeded or (cleared and not attempt.durable):
            self._restart()
        if cleared and self.head.stopped_by is not None:
            self.head.waived.append(self.head.stopped_by)
            self.head.stopped_by = None
        self.inherited, self.spent = self.head.end, sum(self.usage_by_agent().values(), Usage())
        self.head.closed, self.head.try_number, self.head.max_tries = False, attempt.try_number, attempt.max_tries
        self.head.failure = None
        await self.save_head(verify=True)
        self._opened = True
        if not attempt.durable and not attempt.resumed:
            await self.withdraw(self.standing(), "a new try")
        else:
            await self.withdraw([e for e in self.standing() if e.index in self.head.waived], "the task was cleared")

    async def close(self) -> None:
        try:
            if self._opened:
                await self._sweep()
                self.head.closed = True
                await self.save_head()
        finally:
            self.store.close()

    def find(self, step: str, scope: str = "") -> Entry | None:
        return self._standing.get((scope, step))

    def standing(self) -> list[Entry]:
        return list(self._standing.values())

    async def append(self, entry: Entry, *, verify: bool = False) -> Entry:
        if isinstance(self._fault, AgentConfigError):
            raise self._fault  # A tool swallowed the refusal, so its result describes work that did not happen.
        if entry.kind != "rows" and (size := size_of(entry.data)) > MAX_STEP_BYTES + _ENVELOPE_BYTES:
            raise UnrecordableStep(
                f"The result of {entry.label} is {size / 2**20:.1f} MB, and a step holds {MAX_STEP_BYTES >> 20} MB. "
                "Write the data to object storage and return its path."
            )
        await self._store(entry, verify)
        self._apply(entry)
        return entry

    async def _store(self, entry: Entry, verify: bool) -> None:
        head = self.head
        entry.journal, entry.index, entry.follows, entry.try_number = head.id, head.end, head.last, head.try_number
        head.end, head.last = head.end + 1, entry.label
        try:
            await self.store.set(step_key(entry.index), seal(entry), entry.label, verify=verify)
        except JournalError as error:
            await self._abandon(entry)
            self.fail(error)
        if entry.usage:
            self.spent += entry.usage

    async def withdraw(self, entries: Iterable[Entry], reason: str) -> None:
        if steps := [(entry.scope, entry.step) for entry in entries]:
            await self.append(Entry(kind="rewind", step="rewind", label=f"the rewind after {reason}", data=steps))

    async def conclude(self, result: Entry, *, keep_steps: bool) -> None:
        """Record the run's result. Unless the steps are kept, forget all but what they cost."""
        if keep_steps:
            with suppress(UnrecordableStep):  # The steps give the same result again.
                await self.append(result)
            return
        await self.append(result, verify=True)
        self.head.carried, self.head.first = self.usage_by_agent(), result.index
        self.entries, self.withdrawn, self._standing = [], [], {}
        self._apply(result)
        await self.save_head()

    async def save_head(self, *, verify: bool = False) -> None:
        await self.store.set(HEAD, seal(self.head), "the journal's head", verify=verify)

    def usage_by_agent(self) -> dict[str, Usage]:
        totals = dict(self.head.carried)
        for entry in self.entries:
            if entry.usage:
                totals[entry.agent] = totals.get(entry.agent, Usage()) + entry.usage
        return totals

    def fail(self, error: Exception) -> NoReturn:
        """Raise `error`, and raise it again before the run goes on if a tool or a hook swallows it."""
        self._fault = self._fault or error
        raise error

    def check(self) -> None:
        if self._fault:
            raise self._fault

    def forgive(self) -> None:
        self._fault = None

    def stop_at(self, entry: Entry, message: str) -> NoReturn:
        """Fail the task for good because of `entry`, until a person clears it."""
        self.head.stopped_by = entry.index
        self.fail(RunStopped(message))

    async def _load(self) -> bool:
        if (stored := await self.store.get(HEAD, "the journal's head")) is None:
            return False
        head = self.head = unseal(Head, stored, "its head")
        if head.succeeded:
            return True
        for index in itertools.count(head.first):
            if head.closed and index >= head.end:
                break
            if (entry := await self._read(index)) is None:
                await self._refuse_gap(index)
                break
            self._apply(entry)
            head.end, head.last = (index + 1, entry.label) if index >= head.end else (head.end, head.last)
        return True

    async def _read(self, index: int) -> Entry | None:
        key = step_key(index)
        if (stored := await self.store.get(key, f"step {index}")) is None:
            return None
        try:
            entry = unseal(Entry, stored, f"step {index}")
        except JournalError:
            unseal(Entry, stored, f"step {index} ({await self._label_of(index)})")
            raise
        return entry if entry.journal == self.head.id else None

    async def _label_of(self, index: int) -> str:
        if index == self.head.end - 1:
            return self.head.last
        try:
            return unseal(Entry, await self.store.get(step_key(index + 1), "the next step"), "the next step").follows
        except JournalError:
            return f"the one after {self.entries[-1].label}" if self.entries else "the first"

    async def _refuse_gap(self, index: int) -> None:
        later = range(index + 1, index + 1 + _LOOKAHEAD)
        if index < self.head.end or any([await self._read(ahead) for ahead in later]):
            raise JournalError(
                f"Step {index} ({await self._label_of(index)}) is missing from the journal: its write was lost, or "
                f"it expired. Going on would repeat work. {START_AFRESH}"
            )

    async def _abandon(self, entry: Entry) -> None:
        """Leave no gap where a write failed: the step then counts as the one in flight."""
        if self.head.end == entry.index + 1:
            self.head.end, self.head.last = entry.index, entry.follows
            self._opened = False  # The write may have landed after all, so `end` must stay a lower bound.
        else:
            filler = entry.model_copy(update={"kind": "rewind", "data": []})
            await self.store.set(step_key(entry.index), seal(filler), entry.label)

    def _apply(self, entry: Entry) -> None:
        self.entries.append(entry)
        if entry.checkpoints:
            self.head.checkpointed = True
        if entry.kind != "rewind":
            self._standing[entry.scope, entry.step] = entry
            return
        self.withdrawn += filter(None, (self._standing.pop((scope, step), None) for scope, step in entry.data))

    def _restart(self) -> None:
        old = self.head
        self.head = Head(erased=old.erased, first=old.end, end=old.end, first_question=old.first_question)
        self.head.generation, self.head.checkpointed = old.generation + 1, old.checkpointed
        self.entries, self.withdrawn, self._standing = [], [], {}

    async def _sweep(self) -> None:
        for index in range(self.head.erased, self.head.first):
            await self.store.delete(step_key(index), f"step {index}")
        self.head.erased = self.head.first


def mark_succeeded(state: StateStore) -> bool:
    """Note that Airflow recorded success, so that a clear starts afresh. Return whether checkpoints were ever made."""
    if (stored := state.get(PREFIX + HEAD)) is None:
        return False
    head = unseal(Head, stored, "its head")
    state.set(PREFIX + HEAD, seal(head.model_copy(update={"succeeded": True})))
    return head.checkpointed


def step_key(index: int) -> str:
    return f"step/{index}"
