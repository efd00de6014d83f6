"""An agent's sandbox as `ctx.workspace`, for the Dag author's own tools."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pydantic_ai import RunContext
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    Workspace,
    WorkspaceCommand,
    WorkspaceError,
    WorkspaceUnavailableError,
)

from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.sandbox.manager import SandboxManager
from airflow_provider_agents.sandbox.sandbox import Sandbox

T = TypeVar("T")


@dataclass
class WorkspaceToolset(WrapperToolset[Any]):
    """All of an agent's tools, with its sandbox as their workspace unless a capability gives them another."""

    current_manager: Callable[[], SandboxManager]

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        sandboxes = self.current_manager().of_agent(ctx)
        if not sandboxes or ctx.workspace.attached:
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        backend = ToolWorkspace(sandboxes, name)
        try:
            return await self.wrapped.call_tool(name, tool_args, replace(ctx, workspace=Workspace(backend)), tool)
        finally:
            backend.close()


class ToolWorkspace:
    """A pydantic-ai `WorkspaceBackend` for one tool call. Each operation is treated like a sandbox tool's."""

    ref = None

    def __init__(self, sandboxes: Sequence[Sandbox], tool: str) -> None:
        self._sandboxes = sandboxes
        self._tool = tool
        self._is_closed = False
        self._used: Sandbox | None = None
        self._folder = ""

    def close(self) -> None:
        """Raise if the sandbox was lost, which a tool that catches every exception would have hidden."""
        self._is_closed = True
        if self._used and self._used.failure:
            raise self._used.failure

    async def working_dir(self) -> str:
        self._folder = self._folder or await self._reading(lambda workspace: workspace.working_dir())
        return self._folder

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self._writing(lambda workspace: workspace.run(command, shell=shell, env=env, timeout=timeout))

    async def read_bytes(self, path: str) -> bytes:
        return await self._reading(lambda workspace: workspace.read_bytes(path))

    async def stat(self, path: str) -> FileEntry:
        return await self._reading(lambda workspace: workspace.stat(path))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        return await self._reading(lambda workspace: workspace.list_dir(path))

    async def exists(self, path: str) -> bool:
        return await self._reading(lambda workspace: workspace.exists(path))

    async def write_bytes(self, path: str, data: bytes) -> None:
        await self._writing(lambda workspace: workspace.write_bytes(path, data))

    async def make_dir(self, path: str) -> None:
        await self._writing(lambda workspace: workspace.make_dir(path))

    async def remove(self, path: str) -> None:
        await self._writing(lambda workspace: workspace.remove(path))

    async def _reading(self, operation: Callable[[Workspace], Awaitable[T]]) -> T:
        return await self._call(operation, writes=False)

    async def _writing(self, operation: Callable[[Workspace], Awaitable[T]]) -> T:
        return await self._call(operation, writes=True)

    async def _call(self, operation: Callable[[Workspace], Awaitable[T]], *, writes: bool) -> T:
        if self._is_closed:
            raise AgentConfigError(f"the ctx.workspace of a call of {self._tool!r} was used after that call ended.")
        if len(self._sandboxes) > 1:
            raise AgentConfigError(
                f"the tool {self._tool!r} uses ctx.workspace, and its agent has {len(self._sandboxes)} sandboxes. "
                "Give the tool and its sandbox to a sub-agent of their own."
            )
        sandbox = self._used = self._sandboxes[0]

        async def work() -> T | Exception:
            async with sandbox.use() as workspace:
                try:
                    return await operation(Workspace(workspace))
                except (WorkspaceUnavailableError, ConnectionError):
                    raise
                except (WorkspaceError, OSError, TypeError, ValueError) as error:
                    return error  # The tool gets pydantic-ai's own errors, once what did happen is saved.

        outcome: T | Exception = await sandbox.call(work, writes=writes)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
