"""One running agent of a team, and how it calls its children."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from typing import Any

from opentelemetry import context as tracing
from pydantic_ai import UnexpectedModelBehavior, UsageLimitExceeded, UserError

from airflow_provider_agents import errors
from airflow_provider_agents.errors import described
from airflow_provider_agents.journal.entries import Usage
from airflow_provider_agents.journal.report import clip
from airflow_provider_agents.journal.scope import Scope
from airflow_provider_agents.journal.values import digest, pack
from airflow_provider_agents.subagents import external, schemas
from airflow_provider_agents.subagents.compiler import place
from airflow_provider_agents.subagents.nodes import Child, Definition, Described, Live
from airflow_provider_agents.subagents.resources import Resources
from airflow_provider_agents.subagents.setups import SubagentRequest, SubagentResult, polls

# No caller can act on these, so they fail the try instead of becoming a failed result.
FATAL = (
    ConnectionError,
    UsageLimitExceeded,
    UserError,
    errors.AgentConfigError,
    errors.JournalError,
    errors.RunStopped,
    errors.SandboxTerminalError,
)

running_member: ContextVar[Member] = ContextVar("running_member")


@dataclass
class Crew:
    """What all the agents of a task share."""

    live: Mapping[str, Any]
    identity: str
    context: Context
    """Each child starts from a copy of this, outside the durable unit of the tool that called it."""
    run_agent: Callable[[Member, list[Any], str, str], Awaitable[Any]]
    """Takes the child, its toolsets, its prompt and its session id, and returns its output."""
    may_pause: Callable[[], bool]
    abandoned: list[str] = field(default_factory=list)
    """The scopes of calls that no one waits for any more."""

    def gave_up(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{given_up}/") for given_up in self.abandoned)


class Member:
    def __init__(self, crew: Crew, plan: Definition, scope: Scope, at: str = "", root: Resources | None = None) -> None:
        self.crew, self.plan, self.scope, self.at = crew, plan, scope, at
        self.resources = Resources(plan, at, crew.live, scope.report.log, crew.context, root)
        self._slots = asyncio.Semaphore(plan.max_concurrent_subagents)

    async def toolsets(self) -> list[Any]:
        live = self.crew.live
        return [live[t.live] if isinstance(t, Live) else await self.resources.toolset(t) for t in self.plan.toolsets]

    def setting(self, name: str, setting: str) -> Any:
        """Return a child's description, input_schema or timeout."""
        if isinstance(node := self.plan.subagents[name], Child):
            return getattr(node, setting)
        value = node.arguments.get(setting, getattr(self.crew.live[self._at(name)], setting))
        return schemas.checked(value) if value and setting == "input_schema" else value

    def validated(self, name: str, data: Any) -> Any:
        kind = self.crew.live.get(f"{self._at(name)}.input_type")
        return schemas.validated(data, self.setting(name, "input_schema"), kind)

    def request(self, step: str, data: Any, session_id: str | None = None) -> SubagentRequest:
        parts = self.crew.identity, self.scope.path_of(step)
        return SubagentRequest(data, session_id or digest("session", *parts, length=32), digest(*parts, length=32))

    def start(self, name: str, step: str, request: SubagentRequest) -> asyncio.Task[SubagentResult]:
        context = self.crew.context.copy()
        context.run(tracing.attach, tracing.get_current())
        return asyncio.create_task(self._call(name, step, request), context=context)

    async def _call(self, name: str, step: str, request: SubagentRequest) -> SubagentResult:
        """A success is not taken from the journal but replayed, so that an edit of the child is seen."""
        scope, journal = self.scope, self.scope.journal
        if (outcome := scope.find(step)) and not outcome.ok:
            scope.report.skipped(outcome)
            self.crew.abandoned.append(scope.path_of(step))
            return SubagentResult(False, error_message=outcome.data)
        entry = scope.entry("tool", step, f"the call of {name!r}")
        try:
            async with self._slots:
                started = asyncio.get_running_loop().time()
                result = await self._run(name, scope.child(step, name), request)
        except errors.Pause:
            raise
        except Exception as error:
            journal.fail(error)
        if not (outcome and result.success):
            entry.ok, entry.data, entry.usage = result.success, result.error_message, Usage(tool_calls=result.success)
            entry.seconds = round(asyncio.get_running_loop().time() - started, 3)
            shown = {"Input": request.input, "Result": result.result}
            entry.shown = {name: clip(pack(value, journal.mask)) for name, value in shown.items() if value is not None}
            await journal.append(entry)
            scope.report.finished(entry, {"input": request.input, **vars(result)})
        return result

    async def _run(self, name: str, scope: Scope, request: SubagentRequest) -> SubagentResult:
        node, crew = self.plan.subagents[name], self.crew
        if isinstance(node, Described):
            setup = await self.resources.open(self._at(name), node)
            if not polls(type(setup)):
                return await self._contained(scope, external.call(scope, setup, request), setup.timeout)
            hooks = {"may_pause": crew.may_pause, "abandoned": lambda: crew.gave_up(scope.path)}
            return await external.poll(scope, setup, request, **hooks)

        child = Member(crew, node.plan, scope, f"{self._at(name)}.", self.resources.root or self.resources)
        running_member.set(child)
        prompt = scope.journal.mask(schemas.prompt(node.plan.prompt, request.input, node.input_schema))

        async def work(toolsets: list[Any]) -> SubagentResult:
            return SubagentResult(True, await crew.run_agent(child, toolsets, prompt, request.session_id))

        async with child.resources:
            return await self._contained(scope, work(await child.toolsets()), node.timeout)

    async def _contained(
        self, scope: Scope, work: Coroutine[Any, Any, SubagentResult], timeout: float | None
    ) -> SubagentResult:
        """Turn an ordinary failure or a timeout into a failed result."""

        def give_up() -> None:
            self.crew.abandoned.append(scope.path)
            limit.reschedule(0)

        alarm = asyncio.get_running_loop().call_later(timeout, give_up) if timeout else None
        try:
            async with asyncio.timeout(None) as limit:
                return await work
        except (errors.Pause, *FATAL):
            raise
        except Exception as error:
            scope.journal.check()
            if scope.request_failed and not limit.expired():
                raise
            if isinstance(error, UnexpectedModelBehavior):
                await scope.withdraw_failing_tail(error)
            self.crew.abandoned.append(scope.path)
            late = f"It did not finish in {timeout or 0:g} s. What it had begun may have taken effect."
            message = late if limit.expired() else described(error)
            return SubagentResult(False, error_message=scope.journal.mask(message))
        finally:
            if alarm:
                alarm.cancel()

    def _at(self, name: str) -> str:
        return place(self.at, "subagents", name)
