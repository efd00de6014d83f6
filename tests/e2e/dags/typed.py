"""Typed output, and the tasks that read it."""

from datetime import date

from airflow.providers.agents import AgentOperator, LocalSandboxBackend, SandboxSpec, SandboxToolset
from airflow.sdk import DAG, task
from pydantic import BaseModel

from airflow_provider_agents.testing import ScriptedModel, call
from tests.support.facts import note


class Line(BaseModel):
    day: date


class Order(BaseModel):
    name: str
    lines: list[Line]


def order(name):
    return {"name": name, "lines": [{"day": "2026-01-31"}]}


ScriptedModel(lambda turn: order(turn.prompt)).serve("one")
ScriptedModel(lambda turn: [order(turn.prompt)]).serve("many")
ScriptedModel(7).serve("number")
ScriptedModel(call("run_command", command="printf $INDEX"), lambda t: order(t.results[0]["stdout"])).serve("indexed")

with DAG("typed"):

    @task.agent(llm_conn_id="one", output_type=Order)
    def decorated(name):
        return name

    @task
    def collect(one, many, number, mapped, decorated):
        note("typed", [repr(value) for value in (one, many, number, list(mapped), list(decorated))])

    sandbox = SandboxToolset(LocalSandboxBackend(), spec=SandboxSpec(env={"INDEX": "{{ ti.map_index }}"}))
    mapped = AgentOperator.partial(task_id="mapped", llm_conn_id="indexed", output_type=Order, toolsets=[sandbox])
    collect(
        AgentOperator(task_id="one", llm_conn_id="one", prompt="{{ task.task_id }}", output_type=Order).output,
        AgentOperator(task_id="many", llm_conn_id="many", prompt="many", output_type=list[Order]).output,
        AgentOperator(task_id="number", llm_conn_id="number", prompt="Count.", output_type=int).output,
        mapped.expand(prompt=["a", "b"]).output,
        decorated.expand(name=["x"]),
    )
