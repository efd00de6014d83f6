import asyncio
from datetime import date

import pytest
from airflow.sdk.exceptions import AirflowFailException
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    BinaryContent,
    FunctionToolset,
    ModelRetry,
    RunContext,
    ToolReturn,
    UnexpectedModelBehavior,
    UsageLimitExceeded,
)
from pydantic_ai.capabilities import Toolset
from pydantic_ai.toolsets import AbstractToolset, CombinedToolset

from airflow_provider_agents.testing import ScriptedModel, call, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import Bank, agent, clear, entries, retry


class Leaf(AbstractToolset):
    """A toolset that pydantic-ai cannot look into."""

    id = None

    def __init__(self, inner):
        self._inner = lambda: inner

    async def get_tools(self, ctx):
        return await self._inner().get_tools(ctx)

    async def call_tool(self, name, tool_args, ctx, tool):
        return await self._inner().call_tool(name, tool_args, ctx, tool)


ATTACHMENTS = {
    "toolset": lambda bank: {"toolsets": [bank.tools()]},
    "wrapped": lambda bank: {"toolsets": [CombinedToolset([bank.tools().filtered(lambda *_: True)])]},
    "factory": lambda bank: {"toolsets": [lambda ctx: bank.tools()]},
    "custom": lambda bank: {"toolsets": [Leaf(bank.tools())]},
    "capability": lambda bank: {"capabilities": [Toolset(bank.tools())]},
    "capability factory": lambda bank: {"capabilities": [lambda ctx: Toolset(bank.tools())]},
    "agent_params tools": lambda bank: {"agent_params": {"tools": [bank.pay]}},
    "agent_params toolsets": lambda bank: {"agent_params": {"toolsets": [bank.tools()]}},
}


def two_payments():
    return ScriptedModel(call("pay", to="a"), call("pay", to="b"), lambda turn: ", ".join(turn.results))


def failed_at_the_end(task, *replies):
    """Return an instance whose first try got through `replies` and then lost its model."""
    instance = Instance(task, ScriptedModel(*replies, ConnectionError("down")))
    with pytest.raises(ConnectionError):
        instance.attempt()
    return instance


@pytest.mark.parametrize("attach", ATTACHMENTS.values(), ids=ATTACHMENTS)
def test_a_retry_repeats_no_step_however_the_tool_is_attached(attach):
    bank, model = Bank(), two_payments()
    run = run_task(agent(durable=True, **attach(bank)), model, crash_at=[2, 3])
    assert (run.output, run.tries, bank.paid, len(model.requests)) == ("paid a, paid b", 3, ["a", "b"], 3)


def test_without_durable_a_retry_starts_over_and_counts_both_tries():
    bank = Bank()
    run = run_task(agent(toolsets=[bank.tools()]), two_payments(), crash_at=2)
    assert bank.paid == ["a", "a", "b"]
    assert run.xcom["usage"]["requests"] == 4


def test_the_same_call_made_twice_runs_twice():
    bank = Bank()
    model = ScriptedModel([call("pay", to="a")] * 2, call("pay", to="a"), "done")
    run_task(agent(durable=True, toolsets=[bank.tools()]), model, crash_at=[2, 4])
    assert bank.paid in (["a"] * 3, ["a"] * 4)  # The twin of the first call may have been in flight.
    assert model.requests[-1].results == ["paid a"] * 3


@pytest.mark.heavy
def test_a_failing_call_lets_its_siblings_finish():
    done, faults = [], [ConnectionError("down")]

    async def slow():
        await asyncio.sleep(0.1)
        done.append("slow")

    async def flaky():
        if faults:
            raise faults.pop()

    model = ScriptedModel([call("slow"), call("flaky")], "done")
    instance = Instance(agent(durable=True, toolsets=[FunctionToolset([slow, flaky])]), model)
    with pytest.raises(ConnectionError):
        instance.attempt()
    assert done == ["slow"]
    retry(instance).attempt()
    assert done == ["slow"]


def test_clearing_continues_a_failed_task_and_restarts_one_that_succeeded():
    bank = Bank()
    instance = failed_at_the_end(agent(durable=True, toolsets=[bank.tools()]), call("pay", to="a"))
    instance.model = two_payments()
    clear(instance).attempt()
    assert bank.paid == ["a", "b"]
    assert clear(instance).attempt().xcom["usage"]["requests"] == 3
    assert bank.paid == ["a", "b", "a", "b"]
    assert len(entries(instance.store)) == 6


def test_deleting_the_head_starts_afresh():
    bank = Bank()
    instance = failed_at_the_end(agent(durable=True, toolsets=[bank.tools()]), call("pay", to="a"))
    del instance.store.values["agents/journal"]
    retry(instance, model=two_payments()).attempt()
    assert bank.paid == ["a", "a", "b"]


def other_tool():
    """Do something else."""


EDITS = {
    "prompt": {"prompt": "Stop."},
    "system prompt": {"system_prompt": "Be brief."},
    "settings": {"agent_params": {"model_settings": {"temperature": 0}}},
    "tools": {"agent_params": {"tools": [other_tool]}},
    "history": {"message_history": [{"kind": "response", "parts": [{"part_kind": "text", "content": "Hello"}]}]},
}


@pytest.mark.parametrize(("what", "edit"), EDITS.items(), ids=EDITS)
def test_an_edit_goes_live_and_the_warning_names_it(what, edit, log):
    bank = Bank()
    instance = failed_at_the_end(agent(durable=True, toolsets=[bank.tools()]), call("pay", to="a"))
    run = retry(instance, agent(durable=True, toolsets=[bank.tools()], **edit), ScriptedModel("fresh")).attempt()
    assert run.output == "fresh"
    assert f"The {what} changed since model reply 1 was recorded" in str(log)
    assert "may run again: pay." in str(log)
    assert run.xcom["usage"]["requests"] == 2


def test_an_edit_can_fail_the_task_and_undoing_it_continues():
    bank = Bank()
    task = agent(durable=True, toolsets=[bank.tools()], on_divergence="fail")
    instance = failed_at_the_end(task, call("pay", to="a"))
    edited = agent(durable=True, toolsets=[bank.tools()], on_divergence="fail", prompt="Other.")
    with pytest.raises(AirflowFailException, match="The prompt changed"):
        retry(instance, edited).attempt()
    retry(instance, task, two_payments()).attempt()
    assert bank.paid == ["a", "b"]


def test_a_retry_after_exhausted_tool_retries_asks_the_model_again():
    def lookup(key: str):
        if key == "bad":
            raise ModelRetry("No such key.")
        return 1

    bank = Bank()
    task = agent(durable=True, toolsets=[bank.tools(), FunctionToolset([lookup])])
    instance = Instance(task, ScriptedModel(call("pay", to="a"), *[call("lookup", key="bad")] * 5))
    with pytest.raises(UnexpectedModelBehavior):
        instance.attempt()
    run = retry(instance, model=ScriptedModel(None, call("lookup", key="good"), "done")).attempt()
    assert (run.output, bank.paid, run.xcom["usage"]["requests"]) == ("done", ["a"], 7)


def test_a_retry_after_invalid_output_asks_the_model_again():
    instance = Instance(agent(durable=True, output_type=int), ScriptedModel(*["many"] * 5))
    with pytest.raises(UnexpectedModelBehavior):
        instance.attempt()
    assert retry(instance, model=ScriptedModel(7)).attempt().output == 7


def test_limits_apply_to_the_total_of_all_tries():
    task = agent(toolsets=[Bank().tools()], usage_limits={"input_tokens_limit": 35})
    assert run_task(task, two_payments()).xcom["usage"]["input_tokens"] == 30
    with pytest.raises(UsageLimitExceeded):
        run_task(task, two_payments(), crash_at=1)


def test_a_replayed_request_counts_once():
    task = agent(durable=True, toolsets=[Bank().tools()], usage_limits={"request_limit": 3, "tool_calls_limit": 2})
    usage = run_task(task, two_payments(), crash_at=[1, 2, 3, 4, 5]).xcom["usage"]
    assert (usage["requests"], usage["tool_calls"], usage["input_tokens"], usage["output_tokens"]) == (3, 2, 30, 15)


def test_what_an_agent_inside_a_tool_spends_counts_once():
    async def ask(ctx: RunContext):
        return (await Agent(ScriptedModel("hi", input_tokens=100)).run("Hi", usage=ctx.usage)).output

    def task(limit):
        return agent(durable=True, toolsets=[FunctionToolset([ask])], usage_limits={"input_tokens_limit": limit})

    for crash_at in ((), 2):
        run = run_task(task(120), ScriptedModel(call("ask"), "done"), crash_at=crash_at)
        assert run.xcom["usage"]["input_tokens"] == 120
        with pytest.raises(UsageLimitExceeded):
            run_task(task(119), ScriptedModel(call("ask"), "done"), crash_at=crash_at)


class Row(BaseModel):
    day: date


BLOB = bytes(range(256)) * (8 * 2**12)
RESULTS = {
    "8 MB of bytes": (BLOB, BLOB),
    "numbers": ([2**70, 0.1, True, None], [2**70, 0.1, True, None]),
    "a dict like our own tags": ({"$": "bytes", "data": "AA=="}, {"$": "bytes", "data": "AA=="}),
    "NUL and emoji": ("a\0😀", "a\0😀"),
    "a model": (Row(day=date(2026, 1, 2)), {"day": "2026-01-02"}),
    "an image": (image := BinaryContent(b"\x89PNG\xff", media_type="image/png"), image),
    "ToolReturn": (ToolReturn("shown", metadata={"a": 1}), "shown"),
}


@pytest.mark.parametrize(("result", "seen"), RESULTS.values(), ids=RESULTS)
@pytest.mark.parametrize("crash_at", [(), 2], ids=["live", "replayed"])
def test_a_result_reaches_the_model_the_same_live_and_replayed(result, seen, crash_at):
    def fetch():
        return result

    model = ScriptedModel(call("fetch"), "done")
    run_task(agent(durable=True, toolsets=[FunctionToolset([fetch])]), model, crash_at=crash_at)
    (got,) = model.requests[-1].results
    assert got.data == seen.data if isinstance(seen, BinaryContent) else got == seen


def test_erasing_the_transcript_keeps_the_result_and_the_usage():
    bank = Bank()
    instance = Instance(agent(durable=True, keep_transcript=False, toolsets=[bank.tools()]), two_payments())
    usage = instance.attempt().xcom["usage"]
    assert [entry.kind for entry in entries(instance.store)] == ["result"]
    assert usage["requests"] == 3
