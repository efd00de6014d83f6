import threading
from types import SimpleNamespace

import pytest
from airflow.providers.agents import AgentBranchOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException
from pydantic import BaseModel
from pydantic_ai import FunctionToolset, RunContext

from airflow_provider_agents.testing import ScriptedModel, call, run_task
from tests.support.agents import agent

pytestmark = pytest.mark.airflow


class Pick(BaseModel):
    name: str


@pytest.mark.parametrize("kind", [int, str, dict, list[str], Pick])
@pytest.mark.heavy
def test_none_can_be_scripted(kind):
    assert run_task(agent(output_type=kind | None), ScriptedModel(None)).output is None


@pytest.mark.parametrize(("reply", "picked"), [("billing", "billing"), ({"branch": "outage"}, "outage"), (None, None)])
def test_a_branch_is_scripted_by_its_pick(reply, picked):
    with DAG("triage"):
        route = AgentBranchOperator(task_id="route", prompt="Go.")
        route >> [EmptyOperator(task_id="billing"), EmptyOperator(task_id="outage")]
    assert run_task(route, ScriptedModel(reply)).output == picked


def test_a_script_that_runs_out_shows_the_correction_that_it_had_no_reply_to():
    with pytest.raises(AirflowFailException, match="valid integer"):
        run_task(agent(output_type=int), ScriptedModel("many"))


class Notebook(FunctionToolset):
    def __init__(self):
        super().__init__([self.jot])
        self.notes = []

    def jot(self, ctx: RunContext, text: str) -> str:
        self.notes.append(text)
        ctx.deps.notes.append(text)
        return f"{self.notes} {ctx.deps.notes}"


@pytest.mark.parametrize(("crash_at", "kept", "left"), [((), "['a', 'b']", ["a", "b"]), (2, "['b']", [])])
def test_what_a_try_leaves_in_the_tasks_objects_is_lost_as_in_a_new_process(crash_at, kept, left):
    notebook, deps = Notebook(), SimpleNamespace(notes=[], lock=threading.Lock())
    model = ScriptedModel(call("jot", text="a"), call("jot", text="b"), lambda turn: turn.results[-1])
    run = run_task(agent(durable=True, toolsets=[notebook], agent_params={"deps": deps}), model, crash_at=crash_at)
    assert (run.output, notebook.notes, deps.notes) == (f"{kept} {kept}", left, left)
