"""An example Dag's real run, exported and replayed with no connection, script, sandbox or database."""

import importlib.util
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from unittest import mock

import pytest
from airflow.sdk import DAG

from airflow_provider_agents.hooks.llm import AgentsLLMHook
from airflow_provider_agents.testing import Recording, replay
from tests.support.airflow import ROOT


def replay_example(airflow, dag_id, task_id, words, *, map_index=-1):
    """Check that the run replays, and that it does not once `words` in the Dag's file are edited."""
    with closing(sqlite3.connect(airflow.home / "airflow.db")) as database:
        (run_id,) = database.execute("SELECT max(run_id) FROM dag_run WHERE dag_id = ?", [dag_id]).fetchone()
    folder = airflow.home / f"replay-{task_id}"
    airflow.run("agents", "export", dag_id, run_id, task_id, f"--map-index={map_index}", "--to", folder / "run.json")
    recording = Recording.load(folder / "run.json")
    shutil.copytree(ROOT / "dags", folder, dirs_exist_ok=True)
    source = (file := folder / f"{dag_id}.py").read_text()
    assert words in source
    with (
        mock.patch.dict(os.environ, PATH=""),
        mock.patch.dict(AgentsLLMHook.stand_ins),
        mock.patch.object(sys, "path", [str(folder), *sys.path]),
    ):
        run = replay(_task_in(file, task_id), recording, crash=True)
        file.write_text(source.replace(words, f"Please. {words}"))
        with pytest.raises(AssertionError, match=r"prompt of model reply 1.* changed") as caught:
            replay(_task_in(file, task_id), recording)
    *_, old, new = str(caught.value).splitlines()[:6]
    assert (old[0], new[0], new[1:].replace("Please. ", "")) == ("-", "+", old[1:])
    return run


def _task_in(file, task_id):
    made = []
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = sys.modules[file.stem] = importlib.util.module_from_spec(spec)
    enter = DAG.__enter__
    with mock.patch.object(DAG, "__enter__", lambda dag: made.append(dag) or enter(dag)):
        spec.loader.exec_module(module)
    AgentsLLMHook.stand_ins.clear()
    for name in [name for name in os.environ if name.startswith("AIRFLOW_CONN_")]:
        del os.environ[name]
    return made[0].get_task(task_id)
