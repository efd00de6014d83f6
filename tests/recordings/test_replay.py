"""`replay`, on recordings that have been through their file."""

import asyncio
import json
import sys
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from airflow.providers.agents import (
    AgentDefinition,
    AskHumanToolset,
    HookToolset,
    InternalSubagent,
    MCPToolset,
    SQLToolset,
)
from airflow.sdk import ObjectStoragePath, get_current_context
from airflow.sdk.exceptions import AirflowFailException
from pydantic import BaseModel, Field
from pydantic_ai import FunctionToolset, ModelRetry, Tool

from airflow_provider_agents.recordings import recording as format_
from airflow_provider_agents.testing import (
    Recording,
    ScriptedModel,
    answer,
    approve,
    call,
    edit,
    reject,
    replay,
    request_changes,
    run_task,
)
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import Bank, agent, last_result, sandbox
from tests.support.airflow import ROOT

pytestmark = [pytest.mark.airflow, pytest.mark.usefixtures("storage")]


class Receipt(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    total: Decimal = Field(alias="Summe")
    at: datetime


RECEIPT = {"Summe": "0.10", "at": "2026-01-31T23:30:00+05:30"}


@pytest.fixture
def saved(tmp_path):
    def saved(run):
        run.recording.save(path := tmp_path / "new folder/run.json")
        return Recording.load(path)

    return saved


def paying(bank, **arguments):
    given = {"prompt": "Pay Zoë.\nThen say so.", "system_prompt": "Be brief.", "durable": True}
    return agent(**{"toolsets": [bank.tools(requires_approval=True)], **given, **arguments})


@pytest.fixture
def paid(saved):
    return saved(run_task(paying(Bank()), ScriptedModel(call("pay", to="Zoë"), last_result), answers=[approve()]))


def difference(task, recording, *args, **options):
    with pytest.raises(AssertionError) as caught:
        replay(task, recording, *args, **options)
    return str(caught.value)


def test_a_run_replays_with_no_model_tool_person_or_notice(paid):
    notices = []
    run = replay(paying(bank := Bank(), hitl_notifiers=[notices.append]), paid, crash=True)
    assert (run.output, bank.paid, notices, len(run.questions)) == ("paid Zoë", [], [], 1)


def test_an_edited_prompt_and_system_prompt_are_shown_as_diffs(paid):
    assert difference(paying(Bank(), prompt="Pay Zoë.\nSay nothing."), paid) == (
        "The prompt of model reply 1 changed:\n--- recorded\n+++ today\n@@ -1,2 +1,2 @@\n"
        " Pay Zoë.\n-Then say so.\n+Say nothing."
    )
    assert difference(paying(Bank(), system_prompt="Be kind."), paid).endswith("-Be brief.\n+Be kind.")


def test_an_edit_at_the_end_of_a_long_prompt_is_found(saved):
    long = "A sentence. " * 2000
    recording = saved(run_task(agent(prompt=f"{long}Yes."), ScriptedModel("ok")))
    assert difference(agent(prompt=f"{long}No."), recording).endswith("\n-Yes.\n+No.")
    huge = "A" * 300_000
    recording = saved(run_task(agent(prompt=f"{huge}B"), ScriptedModel("ok")))
    assert "only as a hash" in difference(agent(prompt=f"{huge}C"), recording)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (
            {"toolsets": [Bank().tools(requires_approval=True, description="Wire it.")]},
            '+    "description": "Wire it."',
        ),
        ({"toolsets": []}, '-  "pay": {'),
        ({"toolsets": [Bank().tools()]}, 'pay({"to": "Zoë"}) was recorded after an approval, and today needs none'),
        ({"output_type": int}, "The output type of model reply 1 changed"),
        ({"agent_params": {"model_settings": {"temperature": 0.5}}}, '+  "temperature": 0.5'),
        ({"enable_hitl_review": True}, "The task asks what no one was asked. Review output 1"),
    ],
)
def test_each_other_change_is_named(paid, change, said):
    assert said in difference(paying(Bank(), retries=2, **change), paid)


def test_a_changed_output_and_a_stricter_check_are_found(saved):
    def plain(text: str) -> str:
        return text

    def loud(text: str) -> str:
        return text.upper()

    def strict(text: str) -> str:
        raise ModelRetry("Too short.")

    recording = saved(run_task(agent(output_type=plain), ScriptedModel({"text": "größe"})))
    loud.__name__ = strict.__name__ = "plain"
    assert difference(agent(output_type=loud), recording).endswith("-größe\n+GRÖSSE")
    assert "asks for model reply 2, and the recording has no such request" in difference(
        agent(output_type=strict), recording
    )


@pytest.mark.heavy
def test_reviews_edits_and_answers_are_played_and_a_fresh_id_is_no_difference(saved):
    def task(**more):
        given = {"enable_hitl_review": True, "allow_modifications": True, "durable": True, **more}
        return agent(output_type=Receipt, toolsets=[AskHumanToolset()], **given)

    model = ScriptedModel(call("ask_human", question="Wie viel?"), RECEIPT, RECEIPT)
    answers = [answer("zehn"), request_changes("Again."), edit({"Summe": "19.990"})]
    recording = saved(run_task(task(), model, answers=answers))
    output = replay(task(), recording, crash=True).output
    assert (str(output.total), output.at) == ("19.990", datetime(2026, 1, 31, 18, tzinfo=UTC))
    assert "ended without asking for model reply 3" in difference(task(enable_hitl_review=False), recording)
    assert "no longer fits" in difference(task(allow_modifications=False), recording)


class Tagged(BaseModel):
    tags: set[str] = Field(alias="Tags")
    ranking: list[str]


def test_the_order_of_a_set_is_no_difference_and_that_of_a_list_is(saved):
    task = agent(output_type=Tagged)
    recording = saved(run_task(task, ScriptedModel({"Tags": list("abc"), "ranking": list("abc")})))
    recording.output["tags"].reverse()
    assert replay(task, recording).output.tags == set("abc")
    recording.output["ranking"].reverse()
    assert difference(task, recording).startswith("The output changed")


class Item(BaseModel):
    id: int


class Order(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    item: Item


def test_a_field_that_only_shares_its_name_with_a_fresh_id_is_compared(saved):
    recording = saved(run_task(task := agent(output_type=Order), ScriptedModel({"item": {"id": 1}})))
    assert replay(task, recording).output.item.id == 1
    recording.output["item"]["id"] = 2
    assert difference(task, recording).startswith("The output changed")


class Ranking(BaseModel):
    tags: list[str]
    among: Tagged


def test_a_list_that_only_shares_its_name_with_a_set_is_compared_in_order(saved):
    model = ScriptedModel({"tags": ["a", "b"], "among": {"Tags": ["a", "b"], "ranking": []}})
    recording = saved(run_task(task := agent(output_type=Ranking), model))
    next(iter(recording.output["among"].values())).reverse()
    assert replay(task, recording).output.tags == ["a", "b"]
    recording.output["tags"].reverse()
    assert difference(task, recording).startswith("The output changed")


def test_a_model_for_a_connection_that_no_agent_has_is_refused(paid):
    with pytest.raises(ValueError, match=r"No agent has the connection 'typo'.*agents_llm_default"):
        replay(paying(Bank()), paid, {"typo": ScriptedModel("ok")})


def test_a_review_that_was_dropped_is_a_difference(saved):
    recording = saved(run_task(agent(enable_hitl_review=True), ScriptedModel("ok"), answers=[approve()]))
    assert "today no one is asked" in difference(agent(), recording)


def test_a_rejected_run_fails_again_as_it_did(saved):
    instance = Instance(agent(enable_hitl_review=True), ScriptedModel("rude"))
    with pytest.raises(AirflowFailException):
        instance.finish([reject("Rude.")])
    with pytest.raises(AirflowFailException, match=r"Rejected by .*Rude"):
        replay(agent(enable_hitl_review=True), saved(instance.run))


def test_a_new_model_meets_the_recorded_results_and_approvals(paid):
    model = ScriptedModel(call("pay", to="Zoë"), lambda turn: f"{turn.prompt} {turn.results}")
    run = replay(paying(bank := Bank(), prompt="New.", enable_hitl_review=True), paid, model, crash=True)
    assert (run.output, bank.paid, len(model.requests)) == ("New. ['paid Zoë']", [], 2)


@pytest.mark.parametrize("calls", [[call("pay", to="Mallory")], [call("pay", to="Zoë")] * 2])
@pytest.mark.parametrize("needs_approval", [True, False])
def test_a_call_that_was_never_recorded_does_not_run(saved, calls, needs_approval):
    def task(bank):
        return agent(toolsets=[bank.tools(requires_approval=needs_approval)], retries=1)

    recording = saved(run_task(task(Bank()), ScriptedModel(call("pay", to="Zoë"), "ok"), answers=[approve()]))
    said = difference(task(bank := Bank()), recording, ScriptedModel(*calls, "ok"))
    assert ("pay" in said, "Mallory" in said or "Zoë" in said, bank.paid) == (True, True, [])


def test_a_tool_that_is_no_step_does_not_run_either(saved):
    bank = Bank()
    task = agent(toolsets=[FunctionToolset([Tool(bank.pay, durable=False)])])
    recording = saved(run_task(task, ScriptedModel(call("pay", to="a"), "ok")))
    assert ("durable=False" in difference(task, recording), bank.paid) == (True, ["a"])


def test_crashing_finds_a_result_that_depends_on_the_try(saved):
    def tagged(text: str) -> str:
        return f"{text} on try {get_current_context()['ti'].try_number}"

    task = agent(durable=True, output_type=tagged)
    recording = saved(run_task(task, ScriptedModel({"text": "ok"})))
    assert replay(task, recording).output == "ok on try 1"
    assert difference(task, recording, crash=True).startswith("After a crash at step 1: The output changed")


@pytest.mark.parametrize("checkpoint", [True, False])
def test_no_sandbox_is_made_and_nothing_is_exported(saved, tmp_path, monkeypatch, checkpoint):
    task = agent(toolsets=[sandbox(checkpoint=checkpoint, exports={"a": tmp_path / "a"})])
    model = ScriptedModel("too early", call("run_command", command="echo é >a; cat a"), last_result)
    recording = saved(first := run_task(task, model))
    (tmp_path / "a").unlink()
    monkeypatch.setenv("PATH", "")
    run = replay(task, recording)
    assert (run.output, run.xcom["exports"], (tmp_path / "a").exists()) == (first.output, first.xcom["exports"], False)


@pytest.mark.slow
def test_no_connection_or_file_is_needed(saved, new_db, tmp_path, monkeypatch):
    new_db("sqlite")("CREATE TABLE t (n INTEGER)", "INSERT INTO t VALUES (7)")
    server = {"command": sys.executable, "args": [str(ROOT / "tests/support/mcp_server.py")]}
    monkeypatch.setenv("AIRFLOW_CONN_MCP", json.dumps({"conn_type": "mcp", "extra": server}))
    (letter := tmp_path / "letter.txt").write_text("Hello.")
    toolsets = [SQLToolset("db", ["t"]), HookToolset("db", ["get_first"]), lambda ctx: MCPToolset("mcp").prefixed("m")]
    task = agent(prompt=["Read.", ObjectStoragePath(f"file://{letter}")], toolsets=toolsets)
    calls = [call("query", sql="SELECT n FROM t"), call("get_first", sql="SELECT n + 1 FROM t")]
    recording = saved(first := run_task(task, ScriptedModel(calls, lambda turn: str([turn.results, len(turn.tools)]))))
    letter.unlink()
    for name in ("DB", "MCP"):
        monkeypatch.delenv(f"AIRFLOW_CONN_{name}")
    assert (replay(task, recording).output, "[[7]]" in first.output) == (first.output, True)


@pytest.mark.heavy
def test_children_are_played_or_asked_by_their_connection(saved):
    def task(bank, prompt="Pay."):
        kid = AgentDefinition(llm_conn_id="kid", system_prompt=prompt, toolsets=[bank.tools(requires_approval=True)])
        slow = InternalSubagent(AgentDefinition(llm_conn_id="slow"), timeout=0.05)
        return agent(llm_conn_id="root", subagents={"kid": kid, "slow": slow}, durable=True)

    async def hang(turn):
        await asyncio.sleep(60)

    def root(words):
        return ScriptedModel(call("subagent_kid", input=words), lambda turn: turn.results[0]["result"])

    kid = ScriptedModel(call("pay", to="a"), last_result)
    both = ScriptedModel([call("subagent_kid", input="Go."), call("subagent_slow", input="Go.")], last_result)
    models = {"root": both, "kid": kid, "slow": ScriptedModel(hang)}
    recording = saved(run_task(task(Bank()), models, answers=[approve()]))
    assert "did not finish" in replay(task(bank := Bank()), recording, crash=True).output
    assert difference(task(bank, "Wait."), recording).startswith("The system prompt of model reply 1 in kid changed")
    assert replay(task(bank), recording, root("Go.")).output == "paid a"
    assert replay(task(bank), recording, {"root": root("In other words."), "kid": kid}).output == "paid a"
    assert bank.paid == []


def test_a_secret_is_in_no_recording(secret, tmp_path):
    def leak() -> str:
        return secret

    tool = Tool(leak, description=f"Uses {secret}.")
    settings = {"model_settings": {"extra_headers": {"X-Key": "short"}, "extra_body": {"key": secret}}}
    task = agent(
        prompt=f"{secret} " * 200, system_prompt=secret, toolsets=[FunctionToolset([tool])], agent_params=settings
    )
    run_task(task, ScriptedModel(call("leak"), "ok")).recording.save(path := tmp_path / "run.json")
    assert (secret in path.read_text(), "short" in path.read_text(), "Uses ***." in path.read_text()) == (
        False,
        False,
        True,
    )


def test_a_run_whose_steps_were_erased_says_so():
    run = run_task(agent(keep_transcript=False), ScriptedModel("ok"))
    with pytest.raises(ValueError, match="keep_transcript=False"):
        run.recording  # noqa: B018


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text[:-30], "not JSON"),
        (lambda text: "", "not JSON"),
        (lambda text: "[" * 10**6, "not JSON"),
        (lambda text: "[]", "is no recording"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2.*Upgrade"),
        (lambda text: text.replace('"parts"', '"pieces"'), "model reply 1 is not whole"),
        (lambda text: text.replace('"decisions"', '"decision"'), "decision: Extra inputs"),
    ],
)
def test_a_damaged_or_newer_file_gets_a_clear_error(paid, tmp_path, damage, said):
    paid.save(path := tmp_path / "run.json")
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=said):
        Recording.load(path)


def test_a_file_may_be_saved_by_another_editor_and_may_not_be_huge(paid, tmp_path, monkeypatch):
    paid.save(path := tmp_path / "run.json")
    text = path.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        assert Recording.load(path) == paid
    monkeypatch.setattr(format_, "MOST_BYTES", 100)
    with pytest.raises(ValueError, match="too large"):
        Recording.load(path)


def test_a_class_that_a_file_names_is_neither_imported_nor_built(paid, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    value = {"__classname__": "planted.Thing", "__version__": 1, "__data__": {}}
    paid.inputs = format_.Inputs(upstream=[format_.XCom(task_id="load", value=value)])
    paid.save(tmp_path / "run.json")
    with pytest.raises(ImportError, match="allow list"):
        replay(paying(Bank(), prompt="{{ ti.xcom_pull('load') }}"), Recording.load(tmp_path / "run.json"))
    assert "planted" not in sys.modules
