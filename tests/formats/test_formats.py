import json
from pathlib import Path

import pytest
from airflow.providers.agents import AgentPlan, JournalError

from airflow_provider_agents.address import TaskIdentity
from airflow_provider_agents.hitl.questions import Question, Reply
from airflow_provider_agents.journal.entries import FORMAT, Head, unseal
from airflow_provider_agents.recordings import recording
from airflow_provider_agents.recordings.extraction import extract
from airflow_provider_agents.testing import Recording, approve, replay
from airflow_provider_agents.testing.task import MemoryStore
from tests.formats import recorded
from tests.formats.files import put_back
from tests.formats.paused import instance, table
from tests.support import teams
from tests.support.agents import Bank

pytestmark = pytest.mark.airflow


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_run_that_was_paused_in_each_format_finishes(number, tmp_path, monkeypatch, log):
    saved = json.loads(Path(__file__).with_name(f"{number}.json").read_text())
    monkeypatch.setenv("AIRFLOW__AGENTS__CHECKPOINT_PATH", str(tmp_path))
    put_back(saved["checkpoints"], tmp_path)
    (tmp_path / "plan.json").write_text(json.dumps(saved["plan"]))
    teams.EVENTS.clear()

    paused = instance(AgentPlan.load(tmp_path / "plan.json"), bank := Bank())
    paused.store.values = saved["state"]
    paused.run.questions.append(Question.load(json.loads(saved["state"]["agents/question"])))
    paused.answer(approve())
    kid, echo, *rest = paused.attempt(resumed=True).output

    assert ("7 EUR" in kid, "Hello." in echo, rest) == (True, True, ["paid alice", "paid bob", "42\n"])
    assert (bank.paid, teams.EVENTS) == (["bob"], ["enter till", "exit till"])
    assert [len(model.requests) for model in paused.model.values()] == [2, 0]
    assert "Destroying sandbox airflow-agent-orphan" in str(log)
    assert "agents/sandboxes" not in paused.store.values


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_table_task_that_was_killed_in_each_format_finishes(number, tmp_path):
    killed = table(tmp_path, bank := Bank())
    killed.store.values = json.loads(Path(__file__).with_name(f"{number}.json").read_text())["table"]
    run = killed.attempt()
    assert (run.output["rows"], run.xcom["usage"]["requests"], len(killed.model.requests), bank.paid) == (2, 4, 1, [])


def test_an_answer_that_was_kept_in_format_1_opens():
    sent = {"choice": "Reject", "code": "0a", "comment": "No.", "by": {"id": "1", "name": "admin"}}
    stored = {"format": 1, **sent, "at": "2026-01-31T12:00:00Z"}
    assert Reply.load(stored).model_dump(mode="json") == stored | {
        "edit": None,
        "other_fields": [],
        "reasons": {},
        "rejected_rows": [],
    }
    with pytest.raises(JournalError, match="Upgrade"):
        Reply.load({"format": FORMAT + 1})


@pytest.mark.parametrize("number", range(1, recording.FORMAT + 1))
def test_a_recording_in_each_format_replays(number):
    assert replay(recorded.team(), Recording.load(recorded.HERE / f"recording-{number}.json")).output == "Paid."
    run = replay(recorded.table(), Recording.load(recorded.HERE / f"recording-{number}-table.json"))
    assert [(row.label, row.output) for row in run.recording.rows] == [("id=1", "GRÖSSE")]


def test_a_stored_bill_opens():
    stored = json.loads(json.loads((recorded.HERE / "bill-2.json").read_text())["agents/journal"])
    (charge,) = unseal(Head, stored, "its head").bill.charges
    assert (charge.model, charge.usage.requests, charge.saved["replay"].requests) == ("scripted", 4, 1)


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_journal_from_before_recordings_gives_one(number):
    (store := MemoryStore()).values = json.loads(Path(__file__).with_name(f"{number}.json").read_text())["state"]
    taken = extract(store, TaskIdentity("d", "r", "t"), recording.Inputs())
    assert ("paid alice" in json.dumps([step.data for step in taken.steps]), taken.is_finished) == (True, False)
