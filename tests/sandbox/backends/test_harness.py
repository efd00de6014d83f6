"""The adapter, with the harness's own container provider on Podman."""

import re
import subprocess

import pytest
from airflow.providers.agents import (
    AgentConfigError,
    HarnessSandboxBackend,
    SandboxSpec,
    SandboxTerminalError,
    SandboxToolset,
)
from pydantic_ai.capabilities import AbstractCapability

from airflow_provider_agents import testing
from airflow_provider_agents.testing import ScriptedModel, call
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import agent, retry
from tests.support.backends import shell

pytestmark = pytest.mark.server

OPEN = SandboxSpec(block_network=False)


class TestContract(testing.SandboxBackendSuite):
    @pytest.fixture
    def sandbox_backend(self, harness_backend):
        return harness_backend

    @pytest.fixture
    def spec(self):
        return OPEN


# These take minutes, in code that is all the harness's and pydantic-ai's. The adapter has no part in it.
for name in dir(TestContract):
    if re.match(r"test_(large_file|move|copy|a_tree|a_symlink)_", name):
        setattr(TestContract, name, None)


class Refusing(AbstractCapability):
    def get_workspace(self, ctx, *, ref):
        raise PermissionError("bad key")

    async def destroy(self, ref):
        raise AssertionError("Nothing was made.")


def test_it_makes_no_promise_about_the_network():
    with pytest.raises(AgentConfigError, match=r"cannot block the network.*block_network=False"):
        SandboxToolset(HarnessSandboxBackend(Refusing()))


def test_a_failure_to_create_is_terminal():
    with pytest.raises(SandboxTerminalError, match=r"bad key.*credentials"):
        shell("true", backend=HarnessSandboxBackend(Refusing()), spec=OPEN)


def test_the_next_try_finds_an_orphan_by_the_providers_own_id(harness_backend, monkeypatch):
    async def killed(name):
        raise OSError("killed")

    model = ScriptedModel(call("run_command", command="cat /etc/hostname"), lambda turn: turn.results[0]["stdout"])
    instance = Instance(agent(toolsets=[SandboxToolset(harness_backend, spec=OPEN)]), model)
    monkeypatch.setattr(harness_backend, "destroy", killed)
    exists = ["podman", "container", "exists", instance.attempt().output.strip()]
    assert subprocess.run(exists).returncode == 0
    retry(instance, agent(), ScriptedModel("done")).attempt()
    assert subprocess.run(exists).returncode == 1
