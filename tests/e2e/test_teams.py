"""The commands in Airflow's multi-team mode, where a task's connection may be its team's alone."""

import sqlite3
from contextlib import closing

import pytest

from tests.support import batch_api

pytestmark = [pytest.mark.cluster, pytest.mark.airflow]

DAG = """
import os
from airflow.providers.agents import AgentTableOperator
from airflow.sdk import DAG
from airflow.providers.standard.triggers import temporal

temporal.DateTimeTrigger.__init__ = lambda *_, **__: os.kill(os.getpid(), 9)  # So that the batch is left open.
with DAG("labels"):
    files = {{"source": "{folder}/in.csv", "output_path": "{folder}/out.jsonl"}}
    AgentTableOperator(task_id="t", key="id", row_prompt="{{id}}", llm_conn_id="llm", batch=True, **files)
"""


@pytest.mark.parametrize("command", ["clean", "reset"])
def test_a_batch_is_cancelled_through_the_connection_of_its_dags_team(new_airflow, tmp_path, command):
    (dag := tmp_path / "labels.py").write_text(DAG.format(folder=tmp_path))
    (tmp_path / "in.csv").write_text("id\n1\n")
    airflow = new_airflow(dag)
    with batch_api.serving() as server, closing(sqlite3.connect(airflow.home / "airflow.db")) as database:
        server.holds = True
        airflow.run("connections", "add", "llm", "--conn-json", server.connection("openai"))
        airflow.run("dags", "test", "labels", check=False)
        database.executescript("""
            UPDATE task_instance SET state = 'failed';
            INSERT INTO team (name) VALUES ('sales');
            INSERT INTO dag_bundle_team (dag_bundle_name, team_name) VALUES ('dags-folder', 'sales');
            UPDATE connection SET team_name = 'sales' WHERE conn_id = 'llm';
        """)
        ((run_id,),) = database.execute("SELECT run_id FROM task_instance").fetchall()
        arguments = ["labels", run_id, "t"] if command == "reset" else []
        airflow.run("agents", command, *arguments, AIRFLOW__CORE__MULTI_TEAM="True")
        assert (server.jobs["b0"].is_cancelled, server.left) == (True, [] if arguments else ["b0"])
        assert arguments or "Nothing was left" in airflow.run("agents", "clean").stdout
