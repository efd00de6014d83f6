"""Runs for the page to show. The models are scripts that bear a real model's name, so that they have a price."""

import asyncio
from datetime import timedelta

from airflow.providers.agents import AgentDefinition, AgentOperator, LocalSandboxBackend, SandboxToolset
from airflow.sdk import DAG, task
from pydantic_ai import FunctionToolset

from airflow_provider_agents.testing import ScriptedModel, call
from tests.support.expected import MARKUP
from tests.support.facts import note


def serve(conn_id, *replies):
    def slowly(reply):
        return lambda turn: asyncio.sleep(0.3, reply(turn) if callable(reply) else reply)

    ScriptedModel(*map(slowly, replies), input_tokens=1840, output_tokens=120).serve(conn_id)._model_name = "gpt-4o"


def revenue(region: str) -> int:
    return {"west": 412, "north": 1290}[region]


def echo(text: str) -> str:
    return text


serve(
    "lead",
    call("run_command", command="echo 'The west fell by 64%.' >report.md; wc -w report.md"),
    [call("subagent_checker", input=f"Check the revenue of the {region}") for region in ("west", "north")],
    lambda turn: ConnectionError("The model is down.") if note("outage") == 1 else "Revenue fell in the west.",
    call("run_command", command="echo 'The north held steady.' >>report.md"),
    "Revenue fell in the west.\nThe north held steady.",
)
serve(
    "checker", lambda turn: call("revenue", region=turn.prompt.split()[-1]), lambda turn: f"It was {turn.results[0]}."
)
serve("markup", [call("write_file", path=MARKUP, content=MARKUP), call("echo", text=MARKUP)], MARKUP)

with DAG("page"):
    AgentOperator(
        task_id="analyse",
        prompt="Explain the drop in orders, and write report.md.",
        llm_conn_id="lead",
        toolsets=[SandboxToolset(LocalSandboxBackend(), checkpoint=True)],
        subagents={"checker": AgentDefinition(llm_conn_id="checker", toolsets=[FunctionToolset([revenue])])},
        durable=True,
        enable_hitl_review=True,
        retries=1,
        retry_delay=timedelta(),
    )
    AgentOperator.partial(
        task_id="markup",
        llm_conn_id="markup",
        toolsets=[SandboxToolset(LocalSandboxBackend(), checkpoint=True), FunctionToolset([echo])],
    ).expand(prompt=["One.", "Two."])
    AgentOperator(task_id="broken", prompt="Go.", llm_conn_id="checker", toolsets=[FunctionToolset([revenue])])
    task(lambda: None, task_id="plain")()
