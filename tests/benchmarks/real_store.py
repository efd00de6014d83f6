"""A durable task under `airflow dags test`, whose process holds the store's side too, against bare pydantic-ai."""

import json
import statistics
from pathlib import Path

from tests.benchmarks.table import row
from tests.support import llm
from tests.support.airflow import Airflow

MODELS = {"openai": "on the OpenAI client", "scripted": "model in the process"}


def measure(folder):
    airflow = Airflow(folder, Path(__file__).parent / "dags")
    airflow.run("db", "migrate")
    with llm.serving() as server:
        server.requests = type("Forgetful", (list,), {"append": lambda *_: None})()
        connection = {"conn_type": "agents_llm", "host": server.url, "extra": {"model": "openai-chat:steps-300"}}
        for model, name in MODELS.items():
            airflow.run("dags", "test", model, AIRFLOW_CONN_OPENAI=json.dumps(connection), MODEL_URL=server.url)
            parts = ("ours", "bare", "writes")
            times = [airflow.facts(f"{model} {part}") for part in parts]
            ratios = [ours / (bare + writes) for ours, bare, writes in zip(*times, strict=True)]
            ours, bare, writes = map(statistics.median, times)
            detail = f"{ours:.2f} s against {bare:.2f} s; as many bare writes take {writes:.2f} s"
            yield row(f"CPU at 300 durable steps on the real store, {name}", ours / bare, "x", detail=detail)
            spread = f"from {min(ratios):.2f} to {max(ratios):.2f}"
            yield row("The same, to bare pydantic-ai and those writes", statistics.median(ratios), "x", detail=spread)
