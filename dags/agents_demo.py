"""An agent analyses a CSV file in a sandbox, and hands a report and a typed result to the next task.

Its first try fails midway on purpose. The second replays the steps so far, and goes on with the same files.
The orders are synthetic. The model is a script, not an LLM, unless AIRFLOW_CONN_DEMO_LLM holds a connection.
"""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

from airflow.providers.agents import AgentOperator, LocalSandboxBackend, SandboxToolset
from airflow.sdk import dag, get_current_context, task
from pydantic import BaseModel
from pydantic_ai.capabilities import Hooks

from airflow_provider_agents.testing import ScriptedModel, call

ORDERS = Path(__file__).parent / "data" / "orders.csv"
REPORTS = Path(os.environ.get("AIRFLOW_HOME", "."), "reports")


class Finding(BaseModel):
    region: str
    revenue_change_percent: float


ANALYSIS = """\
import collections, csv, json

orders = list(csv.DictReader(open("orders.csv")))
days = sorted({order["day"] for order in orders})
revenue = collections.defaultdict(lambda: [0.0, 0.0])
for order in orders:
    revenue[order["region"]][order["day"] >= days[len(days) // 2]] += float(order["amount"])
change = {region: round(100 * (late / early - 1), 1) for region, (early, late) in revenue.items()}

with open("report.md", "w") as report:
    print("# Revenue, second half against first", "", "| Region | Change |", "|---|---|", sep="\\n", file=report)
    for region, percent in change.items():
        print(f"| {region} | {percent:+}% |", file=report)
worst = min(change, key=change.get)
print(json.dumps({"region": worst, "revenue_change_percent": change[worst]}))
"""

if "AIRFLOW_CONN_DEMO_LLM" not in os.environ:
    # The scripted model knows no figures: its answer is what its program printed in the sandbox.
    ScriptedModel(
        call("read_file", path="orders.csv", limit=3),
        call("write_file", path="analyse.py", content=ANALYSIS),
        call("run_command", command="python3 analyse.py"),
        lambda turn: json.loads(turn.results[-1]["stdout"]),
    ).serve("demo_llm")


async def fail_midway(ctx, request):
    if ctx.run_step == 3 and get_current_context()["ti"].try_number == 1:
        raise ConnectionError("The demo's first try fails on purpose.")
    return request


@dag
def agents_demo():
    analyse = AgentOperator(
        task_id="analyse",
        prompt="Which region's revenue fell most between the two halves of orders.csv? Write it up in report.md.",
        llm_conn_id="demo_llm",
        output_type=Finding,
        toolsets=[
            SandboxToolset(
                LocalSandboxBackend(mounts=[sys.prefix]),
                inputs={"orders.csv": ORDERS},
                exports={"report.md": f"{REPORTS}/{{{{ run_id }}}}/report.md"},
                checkpoint=True,
            )
        ],
        capabilities=[Hooks(before_model_request=fail_midway)],
        durable=True,
        retries=1,
        retry_delay=timedelta(),
    )

    @task
    def publish(finding: Finding, files: dict[str, str]):
        print(f"Revenue fell most in the {finding.region}: {finding.revenue_change_percent}%.")
        print(Path(files["report.md"]).read_text())
        print(f"The report is in {files['report.md']}")

    publish(analyse.output, analyse.output["exports"])


agents_demo()
