"""The Execute stage: from rows to their outcomes, whether a request has one row, several, or a part of one."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from airflow_provider_agents.runtime.step_logger import StepLogger
from airflow_provider_agents.tables.journal import TableJournal
from airflow_provider_agents.tables.ledger import Ledger
from airflow_provider_agents.tables.outcome import Outcome
from airflow_provider_agents.tables.packing.packer import Packer
from airflow_provider_agents.tables.plan import SharedFailures
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.tables.row_log import RowLog
from airflow_provider_agents.tables.row_runner import RowRunner
from airflow_provider_agents.tables.shapes.parts import RowInParts
from airflow_provider_agents.tables.spec import TableSpec


class Executor:
    """What delivers the outcome of each row that it is given, at the latest when it is flushed."""

    def __init__(
        self,
        table: TableSpec,
        agent: RowRunner,
        journal: TableJournal,
        ledger: Ledger,
        logger: StepLogger,
        deliver: Callable[[Outcome], Awaitable[None]],
    ) -> None:
        self._table = table
        self._agent = agent
        self._journal = journal
        self._pass_on = deliver
        self._failures = SharedFailures() if table.reuse and table.batch else None
        self._packer = None
        if table.rows_per_request > 1 and agent.first:
            self._packer = Packer(table.rows_per_request, agent, journal, ledger, logger, self._deliver)

    async def add(self, row: Row) -> None:
        outcome = await self._agent.known_outcome(row, self._failures.of(row) if self._failures else None)
        if outcome is None and row.parts:
            await self._deliver(await RowInParts(row, self._table, self._agent, self._journal).run())
        elif outcome is None and self._packer:
            await self._packer.add(row, RowLog(self._journal, row))
        else:
            await self._deliver(outcome or await self._agent.run(row))

    async def flush(self) -> None:
        if self._packer:
            await self._packer.flush()

    async def _deliver(self, outcome: Outcome) -> None:
        await self._pass_on(outcome)
        if self._failures:
            self._failures.note(outcome)
