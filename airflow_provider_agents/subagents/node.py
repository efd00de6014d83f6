"""One running agent of a team, and how it calls its children.

A call opens a scope, in which the child's own steps are recorded. Only how the call ended is an entry, so that a
timeout replays as a timeout. A success is replayed step by step, so that an edit of the child is seen.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any

from opentelemetry import context as tracing
from pydantic_ai import UnexpectedModelBehavior, UsageLimitExceeded, UserError

from airflow_provider_agents import errors
from airflow_provider_agents.errors import describe_error
from airflow_provider_agents.journal import recovery
from airflow_provider_agents.journal.entries import Usage
from airflow_provider_agents.journal.scope import Scope
from airflow_provider_agents.journal.world import world
from airflow_provider_agents.subagents import external, schemas
from airflow_provider_agents.subagents.compiler import place_of
from airflow_provider_agents.subagents.plan_schema import Child, Definition, Described, Live
from airflow_provider_agents.subagents.resources import Resources
from airflow_provider_agents.subagents.setups import SubagentRequest, SubagentResult, polls
from airflow_provider_agents.values.data import clip, digest, pack, unchanged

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


@dataclass
class TeamContext:
    """What all the agents of a task share."""

    live: Mapping[str, Any]
    identity: str
    context: Context
    """Each child starts from a copy of this, outside the durable unit of the tool that called it."""
    run_child: Callable[[AgentNode, list[Any], str, str], Awaitable[Any]]
    """Takes the child, its toolsets, its prompt and its session id, and returns its output."""
    may_suspend: Callable[[], bool]
    may_tell_caller: Callable[[Exception], bool] = lambda error: True
    """Whether a child's error may become a failed result. Any other fails the try."""
    abandoned: list[str] = field(default_factory=list)
    """The scopes of calls that no one waits for any more."""

    def gave_up(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{given_up}/") for given_up in self.abandoned)


class AgentNode:
    """One running agent of a team: its plan, its scope in the journal, its resources, and its calls of children.

    :param place: Where the agent is declared, such as `subagents['checker'].`, which is empty for the root.
    """

    def __init__(
        self, team: TeamContext, plan: Definition, scope: Scope, place: str = "", root: Resources | None = None
    ) -> None:
        self.team = team
        self.plan = plan
        self.scope = scope
        self.place = place
        self.resources = Resources(plan, place, team.live, scope.observer, team.context, root)
        self._slots = asyncio.Semaphore(plan.max_concurrent_subagents)

    async def toolsets(self) -> list[Any]:
        live = self.team.live
        return [live[t.live] if isinstance(t, Live) else await self.resources.toolset(t) for t in self.plan.toolsets]

    def setting(self, name: str, setting: str) -> Any:
        """Return a child's description, input_schema or timeout."""
        if isinstance(node := self.plan.subagents[name], Child):
            return getattr(node, setting)
        value = node.arguments.get(setting, getattr(self.team.live[self._place_of(name)], setting))
        return schemas.checked(value) if value and setting == "input_schema" else value

    def input_type(self, name: str) -> Any:
        return self.team.live.get(f"{self._place_of(name)}.input_type")

    def validated(self, name: str, data: Any) -> Any:
        return schemas.validated(data, self.setting(name, "input_schema"), self.input_type(name))

    def request(self, step: str, data: Any, session_id: str | None = None) -> SubagentRequest:
        parts = self.team.identity, self.scope.path_of(step)
        return SubagentRequest(data, session_id or digest("session", *parts, length=32), digest(*parts, length=32))

    def start(self, name: str, step: str, request: SubagentRequest) -> asyncio.Task[SubagentResult]:
        context = self.team.context.copy()
        context.run(tracing.attach, tracing.get_current())
        return asyncio.create_task(self._call(name, step, request), context=context)

    async def _call(self, name: str, step: str, request: SubagentRequest) -> SubagentResult:
        """Run a child and record how it ended. A success is replayed step by step, so that an edit is seen."""
        scope = self.scope
        journal = scope.journal
        outcome = await world().ending_of_child(scope, step)
        if outcome and not outcome.ok:
            scope.observer.replayed(outcome)
            self.team.abandoned.append(scope.path_of(step))
            return SubagentResult(False, error_message=outcome.data)
        entry = scope.entry("tool", step, f"the call of {name!r}")
        try:
            async with self._slots:
                started = asyncio.get_running_loop().time()
                result = await self._run(name, scope.child(step, name), request)
        except errors.Suspend:
            raise
        except Exception as error:
            journal.fail(error)
        if not (outcome and result.success):
            entry.ok = result.success
            entry.data = result.error_message
            entry.usage = Usage(tool_calls=result.success)
            entry.seconds = round(asyncio.get_running_loop().time() - started, 3)
            shown = {"Input": request.input, "Result": result.result}
            entry.shown = {name: clip(pack(value, unchanged, [])) for name, value in shown.items() if value is not None}
            await journal.append(entry)
            scope.observer.finished(entry, {"input": request.input, **vars(result)})
        return result

    async def _run(self, name: str, scope: Scope, request: SubagentRequest) -> SubagentResult:
        node = self.plan.subagents[name]
        team = self.team
        if isinstance(node, Described):
            setup = await self.resources.open(self._place_of(name), node)
            if not polls(type(setup)):
                return await self._contained(scope, external.call(scope, setup, request), setup.timeout)
            hooks = {"may_suspend": team.may_suspend, "abandoned": lambda: team.gave_up(scope.path)}
            return await external.poll(scope, setup, request, **hooks)

        child = AgentNode(team, node.plan, scope, f"{self._place_of(name)}.", self.resources.root or self.resources)
        template = node.plan.prompt and scope.journal.mask(node.plan.prompt)
        prompt = schemas.prompt(template, request.input, node.input_schema)

        async def work(toolsets: list[Any]) -> SubagentResult:
            return SubagentResult(True, await team.run_child(child, toolsets, prompt, request.session_id))

        async with child.resources:
            return await self._contained(scope, work(await child.toolsets()), node.timeout)

    async def _contained(
        self, scope: Scope, work: Coroutine[Any, Any, SubagentResult], timeout: float | None
    ) -> SubagentResult:
        """Turn an ordinary failure or a timeout into a failed result."""

        def give_up() -> None:
            self.team.abandoned.append(scope.path)
            limit.reschedule(0)

        alarm = asyncio.get_running_loop().call_later(timeout, give_up) if timeout else None
        try:
            async with asyncio.timeout(None) as limit:
                return await work
        except (errors.Suspend, *FATAL):
            raise
        except Exception as error:
            scope.journal.raise_fault()
            if scope.request_failed and not limit.expired():
                raise
            if isinstance(error, UnexpectedModelBehavior):
                await recovery.record_failure(scope, error)
            if not (limit.expired() or self.team.may_tell_caller(error)):
                raise
            self.team.abandoned.append(scope.path)
            late = f"It did not finish in {timeout or 0:g} s. What it had begun may have taken effect."
            message = late if limit.expired() else describe_error(error)
            return SubagentResult(False, error_message=scope.journal.mask(message))
        finally:
            if alarm:
                alarm.cancel()

    def _place_of(self, name: str) -> str:
        return place_of(self.place, "subagents", name)
