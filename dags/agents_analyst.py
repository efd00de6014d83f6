"""An agent queries a warehouse, analyses the rows with pandas, draws a chart, looks at it, and writes a report.

Run `airflow dags test agents_analyst`, and answer the review from a second terminal with the command that it prints.
The first run has pip fetch pandas and matplotlib, from wherever pip's settings on this machine point.
The orders are synthetic. The model is a script, not an LLM, unless AIRFLOW_CONN_ANALYST_LLM holds a connection.
The warehouse is a SQLite file under Airflow's home, which needs apache-airflow-providers-sqlite.
"""

import csv
import json
import os
from pathlib import Path

from airflow.providers.agents import AgentOperator, LocalSandboxBackend, SandboxSpec, SandboxToolset, SQLToolset
from airflow.sdk import BaseHook, dag, task

from airflow_provider_agents.testing import ScriptedModel, call

HOME = Path(os.environ.get("AIRFLOW_HOME", ".")).absolute()
os.environ.setdefault("AIRFLOW_CONN_WAREHOUSE", json.dumps({"conn_type": "sqlite", "host": f"{HOME}/warehouse.db"}))

ANALYSIS = """\
import pandas

orders = pandas.read_csv("orders.csv", parse_dates=["day"])
daily = orders.pivot_table(index="day", columns="region", values="amount", aggfunc="sum")
daily.plot(title="Revenue by day").figure.savefig("chart.png")
for region, total in daily.sum().sort_values(ascending=False).items():
    print(f"| {region} | {total:.2f} |")
"""


def write_report(turn):
    saved, ran, chart = turn.results
    lines = ["# Revenue by region", "", f"From {saved['row_count']} orders. The chart is an {chart.media_type}.", ""]
    table = ["| Region | Revenue |", "|---|---|", ran["stdout"]]
    return call("write_file", path="report.md", content="\n".join([*lines, *table]))


if "AIRFLOW_CONN_ANALYST_LLM" not in os.environ:
    # The scripted model knows no figures: its report is made of what its tools returned.
    ScriptedModel(
        call("query", sql="SELECT day, region, amount FROM orders", save_as="orders.csv"),
        call("run_command", command=f"python3 - <<'END'\n{ANALYSIS}END"),
        call("read_file", path="chart.png"),
        write_report,
        "The report is in report.md, and the chart in chart.png.",
    ).serve("analyst_llm")


@dag
def agents_analyst():
    @task
    def load():
        warehouse = BaseHook.get_hook("warehouse")
        warehouse.run(["DROP TABLE IF EXISTS orders", "CREATE TABLE orders (day TEXT, region TEXT, amount REAL)"])
        with (Path(__file__).parent / "data" / "orders.csv").open() as file:
            warehouse.insert_rows("orders", [(r["day"], r["region"], r["amount"]) for r in csv.DictReader(file)])

    sandbox = SandboxToolset(
        LocalSandboxBackend(),  # On a cluster: KubernetesSandboxBackend(namespace="sandboxes")
        spec=SandboxSpec(packages=["pandas", "matplotlib"]),
        exports=dict.fromkeys(("report.md", "chart.png"), f"{HOME}/reports/{{{{ run_id }}}}/"),
        checkpoint=True,
    )
    analyse = AgentOperator(
        task_id="analyse",
        prompt="Chart each region's revenue by day in chart.png, check the chart, and write report.md.",
        llm_conn_id="analyst_llm",
        toolsets=[sandbox, SQLToolset("warehouse", ["orders"], results_to=sandbox)],
        durable=True,
        enable_hitl_review=True,
    )

    @task
    def publish(files: dict[str, str]):
        print(Path(files["report.md"], "report.md").read_text())

    load() >> analyse
    publish(analyse.output["exports"])


agents_analyst()
