"""Packs, cascades, parts, groups, checks, embeddings and a Python task: each stopped half-way, and each after a night.

`python -m tests.formats.shapes`, run in a checkout of a release, saves what that release leaves.
"""

import json
import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

from airflow.sdk.exceptions import TaskAwaitingInput
from pydantic_ai import Agent

from airflow_provider_agents import AirflowDurability, Cascade, SpotCheck
from airflow_provider_agents.journal.entries import FORMAT
from airflow_provider_agents.testing import ScriptedEmbedder, ScriptedModel, approve, call
from airflow_provider_agents.testing.task import Instance
from tests.formats.files import encoded
from tests.support.agents import Bank, last_result
from tests.support.python_task import PythonTries
from tests.support.tables import embedding, labelling
from tests.support.topics import TOPICS, texts_by_topic

NOTES = [f"Größe {n}" for n in range(300)]
TICKETS = texts_by_topic(600, vague=0)
LONG = ["\n\n".join(f"Clause {row}.{n} " + "x" * 250 for n in range(3)) for row in range(4)]


def clauses(text):
    return [word for word in text.split() if "." in word]


# The task's arguments, its rows, the answer to a prompt, and how many prompts are answered before the outage.
CASES = {
    "packs": ({"rows_per_request": 3}, NOTES[:9], str.upper, 6),
    "cascade": ({"cascade": Cascade(agreement=0.8), "output_type": Literal[TOPICS]}, list(TICKETS), TICKETS.get, 120),
    "parts": ({"split": "body", "max_prompt_tokens": 100, "output_type": list[str], "explode": True}, LONG, clauses, 5),
    "groups": ({"sql": "SELECT *, id / 2 AS pair FROM notes", "group_by": "pair"}, NOTES[:8], str.upper, 2),
    "spot check": ({"checks": [SpotCheck(rows=3)], "provenance": True}, NOTES[:8], str.upper, 8),
    "embeddings": ({"output_table": "labels"}, NOTES, lambda text: [len(text), int(text.split()[1])], 256),
}


def instance(name, answered, *, outage_after=None):
    """Each prompt that gets its answer is added to `answered`."""
    arguments, _, answer, _ = CASES[name]

    def reply(prompt):
        if len(answered) == outage_after:
            return ConnectionError()
        answered.append(prompt)
        return answer(prompt)

    arguments = {"llm_conn_id": "llm", "durable": True, "reuse": True, "concurrency": 1, **arguments}
    if name == "embeddings":
        return Instance(embedding(**arguments), ScriptedEmbedder(reply), run_id="stopped")
    return Instance(labelling(**arguments), ScriptedModel(lambda turn: reply(turn.prompt)), run_id="stopped")


def payments(bank):
    """Return a model, and a Python task's function in which it pays two people."""
    model = ScriptedModel(lambda turn: call("pay", to=turn.prompt), last_result)
    agent = Agent(model, name="payer", toolsets=[bank.tools()], capabilities=[AirflowDurability()])
    return model, lambda: [agent.run_sync(name).output for name in ("Åsa", "Bo")]


def save(name, folder, *, is_night):
    os.environ["AIRFLOW__AGENTS__CHECKPOINT_PATH"] = str(kept := folder / "kept")
    os.environ["AIRFLOW_CONN_DB"] = json.dumps({"conn_type": "sqlite", "host": str(folder / "db")})
    _, bodies, _, outage_after = CASES[name]
    with closing(sqlite3.connect(folder / "db", isolation_level=None)) as db:
        db.execute("CREATE TABLE notes (id INTEGER, body TEXT)")
        db.executemany("INSERT INTO notes VALUES (?, ?)", enumerate(bodies))
        stopped = instance(name, answered := [], outage_after=None if is_night else outage_after)
        with suppress(ConnectionError, TaskAwaitingInput):
            stopped.finish([approve()]) if is_night else stopped.attempt()
        return {
            "state": stopped.store.values,
            "files": encoded(kept),
            "database": list(db.iterdump()),
            "answered": answered,
        }


if __name__ == "__main__":
    saved = {}
    for case in CASES:
        for moment in ("stopped", "night"):
            with tempfile.TemporaryDirectory() as scratch:
                saved[f"{case}, {moment}"] = save(case, Path(scratch), is_night=moment == "night")
    (tries := PythonTries()).store.crash_at = [5]  # The second payment is made.
    with suppress(Exception):
        tries.attempt(payments(Bank())[1])
    saved["Python task"] = {"state": tries.store.values}
    Path(__file__).with_name(f"shapes-{FORMAT}.json").write_text(json.dumps(saved, indent=1) + "\n")
