"""Which of a table's rows runs when, and what becomes of one that fails."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

from airflow_provider_agents.errors import describe_error
from airflow_provider_agents.journal.entries import Entry
from airflow_provider_agents.journal.values import size_of
from airflow_provider_agents.runtime.step_logger import StepLogger
from airflow_provider_agents.tables.blame import Blame, blame_for
from airflow_provider_agents.tables.journal import RowLog, TableJournal
from airflow_provider_agents.tables.progress import ProgressLogger
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.tables.row_runner import RowRunner, RowTooLong
from airflow_provider_agents.tables.spool import Spool
from airflow_provider_agents.tables.tally import STREAK, Tally
from airflow_provider_agents.tables.writer import RowWriter

_MOST_DOUBTS = 1000


@dataclass(frozen=True)
class _Doubt:
    """A row that met a server's error or a timeout, with its steps so far."""

    row: Row
    log: RowLog
    error: Exception
    since: int
    """When it first did."""


class TableRunner:
    """The runs of all of a table's rows, some at a time."""

    def __init__(
        self,
        rows: RowRunner,
        writer: RowWriter,
        journal: TableJournal,
        progress: ProgressLogger,
        logger: StepLogger,
        *,
        concurrency: int,
        tally: Tally,
        record_errors: bool,
    ) -> None:
        self._rows = rows
        self._writer = writer
        self._journal = journal
        self._progress = progress
        self._logger = logger
        self._tally = tally
        self._record_errors = record_errors
        self._failure: Exception | None = None
        self._doubts: list[_Doubt] = []
        # Start extra rows, so that the model has work while finished rows are being recorded.
        extra = concurrency // 2 if concurrency >= 4 else 0
        self._running = asyncio.Semaphore(concurrency + extra)
        # A row that only waits for the sink is not running, but it is still in memory.
        self._in_memory = asyncio.Semaphore(3 * concurrency)

    async def run(self, spool: Spool) -> None:
        """Write each row's output as it comes, and then, if the run stands, the errors."""
        pending = _Pending(spool)
        try:
            async with self._rows.opened():
                while pending:
                    await self._run_rows(self._until_a_look_is_due(pending))
                    if pending and self._tally.is_on_a_streak:
                        await self._try_across(pending)
                    if len(self._doubts) >= _MOST_DOUBTS or not pending:
                        await self._settle_doubts()
            self._tally.require_run_stands()
            if self._tally.ends_in_rejections:
                await self._rows.require_models()
            await self._writer.finish()
        finally:
            self._progress.log()

    def _until_a_look_is_due(self, pending: _Pending) -> Iterator[Row]:
        while pending and not self._tally.is_on_a_streak and len(self._doubts) < _MOST_DOUBTS:
            yield pending.next()

    async def _try_across(self, pending: _Pending) -> None:
        """Tell a stretch of bad rows from a fault of the whole task."""
        passed = self._tally.passed
        await self._run_rows(pending.across(STREAK))
        if self._tally.passed == passed:
            if self._doubts or (passed and self._tally.ends_in_rejections):
                await self._require_models()
            self._tally.require_a_pass()
        self._tally.be_more_patient()

    async def _settle_doubts(self) -> None:
        """Run these rows again. One that fails again, while the model answers others, is at fault itself."""
        doubts, self._doubts = self._doubts, []
        await self._run_rows(doubts)
        doubts, self._doubts = self._doubts, []
        if not all(self._tally.has_answered_since(doubt.since) for doubt in doubts):
            await self._require_models()
        for doubt in doubts:
            await self._record(doubt.row, doubt.log, Blame.DOUBTFUL, self._text_of(doubt.error))

    async def _require_models(self) -> None:
        asked_at = self._tally.now()
        await self._rows.require_models()
        self._tally.note_answer(asked_at)

    async def _run_rows(self, rows: Iterable[Row | _Doubt]) -> None:
        """After a failure no more are begun, and it is raised once the others have ended."""
        rows = iter(rows)
        async with asyncio.TaskGroup() as group:
            while await self._in_memory.acquire() and not self._failure and (row := next(rows, None)):
                group.create_task(self._process(row)).add_done_callback(lambda _: self._in_memory.release())
            self._in_memory.release()
        try:
            await self._writer.flush()  # After a failure too, since these were paid for.
        except Exception as error:
            self._failure = self._failure or error
        if self._failure:
            raise self._journal.report_stopped_rows() or self._failure

    async def _process(self, item: Row | _Doubt) -> None:
        row = item if isinstance(item, Row) else item.row
        logger = StepLogger(self._progress.for_row(row.label), self._logger.redact)
        try:
            async with AsyncExitStack() as slot:
                await slot.enter_async_context(self._running)
                if not self._failure:
                    await self._run_row(row, item if isinstance(item, _Doubt) else None, logger, slot)
        except Exception as error:
            self._fail(row, error, logger)
        finally:
            self._logger.live_steps += logger.live_steps
            self._logger.replayed_steps += logger.replayed_steps

    async def _run_row(self, row: Row, doubt: _Doubt | None, logger: StepLogger, slot: AsyncExitStack) -> None:
        """`slot` is given up once the row needs no model."""
        log = doubt.log if doubt else self._journal.log_of(row)
        if row.error is not None:
            await self._record(row, log, Blame.ROW, row.error)
            return
        began = self._tally.now()
        try:
            finished = await self._rows.run(row, log, logger)
        except Exception as error:
            await self._after_error(row, log, doubt, logger, error)
            return
        await slot.aclose()
        was_replayed = all(entry.index < log.inherited for entry in log.steps.entries)
        if not was_replayed:
            self._tally.note_answer(began)

        async def after_write() -> None:
            try:
                if row.refusal:
                    await finished.take_back()
                    await self._after_error(row, log, None, logger, self._writer.refusal_of(row))
                    return
                await finished.record()
                self._progress.replayed_rows += was_replayed
                self._tally.note_pass()
            except Exception as error:
                self._fail(row, error, logger)

        row.prompt = None
        row.output = finished.output
        await self._writer.add(row, sum(size_of(entry.data) for entry in log.steps.entries), after_write)
        self._progress.log_if_due()

    async def _after_error(
        self, row: Row, log: RowLog, doubt: _Doubt | None, logger: StepLogger, raised: Exception
    ) -> None:
        error: Any = raised.__cause__ if isinstance(raised, RowTooLong) else raised
        blame = blame_for(raised)
        if blame is Blame.TASK or not self._record_errors:
            self._fail(row, error, logger)  # Before the next row takes its slot.
        elif blame is Blame.DOUBTFUL and log.can_be_replayed:
            self._tally.note_doubt()
            self._doubts.append(replace(doubt, error=error) if doubt else _Doubt(row, log, error, self._tally.now()))
        elif blame is Blame.DOUBTFUL:
            self._fail(row, error, logger)
        else:
            await self._record(row, log, blame, self._text_of(error))

    async def _record(self, row: Row, log: RowLog, blame: Blame, error: str) -> None:
        self._writer.hold_error(row, error)
        await log.append(Entry(kind="operation", step="", label="the row").as_failure(error))
        if not self._writer.had_error(row):
            self._tally.note_failure(blame, self._journal.mask(row.label), error)

    def _text_of(self, error: Exception) -> str:
        members = error.exceptions if isinstance(error, ExceptionGroup) else [error]
        return self._logger.redact("; ".join(map(describe_error, members)))

    def _fail(self, row: Row, error: Exception, logger: StepLogger) -> None:
        if self._failure is None:
            self._logger.warning("Row %s failed, so no more are begun. Those under way will finish.", row.label)
            self._failure = error
            step = logger.failure(error)
            self._logger.raised(step.model_copy(update={"row": self._journal.mask(row.label)}), error)


class _Pending:
    """The rows that have not been begun."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._position = 0
        self._taken: set[int] = set()
        """Those after the position that were begun out of turn."""

    def __len__(self) -> int:
        return self._spool.count - self._position - len(self._taken)

    def next(self) -> Row:
        index = next(index for index in itertools.count(self._position) if index not in self._taken)
        self._taken.difference_update(range(self._position, index))
        self._position = index + 1
        return self._spool[index]

    def across(self, count: int) -> list[Row]:
        """Take about this many, evenly spaced and with the last among them."""
        left = self._spool.count - self._position
        indices = {self._spool.count - 1 - step * left // count for step in range(count)} - self._taken
        self._taken |= indices
        return [self._spool[index] for index in sorted(indices)]
