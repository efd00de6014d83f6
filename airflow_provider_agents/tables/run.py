"""A run of an agent for each row of a table, some at a time."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from pydantic_ai import ModelAPIError, UnexpectedModelBehavior, UsageLimitExceeded, UsageLimits
from pydantic_ai.durable_exec import replay_scope
from pydantic_ai.toolsets import AbstractToolset

from airflow_provider_agents.errors import SourceError, described
from airflow_provider_agents.job import Job
from airflow_provider_agents.journal.budget import Budget
from airflow_provider_agents.journal.entries import Entry
from airflow_provider_agents.journal.journal import Journal
from airflow_provider_agents.journal.report import Logger, Report, failed
from airflow_provider_agents.journal.rows import Batches, TableJournal
from airflow_provider_agents.journal.values import digest
from airflow_provider_agents.runner import Run
from airflow_provider_agents.sandbox.ledger import Ledger
from airflow_provider_agents.subagents.member import FATAL
from airflow_provider_agents.subagents.nodes import Live
from airflow_provider_agents.tables.row import RowRun, Shared

_REQUESTS_PER_ROW = 50
_ROWS_PER_WRITE = 500
_HOPELESS = 25
_WARNINGS_OF_A_KIND = 100
_LOG_EVERY_SECONDS = 15
_ABOUT_THE_ROW = (400, 413, 422)  # Any other failure of a model would fail every row alike.

_row_label: ContextVar[str] = ContextVar("row_label")


@dataclass
class Row:
    key: dict[str, Any]
    prompt: Any = None
    output: Any = None
    error: str | None = None
    refusal: str | None = None
    """Why the table did not take it."""

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.key.items())

    @property
    def path(self) -> str:
        """Its scope in the journal."""
        return f"/row:{digest(list(map(str, self.key.values())))}"


@dataclass
class TableRun:
    job: Job
    journal: TableJournal
    report: Report
    write: Callable[[list[Row]], None]
    concurrency: int
    record_errors: bool
    _failure: Exception | None = None

    async def run(self, rows: Iterable[Row]) -> None:
        job, journal = self.job, self.journal
        ledger, quiet = Ledger(journal.store, self.report.log), Report(_Warnings(self.report.log))
        # Spare rows keep the model busy while others wait for the journal, which only a busy model would notice.
        spare = self.concurrency // 2 if self.concurrency >= 4 else 0
        self._asking = asyncio.Semaphore(self.concurrency + spare)
        self._writes = Batches(self._write, _ROWS_PER_WRITE)
        self._started = self._logged = time.monotonic()
        self._replayed = 0
        budget = Budget(journal, job.limits, self.concurrency)
        whole = Run(job, journal, self.report, ledger, budget)
        resources = whole.root.resources
        self._shared = Shared(quiet, ledger, budget, resources)
        whole.pool.admit = whole.guard.refuse_in_table
        # Rows whose results are still being written hold no place at the model.
        room = asyncio.Semaphore(3 * self.concurrency)
        try:
            async with whole.pool, resources, AsyncExitStack() as toolsets:
                for toolset in (job.live[item.live] for item in job.plan.toolsets if isinstance(item, Live)):
                    if isinstance(toolset, AbstractToolset):
                        await toolsets.enter_async_context(toolset)  # Or it would connect anew for each row.
                async with asyncio.TaskGroup() as group:
                    for row in rows:
                        await room.acquire()
                        if self._failure:
                            break
                        group.create_task(self._row(row)).add_done_callback(lambda _: room.release())
        finally:
            self.report.live, self.report.replayed = quiet.live, quiet.replayed
            self._log_progress()
        if self._failure:
            raise self._failure

    async def _row(self, row: Row) -> None:
        async def deliver(output: Any) -> None:
            await place.aclose()
            row.output, row.refusal = output, None
            await self._writes.put(row)
            if row.refusal:
                raise UnexpectedModelBehavior(self.journal.mask(f"The table refused the result: {row.refusal}"))

        try:
            async with AsyncExitStack() as place:
                await place.enter_async_context(self._asking)
                if self._failure:
                    return
                if row.error is None:
                    await self._ask(row, deliver)
            if row.error is not None:
                await deliver(None)
                await self._journal_of(row).append(failed(Entry(kind="operation", step="", label="the row"), row.error))
            progress = self.journal.progress
            if progress.errors == progress.done >= _HOPELESS:
                raise RuntimeError(f"The first {progress.done} rows all failed, the last with: {row.error}")
        except Exception as error:
            self._fail(row, error)

    async def _ask(self, row: Row, deliver: Callable[[Any], Awaitable[None]]) -> None:
        limits, journal = self.job.limits or UsageLimits(), self._journal_of(row)
        job = replace(self.job, prompt=row.prompt, limits=replace(limits, request_limit=_REQUESTS_PER_ROW))
        _row_label.set(row.label)
        this = RowRun(replace(job, keep_transcript=True), journal, self._shared, row.path, deliver)
        try:
            with replay_scope():
                await this.finish()
            self.journal.check()
            self._replayed += all(entry.index < journal.inherited for entry in journal.entries)
        except Exception as error:
            looped = isinstance(error, UsageLimitExceeded) and this.scope.turn >= _REQUESTS_PER_ROW
            outage = isinstance(error, ModelAPIError | ExceptionGroup) and this.scope.request_failed
            fatal = isinstance(error, FATAL) or (outage and getattr(error, "status_code", 0) not in _ABOUT_THE_ROW)
            if not self.record_errors or (fatal and not looped):
                self._fail(row, error)  # Before the next row takes its place.
                raise
            row.error = journal.mask(described(error))

    def _journal_of(self, row: Row) -> Journal:
        return self.journal.row(row.path, self.journal.mask(row.label))

    def _fail(self, row: Row, error: Exception) -> None:
        if self._failure is None:
            self.report.log.warning("Row %s failed, so no more are begun. Those under way will finish.", row.label)
            self._failure = error
            step = self._shared.report.failure(error, self.journal.mask)
            self.report.raised(step.model_copy(update={"row": self.journal.mask(row.label)}), error)

    async def _write(self, rows: list[Row]) -> None:
        try:
            await asyncio.to_thread(self.write, rows)
        except Exception as error:
            raise SourceError(f"Could not write to the output table: {error}") from error
        progress, rows = self.journal.progress, [row for row in rows if row.refusal is None]
        progress.done += len(rows)
        progress.errors += sum(row.error is not None for row in rows)
        if time.monotonic() - self._logged > _LOG_EVERY_SECONDS:
            self._log_progress()

    def _log_progress(self) -> None:
        progress, self._logged = self.journal.progress, time.monotonic()
        asked = progress.done - self._replayed
        left = (self._logged - self._started) * (progress.rows - progress.done) / asked if asked > 0 else 0
        self.report.log.info(
            "%s",
            f"{progress.done} of {progress.rows} rows written, {self._replayed} replayed, {progress.errors} with "
            f"errors. Cost so far: {self.journal.spent.money}."
            + (f" Time left: about {timedelta(seconds=round(left))}." if left else ""),
        )


@dataclass
class _Warnings:
    """A line for each step of each row would bury the log."""

    log: Logger
    seen: Counter[str] = field(default_factory=Counter)

    def info(self, message: str, /, *args: Any) -> None:
        pass

    def warning(self, message: str, /, *args: Any) -> None:
        self.seen[message] += 1
        if self.seen[message] <= _WARNINGS_OF_A_KIND:
            self.log.warning("Row %s: %s", _row_label.get(), message % args)
