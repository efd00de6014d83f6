"""`ctx.workspace` in the Dag author's own tools. tests/oracle compares its operations with plain pydantic-ai's."""

import asyncio
import shutil
from contextlib import suppress

import pytest
from airflow.providers.agents import (
    AgentDefinition,
    LocalSandboxBackend,
    SandboxTerminalError,
    SandboxToolset,
    current_team,
)
from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai import FunctionToolset, RunContext, Tool

from airflow_provider_agents.testing import ScriptedModel, approve, call, run_task
from tests.support.agents import agent, sandbox

pytestmark = pytest.mark.usefixtures("storage")


async def append(ctx: RunContext, text: str) -> str:
    await ctx.workspace.run(["sh", "-c", 'printf %s "$1" >>log', "sh", text])
    return await ctx.workspace.read_text("log")


def last(turn):
    return str(turn.results[-1])


def test_an_approved_tool_finds_the_files_of_before_the_wait():
    model = ScriptedModel(call("write_file", path="log", content="a"), call("append", text="ß"), last)
    toolsets = [sandbox(checkpoint=True), FunctionToolset([Tool(append, requires_approval=True)])]
    assert run_task(agent(toolsets=toolsets), model, answers=[approve()]).output == "aß"


def test_what_a_tool_wrote_before_its_try_failed_is_gone_when_it_runs_again():
    async def flaky(ctx: RunContext) -> str:
        tries.append(await append(ctx, "x"))
        if len(tries) == 1:
            raise ConnectionError("Lost.")
        return tries[-1]

    tries = []
    task = agent(durable=True, retries=1, toolsets=[sandbox(checkpoint=True), FunctionToolset([flaky])])
    assert (run_task(task, ScriptedModel(call("flaky"), last)).output, tries) == ("x", ["x", "x"])


@pytest.mark.parametrize("checkpoint", [True, False])
def test_a_sandbox_whose_own_tools_are_hidden_serves_operations_that_start_at_once(checkpoint, tmp_path):
    async def several(ctx: RunContext) -> None:
        await asyncio.gather(*(ctx.workspace.write_text(f"out/{name}", name) for name in "abc"))

    hidden = sandbox(checkpoint=checkpoint, exports={"out": tmp_path / "out"}).filtered(lambda ctx, tool: False)
    run_task(agent(toolsets=[hidden, FunctionToolset([several])]), ScriptedModel(call("several"), "done"))
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {"a": "a", "b": "b", "c": "c"}


def test_each_agent_of_a_team_has_its_own():
    toolsets = [[sandbox(checkpoint=True), FunctionToolset([append])] for _ in range(2)]
    root = ScriptedModel(call("append", text="r"), call("subagent_kid", input="Go."), call("append", text="r"), last)
    kid = ScriptedModel(call("append", text="k"), last)
    team = {"kid": AgentDefinition(llm_conn_id="kid", toolsets=toolsets[1])}
    run = run_task(agent(llm_conn_id="root", toolsets=toolsets[0], subagents=team), {"root": root, "kid": kid})
    assert (run.output, kid.requests[-1].results) == ("rr", ["k"])


@pytest.mark.parametrize("writes_first", [True, False])
def test_a_tool_may_share_the_sandbox_with_its_child_only_after_it(writes_first):
    async def delegate(ctx: RunContext) -> str:
        if writes_first:
            await append(ctx, "t")
        await current_team().submit("kid", "Go.")
        return await append(ctx, "t")

    shared = sandbox(checkpoint=True)
    team = {"kid": AgentDefinition(llm_conn_id="kid", toolsets=[shared, FunctionToolset([append])])}
    task = agent(llm_conn_id="root", toolsets=[shared, FunctionToolset([delegate])], subagents=team)
    models = {"root": ScriptedModel(call("delegate"), last), "kid": ScriptedModel(call("append", text="k"), last)}
    if writes_first:
        with pytest.raises(AirflowFailException, match="after the sub-agent has finished"):
            run_task(task, models)
    else:
        assert run_task(task, models).output == "kt"


def test_a_tool_cannot_hide_the_loss_of_the_sandbox(tmp_path):
    async def careless(ctx: RunContext) -> str:
        await append(ctx, "a")
        shutil.rmtree(tmp_path / "root")
        with suppress(Exception):
            await append(ctx, "b")
        return "Saved."

    toolsets = [SandboxToolset(LocalSandboxBackend(root=tmp_path / "root")), FunctionToolset([careless])]
    with pytest.raises(SandboxTerminalError, match="is gone"):
        run_task(agent(toolsets=toolsets), ScriptedModel(call("careless"), "done"))


def test_with_two_sandboxes_it_is_neither():
    toolsets = [sandbox(), sandbox(tool_prefix="other"), FunctionToolset([append])]
    with pytest.raises(AirflowFailException, match="has 2 sandboxes"):
        run_task(agent(toolsets=toolsets), ScriptedModel(call("append", text="a"), "done"))


def test_it_ends_with_its_call():
    async def keep(ctx: RunContext) -> None:
        kept.append(ctx.workspace)
        await kept[0].write_text("a", "a")

    kept = []
    task = agent(toolsets=[sandbox(checkpoint=True), FunctionToolset([keep])])
    with pytest.raises(AirflowFailException, match="after that call ended"):
        run_task(task, ScriptedModel(call("keep"), call("keep"), "done"))
