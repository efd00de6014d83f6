"""One row's part of a table's journal."""

from __future__ import annotations

from typing import NoReturn

from airflow_provider_agents.errors import RunStopped
from airflow_provider_agents.journal.entries import Entry
from airflow_provider_agents.journal.log import StepLog
from airflow_provider_agents.tables.journal import TableJournal, is_inferred, step_id
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.validation.rules import writes_refused


class RowLog(StepLog):
    """The steps of one row, written through the table's journal. A fault in it stops this row alone."""

    def __init__(self, table: TableJournal, row: Row) -> None:
        super().__init__(table.head, table.context, table.inherited)
        self._table = table
        self._path = row.path
        self._label = table.mask(row.label)
        for step in reversed(list(table.rows.newest_first(row))):
            if not is_inferred(step):  # No run replays it.
                self._remember(Entry.model_validate(step))
        self.steps.remove([(entry.scope, entry.step) for entry in self.active() if not self.may_replay(entry)])

    def may_replay(self, entry: Entry) -> bool:
        return super().may_replay(entry) and not (entry.kind == "intent" and self.is_waived(entry))

    def is_waived(self, entry: Entry) -> bool:
        return step_id(entry) in self.head.waived_rows

    def stop_at(self, entry: Entry, message: str) -> NoReturn:
        self._table.note_stop(entry, message := f"Row {self._label}: {message}")
        self.fail(RunStopped(message))

    @property
    def can_be_replayed(self) -> bool:
        """Whether the row could run again in this process, and repeat no step."""
        return not any(entry.has_placeholders for entry in self.active())

    async def require_current(self) -> None:
        await self._table.require_current()

    async def _write(self, entry: Entry, verify: bool) -> None:
        if entry.kind == "intent" and self._table.refuses_writes:
            self.fail(writes_refused(entry.label, self._table.refuses_writes))
        entry.scope = entry.scope or self._path
        entry.row = self._label
        await self._store(entry, verify)

    async def _store(self, entry: Entry, verify: bool) -> None:
        await self._table.add_row_step(entry, verify)
