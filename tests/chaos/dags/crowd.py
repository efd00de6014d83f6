"""Two hundred mapped tasks, of which fifty wait for a person."""

from airflow.providers.agents import AgentOperator
from airflow.sdk import DAG

from airflow_provider_agents.testing import ScriptedModel

ScriptedModel(lambda turn: turn.prompt).serve("crowd")
with DAG("crowd", max_active_tasks=200):
    AgentOperator.partial(task_id="work", llm_conn_id="crowd", durable=True).expand_kwargs(
        [{"prompt": f"Task {n}.", "enable_hitl_review": n % 4 == 0} for n in range(200)]
    )
