import asyncio
import os
import shutil

import pytest
from airflow.providers.agents import (
    AgentConfigError,
    AgentDefinition,
    Checkpoint,
    InternalSubagent,
    LocalSandboxBackend,
    SandboxSpec,
    SandboxTerminalError,
    SandboxToolset,
)
from airflow.sdk.exceptions import AirflowFailException, TaskAwaitingInput
from airflow.sdk.io import attach
from fsspec.implementations.memory import MemoryFileSystem
from pydantic_ai import FunctionToolset
from pydantic_ai.toolsets import CombinedToolset

from airflow_provider_agents.testing import ScriptedModel, approve, call, request_changes, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import Bank, agent, killed_after, last_result, retry
from tests.support.trees import AWKWARD, TREE


def box(backend=None, **options):
    return SandboxToolset(backend or LocalSandboxBackend(), **{"checkpoint": True, **options})


def sh(command, **arguments):
    return call("run_command", command=command, **arguments)


def stdout(turn):
    return turn.results[-1]["stdout"] or "nothing"


def durable(*toolsets, **arguments):
    return agent(durable=True, toolsets=list(toolsets), **arguments)


@pytest.fixture(params=["local", "docker", "sbx", "harness", "modal"])
def anywhere(request):
    """Return a function that makes a checkpointed toolset on each backend."""
    backend = None if request.param == "local" else request.getfixturevalue(f"{request.param}_backend")
    return lambda **options: box(backend, spec=SandboxSpec(block_network=request.param != "harness"), **options)


def test_a_file_outlives_the_worker_and_the_sandbox(anywhere):
    steps = call("write_file", path="a.txt", content="42"), call("read_file", path="a.txt")
    run = run_task(durable(anywhere()), model := ScriptedModel(*steps, last_result), crash_at=2)
    assert (run.output, run.tries, len(model.requests)) == ("42", 2, 3)


@pytest.mark.parametrize("place", ["prefixed", "combined", "child"])
def test_so_it_does_wherever_the_toolset_is(place):
    prefix = "py_" if place == "prefixed" else ""
    steps = call(f"{prefix}write_file", path="a.txt", content="42"), call(f"{prefix}read_file", path="a.txt")
    worker = ScriptedModel(*steps, lambda turn: turn.results[-1])
    if place == "child":
        parent = ScriptedModel(call("subagent_kid", input="Go."), lambda turn: turn.results[0]["result"])
        task = durable(llm_conn_id="root", subagents={"kid": AgentDefinition(llm_conn_id="kid", toolsets=[box()])})
        run = run_task(task, {"root": parent, "kid": worker}, crash_at=3)
    else:
        wrap = {"prefixed": lambda t: t.prefixed("py"), "combined": lambda t: CombinedToolset([FunctionToolset(), t])}
        run = run_task(durable(wrap[place](box())), worker, crash_at=2)
    assert (run.output, run.tries, len(worker.requests)) == ("42", 2, 3)


def test_everything_is_restored_exactly(anywhere):
    sneaky = "touch -r same ref; printf B >same; touch -r ref same; rm ref gone"
    model = ScriptedModel(sh(AWKWARD), sh(f"{sneaky}; {TREE}"), sh(TREE), "done")
    run_task(durable(anywhere()), model, crash_at=4)
    made, before, after = model.requests[-1].results
    assert (made["exit_code"], made["stderr"]) == (0, "")
    assert after == before
    assert all(text in after["stdout"] for text in ("1234567890.1234567890", "dangling", "empty", "locked/file"))


def test_a_run_begun_on_the_local_backend_finishes_in_a_container(docker_backend):
    model = ScriptedModel(sh(f"{AWKWARD}\n{TREE}"), sh(TREE), sh("ls /run/.containerenv"), stdout)
    run = retry(killed_after(2, durable(box()), model), durable(box(docker_backend), on_divergence="fail")).attempt()
    here, there, _ = model.requests[-1].results
    assert (run.output, there) == ("/run/.containerenv\n", here)


@pytest.mark.slow
def test_failed_and_timed_out_commands_are_saved_too():
    model = ScriptedModel(sh("touch a; false"), sh("touch b; sleep 60", timeout_seconds=5), sh("ls"), stdout)
    assert run_task(durable(box()), model, crash_at=[2, 4]).output == "a\nb\n"


def test_a_full_replay_makes_no_sandbox_and_still_exports(tmp_path):
    model = ScriptedModel(sh("mkdir -p out/empty; echo hi >out/a"), "done")
    instance = killed_after(3, durable(box(exports={"out": tmp_path / "out"})), model)
    nowhere = LocalSandboxBackend(mounts=["/no/such/folder"])
    retry(instance, durable(box(nowhere, exports={"out": tmp_path / "out"}))).attempt()
    assert (sorted(os.listdir(tmp_path / "out")), (tmp_path / "out/a").read_text()) == (["a", "empty"], "hi\n")


def test_a_correction_about_a_missing_export_is_replayed_as_it_was(tmp_path):
    model = ScriptedModel("early", sh("touch report"), "late")
    assert run_task(durable(box(exports={"report": tmp_path / "report"})), model, crash_at=3).output == "late"


def test_a_source_that_changes_later_does_not_change_a_resumed_run(tmp_path):
    (source := tmp_path / "in").write_text("old")
    model = ScriptedModel(call("list_directory"), sh("cat in"), stdout)
    instance = killed_after(2, durable(box(inputs={"in": source})), model)
    source.write_text("new")
    assert instance.attempt().output == "old"


def test_what_is_excluded_is_not_kept_and_the_model_is_told(anywhere):
    toolset = anywhere(checkpoint=Checkpoint(exclude=["*.pyc", "cache/big/"]))
    made = sh("mkdir -p cache/big; touch a.py cache/a.pyc cache/big/b cache/small")
    model = ScriptedModel(made, sh("find . -type f | sort"), stdout)
    assert run_task(durable(toolset), model, crash_at=2).output == "./a.py\n./cache/small\n"
    assert "Not kept either: *.pyc" in model.requests[0].tools[0].description


@pytest.mark.parametrize("direct", [True, False], ids=["folder", "commands"])
@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("touch $(seq 200)", "more than 100 files"),
        ("truncate -s 1T big", "more than 1000 bytes"),
        ("mkdir -p $(for n in $(seq 19); do printf %0200d/ 0; done)", "more than 3500 bytes"),
    ],
)
def test_a_call_that_goes_past_a_limit_is_undone_and_the_model_is_told(command, limit, direct):
    locked = "" if direct else "; chmod 0 kept"  # Which only a command in the sandbox may open up.
    model = ScriptedModel(sh(f"touch kept{locked}"), sh(command), sh("ls"), stdout)
    run = run_task(durable(box(checkpoint=Checkpoint(max_files=100, max_bytes=1000))), model)
    assert (run.output, limit in model.requests[-1].results[1]) == ("kept\n", True)


@pytest.mark.parametrize(("damage", "cause"), [(os.unlink, "is missing"), (lambda p: p.write_text("x"), "is corrupt")])
@pytest.mark.parametrize("largest", [True, False], ids=["pack", "manifest"])
def test_a_damaged_object_is_terminal_and_named(storage, damage, cause, largest):
    instance = killed_after(2, durable(box()), ScriptedModel(sh("seq 1000 >a"), sh("ls"), stdout))
    objects = sorted(storage.glob("*/*/" + "?" * 64), key=os.path.getsize)
    damage(victim := objects[-1 if largest else 0])
    with pytest.raises(SandboxTerminalError, match=f"{victim.name}.*{cause}"):
        instance.attempt()


def test_storage_grows_by_the_change_and_is_removed_on_success(storage):
    def size(turn):
        sizes.append(sum(path.stat().st_size for path in storage.rglob("*") if path.is_file()))

    sizes, many = [], "for n in $(seq 2000); do echo $n >$n; done; head -c 3000000 /dev/urandom >big"
    model = ScriptedModel(sh(many), lambda t: size(t) or sh("echo x >>7; cp big copy"), lambda t: size(t) or "done")
    run_task(durable(box()), model)
    assert (sizes[0] > 3_000_000, 0 < sizes[1] - sizes[0] < 1000, os.listdir(storage)) == (True, True, [])


def test_checkpoints_work_on_object_storage(monkeypatch):
    attach("memory", fs=MemoryFileSystem())
    monkeypatch.setenv("AIRFLOW__AGENTS__CHECKPOINT_PATH", "memory://bucket/saved")
    model = ScriptedModel(
        sh("echo 42 >a"), sh("cat a"), lambda t: f"{stdout(t)}{len(MemoryFileSystem().find('bucket/saved'))}"
    )
    assert run_task(durable(box()), model, crash_at=2).output == "42\n4"
    assert MemoryFileSystem().find("bucket/saved") == []


def test_a_link_is_saved_as_a_link_and_never_followed(tmp_path, storage):
    (tmp_path / "canary").write_text("tweet-tweet")
    killed_after(2, durable(box()), ScriptedModel(sh(f"ln -s {tmp_path}/canary a; ln -s {tmp_path} b")))
    assert not any(b"tweet" in path.read_bytes() for path in storage.rglob("*") if path.is_file())
    assert len(list(storage.glob("*/*/" + "?" * 64))) == 2  # Two manifests, and no content.


def test_after_divergence_the_workspace_goes_back_to_that_step():
    def task(late):
        return durable(box(), agent_params={"instructions": lambda ctx: late if ctx.run_step > 1 else "Go."})

    instance = killed_after(4, task("Old."), ScriptedModel(sh("touch one"), sh("touch two")))
    assert retry(instance, task("New."), ScriptedModel(None, sh("ls"), stdout)).attempt().output == "one\n"


def team(first="Old.", timeout=None, **arguments):
    def child(conn, prompt):
        return AgentDefinition(llm_conn_id=conn, system_prompt=prompt, toolsets=["box"])

    children = {"a": InternalSubagent(child("a", first), timeout=timeout), "b": child("b", "B.")}
    return durable("box", llm_conn_id="root", resources={"box": box()}, subagents=children, **arguments)


def appends(delay, times=1):
    async def step(turn):
        await asyncio.sleep(delay)
        return sh(f"printf {turn.instructions} >>log; cat log")

    return ScriptedModel(*[step] * times, stdout)


BOTH = [call("subagent_a", input="Go."), call("subagent_b", input="Go.")]


@pytest.mark.parametrize("crash_at", range(2, 12))
@pytest.mark.slow
def test_children_that_share_a_workspace_keep_their_order_when_the_delays_swap(crash_at):
    parent = ScriptedModel(BOTH, sh("cat log"), stdout)
    instance = killed_after(crash_at, team("A."), {"root": parent, "a": appends(0, 2), "b": appends(0.05, 2)})
    log = retry(instance, model={"root": parent, "a": appends(0.05, 2), "b": appends(0, 2)}).attempt().output
    assert sorted(log.split(".")) == ["", "A", "A", "B", "B"]
    for name, result in zip("AB", parent.requests[-1].results, strict=False):
        assert result["result"] == log[: log.rindex(name) + 2]


@pytest.mark.slow
def test_a_sibling_that_built_on_an_edited_childs_files_runs_again():
    parent = ScriptedModel(BOTH, sh("cat log"), stdout)
    instance = killed_after(10, team(), {"root": parent, "a": appends(0), "b": appends(0.5)})
    log = retry(instance, team("New.")).attempt().output
    assert sorted(log.split(".")) == ["", "B", "New"]
    assert all(log.startswith(result["result"]) for result in parent.requests[-1].results[:2])


@pytest.mark.slow
def test_the_files_of_a_command_that_a_childs_timeout_cut_off_are_undone():
    parent = ScriptedModel(sh("touch kept"), BOTH[0], sh("ls"), stdout)
    models = {"root": parent, "a": ScriptedModel(sh("touch half; sleep 60")), "b": ScriptedModel()}
    assert run_task(team(timeout=1), models).output == "kept\n"


def test_a_reviewer_sees_the_files_and_only_approved_ones_are_exported(tmp_path):
    (source := tmp_path / "in").mkdir()
    (source / "notes").write_text("one\ntwo\n")
    (source / "old").write_text("")
    backend = LocalSandboxBackend(root=tmp_path / "sandboxes")
    toolset = box(backend, inputs={"in": source}, exports={"in/notes": tmp_path / "out"})
    edit = sh("sed -i s/two/2/ in/notes; rm in/old; head -c 9 /dev/zero >blob")
    model = ScriptedModel(edit, "same", sh("echo three >>in/notes"), "same")

    def reviewer(answer):
        return lambda _: waiting.append((os.listdir(backend.root), (tmp_path / "out").exists())) or answer

    waiting = []
    answers = [reviewer(request_changes("More.")), reviewer(approve())]
    first, second = run_task(agent(enable_hitl_review=True, toolsets=[toolset]), model, answers=answers).questions
    listed = "added: blob (9 bytes, not shown)\nchanged: in/notes\ndeleted: in/old\n"
    assert (listed in first.text, first.text.endswith(" one\n-two\n+2"), "+three" in second.text) == (True,) * 3
    assert (waiting, (tmp_path / "out").read_text()) == ([([], False)] * 2, "one\n2\nthree\n")


def test_an_approval_does_not_carry_over_to_other_files():
    def models(*steps):
        return {
            "root": ScriptedModel(sh("true"), BOTH[0], "done"),
            "a": ScriptedModel(*steps, "ok"),
            "b": ScriptedModel(),
        }

    instance = Instance(team(enable_hitl_review=True), models())
    with pytest.raises(TaskAwaitingInput):
        instance.attempt()
    instance.answer(approve())
    instance.task, instance.model = team("New.", enable_hitl_review=True), models(sh("touch extra"))
    with pytest.raises(TaskAwaitingInput):
        instance.attempt(resumed=True)
    first, second = instance.run.questions
    assert (second.content, second.code != first.code, "added: extra" in second.text) == ("done", True, True)


def test_files_wait_for_a_tools_approval():
    model = ScriptedModel(sh("echo 42 >a"), call("pay", to="a"), sh("cat a"), stdout)
    run = run_task(agent(toolsets=[box(), Bank().tools(requires_approval=True)]), model, answers=[approve()])
    assert (run.output, "+42" in run.questions[0].text) == ("42\n", True)


def test_a_sandbox_that_dies_fails_the_try_and_the_next_restores_it(tmp_path):
    def after_its_death(turn):
        shutil.rmtree(tmp_path / "root")
        return sh("cat a")

    model = ScriptedModel(sh("echo 42 >a"), after_its_death, stdout)
    run = run_task(durable(box(LocalSandboxBackend(root=tmp_path / "root")), retries=1), model)
    assert (run.output, run.tries) == ("42\n", 2)


def test_what_cannot_be_resumed_is_refused(tmp_path):
    with pytest.raises(AirflowFailException, match="where the task cannot see it"):
        run_task(durable(lambda ctx: box()), ScriptedModel("done"))
    with pytest.raises(AgentConfigError, match="which excludes 'out/a'"):
        box(checkpoint=Checkpoint(exclude=["out"]), exports={"out/a": tmp_path})
    with pytest.raises(AgentConfigError, match="list of patterns"):
        Checkpoint(exclude="*.pyc")
