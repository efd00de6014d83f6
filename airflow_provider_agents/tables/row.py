"""The run of one row."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pydantic_ai import Agent, AgentRunResult, UnexpectedModelBehavior

from airflow_provider_agents import assembly
from airflow_provider_agents.engine import Engine
from airflow_provider_agents.job import Done, Job
from airflow_provider_agents.journal.budget import Budget
from airflow_provider_agents.journal.journal import Journal
from airflow_provider_agents.journal.report import Report
from airflow_provider_agents.runner import Run
from airflow_provider_agents.sandbox.ledger import Ledger
from airflow_provider_agents.subagents.resources import Resources
from airflow_provider_agents.validation import rules

_running: ContextVar[RowRun] = ContextVar("running_row")


@dataclass
class Shared:
    """What the runs of all rows have in common."""

    report: Report
    ledger: Ledger
    budget: Budget
    resources: Resources
    agent: Agent[Any, Any] | None = None
    """One agent serves every row, since building it costs as much as running it."""


class RowRun(Run):
    """`deliver` takes the output before it is recorded as final, and may refuse it. A replay delivers it again."""

    def __init__(
        self, job: Job, journal: Journal, shared: Shared, path: str, deliver: Callable[[Any], Awaitable[None]]
    ) -> None:
        super().__init__(job, journal, shared.report, shared.ledger, shared.budget, path)
        self.guard.fleeting.append(rules.TABLE)
        self.root.resources = shared.resources
        self._shared, self._deliver = shared, deliver

    async def _converse(self) -> AgentRunResult[Any]:
        _running.set(self)
        toolsets, shared = await self.root.toolsets(), self._shared
        if shared.agent is None:
            parts: list[Any] = [_OfRunningRow(name) for name in ("root", "scope", "pool", "guard", "desk")]
            shared.agent = assembly.root_agent(self.job, parts[0], Engine(*parts[1:]), toolsets)
        return await self._rounds(shared.agent)

    async def _replayed(self, done: Done) -> None:
        await self._deliver(done.output)

    async def _record(self, done: Done) -> None:
        try:
            await self._deliver(done.output)
        except UnexpectedModelBehavior as refusal:
            await self.scope.withdraw_failing_tail(refusal)
            raise
        await super()._record(done.model_copy(update={"history": None}))


@dataclass(frozen=True)
class _OfRunningRow:
    """Stands for a part of whichever row's run is calling."""

    part: str

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(_running.get(), self.part), name)
