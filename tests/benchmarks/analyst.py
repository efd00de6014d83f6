"""A query's million rows on their way from SQLite into a local sandbox, and the start of a sandbox with packages."""

import asyncio
import csv
import itertools
import json
import multiprocessing
import os
import resource
import sqlite3
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

from airflow.providers.agents import LocalSandboxBackend, SandboxSpec, SQLToolset

from airflow_provider_agents.testing import ScriptedModel, call, run_task
from tests.benchmarks.table import against, medians, row
from tests.support.agents import agent, sandbox
from tests.support.airflow import ROOT
from tests.support.wheels import only_from

ROWS = 1_000_000


def measure(folder):
    with closing(sqlite3.connect(folder / "db")) as database, database:
        database.execute("CREATE TABLE orders (id INTEGER, day TEXT, region TEXT, amount REAL, note TEXT)")
        rows = ((n, f"2026-01-{n % 28 + 1:02}", f"Süd {n % 7}", n / 100, f'Order "{n}", paid') for n in range(ROWS))
        database.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, ?)", rows)
    for suffix in ("csv", "parquet"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            ours, direct, added = process.submit(saving, folder, suffix).result()
        title = f"A million rows into a sandbox as .{suffix}, to writing the file directly"
        yield row(title, ours / direct, "x", detail=against(ours, direct))
        yield row("Memory added by that", added, " MB")
    yield second_start(folder)


def saving(folder, suffix):
    os.environ["AIRFLOW_CONN_DB"] = json.dumps({"conn_type": "sqlite", "host": str(folder / "db")})
    os.environ["AIRFLOW__AGENTS__CHECKPOINT_PATH"] = str(folder / "checkpoints")

    def save(rows=ROWS):
        query = call("query", sql=f"SELECT * FROM orders LIMIT {rows}", save_as=f"orders.{suffix}")
        box = sandbox(checkpoint=True)
        task = agent(toolsets=[box, SQLToolset("db", ["orders"], results_to=box)], durable=True)
        assert run_task(task, ScriptedModel(query, lambda turn: str(turn.results[0]["row_count"]))).output == str(rows)

    def write_directly():
        with closing(sqlite3.connect(folder / "db")) as database:
            {"csv": write_csv, "parquet": write_parquet}[suffix](database.execute("SELECT * FROM orders"), folder)

    peaks = []
    for rows in (1, ROWS):
        save(rows)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    return *medians(save, write_directly, rounds=7), peaks[1] - peaks[0]


def write_csv(cursor, folder):
    with (folder / "direct.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(cursor)


def write_parquet(cursor, folder):
    import pyarrow.parquet

    names = [column[0] for column in cursor.description]
    tables = (
        pyarrow.table(list(zip(*rows, strict=True)), names) for rows in iter(lambda: cursor.fetchmany(10_000), [])
    )
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(folder / "direct.parquet", first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def second_start(folder):
    os.environ |= only_from(ROOT / ".local/wheels") | {"AIRFLOW__AGENTS__PACKAGES_PATH": str(folder / "packages")}
    backend = LocalSandboxBackend(root=folder)

    async def start(*packages):
        workspace = await backend.create(SandboxSpec(packages=packages), name="box")
        assert not (await workspace.run(["true"])).exit_code
        await backend.destroy("box")

    with asyncio.Runner() as loop:
        loop.run(start("pandas", "matplotlib"))
        ours, bare = medians(lambda: loop.run(start("pandas", "matplotlib")), lambda: loop.run(start()), rounds=30)
    return row(
        "A second sandbox with the same packages, to one with none", ours / bare, "x", detail=against(ours, bare)
    )
