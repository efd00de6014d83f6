"""The state of the agent run that is under way, for the code that pydantic-ai calls back.

It is in a context variable, since some of pydantic-ai's durable operations get no run context.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.hitl.approvals import Approvals
from airflow_provider_agents.journal.scope import Scope
from airflow_provider_agents.journal.tool_step import running_step
from airflow_provider_agents.sandbox.manager import SandboxManager
from airflow_provider_agents.subagents.node import AgentNode
from airflow_provider_agents.subagents.team import Team
from airflow_provider_agents.validation.guard import Guard

# Not on pydantic-ai's run context, which it leaves out of some durable operations, such as those on a workspace.
_current: ContextVar[RunState] = ContextVar("run_state")


@dataclass(frozen=True)
class RunState:
    """All that belongs to one run of one agent. An agent holds none of it, so one agent can serve all rows."""

    node: AgentNode
    guard: Guard
    sandboxes: SandboxManager
    approvals: Approvals

    @property
    def scope(self) -> Scope:
        return self.node.scope

    @staticmethod
    def current() -> RunState:
        return _current.get()

    @contextmanager
    def as_current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def current_team() -> Team:
    """Return the team of the tool that is running, which must be an `async def`."""
    try:
        asyncio.get_running_loop()
        step = running_step.get()
    except RuntimeError:
        step = None
    if step is None:
        raise AgentConfigError("current_team() works only inside an async tool that an agent task is running.")
    if Team not in step.state:
        step.state[Team] = Team(RunState.current().node, step)
    team: Team = step.state[Team]
    return team
