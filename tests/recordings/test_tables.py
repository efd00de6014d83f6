"""Recordings of table tasks."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest
from airflow.providers.agents import AgentTableOperator, EachFile
from airflow.sdk.exceptions import AirflowFailException
from pydantic import BaseModel

from airflow_provider_agents.testing import Recording, ScriptedModel, call, edit, replay, run_task
from tests.support.agents import Bank
from tests.support.tables import labelling, notes

pytestmark = [pytest.mark.airflow, pytest.mark.usefixtures("storage")]
ECHO = ScriptedModel(lambda turn: turn.prompt.upper())


class Score(BaseModel):
    stars: int


def saved(run, folder):
    run.recording.save(folder / "run.json")
    return Recording.load(folder / "run.json")


@pytest.mark.heavy
def test_rows_replay_with_no_database_and_an_edit_names_its_row(new_db, tmp_path, monkeypatch):
    db = notes(new_db("sqlite"), ["größe", "b"])
    recording = saved(run_task(labelling(durable=True, reuse=True), ECHO), tmp_path)
    db("DROP TABLE labels")
    monkeypatch.delenv("AIRFLOW_CONN_DB")
    run = replay(labelling(durable=True, reuse=True), recording, crash=True)
    assert sorted(row.output for row in run.recording.rows) == ["B", "GRÖSSE"]
    with pytest.raises(AssertionError, match=r"(?s)Row id=\d: The prompt of .*\n-(größe|b)\n\+Label (größe|b)$"):
        replay(labelling(row_prompt="Label {body}"), recording)
    new = replay(labelling(row_prompt="Label {body}"), recording, ECHO)
    assert sorted(row.output for row in new.recording.rows) == ["LABEL B", "LABEL GRÖSSE"]
    assert db("SELECT name FROM sqlite_master WHERE name = 'labels'") == []


def test_values_keep_their_types_and_an_unused_column_is_not_kept(new_db, tmp_path):
    db = new_db("postgres")
    db("CREATE TABLE notes (id int, price numeric, seen timestamptz, iban text)")
    db("INSERT INTO notes VALUES (1, 0.10, '2026-01-31 23:30+05:30', 'DE02-private')")
    task = {"sql": "SELECT * FROM notes", "row_prompt": "{price:.3f} {seen:%Y}"}
    recording = saved(run_task(labelling(**task), ECHO), tmp_path)
    assert "private" not in (tmp_path / "run.json").read_text()
    seen = []
    replay(labelling(**task | {"row_prompt": lambda row: seen.append(row) or "0.100 2026"}), recording)
    assert seen == [{"id": 1, "price": Decimal("0.10"), "seen": datetime(2026, 1, 31, 18, tzinfo=UTC)}]
    with pytest.raises(AirflowFailException, match="names 'iban', and the recording has only: id, price, seen"):
        replay(labelling(**task | {"row_prompt": "{iban}"}), recording)


def test_a_prompt_function_does_not_bring_a_credentials_column_into_the_journal(new_db):
    notes(new_db("sqlite"), "a")
    task = labelling(sql="SELECT *, 'k' AS API_KEY FROM notes", row_prompt=lambda row: row["body"])
    assert [row.values for row in run_task(task, ECHO).recording.rows] == [{"id": 0, "body": "a"}]


@pytest.mark.slow
def test_a_large_table_keeps_a_sample_from_across_it_and_every_reviewed_row(new_db, tmp_path):
    notes(new_db("sqlite"), map(str, range(1000)))
    task = labelling(output_type=Score, review_when=lambda it: it.stars in (333, 777), allow_modifications=True)
    model = ScriptedModel(lambda turn: Score(stars=int(turn.prompt)))

    def decide(question):
        first, second = sorted(question.content, key=lambda row: row["output"]["stars"])
        return edit({first["row"]: {"stars": 3}}, reject_rows=[second["row"]], reason="Spam.")

    recording = saved(run_task(task, model, answers=[decide]), tmp_path)
    outputs = {int(row.values["body"]): row.output and row.output["stars"] for row in recording.rows}
    assert outputs == {**{n: n for n in range(0, 1000, 16)}, 333: 3, 777: None}
    assert replay(task, recording).output["errors"] == 1
    with pytest.raises(AssertionError, match=r"A person reviewed row .* today no one is asked"):
        replay(labelling(output_type=Score), recording)


def test_rows_with_tools_and_files_need_neither(tmp_path):
    for name in ("a b.txt", "é.txt"):
        (tmp_path / name).write_text(name)
    bank = Bank()
    places = {"source": EachFile(f"{tmp_path}/*.txt"), "output_path": f"{tmp_path}/out.jsonl"}
    task = AgentTableOperator(task_id="t", key="name", row_prompt="Pay.", toolsets=[bank.tools()], **places)
    model = ScriptedModel(lambda turn: call("pay", to=turn.prompt[1].data.decode()), lambda turn: turn.results[0])
    recording = saved(run_task(task, model), tmp_path)
    for file in list(tmp_path.glob("*.*")):
        file.unlink()
    outputs = sorted(row.output for row in replay(task, recording).recording.rows)
    assert (outputs, len(bank.paid), list(tmp_path.glob("*.*"))) == (["paid a b.txt", "paid é.txt"], 2, [])
