"""AgentTableOperator on SQLite. Each store call waits 35 ms, as it does through a busy API server."""

import asyncio
import json
import multiprocessing
import os
import resource
import sqlite3
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

from airflow.providers.agents import AgentTableOperator

from airflow_provider_agents.testing import ScriptedModel
from airflow_provider_agents.testing.task import Instance, MemoryStore
from tests.benchmarks.table import row


class RemoteStore(MemoryStore):
    """Keeps the steps out of this process's memory, as Airflow's does."""

    def set(self, key, value):
        time.sleep(0.035)
        super().set(key, value)
        if "/step/" in key:
            del self.values[key]


def run(path, rows, delay):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE reviews (id INTEGER, body TEXT)")
        database.executemany("INSERT INTO reviews VALUES (?, ?)", ((n, "word " * 100) for n in range(rows)))
    os.environ["AIRFLOW_CONN_DB"] = json.dumps({"conn_type": "sqlite", "host": str(path)})
    return timed(rows, delay, conn_id="db", sql="SELECT * FROM reviews", output_table="out")


def timed(rows, delay=0, **where):
    """Return the seconds, and the process's peak of memory in MB."""
    options = {"key": "id", "row_prompt": "{body}", "output_type": int, "concurrency": 32, "durable": True}
    task = AgentTableOperator(task_id="t", **options, **where)
    model = ScriptedModel(lambda turn: model.requests.clear() or asyncio.sleep(delay, 3))
    started = time.perf_counter()
    assert Instance(task, model, RemoteStore()).attempt().output["rows"] == rows
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def write_into(path, old_rows):
    """Return the seconds and the statements for 10,000 rows, half of them new to a table with no index."""
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE reviews (id INTEGER, body TEXT)")
        database.executemany("INSERT INTO reviews VALUES (?, 'word')", ((n,) for n in range(-5000, 5000)))
        database.execute("CREATE TABLE out (id INTEGER, result INTEGER)")
        database.executemany("INSERT INTO out VALUES (?, 0)", ((n,) for n in reversed(range(old_rows))))
    statements, connect = [], sqlite3.connect

    def traced(*args, **kwargs):
        (connection := connect(*args, **kwargs)).set_trace_callback(lambda sql: statements.append(sql[:20]))
        return connection

    sqlite3.connect = traced
    os.environ["AIRFLOW_CONN_DB"] = json.dumps({"conn_type": "sqlite", "host": str(path)})
    return *timed(10_000, conn_id="db", sql="SELECT * FROM reviews", output_table="out"), len(statements)


def read_parquet(path, megabytes):
    """Each row has 100 KB that does not compress."""
    import pyarrow.parquet

    schema = pyarrow.schema([("id", pyarrow.int64()), ("body", pyarrow.string())])
    with pyarrow.parquet.ParquetWriter(path, schema, compression=None) as writer:
        for first in range(0, megabytes * 10, 100):
            bodies = [os.urandom(50_000).hex() for _ in range(100)]
            writer.write_table(pyarrow.table([range(first, first + 100), bodies], schema=schema))
    return timed(megabytes * 10, source=str(path), output_path=f"{path}.out.parquet")


def measure(folder):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1) as pool:
        seconds, small = pool.submit(run, folder / "a.db", 2000, 0.5).result()
        _, large = pool.submit(run, folder / "b.db", 20_000, 0).result()
        into_small, _, statements = pool.submit(write_into, folder / "c.db", 5000).result()
        into_large, _, _ = pool.submit(write_into, folder / "d.db", 1_000_000).result()
        _, of_100 = pool.submit(read_parquet, folder / "a.parquet", 100).result()
        _, of_1000 = pool.submit(read_parquet, folder / "b.parquet", 1000).result()
    ideal = 2000 * 0.5 / 32
    detail = f"{seconds:.1f} s against {ideal:.1f} s"
    yield row("2,000 rows on a 500 ms model, 32 at once, to the ideal", seconds / ideal, "x", detail=detail)
    yield row("Memory at 20,000 rows, to 2,000", large / small, "x", detail=f"{large:.0f} MB against {small:.0f}")
    yield row("Statements for 10,000 rows, as SQLite counts them", statements, "")
    detail = f"{into_large:.0f} s against {into_small:.0f} s"
    yield row("10,000 rows into a million with no index, to into 5,000", into_large / into_small, "x", detail=detail)
    detail = f"{of_1000:.0f} MB against {of_100:.0f}"
    yield row("Memory for a Parquet source of 1 GB, to one of 100 MB", of_1000 / of_100, "x", detail=detail)
