"""Everything that we add to an agent, as one capability: pydantic-ai pays for each capability on every hook."""

from __future__ import annotations

from typing import Any

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset

from airflow_provider_agents.human.desk import Desk
from airflow_provider_agents.journal.capability import JournalCapability
from airflow_provider_agents.journal.scope import Scope
from airflow_provider_agents.sandbox.pool import Pool
from airflow_provider_agents.validation.guard import Guard


class Engine(JournalCapability):
    def __init__(self, scope: Scope, pool: Pool, guard: Guard, desk: Desk) -> None:
        super().__init__(scope)
        self._scope, self._pool, self._guard, self._desk = scope, pool, guard, desk

    async def before_run(self, ctx: RunContext[Any]) -> None:
        self._guard.check_capabilities(ctx)
        await super().before_run(ctx)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return self._guard.watch(super().get_wrapper_toolset(toolset) or toolset)

    async def prepare_tools(self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]) -> list[ToolDefinition]:
        return await super().prepare_tools(ctx, self._pool.prepare(self._scope.path, tool_defs))

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        return await self._desk.approve(self._scope, ctx, requests)
