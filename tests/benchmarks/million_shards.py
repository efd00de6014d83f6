"""The million rows in eight shards on Celery, PostgreSQL and S3. Half-way, every shard that is running gets SIGKILL."""

import os
import signal
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from psycopg2.extras import execute_values

from tests.benchmarks.million import ROWS, label_of, running, serve
from tests.benchmarks.table import row
from tests.benchmarks.table_costs import prepare
from tests.chaos.cluster import Cluster
from tests.support.airflow import until

RUN = "/dags/shards/dagRuns/run"


def load(cluster, source):
    cluster.sql("CREATE TABLE notes (id integer PRIMARY KEY, body text)")
    with closing(sqlite3.connect(source)) as rows, cluster.cursor() as cursor:
        execute_values(cursor, "INSERT INTO notes VALUES %s", rows.execute("SELECT * FROM notes"), page_size=10_000)


def kill_the_tasks(folder):
    killed = 0
    for path in folder.glob("task *"):
        with suppress(ProcessLookupError):
            os.kill(int(path.name.split()[1]), signal.SIGKILL)
            killed += 1
    return killed


def measure(folder):
    with running(serve, ROWS) as (_, server):
        source = prepare(folder / "source", connection := server.recv(), ROWS)
        env = {"AIRFLOW_CONN_AGENTS_LLM_DEFAULT": connection, "AIRFLOW__CORE__PARALLELISM": "8"}
        env["AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT"] = "300"  # Airflow's default.
        with Cluster(folder, Path(__file__).parent / "cluster_dags", env).running() as cluster:

            def has_ended():
                return cluster.api("GET", RUN)["state"] in ("success", "failed") or time.sleep(5)

            load(cluster, source)
            cluster.trigger("shards")
            began = time.monotonic()
            until(lambda: server.poll() or has_ended(), "half of the rows", seconds=7200)
            killed = kill_the_tasks(folder)
            until(has_ended, "the shards", seconds=7200)
            seconds, shards = time.monotonic() - began, cluster.api("GET", f"{RUN}/taskInstances")["task_instances"]
            assert [it["state"] for it in shards] == ["success"] * 8, [(it["state"], it["try_number"]) for it in shards]
            assert sum(it["try_number"] for it in shards) == 8 + killed > 8
            assert server.recv() == "half-way"
            server.send(None)
            distinct, again = server.recv()
            written = cluster.sql("SELECT body, result FROM notes JOIN labels USING (id)")
            assert distinct == len(written) == ROWS == sum(label == label_of(body) for body, label in written)
            size = "SELECT count(*), sum(length(key) + length(value)) / 1e6 FROM task_state_store"
            ((keys, megabytes),) = cluster.sql(size, database="postgres")
    yield row(f"Right labels of {ROWS:,} rows in 8 shards", len(written), "", detail=f"in {seconds:.0f} s")
    yield row(f"Rows that were bought twice, where {killed * 200:,} can be in flight", again, "")
    yield row("What they leave in Airflow's database", float(megabytes), " MB", detail=f"in {keys} keys")
