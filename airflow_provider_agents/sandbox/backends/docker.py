"""Sandboxes in containers, on Docker or Podman."""

from __future__ import annotations

import asyncio
import math
import os
import socket
import struct
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic_ai.workspaces import WorkspaceRef, WorkspaceUnavailableError

from airflow_provider_agents.errors import SandboxTerminalError
from airflow_provider_agents.sandbox import packages
from airflow_provider_agents.sandbox.backend import SandboxBackend, SandboxSpec
from airflow_provider_agents.sandbox.backends import remote
from airflow_provider_agents.sandbox.process import feed, together
from airflow_provider_agents.sandbox.streams import CHUNK_BYTES, Sink, Source, sh

# Commands run as another user than the first process, so that they cannot stop the clock that ends the container.
_USER = "1000:1000"
_CPU_PERIOD = 100_000


@dataclass(frozen=True, kw_only=True)
class DockerSandboxBackend(SandboxBackend):
    """A backend that runs commands in a container with no capabilities. It needs the extra `docker`.

    :param image: Pulled if the engine does not have it (templated).
    :param base_url: The engine's socket, such as `unix:///run/podman/podman.sock`. The default is `DOCKER_HOST`.
    :param runtime: An OCI runtime that the engine knows, such as `runsc` for gVisor.
    :param max_processes: The most processes in the container.
    :param labels: Labels for the container, besides those that name the task.
    :param lifetime: Seconds after which the container ends and is removed, whatever became of the worker.
    :param create_timeout: Seconds to wait for the container, a pull included.
    """

    template_fields: ClassVar[Sequence[str]] = ("image",)
    cannot_enforce: ClassVar[Sequence[str]] = ("allow_egress_to", "allow_egress_to_cidrs")
    host_bound: ClassVar[bool] = True
    _installs_packages: ClassVar[bool] = True

    image: str = "python:3.13-slim"
    base_url: str | None = None
    runtime: str | None = None
    max_processes: int = 512
    labels: Mapping[str, str] = field(default_factory=dict)
    lifetime: float = 3600
    create_timeout: float = 300

    def __post_init__(self) -> None:
        remote.require_positive(self, "max_processes", "lifetime", "create_timeout")

    async def create(self, spec: SandboxSpec, *, name: str) -> ContainerWorkspace:
        self.check(spec)
        async with remote.creating(f"a container from {self.image!r}", self.create_timeout, _fix):
            api = await asyncio.to_thread(self._start, spec, name, remote.task_labels())
            await ContainerWorkspace(api, name, {}, "0:0").require(f"chmod 777 {' '.join(_folders(spec))}")
        env = {"HOME": "/tmp", **packages.with_python_path(spec.env, spec.packages)}
        workspace = ContainerWorkspace(api, name, env, _USER)
        if spec.packages:
            await packages.copy_into(workspace, spec.packages)
        return workspace

    async def destroy(self, name: str) -> None:
        await asyncio.to_thread(self._remove, name)

    def describe(self) -> str:
        return f"It is a container from {self.image}, you are not root, and it ends after {self.lifetime:g} s."

    def locator(self) -> dict[str, Any]:
        return {"base_url": self.base_url or os.environ.get("DOCKER_HOST")}

    def _connect(self) -> Any:
        import docker

        url = self.locator()["base_url"]
        wants_tls = not self.base_url and (os.getenv("DOCKER_TLS_VERIFY") or os.getenv("DOCKER_CERT_PATH"))
        if url and not url.startswith(("unix:",) if wants_tls else ("unix:", "tcp:", "http:")):
            raise SandboxTerminalError(f"The engine at {url} is not on a Unix socket or plain TCP. Forward its socket.")
        return docker.APIClient(url, version="auto", timeout=math.ceil(min(self.create_timeout, 60)))

    def _start(self, spec: SandboxSpec, name: str, labels: dict[str, str]) -> Any:
        import docker

        api = self._connect()
        try:
            api.inspect_image(self.image)
        except docker.errors.NotFound:
            for progress in api.pull(self.image, stream=True, decode=True):
                if "error" in progress:
                    raise WorkspaceUnavailableError(progress["error"]) from None
        memory, quota = int((spec.memory_mb or 2048) * 2**20), int((spec.cpus or 0) * _CPU_PERIOD)
        settings = api.create_host_config(
            auto_remove=True,
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            network_mode="none" if spec.block_network else None,
            mem_limit=memory,
            memswap_limit=memory,
            cpu_period=_CPU_PERIOD if quota else None,
            cpu_quota=quota or None,
            pids_limit=self.max_processes,
            runtime=self.runtime,
        )
        api.create_container(
            self.image,
            name=name,
            entrypoint=sh('sleep "$1" & wait $!', str(math.ceil(self.lifetime))),  # `wait` also reaps orphans.
            user="0:0",
            volumes=_folders(spec),
            labels={**self.labels, **labels, "airflow.sandbox": name},
            host_config=settings,
            stop_signal="SIGKILL",
            use_config_proxy=False,  # The worker's proxy settings may hold a password.
        )
        api.start(name)
        # An engine drops, with only a warning, a limit that its kernel cannot apply.
        found = api.inspect_container(name)
        applied = {**found["HostConfig"], "Runtime": found.get("OCIRuntime") or found["HostConfig"].get("Runtime")}
        for key in ("Memory", "CpuQuota", "PidsLimit"):
            if settings.get(key) and applied.get(key) != settings[key]:
                raise SandboxTerminalError(f"The engine did not apply {key}. Enable that cgroup controller for it.")
        if self.runtime and applied["Runtime"] != self.runtime:
            raise SandboxTerminalError(
                f"The engine ran the container with {applied['Runtime']!r}, not {self.runtime!r}. "
                "Register that runtime with the engine, or for Podman make it the default in containers.conf."
            )
        return api

    def _remove(self, name: str) -> None:
        import docker

        with closing(self._connect()) as api:
            for container in api.containers(all=True, filters={"label": f"airflow.sandbox={name}"}):
                try:
                    api.remove_container(container["Id"], force=True, v=True)
                except docker.errors.APIError as error:
                    if error.status_code not in (404, 409):  # It is removing itself.
                        raise


@dataclass
class ContainerWorkspace(remote.RemoteWorkspace):
    """A running container, reached through the engine's exec API."""

    api: Any
    name: str
    env: Mapping[str, str]
    user: str

    @property
    def ref(self) -> WorkspaceRef:
        return WorkspaceRef(provider="docker", id=self.name)

    async def execute(
        self, argv: Sequence[str], stdout: Sink, stderr: Sink, stdin: Source | None, timeout: float | None
    ) -> int:
        async def source() -> AsyncIterator[bytes]:
            yield b"\n"
            if stdin:
                async for chunk in stdin:
                    yield chunk

        async def drain() -> None:
            while not reader.at_eof():
                try:
                    stream, size = struct.unpack(">BxxxL", await reader.readexactly(8))
                    chunk = await reader.readexactly(size)
                except (asyncio.IncompleteReadError, ConnectionResetError):
                    return
                await (stdout if stream == 1 else stderr)(chunk)

        if timeout:  # A container that is out of processes may not start the one that is to kill this.
            argv = ["timeout", "-s", "KILL", str(math.ceil(timeout) + 1), *argv]
        # The command waits for a line first, or the SDK's HTTP client could swallow the start of its output.
        exec_id, connection = await self._call(self._attach, sh('read -r _; exec "$@"', *argv))
        reader, writer = await asyncio.open_connection(sock=connection, limit=CHUNK_BYTES)
        with closing(writer):
            await together(feed(source(), writer), drain())
        while (state := await self._call(self.api.exec_inspect, exec_id))["Running"]:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        return int(state["ExitCode"])

    def _attach(self, argv: Sequence[str]) -> tuple[str, socket.socket]:
        exec_id = self.api.exec_create(self.name, argv, stdin=True, user=self.user, workdir=remote.WORKSPACE)["Id"]
        with closing(self.api.exec_start(exec_id, socket=True)) as stream:
            return exec_id, socket.socket(fileno=os.dup(stream.fileno()))

    async def _call(self, method: Any, *args: Any) -> Any:
        try:
            return await asyncio.to_thread(method, *args)
        except OSError as error:  # The base class of all that the SDK and its HTTP client raise.
            raise WorkspaceUnavailableError(f"container {self.name}: {error}") from error


def _folders(spec: SandboxSpec) -> list[str]:
    return [remote.WORKSPACE, packages.FOLDER] if spec.packages else [remote.WORKSPACE]


def _fix(error: Exception) -> str:
    if isinstance(error, ImportError):
        return "Install airflow-provider-agents[docker]."
    status, text = getattr(error, "status_code", None), str(error).lower()
    if status is None and not isinstance(error, WorkspaceUnavailableError):
        return (
            "Start Docker or Podman, let the worker's user open its socket, and name that in base_url or DOCKER_HOST. "
            "Docker's contexts are not read: `docker context inspect` shows the socket of the current one."
        )
    if "space" in text or "quota" in text or status == 429:
        return "Free disk space or quota for the engine, or log in to the registry to raise its limit."
    return "Check that the image exists and has sh, that the worker is logged in to its registry, and the runtime."
