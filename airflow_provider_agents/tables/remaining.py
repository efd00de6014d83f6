"""The rows that a try still has to write when it waits, for a batch or a person.

The source is read again after each wait. Rows that have come since belong to the next run, or this one might never end.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from airflow_provider_agents.journal.entries import Entry
from airflow_provider_agents.tables.journal import Progress, TableJournal
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.tables.spool import Spool

_STEP = "remaining"
_MARK_CHARS = 12


@dataclass(frozen=True)
class Remaining:
    """What the last wait left. Each row is known by the end of its hash."""

    queued: set[str] = field(default_factory=set)
    """The rows that had a request in a batch."""
    rows: set[str] | None = None
    """All that are left, or None if this try has not yet waited."""
    written: Progress = field(default_factory=Progress)

    @classmethod
    def read(cls, journal: TableJournal) -> Remaining:
        if (entry := journal.find(_STEP)) is None:
            return cls()
        queued, others = (set(entry.data[name].split()) for name in ("queued", "others"))
        if entry.try_number != journal.attempt.try_number or not journal.attempt.resumed:
            return cls(queued)
        return cls(queued, queued | others, Progress.model_validate(entry.data["written"]))

    def was_queued(self, row: Row) -> bool:
        return bool(self.queued) and _mark(row) in self.queued

    def holds(self, row: Row) -> bool:
        return self.rows is None or _mark(row) in self.rows


async def record_remaining(
    journal: TableJournal, spool: Spool, queued: Collection[int], is_written: bytearray | None
) -> None:
    """`is_written` is by position, and None for a sink that keeps nothing over a wait."""
    marks: dict[str, list[str]] = {"queued": [], "others": []}
    for row in spool.without_prompts():
        if not (is_written and is_written[row.position]):
            marks["queued" if row.position in queued else "others"].append(_mark(row))
    written = journal.progress.model_copy(update={"errors": 0}) if is_written is not None else Progress()
    data = {name: " ".join(some) for name, some in marks.items()} | {"written": written.model_dump(mode="json")}
    await journal.append(Entry(kind="operation", step=_STEP, label="the rows that are left", data=data))


def _mark(row: Row) -> str:
    return row.path[-_MARK_CHARS:]
