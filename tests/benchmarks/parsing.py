"""The parse time that a real Dag processor records, over seven files of each kind."""

import sqlite3
import statistics
from contextlib import closing

from tests.benchmarks.table import against, row
from tests.support.airflow import Airflow

FILES = {
    "agents": (
        "from airflow.providers.agents import AgentOperator, LocalSandboxBackend, SandboxToolset",
        "AgentOperator(task_id=f't{n}', prompt='Go.', toolsets=[SandboxToolset(LocalSandboxBackend())])",
    ),
    "bash": (
        "from airflow.providers.standard.operators.bash import BashOperator",
        "BashOperator(task_id=f't{n}', bash_command='true')",
    ),
}


def measure(folder):
    (dags := folder / "dags").mkdir()
    for kind, (imports, task) in FILES.items():
        for copy in range(7):
            lines = [imports, "from airflow.sdk import DAG", f"with DAG('{kind}{copy}'):"]
            (dags / f"{kind}{copy}.py").write_text("\n".join([*lines, f"    [{task} for n in range(200)]"]))
    airflow = Airflow(folder, dags)
    airflow.run("db", "migrate")
    airflow.run("dag-processor", "--num-runs", "2", AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL="0")
    with closing(sqlite3.connect(folder / "airflow.db")) as database:
        durations = dict(database.execute("select dag_id, last_parse_duration from dag"))
    ours, bash = (statistics.median(durations[f"{kind}{copy}"] for copy in range(7)) for kind in FILES)
    yield row("Parsing 200 sandboxed tasks, to 200 BashOperators", ours / bash, "x", most=2, detail=against(ours, bash))
