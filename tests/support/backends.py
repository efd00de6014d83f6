"""Fixtures that give each backend a service on this machine."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest
from airflow.providers.agents import (
    DockerSandboxBackend,
    HarnessSandboxBackend,
    LocalSandboxBackend,
    ModalSandboxBackend,
    SandboxToolset,
    SbxSandboxBackend,
)

from airflow_provider_agents.testing import ScriptedModel, call, run_task
from tests.selection import skip_if_local
from tests.support.agents import agent

IMAGE = "localhost/agents-test"


def results(*calls, backend=None, **options):
    model = ScriptedModel(*calls, "done")
    run_task(agent(toolsets=[SandboxToolset(backend or LocalSandboxBackend(), **options)]), model)
    return model.requests[-1].results


def shell(command, **options):
    return results(call("run_command", command=command), **options)[0]


def executable(path, command):
    path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def engine(request):
    skip_if_local(request)
    return os.environ.get("AGENTS_TEST_ENGINE") or pytest.skip("Needs Podman. Run: scripts/with-podman make test")


@pytest.fixture
def docker_backend(engine):
    return DockerSandboxBackend(image=IMAGE, base_url=engine)


@pytest.fixture
def harness_backend(engine, tmp_path, monkeypatch):
    container = pytest.importorskip("pydantic_ai_harness.docker_container", reason="It pins an older pydantic-ai.")
    settings = (f"{name}={value}" for name, value in os.environ.items() if name.startswith("CONTAINERS_"))
    executable(tmp_path / "docker", f"env {' '.join(settings)} podman")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return HarnessSandboxBackend(
        container.DockerContainer(image=IMAGE, allow_internet_access=False, docker_args=["--pull=never"])
    )


@pytest.fixture
def sbx_state(request, tmp_path, monkeypatch):
    skip_if_local(request)
    monkeypatch.setenv("HOME", str(tmp_path))
    (state := tmp_path / "sbx").mkdir()
    return state


@pytest.fixture
def sbx_backend(sbx_state):
    script = Path(__file__).with_name("sbx.py")
    return SbxSandboxBackend(executable=executable(sbx_state / "sbx", f"{sys.executable} -S {script}"))


@pytest.fixture(scope="session")
def modal_server(request, tmp_path_factory):
    skip_if_local(request)
    from tests.support.modal_server import serving

    with serving(tmp_path_factory.mktemp("modal")) as server:
        yield server


@pytest.fixture
def modal(modal_server, monkeypatch):
    from tests.support.modal_server import TOKEN

    monkeypatch.setenv("MODAL_SERVER_URL", modal_server.url)
    connection = {"conn_type": "modal", **TOKEN, "extra": {"environment": "staging"}}
    monkeypatch.setenv("AIRFLOW_CONN_MODAL_DEFAULT", json.dumps(connection))
    modal_server.faults.clear()
    return modal_server


@pytest.fixture
def modal_backend(modal):
    return ModalSandboxBackend()


def bubblewraps(folder):
    """The live processes of the local sandboxes under `folder`."""
    seen = (process.info for process in psutil.process_iter(["pid", "name", "cmdline"]))
    return [one["pid"] for one in seen if one["name"] == "bwrap" and f"{folder}/" in " ".join(one["cmdline"] or [])]
