"""Forecasts, budgets, rates and shards. A reply of the local server is 1,000 tokens in and 100 out."""

import itertools
import json

import pytest
from airflow.providers.agents import AgentConfigError
from airflow.sdk.exceptions import AirflowFailException
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    FunctionToolset,
    ModelHTTPError,
    UsageLimitExceeded,
)

from airflow_provider_agents.hooks.llm import AgentsLLMHook
from airflow_provider_agents.testing import ScriptedModel, run_task
from tests.selection import skip_if_quick
from tests.support import llm
from tests.support.tables import labelling, notes

EACH = (1000 * 0.15 + 100 * 0.6) / 10**6
"""OpenAI's price of such a reply from gpt-4o-mini."""


@pytest.fixture
def lite(new_db, storage):
    return notes(new_db("sqlite"), [str(n % 20) for n in range(40)])


@pytest.fixture
def server(request, monkeypatch):
    skip_if_quick(request)
    with llm.serving() as server:
        for name, host, model in (
            ("LLM", "/v1", "openai-chat:gpt-4o-mini"),
            ("CLAUDE", "", "anthropic:claude-haiku-4-5"),
        ):
            settings = {
                "host": server.url + host,
                "password": "not-a-real-key-0001",
                "extra": {"model": model, "timeout": 60},
            }
            monkeypatch.setenv(f"AIRFLOW_CONN_{name}", json.dumps({"conn_type": "agents_llm", **settings}))
        yield server


def task(**arguments):
    return labelling(**{"llm_conn_id": "llm", **arguments})


def prompts(server):
    return [request["body"]["messages"][-1]["content"] for request in server.requests]


def test_a_sample_writes_nothing_and_forecasts_the_real_bill(server, lite, storage, log):
    notes(lite, map(str, range(40)))
    forecast = run_task(task(sample=4, reuse=True)).output["forecast"]
    asked = prompts(server)
    assert (len(set(asked)), f"Row id={asked[0]}: hello" in log) == (4, True)
    assert (lite("SELECT name FROM sqlite_master"), storage.exists()) == ([("notes",)], False)
    usage = run_task(task()).xcom["usage"]
    assert (forecast["rows"], forecast["cost"], forecast["tokens"]) == (40, pytest.approx(usage["cost"]), 44_000)


def test_a_forecast_counts_what_failing_rows_cost(lite):
    def reply(turn):
        return "no number" if int(turn.prompt) % 2 else 1

    labels = labelling(sample=40, output_type=int, on_row_error="record", max_error_rate=1)
    forecast = run_task(labels, model := ScriptedModel(*[reply] * 5)).output["forecast"]
    assert (forecast["requests"], forecast["tokens"]) == (len(model.requests), 15 * len(model.requests))
    assert len(model.requests) > 40


def test_a_forecast_allows_for_reuse_rates_and_batches(server, lite):
    def forecast(**arguments):
        return run_task(task(sample=3, **arguments)).output["forecast"]

    assert forecast(reuse=True)["cost"] == pytest.approx(20 * EACH)
    run_task(task(reuse=True, sql="SELECT * FROM notes WHERE id < 15"))
    assert forecast(reuse=True)["cost"] == pytest.approx(5 * EACH)
    assert forecast(tokens_per_minute=440_000)["seconds"] >= 6
    scripted = run_task(labelling(sample=100, batch=True), model := ScriptedModel("a"))
    assert (len(model.requests), scripted.deferrals) == (40, 0)
    assert (scripted.output["forecast"]["cost"], scripted.output["forecast"]["seconds"]) == (None, 86_400)


@pytest.mark.parametrize(
    ("limits", "most"), [({"cost_limit": 0.001}, 4), ({"total_tokens_limit": 12_000}, 10), ({"request_limit": 7}, 7)]
)
@pytest.mark.parametrize("toolsets", [[], [FunctionToolset([lambda: 1])]])
def test_a_budget_is_not_overshot_and_all_that_was_paid_for_is_written(server, lite, limits, most, toolsets):
    with pytest.raises(AirflowFailException, match="would exceed") as raised:
        run_task(task(usage_limits=limits, concurrency=32, toolsets=toolsets, retries=1))
    assert isinstance(raised.value, UsageLimitExceeded)
    assert (len(server.requests), lite("SELECT count(result) FROM labels")) == (most, [(most,)])


def test_a_limit_on_all_tokens_counts_those_that_come_out(lite):
    model = ScriptedModel("ok", input_tokens=10, output_tokens=1000)
    with pytest.raises(UsageLimitExceeded, match="would exceed the total_tokens_limit"):
        run_task(labelling(usage_limits={"total_tokens_limit": 3500}), model)
    assert lite("SELECT count(result) FROM labels") == [(3,)]


def test_a_cost_limit_on_a_model_with_no_price_is_refused(server, lite):
    with pytest.raises(AirflowFailException, match=r"no price is known for the model openai.*:home-made"):
        run_task(task(usage_limits={"cost_limit": 1}, model_id="openai-chat:home-made"))
    assert server.requests == []


@pytest.mark.parametrize(
    "rate",
    [{"requests_per_minute": 600}, {"tokens_per_minute": 660_000}, {"requests_per_minute": 1200, "shard": (0, 2)}],
)
def test_requests_are_no_faster_than_the_rate(server, lite, rate):
    notes(lite, map(str, range(16 if "shard" in rate else 8)))
    run_task(task(concurrency=1 if "tokens_per_minute" in rate else 8, **rate))
    times = [request["at"] for request in server.requests][1:]  # The first has a connection to make.
    assert times[-1] - times[0] > 0.07 * (len(times) - 1) > 0


@pytest.mark.heavy
def test_rate_limits_slow_the_task_and_fail_it_only_when_they_never_end(server, lite, monkeypatch):
    refusal = 429, {}, {"error": {"message": "slow down"}}
    server.refusals = [refusal] * 8
    assert (run_task(task(concurrency=1)).tries, len(server.requests)) == (1, 48)
    monkeypatch.setattr("airflow_provider_agents.models.pace.PATIENCE", 0.2)
    server.refusals = [refusal] * 10_000
    with pytest.raises(ModelHTTPError, match="429"):
        run_task(task(on_row_error="record", output_table="other"))


def test_a_row_without_tools_writes_only_its_instructions_to_the_prompt_cache(server, lite):
    notes(lite, ["a"])
    given = {
        "llm_conn_id": "claude",
        "system_prompt": "Be brief.",
        "agent_params": {"model_settings": {"max_tokens": 99}},
    }
    run_task(task(**given))
    run_task(task(**given, toolsets=[FunctionToolset([lambda: 1])]))
    plain, with_tools = (request["body"] for request in server.requests)
    assert ("cache_control" in str(plain.pop("system")), "cache_control" in str(plain)) == (True, False)
    assert "cache_control" in str({**with_tools, "system": None, "tools": None})


class Label(BaseModel):
    """A label."""

    text: str


@pytest.mark.parametrize("conn_id", ["llm", "claude"])
@pytest.mark.parametrize("output_type", [str, Label])
def test_a_plain_row_sends_what_plain_pydantic_ai_does(server, lite, conn_id, output_type):
    notes(lite, ["first", "Größe 😀"])
    params = {
        "model_settings": {"temperature": 0.5, "cache": False, "max_tokens": 99},
        "system_prompt": "Old style.",
        "retries": 1,
    }
    agent = Agent(AgentsLLMHook(conn_id).get_conn(), instructions="Be brief.", output_type=output_type, **params)
    given = {"system_prompt": "Be brief.", "output_type": output_type, "agent_params": params, "concurrency": 1}
    sent = []
    for run in (
        lambda: agent.run_sync("Größe 😀"),
        lambda: run_task(task(llm_conn_id=conn_id, on_row_error="record", **given)),
    ):
        with pytest.raises(Exception, match="retries") if output_type is Label else pytest.MonkeyPatch.context():
            run()  # The server's "hello" is no label, so that is asked for once more.
        sent.append([request["body"] for request in server.requests if "Größe" in str(request["body"])])
        server.requests.clear()
    assert sent[0] == sent[1]


def test_shards_give_the_table_of_one_task_and_ask_each_prompt_once(db, storage):
    notes(db, [f"né {n % 50}" for n in range(150)])
    model = ScriptedModel(lambda turn: turn.prompt.upper())
    run_task(labelling(output_table="whole"), model)
    model.requests.clear()
    rows = [run_task(labelling(shard=[index, 4], reuse=True), model).output["rows"] for index in range(4)]
    assert db("SELECT * FROM labels ORDER BY id") == db("SELECT * FROM whole ORDER BY id")
    assert (sum(rows), min(rows) > 0, len(model.requests)) == (150, True, 50)


def test_each_shard_has_a_part_of_the_file_and_of_the_budget(lite, tmp_path):
    given = {"output_table": None, "output_path": f"{tmp_path}/out/a.jsonl", "row_prompt": "{{ clock() }} {body}"}
    context = {"clock": itertools.count().__next__}  # What the template adds may differ between shards.
    paths = [
        run_task(labelling(shard=(n, 3), **given), ScriptedModel("a"), context=context).output["path"] for n in range(3)
    ]
    assert paths == [f"{tmp_path}/out/a-0000{n}-of-00003.jsonl" for n in range(3)]
    lines = [line for path in (tmp_path / "out").iterdir() for line in path.read_text().splitlines()]
    assert sorted(json.loads(line)["id"] for line in lines) == list(range(40))
    model = ScriptedModel("a")
    for index in range(3):
        with pytest.raises(UsageLimitExceeded):
            run_task(labelling(shard=(index, 3), usage_limits={"request_limit": 7}), model)
    assert len(model.requests) == 7


def test_what_would_lose_rows_between_shards_is_refused(lite):
    notes(lite, ["ab", "AB"])("CREATE TABLE labels (body TEXT COLLATE NOCASE, result TEXT)")
    with pytest.raises(AirflowFailException, match="takes the keys 'ab' and 'AB' for one"):
        run_task(labelling(shard=(0, 100), key="body"), ScriptedModel("a"))


@pytest.mark.parametrize(
    "argument",
    [{"shard": (4, 4)}, {"shard": 2}, {"sample": 0}, {"reuse": 7}, {"batch": "yes"}, {"tokens_per_minute": 0}],
)
def test_a_bad_argument_is_refused_when_parsed(argument):
    with pytest.raises(AgentConfigError, match=f"{next(iter(argument))} must be"):
        labelling(**argument)


@pytest.mark.parametrize("period", [2, 5, 10])
def test_a_sample_is_the_same_each_time_and_in_step_with_no_pattern_of_the_rows(lite, period):
    notes(lite, map(str, range(400)))
    first, second = ScriptedModel("ok"), ScriptedModel("ok")
    run_task(labelling(sample=40), first)
    run_task(labelling(sample=40, system_prompt="Be brief."), second)
    picked = {int(turn.prompt) for turn in first.requests}
    assert (len(picked), picked) == (40, {int(turn.prompt) for turn in second.requests})
    assert len({number % period for number in picked}) > period / 2
    assert {number // 100 for number in picked} == {0, 1, 2, 3}
