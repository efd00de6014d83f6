"""A task instance works on the rows that it read, and a finished key stays finished."""

import random
import shutil
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.providers.agents import AgentTableOperator
from airflow.sdk.exceptions import AirflowFailException
from pydantic import BaseModel

from airflow_provider_agents.testing import ScriptedModel, approve, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import clear, retry, waits
from tests.support.tables import labelling, notes


class Price(BaseModel):
    amount: int


def failed(task, reply):
    instance = Instance(task, ScriptedModel(reply))
    with pytest.raises(ConnectionError):
        instance.attempt()
    return instance


def prompts_after(instance, go_on, task=None, reply=lambda turn: turn.prompt):
    instance.task, instance.model = task or instance.task, ScriptedModel(reply)
    go_on(instance).attempt()
    return [turn.prompt for turn in instance.model.requests]


def stopping(turn):
    return ConnectionError() if "stop" in turn.prompt else turn.prompt


@pytest.fixture
def lite(new_db, storage):
    return notes(new_db("sqlite"), ["a", "b", "stop", "d"])


def results(db):
    return [result for (result,) in db("SELECT result FROM labels ORDER BY id")]


@pytest.mark.parametrize("durable", [True, False])
@pytest.mark.parametrize("go_on", [retry, clear])
@pytest.mark.parametrize(
    "reading",
    [
        {"row_prompt": "{amount}"},
        {"row_prompt": lambda row: str(row["amount"])},
        {"sql": "SELECT * FROM renamed", "row_prompt": "{euros}"},
    ],
    ids=["template", "function", "view"],
)
def test_writing_in_place_never_asks_about_the_tasks_own_answers(new_db, storage, reading, go_on, durable):
    (db := new_db("sqlite"))(
        "CREATE TABLE prices (id INT, amount INT)", "INSERT INTO prices VALUES (1, 5), (2, 7), (3, 9)"
    )
    db("CREATE VIEW renamed AS SELECT id, amount AS euros FROM prices")
    given = {"sql": "SELECT * FROM prices", "output_table": "prices", "output_type": Price, "concurrency": 1}

    def cents_but_for(bad):
        return lambda turn: ConnectionError() if turn.prompt == bad else Price(amount=int(turn.prompt) * 100)

    instance = failed(labelling(durable=durable, **given | reading), cents_but_for("9"))
    with pytest.raises(ConnectionError):
        prompts_after(instance, go_on, reply=cents_but_for("9" if durable else "5"))
    prompts_after(instance, go_on, reply=cents_but_for(None))
    assert db("SELECT amount FROM prices ORDER BY id") == [(500,), (700,), (900,)]


def test_a_retry_does_not_read_the_source_and_success_removes_the_rows(lite):
    instance = failed(labelling(durable=True, concurrency=1), stopping)
    lite("DROP TABLE notes")
    assert "agents/snapshot" in instance.store.values
    assert (prompts_after(instance, retry), results(lite)) == (["stop", "d"], ["a", "b", "stop", "d"])
    assert "agents/snapshot" not in instance.store.values


def test_a_clear_takes_mended_and_new_rows_and_keeps_what_is_finished(lite, log):
    instance = failed(labelling(durable=True, concurrency=1), stopping)
    lite("UPDATE notes SET body = body || '!'", "UPDATE notes SET body = 'c' WHERE id = 2")
    lite("DELETE FROM notes WHERE id = 1", "INSERT INTO notes VALUES (4, 'e')", "DROP TABLE labels")
    assert (prompts_after(instance, clear), results(lite)) == (["c", "d!", "e"], ["a", "b", "c", "d!", "e"])
    assert (instance.run.output["rows"], "1 have changed in the source and 1 have left" in str(log)) == (5, True)


@pytest.mark.parametrize("go_on", [retry, clear])
@pytest.mark.parametrize("edited", ["{body}?", lambda row: f"{row['body']}?"], ids=["template", "function"])
def test_an_edit_of_the_row_prompt_asks_again_though_the_task_has_written_beside_it(lite, go_on, edited):
    lite("ALTER TABLE notes ADD result TEXT")
    given = {"durable": True, "concurrency": 1, "output_table": "notes"}
    instance = failed(labelling(**given), stopping)
    assert prompts_after(instance, go_on, labelling(row_prompt=edited, **given)) == ["a?", "b?", "stop?", "d?"]


def test_but_not_about_a_row_whose_values_have_changed_since(lite):
    instance = failed(labelling(durable=True, concurrency=1), stopping)
    lite("UPDATE notes SET body = 'overwritten' WHERE body = 'b'")
    edited = labelling(row_prompt="{body}?", durable=True, concurrency=1)
    assert (prompts_after(instance, retry, edited), results(lite)[1]) == (["a?", "stop?", "d?"], "b")


def test_keys_come_back_from_a_wait_in_their_own_types(tmp_path, storage):
    keys = {
        "at": datetime(2026, 3, 29, 1, 30, 0, 7, UTC),
        "day": date(2026, 1, 31),
        "price": Decimal("19.90"),
        "blob": b"\xff\0",
        "name": f"Größe {UUID(int=7)}",
    }
    pq.write_table(pa.Table.from_pylist([keys]), tmp_path / "in.parquet")
    files = {"source": f"{tmp_path}/in.parquet", "output_path": f"{tmp_path}/out/a.parquet"}
    task = AgentTableOperator(task_id="t", key=list(keys), row_prompt="{name}", review_when=bool, **files)
    run_task(task, ScriptedModel("ok"), answers=[lambda _: (tmp_path / "in.parquet").unlink() or approve()])
    assert pq.read_table(files["output_path"]).to_pylist() == [keys | {"result": "ok", "row_error": None}]


def large(db):
    chance = random.Random(0)
    return notes(db, [*(chance.randbytes(100_000).hex() for _ in range(60)), "stop"])


@pytest.mark.heavy
def test_a_large_snapshot_is_under_the_checkpoint_path_until_the_task_is_done(lite, storage):
    large(lite)
    instance = failed(
        labelling(durable=True, concurrency=1), lambda turn: stopping(turn) if turn.prompt == "stop" else "ok"
    )
    assert (len(instance.store.values["agents/snapshot"]) < 2000, len(list(storage.iterdir()))) == (True, 1)
    assert (prompts_after(instance, retry), list(storage.iterdir())) == (["stop"], [])


def test_a_retry_that_cannot_reach_it_says_what_to_share(lite, monkeypatch, tmp_path):
    large(lite)
    instance = failed(labelling(durable=True), lambda turn: ConnectionError())
    monkeypatch.setenv("AIRFLOW__AGENTS__CHECKPOINT_PATH", str(tmp_path / "another worker"))
    with pytest.raises(ConnectionError, match=r"Every worker must reach the same \[agents\] checkpoint_path"):
        prompts_after(instance, retry)
    assert instance.model.requests == []


def test_a_wait_whose_rows_have_expired_is_no_success(lite):
    waits(instance := Instance(labelling(review_when=bool), ScriptedModel("ok")))
    del instance.store.values["agents/snapshot"]
    instance.answer(approve())
    with pytest.raises(AirflowFailException, match="were deleted or have expired"):
        instance.attempt(resumed=True)


def test_a_stored_row_has_no_secret(lite, secret):
    notes(lite, [f"It is {secret}.", "stop"])
    instance = failed(labelling(durable=True), stopping)
    text = instance.store.values["agents/snapshot"]
    assert ("It is ***." in text, secret in text) == (True, False)


@pytest.mark.parametrize("go_on", [retry, clear])
def test_a_reused_row_stays_finished_when_the_cache_is_gone(lite, storage, go_on):
    run_task(labelling(reuse=True, sql="SELECT * FROM notes WHERE id < 2"), ScriptedModel("cached"))
    instance = failed(labelling(reuse=True, durable=True, concurrency=1), stopping)
    shutil.rmtree(storage)
    lite("UPDATE notes SET body = 'overwritten' WHERE id < 2", "DROP TABLE labels")
    assert (prompts_after(instance, go_on), results(lite)) == (["stop", "d"], ["cached", "cached", "stop", "d"])
    assert instance.run.output["reused"] == 2
