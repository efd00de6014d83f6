"""The rules again at run time, for what parsing cannot see: factories, composites, and agents inside tools."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.journal.calls import running_call
from airflow_provider_agents.journal.journal import Journal
from airflow_provider_agents.journal.report import Logger
from airflow_provider_agents.sandbox.sandbox import Recipe
from airflow_provider_agents.validation import rules
from airflow_provider_agents.validation.walk import walk


@dataclass(eq=False)
class Guard:
    journal: Journal
    log: Logger
    flags: Sequence[rules.Resumer]
    fleeting: list[rules.Fleeting] = field(default_factory=list)
    _sessions: set[rules.Session] = field(default_factory=set)

    def admit(self, recipe: Recipe) -> None:
        """Called before a sandbox's tools are offered to any model."""
        for location in (*recipe.inputs.values(), *recipe.exports.values()):
            if isinstance(location, str | os.PathLike) and "{{" in os.fspath(location):
                self.journal.fail(
                    AgentConfigError(
                        f"the sandbox path {location!r} was not rendered, since its toolset is made or kept where "
                        "the task cannot see it. List the toolset in toolsets, or give the finished path."
                    )
                )
        if recipe.checkpoint:
            return
        call = running_call.get()
        origin = f"of an agent inside the tool {call.name!r}" if call else "of this task"
        sandbox = rules.SANDBOX.called(f"the sandbox ({type(recipe.backend).__name__}) {origin}")
        self._found(sandbox, lasts_the_run=not call)

    def refuse_in_table(self, recipe: Recipe) -> None:
        self.journal.fail(rules.sandbox_in_table(f"a sandbox ({type(recipe.backend).__name__})"))

    def refuse(self, resumers: Sequence[rules.Resumer]) -> None:
        if error := rules.refusal(resumers, self.fleeting):
            self.journal.fail(error)

    def check_capabilities(self, ctx: RunContext[Any]) -> None:
        if any(rules.is_code_mode(node) for node, _ in walk({"capabilities": ctx.root_capability})):
            self._found(rules.CODE_MODE)
        if ctx.workspace.attached and getattr(ctx.workspace.ref, "provider", None) not in rules.LASTING_WORKSPACES:
            self._found(rules.SANDBOX.called("the sandbox of a workspace capability"))

    def check_sessions(self, tools: Mapping[str, ToolsetTool[Any]]) -> None:
        """Refuse a server that is known to keep state, and warn of one that may and whose calls are to be replayed."""
        sessions = {name: (tool.tool_def.metadata or {}).get(rules.Session.KEY) for name, tool in tools.items()}
        for session in set(filter(None, sessions.values())) - self._sessions:
            self._sessions.add(session)
            called = (
                entry.step.partition(":")[0] for entry in self.journal.standing() if entry.kind == "tool" and entry.ok
            )
            if session.stateful:
                self._found(rules.SESSION.called(f"the stateful MCP server {session.server!r}"))
            elif session.stateful is None and session in map(sessions.get, called):
                self.log.warning(
                    "The MCP server %r has a new session, which will not see the calls that are replayed. If it keeps "
                    "state between calls, that state is gone. Say which it is: MCPToolset(stateful=True or False).",
                    session.server,
                )

    def watch(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _Watched(toolset, self)

    def _found(self, part: rules.Fleeting, *, lasts_the_run: bool = True) -> None:
        if error := rules.refusal(self.flags, [part]):
            self.journal.fail(error)
        if lasts_the_run:
            self.fleeting.append(part)


@dataclass
class _Watched(WrapperToolset[Any]):
    """Looks at the tools at each step, once the factories have run."""

    guard: Guard

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await self.wrapped.get_tools(ctx)
        self.guard.check_sessions(tools)
        if self.guard.fleeting:
            marked = any(tool.tool_def.kind == "unapproved" for tool in tools.values())
            if marked or rules.approvals(walk({"toolsets": self.wrapped})):
                self.guard.refuse([rules.APPROVAL])
        return tools
