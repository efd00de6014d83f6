"""What an earlier release left of a table task goes on, with nothing bought and no one asked twice."""

import json
import sys
from pathlib import Path

import pytest
from airflow.sdk.exceptions import TaskDeferred

from airflow_provider_agents.hitl.questions import Question
from airflow_provider_agents.journal.entries import FORMAT, seal, unseal
from airflow_provider_agents.tables.batches.records import Records
from airflow_provider_agents.testing import approve
from tests.formats import tables
from tests.formats.files import put_back
from tests.formats.tables import BODIES, DECISION, instance
from tests.selection import skip_if_quick
from tests.support import batch_api
from tests.support.agents import clear, retry

DECIDED = ["a", "person", "a", "person", "?c", "stop", "stop", "d"]


@pytest.fixture(params=range(2, FORMAT + 1))
def left(request, new_db, storage):
    """Puts back what a case left, and returns its task instance."""
    cases = json.loads(Path(tables.__file__).with_name(f"tables-{request.param}.json").read_text())
    db = new_db("sqlite")

    def restore(name):
        if request.param == 2 and tables.TASKS[name].get("reuse") and sys.version_info[:2] != (3, 11):
            pytest.skip("The folders of reuse-1 are named for Python's bytecode.")
        if (saved := cases.get(name)) is None:
            pytest.skip("That format had no such thing.")
        db(*saved["database"][1:-1])
        put_back(saved["files"], storage)
        (stopped := instance(name)).store.values = saved["state"]
        if "agents/question" in saved["state"]:
            stopped.run.questions.append(Question.load(json.loads(saved["state"]["agents/question"])))
        restore.jobs = saved["jobs"]
        return stopped

    restore.db, restore.format = db, request.param
    restore.teams = lambda: [team for (team,) in db("SELECT team FROM labels ORDER BY id")]
    return restore


def prompts(instance):
    return [turn.prompt for turn in instance.model.requests]


@pytest.mark.parametrize("go_on", [retry, clear])
def test_a_failed_table_buys_only_what_it_had_not(left, go_on):
    stopped = go_on(left("failed"))
    assert (stopped.attempt().output["rows"], left.teams()) == (8, BODIES)
    assert prompts(stopped) == ["stop", "d", "d"]


def test_a_failed_table_goes_on_from_its_archive(left):
    stopped = retry(left("failed with an archive"))
    assert "agents/step/tail/0" in stopped.store.values
    assert (stopped.attempt().output["rows"], left.teams()) == (8, BODIES)
    assert prompts(stopped) == ["stop", "stop", "stop", "d", "d"]


def test_a_failed_shard_keeps_the_rows_that_its_siblings_left_to_it(left):
    stopped = retry(left("failed shard"))
    stopped.attempt()
    assert [key for (key,) in left.db("SELECT id FROM labels ORDER BY id")] == SHARES[left.format]


SHARES = {2: [0, 2, 4, 5, 6], 3: [0, 2, 6]}
"""What each release's own whole run of that shard writes."""


@pytest.mark.parametrize("name", ["review", "review with reuse", "review with tools"])
def test_a_table_that_waits_for_a_review_takes_its_answer(left, name):
    (stopped := left(name)).answer(DECISION)
    run = stopped.attempt(resumed=True)
    expected = DECIDED if "reuse" in tables.TASKS[name] else [*DECIDED[:3], "?é", *DECIDED[4:]]
    assert (left.teams(), run.output["rows"], len(run.questions), prompts(stopped)) == (expected, 8, 1, [])


def test_a_table_that_waits_for_a_batch_takes_its_replies(left, monkeypatch, request):
    skip_if_quick(request)
    stopped = left("batch")

    def records(values):
        return unseal(Records, json.loads(values["agents/batches"]), "")

    with batch_api.serving() as server, tables.ONE_HOST:
        monkeypatch.setenv("AIRFLOW_CONN_LLM", server.connection("openai"))
        with pytest.raises(TaskDeferred):  # A batch's `group` has the server's port in it, so that is renewed.
            (fresh := instance("batch", reuse=False)).attempt()
        old = records(stopped.store.values)
        old.open[0].group = old.open[0].batch.group = records(fresh.store.values).open[0].group
        stopped.store.values["agents/batches"] = json.dumps(seal(old))
        server.jobs = {job["id"]: batch_api.Job(**job) for job in left.jobs}
        server.bought.clear()
        run = stopped.attempt(resumed=True)
    assert left.db("SELECT result FROM labels ORDER BY id") == [(f"{body}:{body.upper()}",) for body in BODIES]
    assert (run.output["rows"], run.xcom["usage"]["requests"], server.bought.total()) == (8, 10, 0)


@pytest.mark.parametrize("name", ["night", "night with a validator", "night with tools"])
def test_the_next_night_has_every_decision_and_asks_again_only_for_rows_with_tools(left, name):
    night = left(name)
    left.db("DELETE FROM labels")
    run = night.finish()
    is_stale = left.format == 2 and name == "night with tools"
    assert (left.teams(), run.questions, len(prompts(night))) == (DECIDED, [], 10 * is_stale)
    assert left.db("SELECT DISTINCT sure FROM labels ORDER BY sure") == [(0.1,), (0.9,)]
    (night := instance(name)).finish()
    assert (left.teams(), prompts(night)) == (DECIDED, [])


@pytest.mark.parametrize("name", ["night", "night with tools"])
def test_after_that_night_an_old_edit_outlasts_an_edit_of_the_rule(left, name):
    left(name).finish()
    run = (night := instance(name, review_when=lambda label: True)).finish([approve()])
    assert (left.teams(), prompts(night)) == (DECIDED, [])
    assert [row["prompt"] for row in run.questions[0].content] == ["a", "stop", "d"]
