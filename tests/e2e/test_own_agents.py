"""Users' own agents and the rest of Airflow, on a real scheduler, with the real OpenLineage provider."""

import json
import re
import sqlite3
from contextlib import closing
from importlib.metadata import version

import pytest
from packaging.version import Version

from airflow_provider_agents.address import TaskIdentity
from airflow_provider_agents.testing import Recording
from tests.support.airflow import until

pytestmark = [pytest.mark.cluster, pytest.mark.airflow, pytest.mark.xdist_group("own agents"), pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def airflow(new_airflow):
    airflow = new_airflow("own.py")
    with closing(sqlite3.connect(path := airflow.home / "notes.db")) as db:
        db.executescript("CREATE TABLE notes (id INTEGER, body TEXT); CREATE TABLE teams (id INTEGER)")
        db.executescript("INSERT INTO notes VALUES (1, 'a'), (2, 'ö'), (3, 'c')")
    airflow.env["AIRFLOW_CONN_DB"] = json.dumps({"conn_type": "sqlite", "host": str(path)})
    transport = {"type": "file", "log_file_path": str(airflow.home / "lineage.jsonl"), "append": True}
    airflow.env["AIRFLOW__OPENLINEAGE__TRANSPORT"] = json.dumps(transport)
    with airflow.serving():
        yield airflow


@pytest.fixture(scope="module")
def own(airflow):
    return airflow.trigger("own")


def requests_billed(airflow, task_id):
    bill = json.loads(airflow.run("agents", "cost", "--by", "task", "-o", "json").stdout)
    return [row["requests"] for row in bill["rows"] if row["task"].endswith(f".{task_id}")]


def page(airflow, *instance):
    response = airflow.client.get(TaskIdentity(*instance).page_link)
    assert response.is_success, response.text
    return response.text


def test_a_python_task_that_is_killed_repeats_nothing_and_is_shown_and_billed(airflow, own):
    assert own.reaches("by_itself", "success")["try_number"] == 2
    own.reaches("given", "success")
    assert (airflow.facts("by_itself"), len(airflow.facts("request"))) == (["Acme", "Größe"], 3)
    task = "own", "run", "by_itself"
    for shown in (page(airflow, *task, -1), airflow.run("agents", "show", *task).stdout):
        assert ("paid Acme" in shown, "paid Größe" in shown) == (True, True)
    assert requests_billed(airflow, "by_itself") == [4]


def test_a_reset_from_a_step_lists_what_runs_again_and_keeps_the_rest(airflow, own):
    own.reaches("given", "success")
    own.reaches("by_itself", "success")
    asked, command = len(airflow.facts("request")), ("agents", "reset", "own", "run", "given", "--from-step")
    number = re.search(r"step (\d+): .*pay", airflow.run(*command, "1", "--dry-run").stdout)[1]
    assert "Acme" in airflow.run(*command, number).stdout
    own.clear("given")
    own.reaches("given", "success")
    assert (airflow.facts("given"), len(airflow.facts("request"))) == (["Acme"] * 2, asked)


def test_a_model_decides_on_the_retries_of_any_task(own):
    assert own.reaches("judged", "failed")["try_number"] == 2
    assert ("It passes." in own.log("judged"), "It is a bug." in own.log("judged")) == (True, True)


def test_lineage_and_the_assets_event_say_what_was_read_and_written(airflow):
    run = airflow.trigger("lineage")

    def completed(task_id):
        run.reaches(task_id, "success")

        def found():
            events = map(json.loads, (airflow.home / "lineage.jsonl").read_text().split("\n")[:-1])
            return [it for it in events if (it["job"]["name"], it["eventType"]) == (f"lineage.{task_id}", "COMPLETE")]

        return until(found, "the event of lineage")[0]

    label, read = completed("label"), completed("read")
    names = [[it["name"] for it in event[side]] for event in (label, read) for side in ("inputs", "outputs")]
    assert names == [["public.notes"], ["public.labels"], ["public.teams"], []]
    (output,) = label["outputs"]
    fields = {it["name"]: it["type"] for it in output["facets"]["schema"]["fields"]}
    assert fields == {"id": "integer", "team": "text", "score": "integer"}
    assert output["outputFacets"]["outputStatistics"]["rowCount"] == 3
    (event,) = airflow.api("GET", "/assets/events")["asset_events"]
    assert event["extra"] == {"table": "labels", "rows": 3, "errors": 0, "requests": 3, "cost": None}


@pytest.mark.skipif(Version(version("apache-airflow")).release < (3, 4), reason="Loops need Airflow 3.4.")
def test_each_iteration_of_a_loop_is_an_instance(airflow, tmp_path):
    airflow.trigger("looped")
    for n in "01":
        (question,) = until(lambda: json.loads(airflow.run("agents", "pending", "-o", "json").stdout), "a review")
        shown = airflow.run("agents", "show", "looped", "run", "again.check", "--iteration", n).stdout
        assert (f"The file has ['{n}']" in shown, question["code"] in shown) == (True, True)
        airflow.run("agents", "answer", question["code"], "--approve")
    until(lambda: airflow.api("GET", "/dags/looped/dagRuns/run")["state"] in ("success", "failed"), "the loop")
    assert airflow.facts("again.pay") == ["0", "1"]
    task = "looped", "run", "again.pay"
    assert "--iteration, from 0 to 1" in airflow.run("agents", "show", *task, check=False).stderr
    for n in "01":
        assert re.findall(r"paid (\d)", airflow.run("agents", "show", *task, "--iteration", n).stdout)[0] == n
        assert f"paid {n}" in page(airflow, *task, -1, int(n))
    airflow.run("agents", "export", *task, "--iteration", "1", "--to", str(tmp_path / "run.json"))
    assert Recording.load(tmp_path / "run.json").output == "paid 1"
    assert "starts afresh, and repeats" in airflow.run("agents", "reset", *task, "--iteration", "1").stdout
    assert requests_billed(airflow, "again.pay") == [4]
