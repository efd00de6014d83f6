"""Children as the model's tools."""

from __future__ import annotations

from typing import Any

from pydantic_ai import ModelRetry, RunContext, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from airflow_provider_agents.journal.values import pack, unpack
from airflow_provider_agents.subagents import schemas
from airflow_provider_agents.subagents.member import Member

PREFIX = "subagent_"
_ANY_OBJECT = SchemaValidator(core_schema.dict_schema())


class Delegation(AbstractToolset[Any]):
    """Its calls are not steps. Each opens a scope, in which the child's own steps are recorded."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._tools = [
            ToolDefinition(
                name=PREFIX + name,
                description=member.setting(name, "description") or f"Hand a task to the agent {name!r}.",
                parameters_json_schema=member.setting(name, "input_schema") or schemas.TEXT_SCHEMA,
                durable=False,
            )
            for name in member.plan.subagents
        ]

    @property
    def id(self) -> None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        options = {"toolset": self, "max_retries": ctx.max_retries, "args_validator": _ANY_OBJECT}
        return {tool.name: ToolsetTool(tool_def=tool, **options) for tool in self._tools}  # type: ignore[arg-type]

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        member, child = self._member, name.removeprefix(PREFIX)
        step = member.scope.calls.name(ctx, ctx.tool_call_id, name, tool_args).step
        try:
            given = tool_args if member.setting(child, "input_schema") else tool_args.get(schemas.TEXT)
            data = member.validated(child, given)
        except ValueError as error:
            raise ModelRetry(f"The input is not valid: {error}") from error
        result = await member.start(child, step, member.request(step, data))
        return unpack(pack(vars(result), member.scope.journal.mask))
