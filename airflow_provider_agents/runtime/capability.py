"""What joins an agent to the rest of the provider."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessage,
    ModelResponse,
    RunContext,
    ToolDefinition,
    UnexpectedModelBehavior,
)
from pydantic_ai.exceptions import ContentFilterError, OutputTokenLimitExceeded
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset

from airflow_provider_agents.journal import playback
from airflow_provider_agents.journal.calls import Call
from airflow_provider_agents.journal.capability import JournalCapability
from airflow_provider_agents.runtime.state import RunState
from airflow_provider_agents.runtime.tool_names import PortableNames
from airflow_provider_agents.sandbox.tool_workspace import WorkspaceToolset
from airflow_provider_agents.validation.guard import GuardedToolset

_CUT_OFF = "The model's reply was cut off"


class AirflowCapability(JournalCapability):
    """Everything that a task adds to an agent: the journal, the run-time guard, sandboxes and approvals.

    They share one capability, since pydantic-ai pays for each capability on every hook.
    """

    def __init__(self) -> None:
        super().__init__(lambda: RunState.current().scope)

    async def before_run(self, ctx: RunContext[Any]) -> None:
        RunState.current().guard.check_capabilities(ctx)
        await super().before_run(ctx)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        if player := playback.current():
            toolset = player.offline(toolset)
        named = PortableNames(WorkspaceToolset(toolset, lambda: RunState.current().sandboxes))
        wrapped = super().get_wrapper_toolset(named) or named
        return GuardedToolset(wrapped, lambda: RunState.current().guard)

    async def prepare_tools(self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]) -> list[ToolDefinition]:
        state = RunState.current()
        return await super().prepare_tools(ctx, state.sandboxes.prepare_tools(state.scope.path, tool_defs))

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        state = RunState.current()
        return await state.approvals.resolve(state.scope, ctx, requests)

    async def confirm_approved(self, call: Call, args: dict[str, Any]) -> dict[str, Any]:
        state = RunState.current()
        return await state.approvals.confirm(state.scope, call, args)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        if response.tool_calls:
            require_whole_reply([response])  # Arguments can parse, and still be only the start of what was meant.
        return await super().after_model_request(ctx, request_context=request_context, response=response)

    async def before_output_process(self, ctx: RunContext[Any], *, output_context: Any, output: Any) -> Any:
        require_whole_reply(ctx.messages)  # Before an output function can act on it.
        return output


def require_whole_reply(messages: Sequence[ModelMessage]) -> None:
    """Raise if the last reply was cut off. pydantic-ai would take what there is of it for the output."""
    reply = next((message for message in reversed(messages) if isinstance(message, ModelResponse)), None)
    match reply and reply.finish_reason:
        case "length":
            raise OutputTokenLimitExceeded(
                f"{_CUT_OFF} at its token limit, so it is not a result. Ask for a shorter one, or raise the limit: "
                'agent_params={"model_settings": {"max_tokens": ...}}.'
            )
        case "content_filter":
            raise ContentFilterError(f"{_CUT_OFF} by a content filter, so it is not a result.")
        case "error":
            raise UnexpectedModelBehavior(f"{_CUT_OFF} by an error, so it is not a result.")
