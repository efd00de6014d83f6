from datetime import timedelta

from airflow.providers.agents import AgentOperator, ModalSandboxBackend, SandboxToolset
from airflow.sdk import DAG

from airflow_provider_agents.testing import ScriptedModel, call
from tests.support.facts import note

ScriptedModel(call("run_command", command="echo hi"), lambda turn: note("modal", turn.results) and "ok").serve("llm")

with DAG("modal_retry", default_args={"retries": 1, "retry_delay": timedelta()}):
    AgentOperator(task_id="work", llm_conn_id="llm", prompt="Go.", toolsets=[SandboxToolset(ModalSandboxBackend())])
