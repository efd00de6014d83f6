"""Table tasks, stopped at each point from which a later release must go on.

`python -m tests.formats.tables`, run in a checkout of a release, saves what that release leaves: its task state, its
files under `checkpoint_path`, the database, and the provider's batches. `tables-2.json` is from commit c1783d3.
"""

import dataclasses
import json
import os
import sqlite3
import tempfile
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Annotated
from unittest import mock

from airflow.sdk.exceptions import TaskAwaitingInput, TaskDeferred
from pydantic import AfterValidator, BaseModel, Field
from pydantic_ai import FunctionToolset

from airflow_provider_agents import AgentTableOperator
from airflow_provider_agents.journal.entries import FORMAT
from airflow_provider_agents.testing import ScriptedModel, call, edit
from airflow_provider_agents.testing.task import Instance
from tests.formats.files import encoded
from tests.support import batch_api
from tests.support.tables import small_archive

BODIES = ["a", "?é", "a", "?é", "?c", "stop", "stop", "d"]
ONE_HOST = mock.patch("pydantic_ai.models.openai.OpenAIResponsesModel.base_url", "http://127.0.0.1/v1")
"""A cached reply is kept under its server's address, and the tests' server has another port each time."""
DECISION = edit({"id=1": {"Team": "person"}})


class Label(BaseModel):
    team: str = Field(alias="Team")
    sure: float


class Converted(Label):
    sure: Annotated[float, AfterValidator(lambda percent: percent / 100)]


def is_doubtful(label):
    return label.sure < 0.5


async def lookup(key: str) -> str:
    return key.upper()


TOOLS = {"toolsets": [FunctionToolset([lookup])]}
REVIEW = {"review_when": is_doubtful, "allow_modifications": True}
TASKS = {
    "failed": {"durable": True, "reuse": True, **TOOLS},
    "failed with an archive": {"durable": True, **TOOLS},
    "failed shard": {"durable": True, "shard": (0, 3)},
    "review": REVIEW,
    "review with reuse": {"reuse": True, **REVIEW},
    "review with tools": {"reuse": True, **REVIEW, **TOOLS},
    "batch": {"batch": True, "reuse": True, "output_type": str, **TOOLS},
    "night": {"reuse": True, **REVIEW},
    "night with a validator": {"reuse": True, "output_type": Converted, **REVIEW},
    "night with tools": {"reuse": True, **REVIEW, **TOOLS},
}


def instance(name, *, is_down=False, **changes):
    given = {"output_type": Label, **TASKS[name], **changes}

    def label(turn):
        sure = (0.1 if turn.prompt.startswith("?") else 0.9) * (100 if given["output_type"] is Converted else 1)
        return ConnectionError() if is_down and turn.prompt == "stop" else {"Team": turn.prompt, "sure": sure}

    model = ScriptedModel(*[lambda turn: call("lookup", key=turn.prompt)] * ("toolsets" in given), label)
    rows = {"conn_id": "db", "sql": "SELECT * FROM notes", "key": "id", "row_prompt": "{body}", "concurrency": 1}
    task = AgentTableOperator(task_id="t", llm_conn_id="llm", output_table="labels", **rows, **given)
    return Instance(task, None if name == "batch" else model, run_id="stopped")


def save(name, folder, server):
    os.environ["AIRFLOW__AGENTS__CHECKPOINT_PATH"] = str(kept := folder / "kept")
    os.environ["AIRFLOW_CONN_DB"] = json.dumps({"conn_type": "sqlite", "host": str(folder / "db")})
    with closing(sqlite3.connect(folder / "db", isolation_level=None)) as db:
        db.execute("CREATE TABLE notes (id INTEGER, body TEXT)")
        db.executemany("INSERT INTO notes VALUES (?, ?)", enumerate(BODIES))
        stopped = instance(name, is_down=name.startswith("failed"))
        limits = small_archive() if "archive" in name else nullcontext()
        with suppress(ConnectionError, TaskAwaitingInput, TaskDeferred), limits:
            stopped.finish([DECISION]) if name.startswith("night") else stopped.attempt()
        if name == "batch":  # It is left in its second turn.
            with suppress(TaskDeferred):
                stopped.attempt(resumed=True)
        return {
            "state": {} if name.startswith("night") else stopped.store.values,
            "files": encoded(kept),
            "database": list(db.iterdump()),
            "jobs": [dataclasses.asdict(job) for job in server.jobs.values() if name == "batch"],
        }


if __name__ == "__main__":
    saved = {}
    with batch_api.serving() as batches, ONE_HOST:
        os.environ["AIRFLOW_CONN_LLM"] = batches.connection("openai")
        for case in TASKS:
            with tempfile.TemporaryDirectory() as scratch:
                saved[case] = save(case, Path(scratch), batches)
    Path(__file__).with_name(f"tables-{FORMAT}.json").write_text(json.dumps(saved, indent=1) + "\n")
