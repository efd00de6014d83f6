"""Items, deletions and vectors on every database. Each result is read back with the driver alone."""

import json

import pytest
from airflow.sdk.exceptions import AirflowFailException
from pydantic import BaseModel

from airflow_provider_agents import databases
from airflow_provider_agents.testing import ScriptedEmbedder, run_task
from tests.databases import test_source_and_sink
from tests.databases.test_source_and_sink import by_prompt, label
from tests.support.tables import embedding

pytestmark = pytest.mark.heavy

shop = test_source_and_sink.shop


class Line(BaseModel):
    what: str
    count: int


def lines(*names):
    return [Line(what=name, count=len(name)) for name in names]


@pytest.mark.only("postgres")
@pytest.mark.parametrize("name", ["items_are_replaced", "left_the_source", "two_models"])
def test_the_same_holds_for_a_database_with_no_module(shop, monkeypatch, name):
    monkeypatch.delitem(databases._BY_CONN_TYPE, "postgres")
    (test,) = (function for title, function in globals().items() if name in title)
    test(shop)


def test_a_rows_items_are_replaced_together(shop):
    def night(*outputs):
        output = label(shop, by_prompt(*outputs), output_type=list[Line], explode=True, on_row_error="record")
        return output["items"], shop.portable("SELECT id, item, what FROM shop.labels ORDER BY id, item")

    assert night(lines("a", "é", "c"), lines("d"), lines("e", "f")) == (
        6,
        [(1, 0, "a"), (1, 1, "é"), (1, 2, "c"), (2, 0, "d"), (3, 0, "e"), (3, 1, "f")],
    )
    assert night(lines("g"), [], ValueError("no")) == (1, [(1, 0, "g"), (3, 0, None)])
    assert night([], lines("h", "i"), []) == (2, [(2, 0, "h"), (2, 1, "i")])


@pytest.mark.only("postgres", "mysql", "duckdb")
def test_an_item_that_its_column_refuses_is_the_whole_rows_error(shop):
    shop.portable("CREATE TABLE shop.labels (id INTEGER, item INTEGER, result SMALLINT, row_error TEXT)")
    label(shop, by_prompt([1, 2], [3, 10**6, 4], [5]), output_type=list[int], explode=True, on_row_error="record")
    found = shop.portable("SELECT id, item, result FROM shop.labels ORDER BY id, item")
    assert found == [(1, 0, 1), (1, 1, 2), (2, 0, None), (3, 0, 5)]


@pytest.mark.only("sqlite", "postgres")
def test_a_row_may_have_more_items_than_a_statement(shop):
    for count in (11_000, 5_500):
        label(shop, by_prompt([7], list(range(count)), []), output_type=list[int], explode=True)
        assert shop("SELECT count(*), sum(result) FROM labels WHERE item = result") == [(count, sum(range(count)))]


def test_rows_that_left_the_source_are_deleted_but_never_most(shop):
    def night(**more):
        return label(shop, by_prompt(["a"], ["b", "c"], ["d", "e"]), output_type=list[str], explode=True, **more)

    assert night(delete_missing=True)["deleted"] == 0
    shop.portable("DELETE FROM shop.notes WHERE id > 1")
    with pytest.raises(AirflowFailException, match="delete_missing would delete 4 of the 5 rows"):
        night(delete_missing=True)
    assert len(shop.portable("SELECT * FROM shop.labels")) == 5
    assert night(delete_missing=0.8)["deleted"] == 4
    assert shop.portable("SELECT id, item FROM shop.labels") == [(1, 0)]


KEYS = ["DATE '2026-01-0{}'", "CAST('{}.50' AS DECIMAL(6, 2))", "CAST('2026-01-01 10:00:0{}' AS TIMESTAMP)", "'É{}'"]


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.only("postgres", "mysql", "duckdb", "snowflake")
def test_a_key_of_any_type_is_known_again(shop, key):
    shop.portable(
        "CREATE TABLE shop.keyed AS "
        + " UNION ALL ".join(f"SELECT {key.format(n)} AS k, '{n}' AS body" for n in (1, 2, 3))
    )
    for where, deleted in (("", 0), ("", 0), (" WHERE body <> '2'", 1)):
        given = {"sql": f"SELECT * FROM {shop.name('keyed')}{where}", "key": "k", "delete_missing": True}
        assert label(shop, by_prompt("a", "b", "c"), **given)["deleted"] == deleted
    assert shop.portable("SELECT result FROM shop.labels ORDER BY result") == [("a",), ("c",)]


def test_a_vector_is_an_array_or_json_and_two_models_are_never_mixed(shop):
    def embed(name, where=""):
        model = ScriptedEmbedder(
            lambda text: ValueError() if text == "3" else [int(text), -0.25, 2**-20], model_name=name
        )
        query = {"sql": f"SELECT * FROM {shop.name('notes')}{where}", "output_table": shop.name("vectors")}
        run_task(embedding(on_row_error="record", **query), model)
        rows = shop.portable("SELECT embedding, row_model FROM shop.vectors WHERE row_error IS NULL ORDER BY id")
        return [(json.loads(it) if isinstance(it, str | bytes) else list(it), model) for it, model in rows]

    assert embed("old") == [(pytest.approx([n, -0.25, 2**-20]), "old") for n in (1, 2)]
    with pytest.raises(AirflowFailException, match=r"1 rows .* row_model is not 'new'"):
        embed("new", " WHERE id = 1")
    assert [model for _, model in embed("new", " WHERE id < 3")] == ["new", "new"]


def test_provenance_is_written_and_its_time_is_one(shop):
    for _ in range(2):
        output = label(shop, by_prompt("a", "b", "c"), provenance=True)
    query = "SELECT DISTINCT row_model, row_version, row_reviewer FROM shop.labels WHERE row_asked_at IS NOT NULL"
    assert (shop.portable(query), output["errors"]) == ([("scripted", output["version"], None)], 0)
