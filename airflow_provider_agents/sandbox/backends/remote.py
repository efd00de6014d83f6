"""What backends share whose sandboxes outlive a command, and whose commands outlive the client that began them."""

from __future__ import annotations

import asyncio
import math
import time
import uuid
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import ClassVar

import anyio
from airflow.sdk import get_current_context
from pydantic_ai.workspaces import WorkspaceUnavailableError

from airflow_provider_agents.address import TaskIdentity
from airflow_provider_agents.errors import AgentConfigError, SandboxTerminalError
from airflow_provider_agents.sandbox.streams import Sink, Source, StreamingWorkspace, Tail, sh

WORKSPACE = "/workspace"
_MARK = "AIRFLOW_AGENTS_COMMAND"
_PROBE_SECONDS = 20
_SECONDS_BETWEEN_KILLS = 0.25
# Only built-ins, so that it works in a sandbox that has run out of processes: `read` drops the NULs of an environment.
_KILL = """
for pass in 1 2 3; do for folder in /proc/[0-9]*; do
    while IFS= read -r line || [ -n "$line" ]; do
        case $line in *"$1"*) kill -9 "-${folder#/proc/}"; kill -9 "${folder#/proc/}"; break; esac; line=
    done <"$folder/environ"
done; done 2>/dev/null; true"""


class RemoteWorkspace(StreamingWorkspace):
    """The base of workspaces whose commands outlive the client that began them.

    It marks each command in its environment, so that a second command can find it and its children, and kill them.
    """

    env: Mapping[str, str]
    unreachable: ClassVar[tuple[type[Exception], ...]] = (ConnectionError,)
    """What `execute` raises if the way to the sandbox is broken or barred. The model is never told of these."""

    @abstractmethod
    async def execute(
        self, argv: Sequence[str], stdout: Sink, stderr: Sink, stdin: Source | None, timeout: float | None
    ) -> int:
        """Run a command. Raise `WorkspaceUnavailableError` if the service says that the sandbox is gone."""

    async def stream(
        self,
        argv: Sequence[str],
        stdout: Sink,
        stderr: Sink,
        *,
        stdin: Source | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> int:
        mark = f"{_MARK}={uuid.uuid4().hex}"
        command = ["env", mark, *(f"{name}={value}" for name, value in {**self.env, **(env or {})}.items()), *argv]
        if any("\0" in argument for argument in command):
            raise ValueError("A command cannot hold a NUL character.")
        try:
            async with asyncio.timeout(timeout):
                code = await self.execute(command, stdout, stderr, stdin, None if timeout == math.inf else timeout)
        except WorkspaceUnavailableError:
            raise
        except self.unreachable:
            await self._probe(sh(_KILL, mark))  # It may fail for the same cause, and must not hide that.
            raise
        except Exception:
            await self._kill(mark)
            raise
        except BaseException:
            with anyio.CancelScope(shield=True), suppress(WorkspaceUnavailableError):
                await self._kill(mark)
            raise
        if not 0 <= code < 128:  # A signal, which is also how the end of the sandbox looks from inside.
            await self._probe(["true"])
        return code

    async def _kill(self, mark: str) -> None:
        """Try until the kill is seen to end well. In a sandbox that is out of processes, it may fail to start."""
        deadline = time.monotonic() + _PROBE_SECONDS
        while await self._probe(sh(_KILL, mark)) != 0:
            if time.monotonic() >= deadline:
                raise WorkspaceUnavailableError("a command in it could not be stopped")
            await asyncio.sleep(_SECONDS_BETWEEN_KILLS)

    async def _probe(self, argv: Sequence[str]) -> int | None:
        """Raise if the service says that the sandbox is gone. Any other error proves nothing."""
        try:
            return await asyncio.wait_for(self.execute(argv, Tail(1), Tail(1), None, None), _PROBE_SECONDS)
        except WorkspaceUnavailableError:
            raise
        except Exception:
            return None

    async def require(self, script: str) -> str:
        """Run a part of the set-up, and return its output."""
        result = await self.run(f"command -v tar >/dev/null || {{ echo no tar >&2; exit 1; }}; {script}", shell=True)
        if result.exit_code:
            raise SandboxTerminalError(
                f"The sandbox's image cannot run commands ({(result.stderr or result.stdout).strip()}). "
                "It needs sh, tar, find and the GNU core utilities, as any Debian image has."
            )
        return result.stdout


@asynccontextmanager
async def creating(
    what: str, seconds: float, fix: Callable[[Exception], str], delay: Callable[[], str | None] = str
) -> AsyncIterator[None]:
    """Bound the making of a sandbox in time, and give any failure its fix.

    :param delay: Returns what the service has said of why it takes so long, if anything.
    """
    try:
        async with asyncio.timeout(seconds) as limit:
            yield
    except SandboxTerminalError:
        raise
    except Exception as error:
        if limit.expired() and (reason := delay()):
            detail = f"it was not ready in {seconds:g} s. {reason.rstrip('.')}. Mend that, or raise create_timeout."
        elif limit.expired():
            detail = f"no answer in {seconds:g} s. Check that the service can be reached, or raise create_timeout."
        else:
            detail = f"{type(error).__name__}: {str(error).strip().rstrip('.')}. {fix(error)}"
        raise SandboxTerminalError(f"Could not create {what}: {detail}") from error


def require_positive(backend: object, *names: str) -> None:
    for name in names:
        if not (isinstance(value := getattr(backend, name), int | float) and value > 0):
            raise AgentConfigError(f"{type(backend).__name__} has {name}={value!r}. Give a number above zero.")


def task_labels() -> dict[str, str]:
    """Name the task instance that is running, if one is."""
    try:
        ti = get_current_context()["ti"]
    except RuntimeError:
        return {}
    facts = TaskIdentity.of(ti).facts | {"try_number": ti.try_number}
    return {f"airflow.{name}": str(value) for name, value in facts.items()}
