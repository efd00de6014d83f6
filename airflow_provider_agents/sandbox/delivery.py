"""The way by which another toolset puts a file in a sandbox."""

from __future__ import annotations

import functools
from pathlib import PurePosixPath
from typing import IO, Any

from pydantic_ai import ModelRetry, RunContext, ToolFailed
from pydantic_ai.toolsets import WrapperToolset

from airflow_provider_agents.errors import AgentConfigError, SandboxError, SandboxTerminalError
from airflow_provider_agents.sandbox.manager import SandboxManager
from airflow_provider_agents.sandbox.sandbox import Sandbox
from airflow_provider_agents.sandbox.streams import CHUNK_BYTES, sh, streaming
from airflow_provider_agents.sandbox.toolset import SandboxToolset, sandbox_of
from airflow_provider_agents.sandbox.transfer import write_archive

# The file appears whole or not at all.
_WRITE = """
[ ! -d "$1" ] || { echo "$1 is a folder" >&2; exit 1; }
mkdir -p -- "${1%/*}" && partial=$(mktemp "${1%/*}/.partial-XXXXXX") || exit
cat >"$partial" && [ "$(wc -c <"$partial")" -eq "$2" ] && chmod 644 "$partial" && mv -f "$partial" "$1" && exit
rm -f "$partial"; echo "$1 could not be written whole" >&2; exit 1"""


def toolset_in(given: Any) -> SandboxToolset:
    """Return the sandbox toolset that an argument is, or that it wraps."""
    while isinstance(given, WrapperToolset):
        given = given.wrapped
    if not isinstance(given, SandboxToolset):
        raise AgentConfigError(f"results_to takes a SandboxToolset, not {given!r}.")
    return given


def receiving(toolset: SandboxToolset, ctx: RunContext[Any]) -> Sandbox:
    """Return the sandbox of a toolset. The first call makes the task check it against the rules, and own it."""
    manager = SandboxManager.current()
    if not (manager and manager.owns(ctx)):
        raise AgentConfigError(
            "results_to works for the agent of a task and its sub-agents, and not for an agent inside a tool, whose "
            "sandbox is its own. Make that agent a sub-agent."
        )
    return sandbox_of(toolset, ctx)


def checked_path(sandbox: Sandbox, name: str) -> str:
    """Return a path that a model chose, if a file that is put there will be kept."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise ModelRetry(f"{name!r} is not inside the working directory. Give a path such as data/orders.csv.")
    if sandbox.config.checkpoint and not sandbox.config.checkpoint.keeps(str(path)):
        raise ModelRetry(f"{name!r} would not be kept, like {', '.join(sandbox.config.checkpoint.exclude)}.")
    return str(path)


async def put(sandbox: Sandbox, path: str, file: IO[bytes]) -> None:
    """Copy an open file, up to its position, into a sandbox as a part of the running step."""

    async def work() -> None:
        argv = sh(_WRITE, f"./{path}", str(file.tell()))
        file.seek(0)
        async with sandbox.use() as workspace:
            await write_archive(streaming(workspace), argv, iter(functools.partial(file.read, CHUNK_BYTES), b""))

    try:
        await sandbox.call(work, writes=True)
    except SandboxTerminalError:
        raise
    except SandboxError as error:
        raise ToolFailed(str(error)) from error
