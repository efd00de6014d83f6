"""Commands in a running pod.

The SDK's own exec client is polled, and keeps all output in memory, so this speaks the protocol through aiohttp.
"""

from __future__ import annotations

import asyncio
import base64
import json
import os
import re
import shlex
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic_ai.workspaces import WorkspaceRef, WorkspaceUnavailableError

from airflow_provider_agents.sandbox.backends import remote
from airflow_provider_agents.sandbox.backends.kubernetes.cluster import Cluster, ClusterError, why_ended
from airflow_provider_agents.sandbox.backends.kubernetes.manifest import CONTAINER, Manifest
from airflow_provider_agents.sandbox.streams import Sink, Source, sh

if TYPE_CHECKING:
    from aiohttp import ClientWebSocketResponse

_PROTOCOL = "v5.channel.k8s.io"  # The first in which a client can end a command's input.
_STDIN, _STDOUT, _STDERR, _STATUS, _CLOSE = 0, 1, 2, 3, 255
_FRAME_BYTES = 2**16
_WATCH_SECONDS = 15
_STATUS_LAG_SECONDS = 5
_NODE_IS_NOT_REACHED = re.compile("API server answered 5|dialing backend|unable to upgrade connection")
# The command comes as a line of input, since an exec's arguments are part of its URL, and so of audit logs. So does
# the mark, which a list of processes would otherwise print.
# The shell outlives it: a command that takes the shell's place and closes its output has its input cut short.
# The marks show that all output has arrived, even while a background process keeps the streams open.
_RUN = """read -r mark line; eval "set -- $(printf %s "$line" | base64 -d)"; "$@"
printf '%s%03d' "$mark" $?; printf '%s000' "$mark" >&2"""


@dataclass
class PodWorkspace(remote.RemoteWorkspace):
    """A running pod, reached through the API server's exec."""

    cluster: Cluster
    pod: Manifest
    env: Mapping[str, str]
    unreachable = (ConnectionError, ClusterError)

    @classmethod
    async def when_ready(cls, cluster: Cluster, name: str) -> PodWorkspace:
        """Wait until a pod runs commands. The API server cannot reach a new node until that has its certificate."""
        workspace = cls(cluster, await cluster.running(name), {})
        while True:
            try:
                await workspace.require("true")
            except ConnectionError as error:  # It has watched the pod for some seconds since.
                if not _NODE_IS_NOT_REACHED.search(str(error)):
                    raise
                cluster.delay = str(error)
            else:
                cluster.delay = ""
                return workspace

    @property
    def name(self) -> str:
        return str(self.pod["metadata"]["name"])

    @property
    def ref(self) -> WorkspaceRef:
        return WorkspaceRef(provider="kubernetes", id=f"{self.cluster.namespace}/{self.name}")

    async def execute(
        self, argv: Sequence[str], stdout: Sink, stderr: Sink, stdin: Source | None, timeout: float | None
    ) -> int:
        mark = uuid.uuid4().hex
        outputs = {_STDOUT: _Marked(stdout, mark.encode()), _STDERR: _Marked(stderr, mark.encode())}
        try:
            async with self._exec(sh(_RUN)) as socket:
                receiving = asyncio.ensure_future(_receive(socket, outputs))
                sending = _send(socket, mark, argv, stdin)
                jobs = [receiving, *map(asyncio.ensure_future, (sending, self._watch(socket)))]
                try:
                    while not receiving.done():
                        done, _ = await asyncio.wait([j for j in jobs if not j.done()], return_when="FIRST_COMPLETED")
                        for job in done:
                            job.result()
                finally:
                    for job in jobs:
                        job.cancel()
                    await asyncio.gather(*jobs, return_exceptions=True)
                return receiving.result()
        except _NoExitCode as error:
            await self._require_running(patience=_STATUS_LAG_SECONDS)
            raise ConnectionError(f"A command in pod {self.name} got no whole answer: {error}") from error
        finally:
            for output in outputs.values():
                await output.flush()

    @asynccontextmanager
    async def _exec(self, argv: Sequence[str]) -> AsyncIterator[ClientWebSocketResponse]:
        import aiohttp

        cluster, settings = self.cluster, self.cluster.settings
        streams = [(name, "true") for name in ("stdin", "stdout", "stderr")]
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(connect=30)) as session:
            try:
                socket = await session.ws_connect(
                    f"{settings.host}/api/v1/namespaces/{cluster.namespace}/pods/{self.name}/exec",
                    params=[("container", CONTAINER), *streams, *(("command", part) for part in argv)],
                    protocols=[_PROTOCOL],
                    headers=await asyncio.to_thread(cluster.credentials),
                    ssl=cluster.tls,
                    server_hostname=settings.tls_server_name,
                    proxy=_proxy(settings),
                )
            except aiohttp.WSServerHandshakeError as error:  # Its own text may quote the credentials.
                if error.status in (401, 403):
                    refusal = f"exec in {self.name} is refused: it needs get and create on pods/exec, and 1.30 or later"
                    raise ClusterError(error.status, refusal) from None
                raise _NoExitCode(f"the API server answered {error.status}") from None
            except aiohttp.ClientError as error:
                raise _NoExitCode(f"{type(error).__name__}: {error}") from None
            try:
                yield socket
            finally:
                with suppress(TimeoutError):  # The server reads nothing more while input is waiting for the command.
                    await asyncio.wait_for(socket.close(), 0.5)

    async def _watch(self, socket: ClientWebSocketResponse) -> None:
        """Keep proxies from closing a quiet connection, and notice a node that has gone without closing it."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            with suppress(ConnectionError, TimeoutError):
                await asyncio.wait_for(socket.ping(), 1)
            await self._require_running()

    async def _require_running(self, patience: float = 0) -> None:
        """Raise if the cluster says that the pod has ended, now or within some seconds."""
        deadline = asyncio.get_running_loop().time() + patience
        while True:
            try:
                pod = await self.cluster.pod(self.name)
            except Exception:
                return  # An API server that does not answer proves nothing.
            is_same = pod and pod["metadata"]["uid"] == self.pod["metadata"]["uid"]
            if reason := why_ended(pod if is_same else None):
                raise WorkspaceUnavailableError(f"pod {self.name}: {reason}")
            if asyncio.get_running_loop().time() >= deadline:
                return
            await asyncio.sleep(0.25)


class _NoExitCode(Exception):
    """The reason why a command did not start, or was not seen to its end."""


class _Marked:
    """A sink for a stream that ends with a mark and three digits, which it keeps to itself."""

    def __init__(self, sink: Sink, mark: bytes) -> None:
        self._sink, self._mark = sink, mark
        self._held = b""
        self._after: bytes | None = None

    @property
    def code(self) -> int | None:
        return int(self._after) if self._after and len(self._after) == 3 and self._after.isdigit() else None

    async def __call__(self, chunk: bytes) -> None:
        if self._after is not None:
            self._after = (self._after + chunk)[:3]
            return
        data, found, after = (self._held + chunk).partition(self._mark)
        end = len(data) if found else max(len(data) - len(self._mark), 0)
        self._held, self._after = data[end:], after[:3] if found else None
        if end:
            await self._sink(data[:end])

    async def flush(self) -> None:
        if self._held:
            await self._sink(self._held)


async def _send(socket: ClientWebSocketResponse, mark: str, argv: Sequence[str], stdin: Source | None) -> None:
    async def is_sent(channel: int, data: bytes) -> bool:
        try:
            for start in range(0, len(data), _FRAME_BYTES):
                await socket.send_bytes(bytes([channel]) + data[start : start + _FRAME_BYTES])
        except ConnectionError:
            return False  # The command stopped reading; its exit code says why.
        return True

    line = b"%b %b\n" % (mark.encode(), base64.b64encode(os.fsencode(shlex.join(argv))))
    if await is_sent(_STDIN, line) and stdin:
        async for chunk in stdin:
            if not await is_sent(_STDIN, chunk):
                break
    await is_sent(_CLOSE, bytes([_STDIN]))


async def _receive(socket: ClientWebSocketResponse, outputs: Mapping[int, _Marked]) -> int:
    async for message in socket:
        if not isinstance(frame := message.data, bytes) or len(frame) < 2:
            continue
        if frame[0] == _STATUS:  # Without the marks: the shell was killed, or never started.
            status = json.loads(frame[1:])
            for cause in (status.get("details") or {}).get("causes", ()):
                if cause.get("reason") == "ExitCode" and int(cause["message"]) > 128:
                    return int(cause["message"])
            raise _NoExitCode(status.get("message") or "its output was cut short")
        await outputs[frame[0]](frame[1:])
        if (code := outputs[_STDOUT].code) is not None and outputs[_STDERR].code is not None:
            return code
    raise _NoExitCode("the connection was closed")


def _proxy(settings: object) -> str | None:
    from requests.utils import should_bypass_proxies

    host, proxy, exceptions = (getattr(settings, name, None) for name in ("host", "proxy", "no_proxy"))
    return str(proxy) if proxy and not should_bypass_proxies(str(host), no_proxy=exceptions) else None
