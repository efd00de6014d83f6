"""The unmodified Modal SDK against a server on loopback."""

import asyncio
import json
import math
import socket
import subprocess
import sys

import pytest
from airflow.providers.agents import ModalSandboxBackend, SandboxSpec, SandboxTerminalError
from grpclib import GRPCError, Status
from modal_proto import api_pb2 as api

from airflow_provider_agents import testing
from airflow_provider_agents.testing import call
from tests.support import machine
from tests.support.backends import results, shell

pytestmark = pytest.mark.server


class TestContract(testing.SandboxBackendSuite):
    @pytest.fixture
    def sandbox_backend(self, modal):
        return ModalSandboxBackend()


def test_by_default_the_network_is_blocked_the_life_bounded_and_the_task_named(modal):
    results(call("write_file", path="a", content="b"), backend=ModalSandboxBackend())
    request = modal.created[-1]
    assert request.definition.network_access.network_access_type == api.NetworkAccess.BLOCKED
    assert (request.definition.timeout_secs, modal.app.environment_name, modal.alive()) == (3600, "staging", [])
    assert {tag.tag_name: tag.tag_value for tag in request.tags}["airflow.task_id"] == "work"
    assert json.loads(modal.argvs[-1][1]) == {"WriteFile": {"path": "/workspace/a"}}


@pytest.mark.parametrize("gpu", [None, "T4"])
def test_every_field_reaches_modal(modal, gpu):
    spec = SandboxSpec(cpus=0.5, memory_mb=512, allow_egress_to=["example.com"], allow_egress_to_cidrs=["192.0.2.0/24"])
    backend = ModalSandboxBackend(image="debian:{{ 'stable' }}", gpu=gpu, region="eu", lifetime=90)
    assert shell("echo hi", backend=backend, spec=spec)["stdout"] == "hi\n"
    made = modal.created[-1].definition
    limits = made.resources
    assert (limits.milli_cpu_max, limits.memory_mb_max, limits.gpu_config.gpu_type) == (500, 512, gpu or "")
    assert (made.timeout_secs, made.scheduler_placement.regions, modal.alive()) == (90, ["eu"], [])
    assert all(text in str(made) for text in ("example.com", "192.0.2.0/24"))
    assert {"FROM debian:stable", "ENTRYPOINT []"} <= set(modal.dockerfile)


def test_an_exit_code_of_minus_one_is_a_timeout(modal):
    ran = shell("echo begun; exit 124", backend=ModalSandboxBackend())
    assert (ran["exit_code"], ran["stdout"], "timed out" in ran["error"]) == (None, "begun\n", True)


def test_a_command_may_have_all_the_time_that_it_needs(modal):
    limits = {"default_command_timeout": math.inf, "max_command_timeout": math.inf}
    assert shell("echo done", backend=ModalSandboxBackend(), **limits)["stdout"] == "done\n"


def test_a_command_that_is_too_long_goes_back_to_the_model(modal):
    assert "cannot exceed" in shell("#" * 70_000, backend=ModalSandboxBackend())


def failing_probe(modal, monkeypatch, fault):
    start = modal.TaskExecStart

    async def start_unless_probe(request):
        return await (fault() if list(request.command_args) == ["true"] else start(request))

    monkeypatch.setattr(modal, "TaskExecStart", start_unless_probe)


def test_a_modal_error_from_the_probe_means_that_the_sandbox_is_gone(modal, monkeypatch):
    async def gone():
        raise GRPCError(Status.FAILED_PRECONDITION, "Sandbox is shutting down")

    failing_probe(modal, monkeypatch, gone)
    with pytest.raises(SandboxTerminalError, match=r"is gone.*shutting down"):
        shell("kill -9 $$", backend=ModalSandboxBackend())


def test_any_other_error_from_the_probe_keeps_the_sandbox_and_the_output(modal, monkeypatch):
    async def forgotten():
        probes.append("true")
        await asyncio.sleep(5)

    probes = []
    failing_probe(modal, monkeypatch, forgotten)
    monkeypatch.setattr("airflow_provider_agents.sandbox.backends.remote._PROBE_SECONDS", 0.5)
    calls = call("run_command", command="echo kept | tee a; kill -9 $$"), call("read_file", path="a")
    ran, read = results(*calls, backend=ModalSandboxBackend())
    assert (ran["exit_code"], ran["stdout"], read, probes) == (137, "kept\n", "kept\n", ["true"])


def test_a_sandbox_that_dies_between_calls_is_terminal(modal):
    def after_its_death(turn):
        machine.halt(modal.folder / modal.alive()[0])
        return call("write_file", path="a", content="")

    with pytest.raises(SandboxTerminalError, match="is gone"):
        results(call("list_directory"), after_its_death, backend=ModalSandboxBackend())


def refused(message, **arguments):
    with pytest.raises(SandboxTerminalError, match=message):
        shell("true", backend=ModalSandboxBackend(**arguments))


def test_a_missing_extra_is_terminal(modal, monkeypatch):
    monkeypatch.setitem(sys.modules, "modal", None)
    refused(r"airflow-provider-agents\[modal\]")


@pytest.mark.parametrize("password", ["as-wrong-secret", None])
def test_rejected_or_partial_credentials_are_terminal(modal, monkeypatch, password):
    monkeypatch.setenv("AIRFLOW_CONN_BAD", json.dumps({"conn_type": "modal", "login": "ak-x", "password": password}))
    refused("secret in the password", modal_conn_id="bad")


def test_a_bad_image_is_terminal(modal):
    refused("image exists and builds", image="no-such-image")


def test_an_exhausted_quota_is_terminal(modal):
    modal.faults["SandboxCreateV2"] = [GRPCError(Status.RESOURCE_EXHAUSTED, "Spend limit reached")] * 20
    refused("Spend limit reached.*quota")


def test_an_unreachable_service_is_terminal_in_bounded_time(modal, monkeypatch):
    """In a process of its own, since the SDK keeps its connections."""
    code = (
        "import asyncio; from airflow.providers.agents import *;"
        "asyncio.run(ModalSandboxBackend(create_timeout=8).create(SandboxSpec(), name='a'))"
    )
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MODAL_SERVER_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "SandboxTerminalError: Could not create a Modal sandbox" in done.stderr
    assert "reach" in done.stderr.partition("SandboxTerminalError: ")[2]


def test_a_sandbox_outlasts_its_images_own_command(modal):
    (ran,) = results(call("run_command", command="echo hi"), backend=ModalSandboxBackend(image="node:22"))
    definition = modal.created[-1].definition
    program, seconds = definition.entrypoint_args
    assert (ran["stdout"], program, int(seconds) > definition.timeout_secs) == ("hi\n", "sleep", True)
