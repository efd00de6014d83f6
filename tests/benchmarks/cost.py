"""`airflow agents cost` on SQLite, over task instances that each have the head of a real run, and its steps."""

import json
import multiprocessing
import os
import sqlite3
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

from airflow_provider_agents.testing import ScriptedModel, call
from airflow_provider_agents.testing.task import Instance
from tests.benchmarks.table import against, medians, row
from tests.support.agents import Bank, agent
from tests.support.airflow import Airflow


def measure(folder):
    (airflow := Airflow(folder, folder / "dags")).run("db", "migrate")
    (run := Instance(agent(toolsets=[Bank().tools()]), ScriptedModel(call("pay", to="a"), "ok"))).finish()
    columns = "dag_run_id, dag_id, run_id, task_id, key, value, updated_at"
    with closing(sqlite3.connect(folder / "airflow.db")) as database, database:
        for count in (1000, 10_000):
            values = (
                (count + n, f"dag_{count}", f"run_{n}", f"task_{n % 10}", key, value)
                for n in range(count)
                for key, value in run.store.values.items()
            )
            database.executemany(f"INSERT INTO task_state_store ({columns}) VALUES (?,?,?,?,?,?,datetime())", values)
    total = json.loads(airflow.run("agents", "cost", "-o", "json").stdout)["total"]
    assert total["requests"] == 22_000
    os.environ["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = f"sqlite:///{folder}/airflow.db"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        large, small, steps_read = process.submit(timed).result()
    del os.environ["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"]
    yield row("The cost of 10,000 task instances, to 1,000", large / small, "x", detail=against(large, small))
    yield row("Queries for a step among those", steps_read, "")


def timed():
    """Leave out the start of the command, which would hide the growth."""
    from airflow import settings
    from sqlalchemy import event

    from airflow_provider_agents.history.cost import CostReport

    queries = []
    event.listen(settings.engine, "before_cursor_execute", lambda *args: queries.append(str(args[3])))
    jobs = [lambda count=count: CostReport("task", dag_id=f"dag_{count}", since=None) for count in (10_000, 1000)]
    return *medians(*jobs, rounds=9), sum("agents/step/" in parameters for parameters in queries)
