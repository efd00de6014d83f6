"""Which rows are asked with no run of pydantic-ai's agent. The oracle shows that their results are the same."""

import json
from datetime import date
from unittest import mock

import pytest
from pydantic import BaseModel, ConfigDict
from pydantic_ai import Agent, FunctionToolset, ModelResponse, TextPart, ThinkingPart, ToolCallPart, UsageLimits
from pydantic_ai.capabilities import Hooks
from pydantic_ai.models.function import FunctionModel

from airflow_provider_agents.hooks.llm import AgentsLLMHook
from airflow_provider_agents.testing import ScriptedModel, run_task
from tests.support.tables import labelling, notes


class Due(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date


@pytest.fixture
def lite(new_db, storage):
    return notes(new_db("sqlite"), "abc")


def rows_run_as_agents(task, model=None, **options):
    """One run only learns what the first request is like."""
    with mock.patch.object(Agent, "run", autospec=True, side_effect=Agent.run) as run:
        assert run_task(task, model, **options).output["errors"] == 0
    return max(run.call_count - 1, 0)


@pytest.mark.parametrize(
    ("arguments", "reply"),
    [
        ({}, "x"),
        ({"output_type": int}, 1),
        ({"output_type": list[int], "system_prompt": "Count."}, [1]),
        ({"agent_params": {"instructions": "a", "system_prompt": "b", "retries": 2, "name": "n"}}, "x"),
        ({"usage_limits": {"total_tokens_limit": 10**6}}, "x"),
    ],
)
def test_a_plain_agents_rows_are_one_request_each_and_a_later_night_is_none(lite, arguments, reply):
    task, model = labelling(reuse=True, **arguments), ScriptedModel(reply)
    assert [rows_run_as_agents(task, model) for _ in range(2)] == [0, 0]
    assert len(model.requests) == 3


@pytest.mark.parametrize(
    "arguments",
    [
        {"toolsets": [FunctionToolset([])]},
        {"capabilities": [Hooks()]},
        {"agent": Agent(), "llm_conn_id": "llm"},
        {"message_history": [ModelResponse([TextPart("Hello.")])]},
        {"output_type": str | int},
        {"output_type": [str]},
        {"agent_params": {"instructions": lambda: "Now."}},
        {"agent_params": {"end_strategy": "early"}},
        {"usage_limits": UsageLimits(per_request_input_tokens_limit=99)},
        {"row_prompt": lambda row: [row["body"]]},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_any_other_runs_as_an_agent(lite, arguments):
    assert rows_run_as_agents(labelling(reuse=True, **arguments), ScriptedModel("x")) == 3


def final(arguments, name="final_result"):
    return ToolCallPart(name, arguments)


@pytest.mark.parametrize(
    ("output_type", "parts", "agent_runs"),
    [
        (str, [ThinkingPart("Hm."), TextPart("1")], 0),
        (str, [TextPart("1"), TextPart("")], 3),
        (int, [final({"response": 1})], 0),
        (int, [final({"response": 2}, "other")], 3),
        (int, [TextPart("two")], 3),
        (Due, [final(json.dumps({"day": "2026-01-31"}))], 0),
    ],
)
def test_so_does_a_row_whose_reply_is_unusual(lite, monkeypatch, output_type, parts, agent_runs):
    def reply(messages, info):
        assert info.model_settings["seed"] == 1
        return ModelResponse(parts if len(messages) == 1 else [final({"response": 1})])

    monkeypatch.setitem(AgentsLLMHook.stand_ins, "llm", FunctionModel(reply))
    task = labelling(llm_conn_id="llm", output_type=output_type, agent_params={"model_settings": {"seed": 1}})
    assert rows_run_as_agents(task) == agent_runs
    assert {str(row[1]) for row in lite("SELECT * FROM labels")} == {"2026-01-31" if output_type is Due else "1"}
