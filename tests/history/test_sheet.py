"""A table's results as the page reads them, held against the output table."""

import csv
import io
from decimal import Decimal
from typing import Literal

import pytest
from airflow.providers.agents import Cascade
from airflow.sdk.exceptions import TaskDeferred
from pydantic import BaseModel

from airflow_provider_agents.errors import JournalError
from airflow_provider_agents.history.sheet import RowSelection, SheetReader
from airflow_provider_agents.plugin.grid import as_csv
from airflow_provider_agents.testing import ScriptedEmbedder, ScriptedModel, approve, replay, run_task
from airflow_provider_agents.testing.task import Instance
from tests.history import test_run
from tests.history.test_run import finished
from tests.support.agents import clear, reader_of
from tests.support.tables import embedding, labelling, notes, with_bodies
from tests.support.topics import TOPICS, texts_by_topic

pytestmark = pytest.mark.airflow

shown = test_run.shown
ECHO = ScriptedModel(lambda turn: turn.prompt)


@pytest.fixture
def lite(new_db, storage):
    return notes(new_db("sqlite"), [f"né {n}" for n in range(600)])


def sheet(instance):
    return SheetReader.open(reader_of(instance))


def chosen(instance, **selection):
    reader = sheet(instance)
    count, numbers = reader.choose(RowSelection(**selection))
    rows = list(reader.rows(numbers))
    assert count == len(rows)
    return rows


class Price(BaseModel):
    amount: Decimal | None
    is_odd: bool


def priced(turn):
    number = int(turn.prompt.split()[1])
    return Price(amount=Decimal(number * 37 % 601 - 50) / 4 if number % 7 else None, is_odd=number % 2)


@pytest.mark.parametrize(
    ("selection", "sql"),
    [
        ({"sort": "0"}, "ORDER BY CAST(amount AS REAL) NULLS LAST, id"),
        ({"sort": "key", "is_descending": True}, "ORDER BY id DESC"),
        ({"sort": "prompt"}, "ORDER BY CAST(id AS TEXT)"),
        ({"having": {"1": "true"}, "text": "NÉ 5"}, "WHERE is_odd AND id LIKE '5%' ORDER BY id"),
        ({"text": "né\n 599"}, "WHERE id = 599"),
        ({"text": "id=599"}, "WHERE id = 599"),
        ({"having": {"state": "failed"}}, "WHERE 0"),
    ],
)
@pytest.mark.heavy
def test_a_selection_has_the_rows_that_sql_gives_after_a_crash_too(lite, monkeypatch, selection, sql):
    monkeypatch.setattr("airflow_provider_agents.tables.sheet.builder._ROWS_PER_RUN", 530)
    instance = finished(labelling(output_type=Price, durable=True, rows_per_request=50), ScriptedModel(priced), 300)
    assert [(int(row.key["id"]),) for row in chosen(instance, **selection)] == lite(f"SELECT id FROM labels {sql}")


def test_a_download_has_no_formula_and_keeps_numbers(lite):
    with_bodies(lite, bodies := ["=1+1", " @SUM(A1)", "-2+3", "\t+1", "-2.5", 'a;=1\n"é"'])
    data = b"".join(as_csv(sheet(finished(labelling(), ECHO)), RowSelection()))
    rows = list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))
    assert [row["result"] for row in rows] == [f"'{it}" for it in bodies[:4]] + bodies[4:]


def test_a_failed_try_shows_how_far_it_came(lite):
    model = ScriptedModel(lambda turn: OSError("down") if turn.prompt == "né 3" else "ok")
    with pytest.raises(OSError, match="down"):
        (instance := Instance(labelling(concurrency=1), model)).attempt()
    assert sheet(instance).counts("state") == {"not reached": 596, "answered": 3, "failed": 1}
    assert [row.state for row in chosen(instance, sort="state")[2:5]] == ["answered", "failed", "not reached"]


@pytest.mark.parametrize(
    ("change", "left"), [({"sql": "SELECT * FROM notes LIMIT 1"}, 5), ({"keep_transcript": False}, 0)]
)
def test_nothing_is_left_of_an_earlier_runs_rows(lite, change, left):
    instance = finished(labelling(rows_per_request=100), ECHO)
    instance.task = labelling(rows_per_request=100, **change)
    clear(instance).attempt()
    assert sum("/sheet" in key for key in instance.store.values) == left


@pytest.mark.heavy
def test_a_part_that_has_expired_is_an_error_and_no_empty_page(lite):
    del (instance := finished(labelling(rows_per_request=100), ECHO)).store.values["agents/sheet/rows/1"]
    with pytest.raises(JournalError, match="expired"):
        chosen(instance)


def test_embeddings_are_shown_without_their_numbers(lite):
    instance = finished(embedding(), ScriptedEmbedder(lambda text: [1, 2]))
    assert chosen(instance)[0].cells == ["a vector of 2 numbers"]


def test_each_rejection_has_its_own_reason_in_a_recording_too(lite):
    notes(lite, "abc")
    task, answer = labelling(review_when=bool), approve(reject_rows={0: "Spam.", "id=1": ""}, reason="Unclear.")
    run = run_task(task, ECHO, answers=[answer])
    errors = lite("SELECT row_error FROM labels ORDER BY id")
    assert [error and error.partition(": ")[2] for (error,) in errors] == ["Spam.", "Unclear.", None]
    assert [it.comment for it in replay(task, run.recording).recording.decisions[:2]] == ["Spam.", "Unclear."]


@pytest.mark.heavy
def test_the_page_says_what_packing_and_the_cascade_saved(lite, shown):
    with_bodies(lite, list(topics := texts_by_topic(600, vague=0)))
    model = ScriptedModel(lambda turn: topics[turn.prompt])
    instance = finished(
        labelling(cascade=Cascade(agreement=0.8), rows_per_request=20, output_type=Literal[TOPICS]), model
    )
    ((inferred,),) = lite("SELECT count(*) FROM labels WHERE row_model <> 'scripted'")
    packing, cascade = shown(instance).table.savings
    assert packing.startswith(f"Packing put {600 - inferred} rows in {len(model.requests)} requests, which saved about")
    assert (f"inferred {inferred} of 600 rows" in cascade, sheet(instance).counts("state")["inferred"]) == (
        True,
        inferred,
    )


def test_a_batch_shows_its_turn_and_state(lite, shown):
    notes(lite, "ab")
    with pytest.raises(TaskDeferred):
        (instance := Instance(labelling(batch=True), ECHO)).attempt()
    run = shown(instance, state="deferred")
    assert (run.progress.waiting, run.table.batches[0][:7], "has 2 requests" in run.table.batches[0]) == (
        2,
        "Turn 1:",
        True,
    )
