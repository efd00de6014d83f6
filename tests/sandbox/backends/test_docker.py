import asyncio
import dataclasses
import json
import math
import socket
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import docker
import pytest
from airflow.providers.agents import DockerSandboxBackend, SandboxSpec, SandboxTerminalError

from airflow_provider_agents import testing
from airflow_provider_agents.sandbox.backends import remote
from airflow_provider_agents.testing import call
from tests.support.backends import results, shell

pytestmark = pytest.mark.server


class TestContract(testing.SandboxBackendSuite):
    @pytest.fixture
    def sandbox_backend(self, docker_backend):
        return docker_backend


@pytest.fixture
def api(engine):
    with closing(docker.APIClient(engine, version="auto")) as api:
        yield api


def test_a_command_has_no_privileges_and_no_network(docker_backend):
    seen = shell("id -u; ls /sys/class/net; grep -E 'CapBnd|NoNewPrivs' /proc/self/status", backend=docker_backend)
    assert seen["stdout"].split() == ["1000", "lo", "CapBnd:", "0" * 16, "NoNewPrivs:", "1"]


def test_memory_and_processes_are_limited_and_the_sandbox_survives_both(docker_backend):
    hog, swarm, after = results(
        call("run_command", command="python3 -c 'bytearray(300 * 2**20)'"),
        call("run_command", command="(for n in $(seq 40); do sleep 600 & done); sleep 600", timeout_seconds=3),
        call("run_command", command="sleep 1; cat /proc/[0-9]*/comm | grep -c sleep"),
        backend=dataclasses.replace(docker_backend, max_processes=30),
        spec=SandboxSpec(memory_mb=100),
    )
    assert (hog["exit_code"], "Cannot fork" in swarm["stderr"], after["stdout"]) == (137, True, "1\n")


def test_a_command_ends_after_its_time_even_if_nothing_can_be_started_to_kill_it(docker_backend, monkeypatch):
    monkeypatch.setattr(remote, "_KILL", "true")
    _, after = results(
        call("run_command", command="tail -f /dev/null & tail -f /dev/null", timeout_seconds=1),
        call("run_command", command="while grep -qsx tail /proc/[0-9]*/comm; do sleep 0.2; done", timeout_seconds=30),
        backend=docker_backend,
    )
    assert after["exit_code"] == 0


def test_a_command_may_have_all_the_time_that_it_needs(docker_backend):
    limits = {"default_command_timeout": math.inf, "max_command_timeout": math.inf}
    assert shell("echo done", backend=docker_backend, **limits)["stdout"] == "done\n"


@pytest.mark.parametrize("kill", ["false", "sleep 600"], ids=["it fails", "it gets no answer"])
def test_a_command_that_could_not_be_killed_is_not_said_to_be(docker_backend, monkeypatch, kill):
    monkeypatch.setattr(remote, "_KILL", kill)
    monkeypatch.setattr(remote, "_PROBE_SECONDS", 1)
    with pytest.raises(SandboxTerminalError, match="could not be stopped"):
        results(call("run_command", command="sleep 600", timeout_seconds=1), backend=docker_backend)


def test_a_container_has_labels_and_a_cpu_limit_and_ends_with_the_run(docker_backend, api):
    def look(turn):
        (found,) = api.containers(filters={"label": "team=labels"})
        seen.update(api.inspect_container(found["Id"]))
        return call("list_directory")

    seen, backend = {}, dataclasses.replace(docker_backend, labels={"team": "labels"})
    results(call("list_directory"), look, backend=backend, spec=SandboxSpec(cpus=0.5))
    assert (seen["Config"]["Labels"]["airflow.task_id"], seen["HostConfig"]["CpuQuota"]) == ("work", 50_000)
    assert api.containers(all=True, filters={"label": "team=labels"}) == []


def test_the_end_of_its_lifetime_is_terminal_and_a_command_cannot_put_it_off(docker_backend):
    with pytest.raises(SandboxTerminalError, match="is gone"):
        shell("kill -STOP -1; sleep 50", backend=dataclasses.replace(docker_backend, lifetime=6))


def test_a_runtime_that_the_engine_lacks_is_terminal(docker_backend):
    with pytest.raises(SandboxTerminalError, match="runtime"):
        shell("true", backend=dataclasses.replace(docker_backend, runtime="no-such-runtime"))


def create(**arguments):
    asyncio.run(DockerSandboxBackend(**arguments).create(SandboxSpec(), name="airflow-agent-test"))


def test_a_missing_extra_is_terminal(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "docker", None)
    with pytest.raises(SandboxTerminalError, match=r"airflow-provider-agents\[docker\]"):
        create(base_url=f"unix://{tmp_path}/absent.sock")


def test_an_engine_that_is_absent_or_silent_is_terminal(tmp_path):
    with pytest.raises(SandboxTerminalError, match="Start Docker or Podman"):
        create(base_url=f"unix://{tmp_path}/absent.sock")
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(SandboxTerminalError, match="no answer in"):
        create(base_url=f"tcp://127.0.0.1:{silent.getsockname()[1]}", create_timeout=0.5)


def test_an_image_that_cannot_be_pulled_is_terminal(engine):
    with socket.socket() as closed, pytest.raises(SandboxTerminalError, match="Check that the image exists"):  # noqa: PT012
        closed.bind(("127.0.0.1", 0))
        create(base_url=engine, image=f"127.0.0.1:{closed.getsockname()[1]}/absent")


@pytest.mark.parametrize(
    ("status", "message", "fix"),
    [(401, "authentication required", "logged in to its registry"), (500, "no space left on device", "Free disk")],
)
def test_an_engine_that_refuses_is_terminal(status, message, fix):
    class Engine(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/version" else status)
            self.end_headers()
            self.wfile.write(json.dumps({"ApiVersion": "1.41", "message": message}).encode())

    with HTTPServer(("127.0.0.1", 0), Engine) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(SandboxTerminalError, match=f"{message}.*{fix}"):
            create(base_url=f"tcp://127.0.0.1:{server.server_port}")
        server.shutdown()
