"""The run page on a real API server. Each step's tool returns 4 KB."""

from tests.benchmarks.table import against, medians, row
from tests.support.airflow import Airflow

DAG = """
from airflow.providers.agents import AgentOperator
from airflow.sdk import DAG
from pydantic_ai import FunctionToolset

from airflow_provider_agents.testing import ScriptedModel, call


def lookup(key: int) -> str:
    return f"row {key:03} " * 500


with DAG("page"):
    for steps in (50, 500):
        ScriptedModel(*(call("lookup", key=n) for n in range(steps)), "done").serve(name := f"steps_{steps}")
        options = {"toolsets": [FunctionToolset([lookup])], "usage_limits": {"request_limit": None}}
        AgentOperator(task_id=name, prompt="Go.", llm_conn_id=name, **options)
"""


def measure(folder):
    (dags := folder / "dags").mkdir()
    (dags / "page.py").write_text(DAG)
    airflow = Airflow(folder, dags)
    airflow.run("db", "migrate")
    with airflow.serving():
        run = airflow.trigger("page")
        run.reaches("steps_50", "success")
        run.reaches("steps_500", "success")

        def opening(task_id):
            def get():
                assert "row 049" in airflow.client.get(f"/agents/dags/page/runs/run/tasks/{task_id}").text

            return get

        long, short = medians(opening("steps_500"), opening("steps_50"), rounds=9)
    yield row("A page of a 500-step run, to one of 50 steps", long / short, "x", detail=against(long, short))
