"""Teams whose first try fails."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

from airflow.providers.agents import AgentDefinition, AgentOperator, InternalSubagent, ResourceDescriptor, SubagentSetup
from airflow.sdk import DAG, task
from pydantic_ai import FunctionToolset, Tool

from airflow_provider_agents.testing import ScriptedModel, call
from tests.support.facts import note


def look_up(order: int) -> str:
    return f"found {note('lookups', order)}"


def refund(order: int) -> str:
    return f"refunded {note('refunds', order)}"


def failing_once(name):
    return lambda turn: ConnectionError("The model is down.") if note(name) == 1 else json.dumps(turn.results[-1])


async def hang(turn):
    await asyncio.Event().wait()


class SlowJob(SubagentSetup):
    async def submit(self, request):
        note("jobs", request.call_id)
        return (datetime.now(UTC) + timedelta(seconds=3)).isoformat()

    async def status(self, request):
        return "finished" if datetime.now(UTC) > datetime.fromisoformat(request.job_id) else "running"

    async def fetch(self, request):
        return "collected"

    async def cancel(self, request):
        note("cancelled")


ASK = call("subagent_kid", input="Go.")
ScriptedModel(ASK, lambda turn: turn.results[0]["result"] or turn.results[0]["error_message"]).serve("relay")
ScriptedModel(call("look_up", order=7), call("refund", order=7), failing_once("refunder")).serve("refunder")
ScriptedModel(ASK, failing_once("counted"), input_tokens=5).serve("counted")
ScriptedModel(ASK, "done", input_tokens=5).serve("limited")
ScriptedModel("ok", input_tokens=100).serve("costly")
ScriptedModel(hang).serve("hanging")


def lead(name, conn, kid, **arguments):
    return AgentOperator(task_id=name, llm_conn_id=conn, prompt="Go.", subagents={"kid": kid}, **arguments)


with DAG("teams", default_args={"retries": 1, "retry_delay": timedelta(), "durable": True}):
    desk = FunctionToolset([look_up, Tool(refund, requires_approval=True)])
    refunder = AgentDefinition(llm_conn_id="refunder", toolsets=["desk"])
    costly = AgentDefinition(llm_conn_id="costly")
    tasks = [
        lead(
            "refund",
            "relay",
            AgentDefinition(subagents={"kid": refunder}),
            resources={"desk": desk},
            hitl_notifiers=lambda context: note("questions", context["agent_question"].code),
        ),
        lead("counted", "counted", costly),
        lead("hanging", "relay", InternalSubagent(AgentDefinition(llm_conn_id="hanging"), timeout=2)),
        lead("deferred", "relay", ResourceDescriptor(SlowJob, poll_interval=0.5, free_worker_after=1)),
    ]
    limited = lead("limited", "limited", costly, usage_limits={"input_tokens_limit": 50}, retries=0)
    mapped = AgentOperator.partial(
        task_id="mapped", llm_conn_id="relay", subagents={"kid": costly}, resources={"desk": desk}
    ).expand(prompt=["Go."])

    @task(trigger_rule="all_done")
    def collect(outputs, mapped):
        note("team outputs", {**outputs, "mapped": list(mapped)})

    limited >> collect({work.task_id: [work.output, work.output["usage"]] for work in tasks}, mapped.output)
