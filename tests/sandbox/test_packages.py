import asyncio
import io
import platform
import shutil
import tarfile

import pytest
from airflow.providers.agents import (
    AgentConfigError,
    LocalSandboxBackend,
    ModalSandboxBackend,
    SandboxSpec,
    SandboxTerminalError,
    SandboxToolset,
    SbxSandboxBackend,
)

from airflow_provider_agents.sandbox import packages
from airflow_provider_agents.testing import ScriptedModel, call, run_task
from tests.support.agents import agent, sandbox
from tests.support.backends import shell

IMPORT = "python3 -c 'import sales_kit, helper; print(sales_kit.VERSION, helper.VERSION)'"


@pytest.fixture
def kit(wheels):
    wheels.add("Sales-Kit", "1.0", requires=["helper>=2"])
    wheels.add("Sales-Kit", "2.0")
    wheels.add("helper", "2.5")
    return SandboxSpec(packages=["sales_kit<2"])


@pytest.mark.slow
def test_packages_are_installed_once_and_can_be_neither_changed_nor_checkpointed(kit, wheels, storage, tmp_path):
    script = f"{IMPORT}; ls -A; ls /sys/class/net; cat /packages/helper/größe.txt; touch /packages/helper/more.py"
    first = shell(script, spec=kit)
    assert (first["stdout"], "Read-only" in first["stderr"]) == ("1.0 2.5\nGröße", True)
    shutil.rmtree(wheels.folder)
    model = ScriptedModel(*[call("run_command", command=f"{IMPORT} >>seen")] * 2, "done")
    toolset = sandbox(spec=kit, checkpoint=True, exports={".": tmp_path / "out"})
    assert run_task(agent(durable=True, toolsets=[toolset]), model, crash_at=3).tries == 2
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {"seen": "1.0 2.5\n" * 2}


def test_a_container_gets_them_with_its_network_blocked(kit, docker_backend):
    assert shell(f"{IMPORT}; ls /sys/class/net", spec=kit, backend=docker_backend)["stdout"] == "1.0 2.5\nlo\n"


@pytest.mark.slow
def test_a_package_with_no_wheel_is_terminal_and_none_of_its_code_runs(wheels, tmp_path):
    setup = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    with tarfile.open(wheels.folder / "built-1.0.tar.gz", "w:gz") as archive:
        (member := tarfile.TarInfo("built-1.0/setup.py")).size = len(setup)
        archive.addfile(member, io.BytesIO(setup))
    with pytest.raises(SandboxTerminalError, match=r"(?s)Could not install built.*No matching distribution.*a wheel"):
        shell("true", spec=SandboxSpec(packages=["built"]))
    assert not (tmp_path / "ran").exists()
    wheels.add("built")  # The failure was not kept.
    assert shell("python3 -c 'import built'", spec=SandboxSpec(packages=["built"]))["exit_code"] == 0


@pytest.mark.slow
def test_wheels_and_dependencies_are_those_for_the_sandboxs_python_not_the_workers(wheels, tmp_path):
    machine = platform.machine()
    for tag in ("cp39-cp39-manylinux2014", "cp39-cp39-manylinux_2_39", "cp311-cp311-manylinux2014"):
        wheels.add("compiled", requires=['backport; python_version < "3.10"'], tag=f"{tag}_{machine}")
    wheels.add("backport")
    old = packages.Interpreter("3.9.2", machine, "cpython", "glibc", "2.31")
    asyncio.run(packages.install(["compiled", 'absent; python_version > "3.9"'], old, folder := tmp_path / "target"))
    assert "cp39-cp39-manylinux2014" in (folder / "compiled/__init__.py").read_text()
    assert (folder / "backport").is_dir()


def test_sandboxes_that_start_at_once_share_one_installation(wheels):
    async def fill(partial):
        filled.append(partial)
        await asyncio.sleep(0.05)
        partial.mkdir()

    async def start():
        return await asyncio.gather(*(packages.cached(names, "python", fill) for names in (["a", "b"], ["b", "a"])))

    filled = []
    assert (len(set(asyncio.run(start()))), len(filled)) == (1, 1)


@pytest.mark.parametrize(
    "given", ["pandas", ["--index-url=http://127.0.0.1:9"], ["./kit"], ["kit @ file:///kit"], ["kit.tar.gz"], [""], [1]]
)
def test_anything_but_a_list_of_requirements_is_refused(given):
    with pytest.raises(AgentConfigError, match=r"SandboxSpec\.packages"):
        SandboxSpec(packages=given)


def test_a_backend_that_cannot_install_refuses_when_the_dag_is_parsed():
    class Older(LocalSandboxBackend):
        _installs_packages = False

        def check(self, spec):
            pass

    for backend in (ModalSandboxBackend(), SbxSandboxBackend(), Older()):
        with pytest.raises(AgentConfigError, match=r"cannot install SandboxSpec\.packages"):
            SandboxToolset(backend, spec=SandboxSpec(packages=["pandas"]))
