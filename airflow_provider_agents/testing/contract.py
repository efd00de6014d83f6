"""The tests that every sandbox backend must pass. Needs pytest."""

from __future__ import annotations

import asyncio
import dataclasses
import hashlib
import random
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import pytest
from pydantic_ai.workspaces import Workspace, WorkspaceBackend, WorkspaceUnavailableError
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.operators.agent import AgentOperator
from airflow_provider_agents.sandbox.backend import SandboxBackend, SandboxSpec
from airflow_provider_agents.sandbox.toolset import SandboxToolset
from airflow_provider_agents.testing.model import ScriptedModel, call
from airflow_provider_agents.testing.task import run_task

_SAMPLES: dict[str, Any] = {
    "allow_egress_to": ["example.com"],
    "allow_egress_to_cidrs": ["192.0.2.0/24"],
    "memory_mb": 2048,
    "cpus": 1,
}


class SandboxBackendSuite(WorkspaceBackendSuite):
    """Subclass it in a pytest module, and provide the `sandbox_backend` fixture.

    It holds pydantic-ai's workspace tests as well. Override `spec` if the backend refuses the default one.
    """

    @pytest.fixture
    def sandbox_backend(self) -> SandboxBackend:
        raise NotImplementedError("Provide a `sandbox_backend` fixture that returns the backend to test.")

    @pytest.fixture
    def spec(self) -> SandboxSpec:
        return SandboxSpec()

    @pytest.fixture
    def anyio_backend(self) -> str:
        return "asyncio"

    @pytest.fixture
    def name(self) -> str:
        return f"airflow-agent-test-{uuid.uuid4().hex[:12]}"

    @pytest.fixture
    async def backend(
        self, sandbox_backend: SandboxBackend, spec: SandboxSpec, name: str
    ) -> AsyncIterator[WorkspaceBackend]:
        """The workspace, under the name that pydantic-ai's tests know it by."""
        try:
            yield await sandbox_backend.create(dataclasses.replace(spec, env={"GREETING": "a 'b' $c"}), name=name)
        finally:
            await sandbox_backend.destroy(name)

    @pytest.fixture
    def destructive_backend(self, backend: WorkspaceBackend) -> Callable[[], WorkspaceBackend]:
        return lambda: backend

    @pytest.fixture
    def destroy_environment(
        self, sandbox_backend: SandboxBackend, name: str
    ) -> Callable[[WorkspaceBackend], Awaitable[None]]:
        return lambda _: sandbox_backend.destroy(name)

    async def test_the_spec_sets_the_environment(self, backend: WorkspaceBackend) -> None:
        assert (await Workspace(backend).run('printf %s "$GREETING"', shell=True)).stdout == "a 'b' $c"

    async def test_the_workers_environment_stays_outside(
        self, sandbox_backend: SandboxBackend, spec: SandboxSpec, name: str, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setenv("WORKER_CANARY", canary := uuid.uuid4().hex)
        try:
            seen = await Workspace(await sandbox_backend.create(spec, name=name)).run(["env"])
        finally:
            await sandbox_backend.destroy(name)
        assert "PATH=" in seen.stdout
        assert canary not in seen.stdout

    async def test_a_timeout_kills_the_command_and_its_children(self, backend: WorkspaceBackend) -> None:
        workspace = Workspace(backend)
        with pytest.raises(TimeoutError):
            await workspace.run("(while :; do echo . >>beat; sleep 0.1; done) & wait", shell=True, timeout=2)
        await asyncio.sleep(1)
        beats = await workspace.read_bytes("beat")
        await asyncio.sleep(0.5)
        assert beats
        assert await workspace.read_bytes("beat") == beats

    async def test_a_command_that_is_killed_leaves_the_sandbox_usable(self, backend: WorkspaceBackend) -> None:
        workspace = Workspace(backend)
        assert (await workspace.run("echo kept >file; kill -9 $$", shell=True, timeout=30)).exit_code == 137
        assert await workspace.read_text("file") == "kept\n"

    async def test_a_backend_rebuilt_from_its_locator_destroys_the_sandbox(
        self, sandbox_backend: SandboxBackend, backend: WorkspaceBackend, name: str
    ) -> None:
        rebuilt = type(sandbox_backend)(**sandbox_backend.locator())
        if backend.ref:
            rebuilt.adopt(name, backend.ref)
        await rebuilt.destroy(name)
        with pytest.raises(WorkspaceUnavailableError):
            await Workspace(backend).run(["true"])

    async def test_destroying_an_unknown_name_spares_other_sandboxes(
        self, sandbox_backend: SandboxBackend, backend: WorkspaceBackend, name: str
    ) -> None:
        await sandbox_backend.destroy(name[:-1])
        assert (await Workspace(backend).run(["true"])).exit_code == 0

    def test_fields_that_it_cannot_enforce_are_refused(
        self, sandbox_backend: SandboxBackend, spec: SandboxSpec
    ) -> None:
        refused = set()
        for field, value in _SAMPLES.items():
            try:
                sandbox_backend.check(dataclasses.replace(spec, **{"block_network": True, field: value}))
            except AgentConfigError:
                refused.add(field)
        assert refused >= set(sandbox_backend.cannot_enforce) & set(_SAMPLES)

    def test_a_task_stages_inputs_uses_every_tool_and_exports(
        self, sandbox_backend: SandboxBackend, spec: SandboxSpec, tmp_path: Path
    ) -> None:
        (tmp_path / "in").mkdir()
        (tmp_path / "in" / "a b.bin").write_bytes(data := random.Random(0).randbytes(3 * 2**20 + 1))
        files: dict[str, Any] = {"inputs": {"data": tmp_path / "in"}, "exports": {"out": tmp_path / "out"}}
        toolset = SandboxToolset(sandbox_backend, spec=spec, max_output_bytes=100, **files)
        model = ScriptedModel(
            call("write_file", path="job.sh", content="cp -r data out; sha256sum <'data/a b.bin' >sum; seq 100000"),
            call("run_command", command="sh job.sh"),
            call("read_file", path="sum"),
            call("list_directory", path="out"),
            "done",
        )
        run_task(AgentOperator(task_id="contract", prompt="Go.", toolsets=[toolset]), model)
        _, ran, checksum, listing = model.requests[-1].results
        assert ran["stdout"].endswith("\n99999\n100000\n")
        assert len(ran["stdout"]) < 200
        assert checksum.startswith(hashlib.sha256(data).hexdigest())
        assert listing == "a b.bin\n"
        assert (tmp_path / "out" / "a b.bin").read_bytes() == data
