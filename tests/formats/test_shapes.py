"""What a release left of packs, cascades, parts, groups, checks, embeddings and Python tasks opens whole."""

import json
from pathlib import Path

import pytest

from airflow_provider_agents.history.sheet import RowSelection, SheetReader
from airflow_provider_agents.hitl.questions import Question
from airflow_provider_agents.journal.entries import FORMAT
from airflow_provider_agents.testing import approve
from tests.formats.files import put_back
from tests.formats.shapes import CASES, NOTES, TICKETS, instance, payments
from tests.support.agents import Bank, reader_of, retry
from tests.support.python_task import PythonTries

RESULTS = {
    "packs": [f"GRÖSSE {n}" for n in range(9)],
    "parts": [f"{row}.{n}" for row in range(4) for n in range(3)],
    "groups": [f"GRÖSSE {n}\n\nGRÖSSE {n + 1}" for n in (0, 2, 4, 6)],
    "spot check": [f"GRÖSSE {n}" for n in range(8)],
    "embeddings": [[len(text), n] for n, text in enumerate(NOTES)],
}


@pytest.fixture(params=range(3, FORMAT + 1))
def saved(request):
    return json.loads(Path(__file__).with_name(f"shapes-{request.param}.json").read_text())


@pytest.fixture
def db(new_db):
    return new_db("sqlite")


def restore(case, db, storage):
    db(*case["database"][1:-1])
    put_back(case["files"], storage)


def check_the_table(name, db):
    if name == "embeddings":
        assert [json.loads(it) for (it,) in db("SELECT embedding FROM labels ORDER BY id")] == RESULTS[name]
        return
    order = {"parts": "id, item", "groups": "pair"}.get(name, "id")
    results = [result for (result,) in db(f"SELECT result FROM labels ORDER BY {order}")]
    if name == "cascade":
        assert sum(got == wanted for got, wanted in zip(results, TICKETS.values(), strict=True)) >= 0.8 * len(TICKETS)
    else:
        assert results == RESULTS[name]


@pytest.mark.parametrize("name", CASES)
def test_a_stopped_table_goes_on_from_its_journal(saved, db, storage, name):
    restore(case := saved[f"{name}, stopped"], db, storage)
    (stopped := instance(name, asked := [])).store.values = case["state"]
    if "agents/question" in case["state"]:
        stopped.run.questions.append(Question.load(json.loads(case["state"]["agents/question"])))
        stopped.answer(approve())
        stopped.attempt(resumed=True)
    else:
        retry(stopped).attempt()
    assert (bool(asked), bool(case["answered"]), set(asked) & set(case["answered"])) == (True, True, set())
    assert stopped.run.output.get("reused", 0) == 0 or name == "embeddings"  # Its vectors lie with those for reuse.
    check_the_table(name, db)


@pytest.mark.parametrize("name", CASES)
def test_the_next_night_asks_no_model_and_no_person(saved, db, storage, name):
    restore(saved[f"{name}, night"], db, storage)
    db("DELETE FROM labels")
    run = instance(name, asked := []).finish()
    assert (asked, run.questions) == ([], [])
    check_the_table(name, db)


@pytest.mark.parametrize(("name", "rows"), [("packs", 9), ("cascade", 600), ("parts", 4), ("groups", 4)])
def test_the_grid_of_a_finished_table_opens(saved, db, storage, name, rows):
    restore(case := saved[f"{name}, night"], db, storage)
    (finished := instance(name, [])).store.values = case["state"]
    sheet = SheetReader.open(reader_of(finished))
    assert len(list(sheet.rows(sheet.choose(RowSelection())[1]))) == rows


def test_a_python_task_goes_on(saved):
    (tries := PythonTries()).store.values = saved["Python task"]["state"]
    tries.ti.try_number = 1
    model, pay_both = payments(bank := Bank())
    assert (tries.attempt(pay_both), bank.paid, len(model.requests)) == (["paid Åsa", "paid Bo"], [], 1)
