"""Prints one table of measurements. `python -m tests.benchmarks journal` runs one part.

`table_savings` takes the path of a labelled file too.
"""

import importlib
import os
import sys
import tempfile
from pathlib import Path

PARTS = (
    "real_store",
    "peer",
    "examples",
    "parsing",
    "sandbox",
    "analyst",
    "journal",
    "subagents",
    "checkpoints",
    "tables",
    "table_costs",
    "table_queue",
    "table_review",
    "table_peers",
    "table_savings",
    "table_shapes",
    "million",
    "million_shards",
    "profile",
    "page",
    "cost",
)

chosen = [name for name in sys.argv[1:] if not Path(name).suffix]
if unknown := set(chosen) - set(PARTS):
    sys.exit(f"There is no benchmark {unknown.pop()!r}. Choose from: {', '.join(PARTS)}.")
print("| Measure | This provider | The peer |", "|---|---|---|", sep="\n", flush=True)
with tempfile.TemporaryDirectory() as scratch, open(os.dup(1), "w") as table, open(os.devnull, "w") as nowhere:
    os.dup2(nowhere.fileno(), 1)  # Tasks still pay for writing their logs.
    os.environ["AIRFLOW_HOME"] = scratch
    for part in chosen or PARTS:
        (folder := Path(scratch, part)).mkdir()
        for row in importlib.import_module(f"tests.benchmarks.{part}").measure(folder):
            print(row, file=table, flush=True)
