"""The CPU that a real Dag processor's child takes to parse and serialize a file, over seven files of each kind."""

import statistics

from tests.benchmarks.table import against, row
from tests.support.airflow import Airflow

PLAIN = "AgentOperator(task_id=f't{n}', prompt='Go.', llm_conn_id='llm')"
FILES = {
    "sandboxed": (
        "from airflow.providers.agents import AgentOperator, LocalSandboxBackend, SandboxToolset",
        "AgentOperator(task_id=f't{n}', prompt='Go.', toolsets=[SandboxToolset(LocalSandboxBackend()).prefixed('a')])",
    ),
    "plain": ("from airflow.providers.agents import AgentOperator", PLAIN),
    "peer": ("from airflow.providers.common.ai.operators.agent import AgentOperator", PLAIN),
    "bash": (
        "from airflow.providers.standard.operators.bash import BashOperator",
        "BashOperator(task_id=f't{n}', bash_command='true')",
    ),
}


NOTE_CPU = """
import time
from airflow.dag_processing import processor
from tests.support.facts import note

serialize = processor._serialize_dags
processor._serialize_dags = lambda *args: (serialize(*args), note({kind!r}, time.process_time()))[0]
"""


def to_bash(folder, subject, programs=None):
    (dags := folder / "dags").mkdir(parents=True)
    for kind in (kinds := (subject, "bash")):
        for copy in range(7):
            lines = [FILES[kind][0], "from airflow.sdk import DAG", f"with DAG('{kind}{copy}'):"]
            lines += [f"    [{FILES[kind][1]} for n in range(200)]", NOTE_CPU.format(kind=kind)]
            (dags / f"{copy}{kind}.py").write_text("\n".join(lines))
    airflow = Airflow(folder, dags)
    airflow.programs = programs or airflow.programs
    airflow.run("db", "migrate")
    airflow.run("dag-processor", "--num-runs", "2", AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL="0")
    return [statistics.median(airflow.facts(kind)) for kind in kinds]


def measure(folder):
    ours, bash = to_bash(folder, "sandboxed")
    name = "CPU to parse 200 tasks with a prefixed sandbox each, to 200 BashOperators"
    yield row(name, ours / bash, "x", detail=against(ours, bash))
