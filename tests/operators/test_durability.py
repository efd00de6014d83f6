"""`AirflowDurability`, on agents that a Python task runs by itself."""

import asyncio
import contextvars
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime

import pytest
from airflow.providers.agents import AirflowDurability, AskHumanToolset
from airflow.sdk.exceptions import AirflowFailException
from airflow.sdk.log import mask_secret
from pydantic import BaseModel, Field
from pydantic_ai import Agent, FunctionToolset, ModelRequest, ModelResponse, TextPart
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.toolsets import DynamicToolset

from airflow_provider_agents.journal.reader import JournalReader
from airflow_provider_agents.testing import ScriptedModel, call
from airflow_provider_agents.testing.task import MemoryStore
from tests.support.agents import Bank, last_result, sandbox
from tests.support.python_task import PythonTries

pytestmark = pytest.mark.airflow


def durable(model, *toolsets, **options):
    return Agent(model, toolsets=toolsets, capabilities=[AirflowDurability()], **options)


def payer(bank, **options):
    return durable(ScriptedModel(lambda turn: call("pay", to=turn.prompt), last_result), bank.tools(), **options)


def crashing(*steps):
    tries = PythonTries()
    tries.store.crash_at = list(steps)
    return tries


def test_outside_a_task_it_does_nothing():
    agent = payer(bank := Bank())
    assert ([agent.run_sync("x").output for _ in range(2)], bank.paid) == (["paid x"] * 2, ["x"] * 2)


@pytest.mark.parametrize("step", range(1, 10))
def test_each_run_of_each_agent_keeps_its_own_steps(step):
    first, second = payer(bank := Bank(), name="a"), payer(bank, name="b")
    tries = crashing(step)
    outputs = tries.finish(lambda: [it.run_sync("ö").output for it in (first, first, second)])
    assert (outputs, bank.paid, tries.ti.try_number) == (["paid ö"] * 3, ["ö"] * 3, 2)
    assert (len(first.model.requests), len(second.model.requests)) == (4, 2)


def at_once(agent, prompts):
    async def run():
        return await asyncio.gather(*map(agent.run, prompts))

    return asyncio.run(run())


def on_threads(agent, prompts):
    def run(prompt):
        return asyncio.run(agent.run(prompt))

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(contextvars.copy_context().run, run, prompt) for prompt in prompts]
    return [future.result() for future in futures]


@pytest.mark.parametrize("run", [at_once, on_threads])
def test_runs_at_the_same_time_replay_in_any_order(run):
    agent, tries, prompts = payer(bank := Bank()), PythonTries(), list("abcdefgh")
    for order in (prompts, prompts[::-1]):
        results = tries.attempt(lambda order=order: run(agent, order))
        assert [it.output for it in results] == [f"paid {it}" for it in order]
    assert (sorted(bank.paid), len(agent.model.requests)) == (prompts, 16)


def test_a_clear_after_success_runs_afresh():
    agent, tries = payer(bank := Bank()), PythonTries()
    tries.attempt(lambda: agent.run_sync("x"))
    tries.succeed()
    tries.ti.max_tries += 1
    tries.attempt(lambda: agent.run_sync("x"))
    assert bank.paid == ["x", "x"]


class Ticket(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    title: str


def test_a_finished_run_gives_the_same_output_and_calls_no_output_function_again():
    filed = []

    def file(title: str) -> Ticket:
        filed.append(title)
        return Ticket(title=title)

    agent, tries = durable(ScriptedModel({"title": "ö"}), output_type=file), PythonTries()
    first, second = (tries.attempt(lambda: agent.run_sync("x").output) for _ in range(2))
    assert (first, filed) == (second, ["ö"])


def test_a_conversation_replays():
    agent, tries = durable(ScriptedModel(lambda turn: f"{len(turn.messages)} messages")), PythonTries()

    def talk():
        return agent.run_sync("b", message_history=agent.run_sync("a").all_messages()).output

    assert (tries.attempt(talk), tries.attempt(talk), len(agent.model.requests)) == (*["3 messages"] * 2, 2)


def test_a_streamed_run_replays():
    agent, tries = durable(TestModel(), (bank := Bank()).tools()), PythonTries()

    async def stream():
        async with agent.run_stream("x") as result:
            return await result.get_output()

    assert ([tries.attempt(lambda: asyncio.run(stream())) for _ in range(2)], bank.paid) == (
        ['{"pay":"paid a"}'] * 2,
        ["a"],
    )


def test_an_agent_in_a_tool_is_part_of_that_step():
    inner = payer(bank := Bank())

    async def ask() -> str:
        return (await inner.run("x")).output

    outer = durable(ScriptedModel(call("ask"), last_result), FunctionToolset([ask]))
    assert (crashing(2).finish(lambda: outer.run_sync("Go.").output), bank.paid) == ("paid x", ["x"])


def test_a_run_whose_error_the_task_catches_does_not_disturb_the_next():
    broken, agent, tries = durable(ScriptedModel(ConnectionError())), payer(bank := Bank()), PythonTries()

    def work():
        with suppress(ConnectionError):
            broken.run_sync("x")
        return agent.run_sync("x").output

    assert (tries.attempt(work), tries.attempt(work), bank.paid) == ("paid x", "paid x", ["x"])


@pytest.mark.parametrize(
    ("toolset", "way_out"),
    [
        (sandbox, "checkpoint=True"),
        (lambda: lambda ctx: sandbox(), "checkpoint=True"),
        (lambda: DynamicToolset(lambda ctx: sandbox(), per_run_step=False), "checkpoint=True"),
        (lambda: Bank().tools(requires_approval=True).prefixed("big"), "AgentOperator as agent="),
        (AskHumanToolset, "AgentOperator as agent="),
    ],
)
def test_a_wait_and_a_plain_sandbox_are_refused_before_any_tool_runs(toolset, way_out):
    agent = durable(ScriptedModel(call("pay", to="x"), "done"), (bank := Bank()).tools(), toolset())
    with pytest.raises(AirflowFailException, match=way_out):
        PythonTries().attempt(lambda: agent.run_sync("x"))
    assert bank.paid == []


def test_a_sandbox_with_checkpoints_has_its_files_after_a_crash(monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW__AGENTS__CHECKPOINT_PATH", str(tmp_path))
    commands = (call("run_command", command=it) for it in ("echo ö >> f", "cat f"))
    agent = durable(ScriptedModel(*commands, lambda turn: turn.results[-1]["stdout"]), sandbox(checkpoint=True))
    assert crashing(2).finish(lambda: agent.run_sync("x").output) == "ö\n"


def regional(region, paid):
    def pay(to: str) -> str:
        paid.append(region)
        return region

    return FunctionToolset([pay])


MODELS = {name: FunctionModel(payer(Bank()).model.function, model_name=name) for name in ("eu", "us")}
WAYS_TO_DIFFER = {
    "toolsets": lambda name, paid: {"toolsets": [regional(name, paid)]},
    "their ids": lambda name, paid: {"toolsets": [FunctionToolset(regional(0, paid).tools.values(), id=name)]},
    "a page": lambda name, paid: {"toolsets": [regional(0, paid)], "deps": {"page_token": name}},
    "a second": lambda name, paid: {"toolsets": [regional(0, paid)], "deps": datetime(2026, 1, 1, 9, 0, len(name))},
    "the model": lambda name, paid: {"toolsets": [regional(0, paid)], "model": MODELS[name[:2]]},
}


@pytest.mark.parametrize("given", WAYS_TO_DIFFER.values(), ids=WAYS_TO_DIFFER)
def test_runs_with_one_prompt_are_told_apart_by_all_else_that_they_are_given(given, caplog):
    agent = Agent(payer(Bank()).model, capabilities=[AirflowDurability(models=MODELS)])
    tries, paid = PythonTries(), []

    def attempt(*names):
        return tries.attempt(lambda: {name: agent.run_sync("x", **given(name, paid)).output for name in names})

    first = attempt("eu") | attempt("usa")
    assert (len(paid), "was not replayed" in caplog.text) == (2, True)
    assert (attempt("usa", "eu"), len(paid)) == (first, 2)


def test_a_renewed_credential_and_a_capabilitys_own_toolset_make_no_other_run():
    class Fresh(AbstractCapability):
        def get_toolset(self):
            return regional(uuid.uuid4().hex, paid)

    tries, paid = PythonTries(), []
    for _ in range(2):
        agent = Agent(payer(Bank()).model, capabilities=[Fresh(), AirflowDurability()])
        tries.attempt(lambda agent=agent: agent.run_sync("x", deps={"access_token": uuid.uuid4().hex}))
    assert len(paid) == 1


def test_runs_that_differ_only_in_their_instructions_must_keep_their_order():
    agent, tries = payer(bank := Bank()), PythonTries()
    for _ in range(2):
        tries.attempt(lambda: [agent.run_sync("x", instructions=it) for it in "ab"])
    with pytest.raises(AirflowFailException, match="known by their order"):
        tries.attempt(lambda: [agent.run_sync("x", instructions=it) for it in "ba"])
    assert bank.paid == ["x", "x"]


class Declined(ConnectionError):
    def __init__(self, *, status):
        super().__init__(f"Größe {status}")
        self.status = status


def flaky_payer(paid, **options):
    """Its first payment by card fails."""
    failures = [Declined(status=503)]

    async def pay(to: str) -> str:
        await asyncio.sleep(0.01)
        if to == "card" and failures:
            raise failures.pop()
        paid.append(to)
        return to

    return Agent(payer(Bank()).model, tools=[pay], capabilities=[AirflowDurability(**options)])


def by_card_or_wire(agent):
    try:
        return agent.run_sync("card").output
    except Declined as error:
        return agent.run_sync("wire").output, error.status, str(error)


def by_card_or_wire_among_others(agent):
    async def pay():
        with suppress(Declined):
            return (await agent.run("card")).output
        return (await agent.run("wire")).output

    async def both():
        return (await asyncio.gather(pay(), agent.run("other")))[0]

    return asyncio.run(both())


@pytest.mark.parametrize("work", [by_card_or_wire, by_card_or_wire_among_others])
def test_an_error_that_the_task_acted_on_is_raised_again(work):
    agent, tries = flaky_payer(paid := []), PythonTries()
    first, *later = (tries.attempt(lambda: work(agent)) for _ in range(3))
    assert (later, [it for it in paid if it != "other"]) == ([first] * 2, ["wire"])


def test_independent_runs_may_ask_for_their_errors_to_be_retried():
    agent, tries = flaky_payer(paid := [], retry_caught_errors=True), PythonTries()
    assert [tries.attempt(lambda: by_card_or_wire(agent)) for _ in range(2)] == [("wire", 503, "Größe 503"), "card"]
    assert paid == ["wire", "card"]


def test_a_run_that_failed_in_a_pool_is_retried():
    agent, tries, prompts = flaky_payer(paid := []), PythonTries(), ["card", *"abcdefgh"]
    with pytest.raises(Declined):
        tries.attempt(lambda: on_threads(agent, prompts))
    tries.attempt(lambda: on_threads(agent, prompts))
    assert sorted(paid) == sorted(prompts)


def test_a_run_that_the_task_tries_again_itself_is_one_run():
    agent, tries = flaky_payer(paid := []), PythonTries()

    def work():
        with suppress(Declined):
            return agent.run_sync("card").output
        return agent.run_sync("card").output

    assert (tries.attempt(work), tries.attempt(work), paid) == ("card", "card", ["card"])


def test_an_error_is_raised_again_only_as_often_as_before():
    agent, tries = flaky_payer(paid := []), PythonTries()
    first, second = (tries.attempt(lambda: [by_card_or_wire(agent) for _ in range(2)]) for _ in range(2))
    assert (second, paid) == (first, ["wire", "card"])


def test_a_secret_that_a_run_is_given_reaches_neither_the_model_nor_the_journal():
    mask_secret(secret := "durable-ZZ9f8e7d6c5b4a")
    agent, tries = payer(Bank(), instructions=f"A {secret}", system_prompt=f"B {secret}"), PythonTries()
    history = [ModelRequest.user_text_prompt(f"C {secret}"), ModelResponse([TextPart("Yes.")])]
    result = tries.attempt(lambda: agent.run_sync(f"D {secret}", instructions=f"E {secret}", message_history=history))
    assert (result.output, secret in str(agent.model.requests), secret in str(tries.store.values)) == (
        "paid D ***",
        False,
        False,
    )


def test_a_change_of_deps_gets_a_warning(caplog):
    agent = durable(ScriptedModel(call("add"), "done"))
    agent.tool(name="add")(lambda ctx: ctx.deps.append(1))
    PythonTries().attempt(lambda: agent.run_sync("x", deps=[]))
    assert "changed its deps" in caplog.text


@pytest.mark.heavy
def test_the_bill_counts_each_request_of_every_thread():
    class Uneven(MemoryStore):
        def set(self, key, value):
            time.sleep(0.001)
            super().set(key, value)

    agent, tries = payer(Bank()), PythonTries(Uneven())
    tries.attempt(lambda: on_threads(agent, list(map(str, range(40)))))
    assert sum(it.usage.requests for it in JournalReader.open(tries.store, None).head.bill.charges) == 80
