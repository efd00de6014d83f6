"""The run of an agent for one row of a table."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import Agent, ModelAPIError, ModelRequest, UnexpectedModelBehavior, UsageLimitExceeded, UsageLimits
from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import FallbackExceptionGroup
from pydantic_ai.toolsets import AbstractToolset

from airflow_provider_agents.journal import recovery
from airflow_provider_agents.journal.entries import Entry, Usage
from airflow_provider_agents.journal.scope import Scope
from airflow_provider_agents.runtime.attachments import attach, has_references
from airflow_provider_agents.runtime.runner import AgentRunner, TaskServices
from airflow_provider_agents.runtime.spec import RunSpec
from airflow_provider_agents.runtime.step_logger import StepLogger
from airflow_provider_agents.subagents.plan_schema import Live
from airflow_provider_agents.tables.journal import RowLog, TableJournal
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.validation import rules

_REQUESTS_PER_ROW = 50


class RowTooLong(Exception):
    """The error of a row that has used up its own requests. Its cause is pydantic-ai's."""


@dataclass(frozen=True)
class Finished:
    """A row's output, which counts as its result only once the sink has taken it."""

    output: Any
    scope: Scope | None = None
    """None if an earlier try recorded the result."""
    result: Entry | None = None

    async def record(self) -> None:
        if self.scope and self.result:
            await self.scope.journal.append(self.result)

    async def take_back(self) -> None:
        """Have the next try ask for it again, and keep the calls that worked."""
        if self.scope:
            await recovery.invalidate_failed_replies(self.scope)


class RowRunner:
    """What runs each row. The rows share one agent, since building it costs as much as running it."""

    def __init__(self, spec: RunSpec, journal: TableJournal, logger: StepLogger, services: TaskServices) -> None:
        self._journal = journal
        self._services = services
        self._whole = AgentRunner(spec, journal, logger, services)
        """Never run. It holds what the rows share: the root's resources, and the refusal of sandboxes."""
        self._whole.sandboxes.admit = self._whole.guard.refuse_in_table
        self._spec = replace(spec, limits=replace(spec.limits or UsageLimits(), request_limit=_REQUESTS_PER_ROW))
        self._agent: Agent[Any, Any] | None = None

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Hold the resources and toolsets open, which would otherwise connect anew for each row."""
        spec = self._spec
        async with self._whole.sandboxes, self._whole.root.resources, AsyncExitStack() as toolsets:
            for toolset in (spec.live[item.live] for item in spec.plan.toolsets if isinstance(item, Live)):
                if isinstance(toolset, AbstractToolset):
                    await toolsets.enter_async_context(toolset)
            yield

    async def run(self, row: Row, log: RowLog, logger: StepLogger) -> Finished:
        runner = AgentRunner(self._spec, log, logger, self._services, row.path)
        runner.guard.process_bound.append(rules.TABLE)
        runner.root.resources = self._whole.root.resources
        await log.load_references()
        self._agent = self._agent or await runner.build_agent()
        prompt = await asyncio.to_thread(attach, row.prompt) if has_references(row.prompt) else row.prompt
        try:
            result = await runner.run(self._agent, prompt)
        except UsageLimitExceeded as error:
            if runner.scope.turn >= _REQUESTS_PER_ROW:
                raise RowTooLong from error
            raise
        self._journal.raise_fault()
        if runner.was_finished:
            return Finished(result.output)
        return Finished(result.output, runner.scope, runner.result_entry(result.model_copy(update={"history": None})))

    async def require_models(self) -> None:
        """Raise unless each model answers a request that is no row's."""
        asked = [ModelRequest.user_text_prompt("Reply with OK.")]
        for model in self._spec.models.values():
            with self._services.budget.spending("model"):
                try:
                    reply = await model_request(model, asked, model_settings={"max_tokens": 16}, instrument=False)
                except (ModelAPIError, FallbackExceptionGroup) as error:
                    if isinstance(error, UnexpectedModelBehavior):
                        continue  # A poor reply is a reply.
                    error.add_note("The model fails for a request that is no row's, so no row's error was written.")
                    raise
                except Exception:
                    continue  # It is a test's script, which knows only its rows.
                usage = Usage.of(reply.usage, requests=1)
                entry = Entry(kind="operation", step="check", label="a check that the model answers", usage=usage)
                await self._journal.add_row_step(entry, verify=False)
