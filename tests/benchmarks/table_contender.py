"""Labels the rows of standard input with one contender, whose cache and `result.json` are in the working folder.

Each function imports its library, and returns the job to time.
"""

import asyncio
import json
import os
import sqlite3
import sys
import time
from contextlib import closing

MODEL, URL = "gpt-4o-mini", os.environ["OPENAI_BASE_URL"]


def ours(rows):
    from airflow_provider_agents.testing import run_task
    from tests.support.tables import labelling

    llm = {"host": URL, "password": os.environ["OPENAI_API_KEY"], "extra": {"model": f"openai-chat:{MODEL}"}}
    os.environ["AIRFLOW_CONN_LLM"] = json.dumps({"conn_type": "agents_llm", **llm})
    os.environ["AIRFLOW_CONN_DB"] = json.dumps({"conn_type": "sqlite", "host": os.path.abspath("db")})
    os.environ["AIRFLOW__AGENTS__CHECKPOINT_PATH"] = os.path.abspath("kept")
    with closing(sqlite3.connect("db")) as database, database:
        database.executescript("DROP TABLE IF EXISTS notes; DROP TABLE IF EXISTS labels; CREATE TABLE notes (id, body)")
        database.executemany("INSERT INTO notes VALUES (:id, :body)", rows)

    def job():
        run_task(labelling(llm_conn_id="llm", system_prompt="Label this.", reuse=True, durable=True, concurrency=32))
        with closing(sqlite3.connect("db")) as database:
            return database.execute("SELECT id, result FROM labels").fetchall()

    return job


def bare(rows):
    """The least that anything built on pydantic-ai does: its requests, with no agent, cache, journal or table."""
    from pydantic_ai import ModelRequest
    from pydantic_ai.direct import model_request
    from pydantic_ai.models.openai import OpenAIChatModel

    from airflow_provider_agents.garbage import rarer_collections

    async def ask_all():
        model, left, labels = OpenAIChatModel(MODEL), iter(rows), []

        async def work():
            for each in left:
                reply = await model_request(
                    model, [ModelRequest.user_text_prompt(each["body"], instructions="Label this.")]
                )
                labels.append((each["id"], reply.text))

        with rarer_collections():
            await asyncio.gather(*(work() for _ in range(32)))
        return labels

    return lambda: asyncio.run(ask_all())


def fenic(rows):
    import fenic as fc
    from fenic.api.session.config import LLMResponseCacheConfig

    def job():  # fenic has no setting for the number of requests at once.
        model = fc.OpenAILanguageModel(model_name=MODEL, base_url=URL, rpm=10**8, tpm=10**12)
        semantic = fc.SemanticConfig(language_models={"llm": model}, llm_response_cache=LLMResponseCacheConfig())
        session = fc.Session.get_or_create(fc.SessionConfig(db_path=os.getcwd(), semantic=semantic))
        label = fc.semantic.map("Label this. {{ body }}", body=fc.col("body")).alias("label")
        found = session.create_dataframe(rows).select("id", label).to_pylist()
        session.stop()
        return [(each["id"], each["label"]) for each in found]

    return job


def docetl(rows):
    os.environ["DOCETL_HOME_DIR"] = os.getcwd()
    from docetl import from_list

    def job():
        output = {"schema": {"label": "string"}}
        frame = from_list(rows).map(prompt="Label this. {{ input.body }}", output=output, model=MODEL)
        return [(each["id"], each["label"]) for each in frame.collect(max_threads=32)]

    return job


if __name__ == "__main__":
    job = {"ours": ours, "bare": bare, "fenic": fenic, "DocETL": docetl}[sys.argv[1]](json.load(sys.stdin))
    started = time.perf_counter()
    labels = job()
    with open("result.json", "w") as file:
        json.dump({"seconds": time.perf_counter() - started, "labels": sorted(labels)}, file)
