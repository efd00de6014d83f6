"""The four tools that a model gets for a sandbox."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field
from pydantic_ai import BinaryContent, RunContext
from pydantic_ai.workspaces import Workspace

from airflow_provider_agents.errors import SandboxError
from airflow_provider_agents.journal.tool_step import show
from airflow_provider_agents.sandbox import pictures
from airflow_provider_agents.sandbox.sandbox import Sandbox, SandboxConfig
from airflow_provider_agents.sandbox.streams import Tail, sh, streaming

NAMES = ("run_command", "read_file", "write_file", "list_directory")
WRITERS = ("run_command", "write_file")

_REPLACEABLE = (
    "Between calls the sandbox may be replaced by a new one with the same working directory, so rely on no other file "
    "and on no running process."
)
_READ = """
[ -f "$1" ] || { [ -d "$1" ] && echo "$1 is a folder" || echo "There is no file $1"; exit 1; } >&2
exec <"$1"; tail -n "+$2" | head -n "$3" | head -c "$4"
"""
_LIST = """
[ -d "$1" ] || { echo "There is no folder $1" >&2; exit 1; }
cd -- "$1" && [ -r . ] && ls -Ap | head -c "$2"
"""


@dataclass
class SandboxTools:
    """The functions behind a sandbox's tools. Their docstrings are what the model reads."""

    sandbox: Callable[[RunContext[Any]], Sandbox]
    default_timeout: float
    max_timeout: float
    max_bytes: int

    async def run_command(
        self, ctx: RunContext[Any], command: str, timeout_seconds: Annotated[float, Field(gt=0)] | None = None
    ) -> dict[str, Any]:
        """Run a shell command.

        Args:
            command: The command line, such as `ls -l data`.
            timeout_seconds: When to kill the command.
        """
        timeout = min(timeout_seconds or self.default_timeout, self.max_timeout)
        stdout, stderr = Tail(self.max_bytes), Tail(self.max_bytes)
        show("Command", command)
        async with self.sandbox(ctx).use() as workspace:
            try:
                code = await streaming(workspace).stream(sh(command), stdout, stderr, timeout=timeout)
                ending: dict[str, Any] = {"exit_code": code}
            except TimeoutError:
                ending = {"exit_code": None, "error": f"The command timed out after {timeout:g} s and was killed."}
        return {**ending, "stdout": str(stdout), "stderr": str(stderr)}

    async def read_file(
        self,
        ctx: RunContext[Any],
        path: str,
        offset: Annotated[int, Field(ge=0, lt=2**31)] | None = None,
        limit: Annotated[int, Field(gt=0, lt=2**31)] | None = None,
    ) -> str | BinaryContent:
        """Show the text of a file, or a PNG, JPEG, GIF or WebP picture. It computes nothing: for that, run a command.

        Args:
            path: The file, relative to the working directory.
            offset: The first line to read, counted from 1.
            limit: The most lines to read.
        """
        first = offset or 1
        data = await self._output(ctx, self.max_bytes, _READ, path, str(first), str(limit or self.max_bytes + 1))
        if b"\0" in data or path.lower().endswith(pictures.SUFFIXES):
            whole_file = await self._output(ctx, pictures.MOST_BYTES, _READ, path, "1", str(pictures.MOST_BYTES + 1))
            if picture := pictures.picture_in(bytes(whole_file), path):
                return picture
        if b"\0" in data:
            raise SandboxError(f"{path} is not UTF-8 text. Look into it with a command.")
        if len(data) <= self.max_bytes:
            return data.decode("utf-8-sig", errors="replace")
        whole = data[: data.rfind(b"\n", 0, self.max_bytes) + 1]
        following = first + whole.count(b"\n")
        hint = f"Read on with offset={following}." if whole else "Read the rest of this line with a command."
        text = (whole or data[: self.max_bytes]).decode("utf-8-sig", errors="replace").removesuffix("\n")
        return f"{text}\n[Cut at {self.max_bytes} bytes. {hint}]"

    async def write_file(self, ctx: RunContext[Any], path: str, content: str) -> str:
        """Write a text file in the sandbox, making its folders and replacing what was there.

        Args:
            path: The file, relative to the working directory.
            content: The whole text of the file.
        """
        async with self.sandbox(ctx).use() as workspace:
            await Workspace(workspace).write_bytes(path, data := content.encode())
        return f"Wrote {len(data)} bytes to {path}."

    async def list_directory(self, ctx: RunContext[Any], path: str = ".") -> str:
        """List a folder in the sandbox. The names of folders end in a slash.

        Args:
            path: The folder, relative to the working directory.
        """
        data = await self._output(ctx, self.max_bytes, _LIST, path or ".")
        if len(data) > self.max_bytes:
            data = data[: data.rfind(b"\n") + 1] + b"[Cut here. Search the rest with a command.]"
        return data.decode(errors="replace") or "The folder is empty."

    async def _output(self, ctx: RunContext[Any], most: int, script: str, *args: str) -> bytearray:
        """Run a script that prints at most as many bytes as its last argument says, which is one too many."""
        stdout, stderr = Tail(most + 1), Tail(2000)
        async with self.sandbox(ctx).use() as workspace:
            argv = sh(script, *args, str(most + 1))
            if await streaming(workspace).stream(argv, stdout, stderr, timeout=self.default_timeout):
                raise SandboxError(str(stderr).strip() or f"{args[0]} cannot be read.")
        return stdout.data

    def describe_run_command(self, config: SandboxConfig) -> str:
        """Describe `run_command`: what is staged, what is expected, and what the sandbox can reach."""
        spec, excluded = config.spec, config.checkpoint.exclude if config.checkpoint else ()
        network = "The network may be reachable."
        if spec.block_network:
            hosts = ", ".join([*spec.allow_egress_to, *spec.allow_egress_to_cidrs])
            network = f"The network reaches only {hosts}." if hosts else "There is no network, so install nothing."
        sentences = [
            "Run a shell command in an isolated Linux sandbox. Use it to run any program, and to count, search or "
            "compute on files. Each command starts in the working directory, whose files last between calls; shell "
            "variables do not.",
            config.inputs and f"Already in the working directory: {', '.join(config.inputs)}.",
            config.exports and f"Before you finish, you must create there: {', '.join(config.exports)}.",
            config.checkpoint and _REPLACEABLE,
            excluded and f"Not kept either: {', '.join(excluded)}.",
            spec.packages and f"Installed for python3: {', '.join(sorted(spec.packages))}.",
            network,
            config.backend.describe(),
            f"The timeout is {self.default_timeout:g} s unless you ask for up to {self.max_timeout:g} s. "
            f"You see the last {self.max_bytes} bytes of stdout and of stderr.",
        ]
        return " ".join(str(sentence) for sentence in sentences if sentence)
