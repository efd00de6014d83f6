"""Runs to be billed, on a model server, and reviewed runs to be compared."""

import os
import signal
from typing import Literal

from airflow.providers.agents import AgentDefinition, AgentOperator, AgentTableOperator
from airflow.sdk import DAG, get_current_context, task
from pydantic import BaseModel
from pydantic_ai import FunctionToolset, RunContext

from airflow_provider_agents import current_team
from airflow_provider_agents.testing import ScriptedModel, call
from tests.support.facts import note

ROWS = {"conn_id": "db", "sql": "SELECT * FROM notes", "key": "id", "row_prompt": "{body}"}


async def lookup(ctx: RunContext, key: int) -> str:
    ti = get_current_context()["ti"]
    if ti.task_id == "team":
        return (await current_team().submit("kid", "Go.")).result
    if key == 1 and ti.task_id == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if key == 1 and ti.try_number == 1:
        raise ConnectionError("An outage.")
    return "found"


with DAG("bills", default_args={"llm_conn_id": "llm", "retry_delay": 0}):
    steps = {"prompt": "Go.", "model_id": "openai-chat:steps-2", "toolsets": [FunctionToolset([lookup])]}
    AgentOperator(task_id="retried", durable=True, retries=1, **steps)
    AgentOperator(task_id="failed", **steps)
    AgentOperator(task_id="killed", **steps)
    AgentOperator(task_id="team", subagents={"kid": AgentDefinition(model_id="openai-chat:own")}, **steps)
    AgentOperator(task_id="cleared", prompt="Go.", keep_transcript=False)
    AgentTableOperator(task_id="table", output_table="labels", reuse=True, **ROWS)


class Triage(BaseModel):
    team: Literal["billing", "shipping", "spam"]


def ticket(number: int) -> str:
    note("tickets", number)
    return ["Rechnung falsch", "Paket fehlt"][number % 2]


def serve(conn_id, decide):
    asks = lambda turn: call("ticket", number=int(turn.prompt.split()[-1]))  # noqa: E731
    ScriptedModel(asks, lambda turn: Triage(team=decide(int(turn.prompt.split()[-1]), turn.results[0]))).serve(conn_id)


def rightly(number, text):
    return "billing" if "Rechnung" in text else "shipping"


serve("first", lambda number, text: "spam" if number % 5 == 0 else rightly(number, text))
serve("good", rightly)
serve("bad", lambda number, text: "spam" if number < 12 else rightly(number, text))

with DAG("tickets"):

    @task.agent(
        llm_conn_id="first",
        toolsets=[FunctionToolset([ticket])],
        output_type=Triage,
        enable_hitl_review=True,
        allow_modifications=True,
    )
    def triage(number):
        return f"Triage ticket {number}"

    triage.expand(number=task(lambda: list(range(20)), task_id="numbers")())
