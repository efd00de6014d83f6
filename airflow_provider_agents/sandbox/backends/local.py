"""Sandboxes on the worker itself, isolated by bubblewrap."""

from __future__ import annotations

import asyncio
import os
import shutil
import signal
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from pydantic_ai.workspaces import WorkspaceRef, WorkspaceUnavailableError

from airflow_provider_agents.errors import AgentConfigError, SandboxTerminalError
from airflow_provider_agents.sandbox import packages
from airflow_provider_agents.sandbox.backend import SandboxBackend, SandboxSpec
from airflow_provider_agents.sandbox.backends.local_advice import advice
from airflow_provider_agents.sandbox.process import stream_process, watched
from airflow_provider_agents.sandbox.streams import Sink, Source, StreamingWorkspace, Tail, sh

_WORKSPACE = "/workspace"
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
_ISOLATION = (
    "--unshare-all --unshare-user --disable-userns --cap-drop ALL --die-with-parent --new-session "
    "--uid 1000 --gid 1000 --hostname sandbox --proc /proc --dev /dev --size 67108864 --tmpfs /dev/shm "
    "--remount-ro /dev"
)
_PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/fonts")
_NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/ssl/certs", "/etc/pki/tls/certs")


@dataclass(frozen=True, kw_only=True)
class LocalSandboxBackend(SandboxBackend):
    """A backend that runs each command on the worker under bubblewrap, with the system's programs read-only.

    :param mounts: More host paths to show read-only. A `bin` folder in one goes on `PATH`, and a virtual
        environment brings its base Python, so `mounts=[sys.prefix]` gives the model the worker's packages.
    :param root: The folder that holds the workspaces. The default is the system's folder for temporary files.
    """

    cannot_enforce: ClassVar[Sequence[str]] = ("allow_egress_to", "allow_egress_to_cidrs", "cpus")
    host_bound: ClassVar[bool] = True
    _installs_packages: ClassVar[bool] = True

    mounts: Sequence[str | os.PathLike[str]] = ()
    root: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.mounts, str | os.PathLike) or not all(map(os.path.isabs, self.mounts)):
            raise AgentConfigError(
                f"LocalSandboxBackend takes a list of absolute paths as mounts, not {self.mounts!r}."
            )

    async def create(self, spec: SandboxSpec, *, name: str) -> BubblewrapWorkspace:
        self.check(spec)
        folder = self._folder(name)
        try:
            workspace = BubblewrapWorkspace(folder, self._command(spec, folder), self._environment(spec))
            folder.parent.mkdir(parents=True, exist_ok=True)
            folder.mkdir(mode=0o700)
            for part in ("workspace", "tmp"):
                (folder / part).mkdir()
            if (probe := await workspace.run(["true"], timeout=30)).exit_code:
                raise WorkspaceUnavailableError(probe.stderr.strip())
            if spec.packages:
                installed = await self._packages(spec, workspace)
                workspace.command = self._command(spec, folder, "--ro-bind", str(installed), packages.FOLDER)
        except (OSError, WorkspaceUnavailableError) as error:
            raise SandboxTerminalError(f"Could not start a local sandbox: {error}. {advice(str(error))}") from error
        return workspace

    async def destroy(self, name: str) -> None:
        await asyncio.to_thread(_kill_strays, folder := self._folder(name))
        if not await asyncio.to_thread(os.path.lexists, folder):
            return
        # Unlike shutil.rmtree, these cope with any depth and with folders that the model made unreadable.
        script = 'mv "$1" "$1.gone" && set -- "$1.gone"; rm -rf "$1" || { chmod -R u+rwx "$1"; rm -rf "$1"; }'
        errors = Tail(2000)
        if await stream_process(sh(script, str(folder)), errors, errors, env={"PATH": os.defpath}):
            raise OSError(str(errors))

    def describe(self) -> str:
        mounted = f" Mounted read-only: {', '.join(map(str, self.mounts))}." if self.mounts else ""
        return f"Only the working directory and /tmp are writable. Background processes end with the command.{mounted}"

    def locator(self) -> dict[str, Any]:
        return {"root": os.path.abspath(self.root or tempfile.gettempdir())}

    def _folder(self, name: str) -> Path:
        if name in ("", ".", "..") or "/" in name:
            raise ValueError(f"{name!r} is not a sandbox name.")
        return Path(self.locator()["root"], name)

    async def _packages(self, spec: SandboxSpec, workspace: BubblewrapWorkspace) -> Path:
        async def fill(partial: Path) -> None:
            await packages.install(spec.packages, await packages.Interpreter.of(workspace), partial)
            # Mounted read-only, they would be compiled anew by every command.
            writable = self._command(SandboxSpec(), workspace.folder, "--bind", str(partial), packages.FOLDER)
            await replace(workspace, command=writable).run(["python3", "-I", "-m", "compileall", "-q", packages.FOLDER])

        # Asking the sandbox which Python it has would take as long as making it.
        pythons = [Path(folder, "python3") for folder in workspace.env["PATH"].split(":")]
        found = [(str(python.resolve()), python.stat().st_mtime) for python in pythons if python.exists()]
        return await packages.cached(spec.packages, [os.uname().machine, found], fill)

    def _command(self, spec: SandboxSpec, folder: Path, *more: str) -> list[str]:
        limit = [_program("prlimit"), f"--data={int(spec.memory_mb * 2**20)}"] if spec.memory_mb else []
        argv = [*limit, _program("bwrap"), *_ISOLATION.split()]
        for path in _PROGRAMS:
            argv += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind-try", path, path]
        if not spec.block_network:
            argv += ["--share-net", *(arg for path in _NETWORK_FILES for arg in ("--ro-bind-try", path, path))]
        argv += [*_binding(folder), "--bind", f"{folder}/tmp", "/tmp"]
        argv += _mounting([path for mount in self.mounts for path in (str(mount), *_base_python(Path(mount)))])
        return [*argv, *more, "--remount-ro", "/", "--chdir", _WORKSPACE]

    def _environment(self, spec: SandboxSpec) -> dict[str, str]:
        path = [f"{mount}/bin" for mount in self.mounts if os.path.isdir(f"{mount}/bin")]
        env = packages.with_python_path(spec.env, spec.packages)
        return {"PATH": ":".join([*path, _SYSTEM_PATH]), "HOME": "/tmp", "LANG": "C.UTF-8", **env}


@dataclass
class BubblewrapWorkspace(StreamingWorkspace):
    """A folder in which commands run under bubblewrap. File operations are commands too, so links lead nowhere."""

    folder: Path
    command: Sequence[str]
    env: Mapping[str, str]

    def __post_init__(self) -> None:
        self.local_folder = self.folder / "workspace"

    @property
    def ref(self) -> WorkspaceRef:
        return WorkspaceRef(provider="bubblewrap", id=self.folder.name)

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
        variables = {**self.env, **(env or {})}
        settings = [arg for name, value in variables.items() for arg in ("--setenv", name, str(value))]
        if any("\0" in setting for setting in settings):
            raise ValueError("An environment variable cannot hold a NUL character.")
        # Variables go by file, out of sight of `ps`. The status file tells bwrap's own exit 1 from a command's.
        # conda's Python has no os.memfd_create.
        with tempfile.TemporaryFile(buffering=0) as options, tempfile.TemporaryFile(buffering=0) as status:
            options.write("\0".join([*settings, ""]).encode())
            options.seek(0)
            fds = options.fileno(), status.fileno()
            own = "--args", str(fds[0]), "--json-status-fd", str(fds[1])
            # Whatever bwrap itself starts with stays readable in /proc/1/environ, so it starts with nothing.
            process = stream_process(
                [*self.command, *own, "--", *argv],
                stdout,
                stderr,
                env={},
                stdin=stdin,
                timeout=timeout,
                pass_fds=fds,
                after_kill=lambda: _kill_strays(self.folder, own),
            )
            code = await watched(process, self._check)
            ran = b'"exit-code"' in os.pread(fds[1], 4096, 0)
        self._check()
        if not ran:
            raise WorkspaceUnavailableError(str(stderr).strip() or f"bubblewrap ended with status {code}")
        return code

    def _check(self) -> None:
        if not self.folder.exists():
            raise WorkspaceUnavailableError(f"its folder {self.folder} was removed")


def _binding(folder: Path) -> list[str]:
    return ["--bind", f"{folder}/workspace", _WORKSPACE]


def _mounting(paths: Sequence[str]) -> list[str]:
    """Return the arguments that show these paths read-only.

    The folders above a mount in /tmp or the workspace get a file system of their own. The model could otherwise swap
    one for a link, which a bubblewrap before 0.12 follows on the host as it sets up the next command.
    """
    parts = [Path(path).parts for path in paths]
    exposed = {str(Path(*part[:3])) for part in parts if len(part) > 3 and f"/{part[1]}" in ("/tmp", _WORKSPACE)}
    above = sorted(exposed - {str(Path(path)) for path in paths})
    return [
        *(arg for folder in above for arg in ("--tmpfs", folder)),
        *(arg for path in paths for arg in ("--ro-bind", path, path)),
        *(arg for folder in above for arg in ("--remount-ro", folder)),
    ]


def _kill_strays(folder: Path, *having: Sequence[str]) -> None:
    """Kill the bubblewraps of a sandbox, and with them their commands. `having` narrows them by their arguments.

    In its first milliseconds, bubblewrap's inner process does not yet die with the outer one.
    """
    marks = [os.fsencode("\0".join(["", *arguments, ""])) for arguments in (_binding(folder), *having)]
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            line = (process / "cmdline").read_bytes()
            if all(mark in line for mark in marks):
                os.kill(int(process.name), signal.SIGKILL)


def _program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise FileNotFoundError(f"{name} is not on PATH")


def _base_python(mount: Path) -> set[str]:
    """Return the installation that a virtual environment's Python links to, under each name that it goes by."""
    python = mount / "bin/python"
    if not (mount / "pyvenv.cfg").exists():
        return set()
    prefixes = set()
    while python.is_symlink() and python.exists():
        python = Path(os.path.abspath(python.parent / python.readlink()))
        prefixes.add(python.parent.parent)
    # A folder such as ~/.local, which only links to a Python, holds much else.
    return {str(p) for p in prefixes if any(p.glob("lib/python3*/os.py")) and p.parts[1:2] not in ((), ("usr",))}
