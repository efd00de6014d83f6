"""Tool calls as journal steps."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, RunContext, ToolFailed, ToolReturn
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_core import PydanticSerializationError, ValidationError

from airflow_provider_agents.errors import Pause, Rewound, UnrecordableStep
from airflow_provider_agents.journal.calls import REPEAT_POLICY, Call, running_call
from airflow_provider_agents.journal.entries import Entry, Usage
from airflow_provider_agents.journal.report import clip
from airflow_provider_agents.journal.scope import Scope
from airflow_provider_agents.journal.values import pack, unpack, without_zeros

# pydantic-ai's own tools change the state of the run and nothing else, so replay must run them.
_UNRECORDED_KINDS = ("capability-load", "tool-search")

pending_step: ContextVar[ToolStep] = ContextVar("pending_step")


@dataclass
class ToolStep:
    """One call on its way through pydantic-ai's durable unit, which also records what the tool emits or enqueues."""

    scope: Scope
    call: Call
    toolset: AbstractToolset[Any]
    args: dict[str, Any]
    ctx: RunContext[Any]
    tool: ToolsetTool[Any]

    # For the parts of ours that a tool uses while it runs.
    state: dict[Any, Any] = field(default_factory=dict)
    checkpoints: dict[str, tuple[str | None, str]] = field(default_factory=dict)
    shown: dict[str, str] = field(default_factory=dict)
    on_return: AsyncExitStack = field(default_factory=AsyncExitStack)
    until_recorded: AsyncExitStack = field(default_factory=AsyncExitStack)

    @property
    def label(self) -> str:
        return self.scope.label(self._title)

    @property
    def _title(self) -> str:
        return f"tool {self.call.name!r} of reply {self.scope.turn}"

    async def record(self, unit: Callable[[], Awaitable[Any]]) -> Entry:
        async def work(entry: Entry) -> dict[str, Any]:
            before = copy(self.ctx.usage)
            entry.shown = {"Arguments": clip(pack(self.call.args, self.scope.journal.mask))}
            entry.data = await unit()
            entry.data["usage_delta"] = without_zeros(entry.data["usage_delta"])
            entry.ok, entry.checkpoints = "returned" in entry.data["value"], self.checkpoints
            entry.shown = self.shown if "Command" in self.shown else entry.shown | self.shown
            nested = self.ctx.usage - before
            entry.usage = Usage.of(nested, requests=nested.requests, tool_calls=nested.tool_calls + entry.ok)
            return {"arguments": self.call.args, **entry.data["value"]}

        step = self.scope.entry("tool", self._step, self._title, call_id=self.call.id)
        async with self.until_recorded:
            entry = await self.scope.take(step, work)
        if entry.ok:
            self.scope.calls.succeeded(self.call)
        return entry

    async def run(self, unit_ctx: RunContext[Any]) -> dict[str, Any]:
        """Run the tool and describe how it ended. An exception that the model never sees is not an outcome."""
        ctx = replace(self.ctx, pending_messages=unit_ctx.pending_messages)
        token = running_call.set(self.call)
        try:
            result = await self._recovered()
            if result is None:
                self.scope.report.started(self.label, self.call.args)
                async with self.on_return:
                    result = await self.toolset.call_tool(self.call.name, self.args, ctx, self.tool)
            outcome = _returned(result)
        except (ModelRetry, ValidationError) as error:
            outcome = {"retry": error.message if isinstance(error, ModelRetry) else str(error)}
        except ToolFailed as error:
            outcome = {"failed": error.message}
        except ApprovalRequired as error:
            outcome = {"needs_approval": error.metadata}
        except CallDeferred as error:
            outcome = {"deferred": error.metadata, "kind": error.kind}
        finally:
            running_call.reset(token)
        try:
            return {name: pack(value, self.scope.journal.mask) for name, value in outcome.items()}
        except (PydanticSerializationError, ValueError, RecursionError) as error:
            raise UnrecordableStep(
                f"The result of {self.label} cannot be written as JSON ({error}). Return text, bytes, "
                "JSON data or a pydantic model."
            ) from error

    @property
    def _step(self) -> str:
        return self.call.step + (":approved" if self.ctx.tool_call_approved else "")

    async def _recovered(self) -> Any:
        """Return what an earlier try's run of this call produced, or None if the call is to run now."""
        if policy := (self.tool.tool_def.metadata or {}).get(REPEAT_POLICY):
            return await self.begin(policy)
        if self.scope.was_reached_before(self.call, approved=self.ctx.tool_call_approved):
            self.scope.report.log.warning("Running %s again: it may have been in flight when a try ended.", self.label)
        return None

    async def begin(self, policy: Any) -> Any:
        """Record that a call which must not repeat is starting, or deal with an earlier try's start of it."""
        scope, journal = self.scope, self.scope.journal
        if self.state.get(REPEAT_POLICY):
            return None
        self.state[REPEAT_POLICY] = True
        intent = scope.find(f"intent:{self._step}") or self._withdrawn_intent()
        if intent is None:
            await journal.append(
                scope.entry("intent", f"intent:{self._step}", f"the start of {self._title}"), verify=True
            )
            return None
        if policy is True:
            journal.stop_at(
                intent,
                f"Try {intent.try_number} started {self.label}, which is marked unsafe to repeat. Check whether it "
                "took effect. Clearing the task runs it again; unsafe_to_repeat(recover=...) finds out by itself.",
            )
        scope.report.log.warning("Try %d started %s: asking its recover function.", intent.try_number, self.label)
        result = await asyncio.to_thread(policy, **self.args)
        return await result if inspect.isawaitable(result) else result

    def _withdrawn_intent(self) -> Entry | None:
        """Find a start of this call on a path that the run has since left, unless it failed or a person waived it."""
        journal = self.scope.journal
        for entry in reversed(journal.withdrawn):
            if entry.scope == self.scope.path and entry.step == self._step and not entry.ok:
                return None
            if entry.scope == self.scope.path and entry.step == f"intent:{self._step}":
                return None if entry.index in journal.head.waived else entry
        return None


def show(name: str, text: str) -> None:
    """Add to what people see of the running call."""
    if running_call.get():
        step = pending_step.get()
        step.shown[name] = clip(step.scope.journal.mask(text))


async def about_to_write() -> None:
    """Make the running call unsafe to repeat from here on, for a tool that only sometimes has an effect."""
    if running_call.get():
        await pending_step.get().begin(True)


@dataclass
class RecordedToolset(WrapperToolset[Any]):
    """Wraps all of an agent's tools at once, so that none needs an id and none is missed."""

    scope: Scope
    unit: Callable[[RunContext[Any]], Awaitable[dict[str, Any]]]
    running: set[asyncio.Future[None]] = field(default_factory=set)

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        definition = tool.tool_def
        if running_call.get():
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        if definition.durable is False or definition.tool_kind in _UNRECORDED_KINDS:
            return await self._sparing_siblings(self.wrapped.call_tool(name, tool_args, ctx, tool))
        call = self.scope.calls.name(ctx, ctx.tool_call_id, name, tool_args)
        # A tally of its own shows what this call spent on agents that it ran, whatever its siblings do meanwhile.
        before, own = copy(ctx.usage), replace(ctx, usage=copy(ctx.usage))
        token = pending_step.set(ToolStep(self.scope, call, self.wrapped, tool_args, own, tool))
        try:
            outcome = await self._sparing_siblings(self.unit(own))
        finally:
            pending_step.reset(token)
        if own.usage.requests != before.requests:
            ctx.usage.incr(own.usage - before)
        return _result({name: unpack(value) for name, value in outcome.items()})

    async def _sparing_siblings(self, call: Awaitable[Any]) -> Any:
        """Hold back a failure until parallel calls are recorded: it would cancel them, and the retry repeat them."""
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.running.add(done)
        try:
            try:
                return await call
            finally:
                self.running.discard(done)
                done.set_result(None)
        except Exception as error:
            await asyncio.sleep(0)
            while self.running and (self.scope.journal.attempt.durable or isinstance(error, Pause | Rewound)):
                await asyncio.wait(self.running)
            raise


def _returned(result: Any) -> dict[str, Any]:
    if not isinstance(result, ToolReturn):
        return {"returned": result}
    extras = {"content": result.content, "metadata": result.metadata, "tools": result.tools}
    return {"returned": result.return_value, "with": extras}


def _result(outcome: dict[str, Any]) -> Any:
    match outcome:
        case {"retry": message}:
            raise ModelRetry(message)
        case {"failed": message}:
            raise ToolFailed(message)
        case {"needs_approval": metadata}:
            raise ApprovalRequired(metadata)
        case {"deferred": metadata, "kind": kind}:
            raise CallDeferred(metadata, kind=kind)
        case {"with": extras}:
            return ToolReturn(outcome["returned"], **extras)
    return outcome["returned"]
