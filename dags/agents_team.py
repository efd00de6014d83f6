"""One team, declared in Python and in YAML: a lead asks a clerk, who looks an order up in a shared resource.

The orders are synthetic. The models are scripts, not LLMs, unless AIRFLOW_CONN_LEAD_LLM and AIRFLOW_CONN_CLERK_LLM
hold connections.
"""

import os
from pathlib import Path

from airflow.providers.agents import AgentDefinition, AgentOperator, AgentPlan, InternalSubagent, ResourceDescriptor
from airflow.sdk import DAG, task
from shop import Orders

from airflow_provider_agents.testing import ScriptedModel, call

if "AIRFLOW_CONN_LEAD_LLM" not in os.environ:
    ScriptedModel(
        [call("subagent_clerk", region="west"), call("subagent_clerk", region="north")],
        lambda turn: " ".join(answer["result"] for answer in turn.results),
    ).serve("lead_llm")
if "AIRFLOW_CONN_CLERK_LLM" not in os.environ:
    ScriptedModel(
        lambda turn: call("revenue", region=turn.prompt.split()[-1]),
        lambda turn: f"{turn.prompt}: {turn.results[0]}.",
    ).serve("clerk_llm")

TEAM = AgentDefinition(
    system_prompt="Answer questions about the shop. Ask the clerk for figures.",
    llm_conn_id="lead_llm",
    resources={"orders": ResourceDescriptor(Orders, file="orders.csv")},
    subagents={
        "clerk": InternalSubagent(
            AgentDefinition(prompt="Revenue of the {region}", llm_conn_id="clerk_llm", toolsets=["orders"]),
            description="Finds one region's revenue.",
            input_schema={"type": "object", "properties": {"region": {"type": "string"}}, "required": ["region"]},
            timeout=60,
        )
    },
)
PLANS = {"in_python": AgentPlan.compile(TEAM), "in_yaml": AgentPlan.load(Path(__file__).with_suffix(".yaml"))}

with DAG("agents_team"):

    @task
    def report(answers: list[str]):
        print(*answers, f"The two plans are equal: {PLANS['in_python'] == PLANS['in_yaml']}", sep="\n")

    prompt = "Compare the west with the north."
    tasks = [AgentOperator(task_id=name, prompt=prompt, durable=True, **plan.arguments) for name, plan in PLANS.items()]
    report([lead.output for lead in tasks])
