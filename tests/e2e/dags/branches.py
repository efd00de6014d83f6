"""Branches: plain, and in groups that are mapped over a list and over a task's result."""

from airflow.providers.agents import AgentBranchOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task, task_group

from airflow_provider_agents.testing import ScriptedModel
from tests.support.facts import note

ScriptedModel(lambda turn: {"branch": None if turn.prompt == "none" else turn.prompt}).serve("agents_llm_default")
ScriptedModel({"branch": ["a", "c"]}).serve("several")


def step(name, item=""):
    @task(task_id=name)
    def run(item, ti=None):
        note("ran", f"{ti.task_id} {item}".strip())

    return run(item)


with DAG("branches"):
    AgentBranchOperator(task_id="one", prompt="left") >> [step("left"), step("right")]
    AgentBranchOperator(task_id="none", prompt="none") >> step("never")
    several = AgentBranchOperator(task_id="several", prompt="Go.", llm_conn_id="several", allow_multiple_branches=True)
    several >> [step("a"), step("b"), step("c")]

    @task
    def sides():
        return ["right", "left"]

    @task_group
    def route(side):
        @task.agent_branch
        def pick(side, ti=None):
            return ti.task_id.replace("pick", side)

        pick(side) >> [step("left", side), step("right", side), empty := EmptyOperator(task_id="empty")]
        empty >> step("after_empty", side)

    route.override(group_id="listed").expand(side=["left", "right"])
    route.override(group_id="computed").expand(side=sides())
