"""What AgentTableOperator does on every database. Each result is read back with the driver alone."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from types import SimpleNamespace

import pytest
from airflow.providers.agents import AgentTableOperator
from airflow.sdk.exceptions import AirflowFailException
from pydantic import AwareDatetime, BaseModel

from airflow_provider_agents import databases
from airflow_provider_agents.databases.base import Database
from airflow_provider_agents.databases.stage import Stage
from airflow_provider_agents.tables.row import OutputRow, Row
from airflow_provider_agents.tables.sinks.shape import Shape
from airflow_provider_agents.tables.sinks.sql import open_table
from airflow_provider_agents.testing import ScriptedModel, run_task
from airflow_provider_agents.values.columns import layout_for
from tests.support.tables import labelling, notes

pytestmark = pytest.mark.heavy

AWKWARD = "Größe 😀 İ 'a' \"b\" \\n 100% %s ? :x $1 {y} \r\n\t "


class Everything(BaseModel):
    Order: int
    share: float
    price: Decimal
    sure: bool
    note: str
    nothing: str | None
    day: date
    at: AwareDatetime
    tags: list[str]
    more: dict[str, int | None]


EVERYTHING = Everything(
    Order=2**53 + 1,
    share=0.1 + 0.2,
    price=Decimal("19.99"),
    sure=False,
    note=AWKWARD,
    nothing=None,
    day=date(2026, 1, 31),
    at="2041-03-08T02:30:00.000001+05:45",
    tags=[AWKWARD, ""],
    more={"a": None, "É": 2**40},
)


@pytest.fixture
def shop(warehouse):
    warehouse.portable(
        "CREATE TABLE shop.notes (id INTEGER, body VARCHAR(40))",
        "INSERT INTO shop.notes VALUES (1, '1'), (2, '2'), (3, '3')",
    )
    return warehouse


def label(shop, reply, **arguments):
    given = {"sql": f"SELECT * FROM {shop.name('notes')}", "key": "id", "row_prompt": "{body}"}
    task = AgentTableOperator(task_id="t", conn_id="db", **{**given, "output_table": shop.name("labels"), **arguments})
    return run_task(task, reply if isinstance(reply, ScriptedModel) else ScriptedModel(reply)).output


def by_prompt(*outputs):
    return lambda turn: outputs[int(turn.prompt) - 1]


def test_every_type_arrives_whole_in_a_new_table_and_again_in_an_old_one(shop):
    for output in (EVERYTHING.model_copy(update={"price": Decimal(1), "nothing": "a"}), EVERYTHING):
        assert label(shop, output, output_type=Everything)["rows"] == 3
    rows = shop.portable("SELECT * FROM shop.labels ORDER BY 1")
    assert [row[0] for row in rows] == [1, 2, 3]
    stored = dict(zip(Everything.model_fields, rows[0][1:], strict=True))
    stored |= {name: json.loads(stored[name]) for name in ("tags", "more") if isinstance(stored[name], str)}
    if shop.kind == "mysql":
        stored["at"] = stored["at"].replace(tzinfo=UTC)
    assert Everything(**stored) == EVERYTHING


def test_rows_are_updated_in_place_and_new_ones_are_added(shop):
    shop.portable(
        "CREATE TABLE shop.labels (other VARCHAR(9), RESULT INTEGER, ID INTEGER)",
        "INSERT INTO shop.labels VALUES ('kept', 0, 2), ('apart', 0, 9)",
    )
    label(shop, by_prompt(10, 20, 30), output_type=int, row_prompt=lambda row: row["body"])
    rows = shop.portable("SELECT id, result, other FROM shop.labels ORDER BY id")
    assert rows == [(1, 10, None), (2, 20, "kept"), (3, 30, None), (9, 0, "apart")]


def test_keys_of_several_types_find_their_rows_again(shop):
    shop.portable(
        "CREATE TABLE shop.sales (code VARCHAR(9), day DATE, sold TIMESTAMP, amount DECIMAL(8, 2))",
        "INSERT INTO shop.sales VALUES ('007', DATE '2026-01-31', TIMESTAMP '2026-03-08 02:30:00', 1.10),"
        " ('Ünï''%s', DATE '2026-01-31', TIMESTAMP '2026-03-08 02:30:01', 1.10)",
    )
    given = {"sql": f"SELECT * FROM {shop.name('sales')}", "key": ["code", "day", "sold", "amount"]}
    for result in (1, 2):
        label(shop, result, output_type=int, row_prompt="{code}", **given)
    same = " AND ".join(f"a.{key} = b.{key}" for key in given["key"][1:]) + " AND a.code = b.code"
    same = same.replace("b.code", "BINARY b.code") if shop.kind == "mysql" else same
    count = f"SELECT COUNT(*) AS n FROM {shop.name('labels')}"
    assert (shop(count), shop(f"{count} a JOIN {shop.name('sales')} b ON {same} WHERE result = 2")) == ([(2,)], [(2,)])


def test_an_empty_query_makes_a_table_that_a_later_one_fills(shop):
    assert label(shop, 1, output_type=int, sql=f"SELECT * FROM {shop.name('notes')} WHERE id < 0")["rows"] == 0
    label(shop, 7, output_type=int)
    expected = ["1", "2", "3"] if shop.kind == "sqlite" else [1, 2, 3]  # SQLite's results have no types.
    assert [key for (key,) in shop.portable("SELECT id FROM shop.labels WHERE result = 7 ORDER BY id")] == expected


@pytest.mark.parametrize(
    ("column", "kind", "good", "bad"),
    [
        ("DECIMAL(18, 2)", Decimal, "19.99", "0.12345678901234567891"),
        ("DECIMAL(18, 1)", Decimal, "20", "19.999999999999999999"),
        ("INTEGER", int, 7, 10**40 + 1),
    ],
)
def test_a_value_that_its_column_would_change_is_that_rows_error(shop, column, kind, good, bad):
    shop.portable(f"CREATE TABLE shop.labels (id INTEGER, result {column}, row_error VARCHAR(2000))")
    assert (
        label(shop, by_prompt(kind(good), kind(bad), kind(good)), output_type=kind, on_row_error="record")["errors"]
        == 1
    )
    first, second, third = shop.portable("SELECT result, row_error FROM shop.labels ORDER BY id")
    assert (Decimal(str(first[0])), first[1], third) == (Decimal(good), None, first)
    assert (second[0], "The table refused" in second[1]) == (None, True)


@pytest.mark.only("postgres", "redshift", "mysql")
def test_text_is_not_cut_to_fit(shop):
    shop("CREATE TABLE labels (id INTEGER, result VARCHAR(3), row_error TEXT)")
    label(shop, by_prompt("abc", "abcd", "abc "), on_row_error="record", max_error_rate=1)
    assert shop("SELECT result FROM labels ORDER BY id") == [("abc",), (None,), (None,)]


@pytest.mark.but("snowflake", "bigquery")
def test_a_failed_check_is_that_rows_error(shop):
    if shop.kind == "trino" and not shop.engine:
        pytest.skip("Iceberg has no CHECK.")
    shop.portable("CREATE TABLE shop.labels (id INTEGER, result INTEGER, row_error VARCHAR(2000), CHECK (result < 6))")
    assert label(shop, by_prompt(1, 9, 3), output_type=int, on_row_error="record")["errors"] == 1
    assert shop("SELECT result FROM labels ORDER BY id") == [(1,), (None,), (3,)]


TRIGGER = "CREATE TRIGGER t BEFORE INSERT ON labels FOR EACH ROW "
FUNCTION = """CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS
    $$BEGIN IF NEW.result = 9 THEN {}; END IF; RETURN NEW; END$$"""
TRIGGERS = {
    "sqlite": [[f"{TRIGGER} WHEN NEW.result = 9 BEGIN SELECT RAISE({how}); END"] for how in ("ABORT, 'no'", "IGNORE")],
    "postgres": [[FUNCTION.format(how), f"{TRIGGER} EXECUTE FUNCTION f()"] for how in ("RAISE 'no'", "RETURN NULL")],
    "mysql": [[f"{TRIGGER} IF NEW.result = 9 THEN SIGNAL SQLSTATE '{state}'; END IF"] for state in ("45000", "23000")],
}


@pytest.mark.only(*TRIGGERS)
@pytest.mark.parametrize("way", [0, 1])
def test_a_row_that_a_trigger_refuses_or_drops_has_that_as_its_error(shop, way):
    shop("CREATE TABLE labels (id INTEGER, result INTEGER, row_error TEXT)", *TRIGGERS[shop.kind][way])
    assert label(shop, by_prompt(1, 9, 3), output_type=int, on_row_error="record")["errors"] == 1
    assert shop("SELECT result FROM labels ORDER BY id") == [(1,), (None,), (3,)]


@pytest.mark.only("mysql")
def test_a_time_is_the_same_instant_whatever_the_servers_zone(shop):
    shop("CREATE TABLE labels (id INTEGER, result TIMESTAMP NULL, row_error TEXT)")
    times = [datetime.fromisoformat(f"2026-01-01T10:00:{seconds}-03:00") for seconds in ("00", "00.5", "01")]
    label(shop, by_prompt(*times), output_type=datetime, on_row_error="record")
    expected = [(times[0].timestamp(),), (None,), (times[2].timestamp(),)]
    assert shop("SELECT UNIX_TIMESTAMP(result) FROM labels ORDER BY id") == expected


@pytest.mark.only("mysql")
def test_a_timestamp_key_finds_its_instant_here_and_in_another_database(shop, new_db):
    shop("CREATE TABLE ev (ts TIMESTAMP NULL, result TEXT)", "INSERT INTO ev (ts) VALUES (FROM_UNIXTIME(1767241800))")
    other = new_db("postgres", "other")
    other("CREATE TABLE ev (ts TIMESTAMPTZ, result TEXT)", "INSERT INTO ev VALUES (to_timestamp(1767241800))")
    for conn_id, db in (("db", shop), ("other", other)):
        label(
            shop, "a", sql="SELECT ts FROM ev", key="ts", row_prompt="{ts}", output_table="ev", output_conn_id=conn_id
        )
        assert db("SELECT result FROM ev") == [("a",)]


@pytest.mark.only("mysql")
def test_the_key_zero_is_not_renumbered_and_a_float_key_is_refused(shop):
    shop("CREATE TABLE labels (id INT PRIMARY KEY AUTO_INCREMENT, result TEXT)", "INSERT INTO notes VALUES (0, '0')")
    label(shop, lambda turn: turn.prompt)
    assert shop("SELECT * FROM labels ORDER BY id") == [(n, str(n)) for n in range(4)]
    shop("ALTER TABLE labels MODIFY id FLOAT")
    with pytest.raises(AirflowFailException, match="too inexact for a key"):
        label(shop, "a")


@pytest.mark.only("postgres", "mysql")
def test_an_error_names_the_column_and_is_cut_to_fit_its_own(shop):
    shop("CREATE TABLE labels (id INTEGER, result VARCHAR(3), row_error VARCHAR(20))")
    assert label(shop, by_prompt("a", "é" * 99, "c"), on_row_error="record")["errors"] == 1
    with pytest.raises(Exception, match=r"the result: .*\bresult\b"):
        label(shop, "abcd")


@pytest.mark.only("postgres", "duckdb")
def test_a_list_goes_into_an_array_and_a_short_float_into_four_bytes(shop):
    class Output(BaseModel):
        tags: list[str | None]
        share: float

    shop("CREATE TABLE labels (id INTEGER, tags TEXT[], share REAL, row_error TEXT)")
    outputs = [Output(tags=[AWKWARD, None, "NULL", "{,}"], share=share) for share in (0.1, 0.123456789012, 0.5)]
    assert label(shop, by_prompt(*outputs), output_type=Output, on_row_error="record")["errors"] == 1
    assert shop("SELECT tags FROM labels ORDER BY id") == [(outputs[0].tags,), (None,), (outputs[0].tags,)]


@pytest.mark.parametrize(
    ("columns", "key", "message"),
    [
        ("id INTEGER, result DATE", "id", "(?i)result is DATE, which cannot hold a whole number"),
        ("body INTEGER, result INTEGER", "body", "would change the key '007' to 7"),
    ],
)
def test_a_table_that_does_not_fit_is_refused_before_any_request(shop, columns, key, message):
    shop.portable(f"CREATE TABLE shop.labels ({columns})", "INSERT INTO shop.notes VALUES (4, '007')")
    with pytest.raises(AirflowFailException, match=message):
        label(shop, model := ScriptedModel(1), output_type=int, key=key)
    assert not model.requests


@pytest.mark.only("mysql")
def test_keys_that_differ_in_case_are_refused_by_a_table_that_ignores_it_and_kept_by_a_new_one(shop):
    shop("INSERT INTO notes VALUES (4, 'ab'), (5, 'AB')", "CREATE TABLE old (body VARCHAR(9), result INTEGER)")
    with pytest.raises(AirflowFailException, match="takes the keys 'ab' and 'AB' for one"):
        label(shop, 1, output_type=int, key="body", output_table="old")
    label(shop, 1, output_type=int, key="body")
    assert shop("SELECT COUNT(*) FROM labels") == [(5,)]


@pytest.mark.parametrize(
    ("column", "keys", "message"),
    [
        ("DECIMAL(10, 2)", ["1.1", "2", "1.10"], "takes the keys '1.1' and '1.10' for one"),
        ("DECIMAL(10, 2)", ["007"], "would change the key '007' to 7[.0]*, where TEXT would not"),
        ("INTEGER", ["7", "7.0"], "takes the keys '7' and '7.0' for one"),
        ("DOUBLE PRECISION", ["7", "7.0"], "takes the keys '7' and '7.0' for one"),
        ("DOUBLE PRECISION", ["007"], "would change the key '007' to 7"),
        ("DOUBLE PRECISION", ["1e3"], "would change the key '1e3' to 1000"),
    ],
)
@pytest.mark.only("sqlite", "postgres", "duckdb", "mysql")
def test_text_keys_that_a_column_of_numbers_would_merge_or_respell_are_refused(shop, tmp_path, column, keys, message):
    shop(f"CREATE TABLE labels (id {column}, result INTEGER)")
    (source := tmp_path / "keys.csv").write_text("id,body\n" + "".join(f"{key},a\n" for key in keys))
    with pytest.raises(AirflowFailException, match=message):
        run_task(labelling(sql=None, source=str(source), output_type=int), model := ScriptedModel(1))
    assert not model.requests


def label_keys(folder, keys, model, **options):
    """Each key is given as JSON has it."""
    (source := folder / "keys.jsonl").write_text("".join(f'{{"id": {key}, "body": "a"}}\n' for key in keys))
    return run_task(labelling(sql=None, source=str(source), output_type=int, **options), model)


@pytest.mark.parametrize(
    ("stored", "key", "shown"), [("1", "1.0", "1.0"), ("1.0", "1", "1"), ("1.10", "1.10", "1.1"), ("007", "7", "7")]
)
@pytest.mark.only("sqlite", "postgres", "duckdb", "mysql")
def test_a_number_is_refused_as_a_key_if_the_table_has_it_as_other_text(shop, tmp_path, stored, key, shown):
    shop("CREATE TABLE labels (id VARCHAR(9), result INTEGER)", f"INSERT INTO labels VALUES ('{stored}', 0)")
    with pytest.raises(AirflowFailException, match=f"has the key {shown}, and the table labels has it as '{stored}'"):
        label_keys(tmp_path, [key], model := ScriptedModel(1), delete_missing=True)
    assert (model.requests, shop("SELECT * FROM labels")) == ([], [(stored, 0)])


@pytest.mark.parametrize(
    ("column", "keys"),
    [("DECIMAL(10, 2)", ['"1.00"', '"10.00"']), ("INTEGER", ["1.0", "10.0"]), ("INTEGER", ['"1.0"', '"10.0"'])],
)
@pytest.mark.only("sqlite", "postgres", "duckdb", "mysql")
def test_a_whole_number_finds_its_row_with_zeros_after_the_point(shop, tmp_path, column, keys):
    shop(f"CREATE TABLE labels (id {column}, result INTEGER)", "INSERT INTO labels VALUES (1, 0)")
    label_keys(tmp_path, keys, ScriptedModel(5))
    assert shop("SELECT * FROM labels ORDER BY id") == [(1, 5), (10, 5)]


@pytest.mark.only("postgres", "duckdb", "mysql")
def test_a_fraction_is_not_rounded_to_anothers_key(shop, tmp_path):
    shop("CREATE TABLE labels (id INTEGER, result INTEGER)", "INSERT INTO labels VALUES (2, 0)")
    with pytest.raises(AirflowFailException, match=r"does not fit: .*1\.5"):
        label_keys(tmp_path, ["1.0", "1.5"], ScriptedModel(5))


@pytest.mark.only("sqlite", "postgres", "duckdb", "mysql")
def test_a_new_table_has_text_keys_for_numbers_that_no_bigint_holds(shop, tmp_path):
    label_keys(tmp_path, keys := [2**63, 2**64 + 1, -(2**63) - 1], ScriptedModel(5))
    assert sorted(shop("SELECT * FROM labels")) == sorted((str(key), 5) for key in keys)
    label_keys(tmp_path, keys := [-(2**63), 2**63 - 1], ScriptedModel(5), output_table="fitting")
    assert sorted(shop("SELECT id FROM fitting")) == [(key,) for key in keys]


@pytest.mark.parametrize(
    ("column", "twins"),
    [
        ("TIMESTAMPTZ", ["2026-01-31T23:30:00+05:30", "2026-01-31 18:00Z"]),
        ("TIMESTAMP", ["2026-01-31T10:00", "2026-01-31 10:00:00"]),
        ("DATE", ["2026-01-31", "20260131"]),
        ("UUID", ["12345678-1234-5678-1234-56781234567a", "1234567812345678123456781234567a"]),
    ],
)
@pytest.mark.only("postgres")
def test_so_are_two_spellings_of_one_time_or_uuid(shop, tmp_path, column, twins):
    shop(f"CREATE TABLE labels (id {column}, result INTEGER)")
    (source := tmp_path / "keys.csv").write_text("id,body\n" + "".join(f"{key},a\n" for key in twins))
    with pytest.raises(AirflowFailException, match=re.escape("takes the keys {!r} and {!r} for one".format(*twins))):
        run_task(labelling(sql=None, source=str(source), output_type=int), ScriptedModel(1))


def test_a_row_that_fails_again_does_not_fail_the_run(shop):
    given = {"output_type": int, "on_row_error": "record"}
    assert label(shop, by_prompt(1, ValueError("no"), 3), **given)["errors"] == 1
    again = f"SELECT * FROM {shop.name('notes')} WHERE id = 2"
    assert label(shop, ValueError("no"), sql=again, **given)["errors"] == 1


@pytest.mark.slow
def test_many_rows_take_few_statements(shop, monkeypatch):
    values = ", ".join(f"({n}, '{n}')" for n in range(4, 301))
    shop.portable(f"INSERT INTO shop.notes VALUES {values}")
    calls = []
    for name in ("run", "fetch"):
        real = getattr(Database, name)
        monkeypatch.setattr(Database, name, lambda *args, real=real: calls.append(args[1]) or real(*args))
    label(shop, lambda turn: int(turn.prompt), output_type=int)
    assert shop.portable("SELECT COUNT(*) AS n FROM shop.labels WHERE id = result") == [(300,)]
    assert len(calls) < 40


@pytest.mark.only("duckdb")
def test_a_database_in_memory_is_refused_as_a_destination(warehouse, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_DB", json.dumps({"conn_type": "duckdb"}))
    with pytest.raises(AirflowFailException, match="in memory, where labels would be lost"):
        label(warehouse, 1, sql="SELECT 1 AS id, 'a' AS body")


def test_any_other_database_is_written_through_sqlalchemy(new_db, monkeypatch):
    db = notes(new_db("postgres"), ["1", "2", "3"])
    monkeypatch.delitem(databases._BY_CONN_TYPE, "postgres")
    for outputs in ([EVERYTHING] * 3, [EVERYTHING, EVERYTHING.model_copy(update={"Order": 10**30}), EVERYTHING]):
        run = run_task(labelling(output_type=Everything, on_row_error="record"), ScriptedModel(by_prompt(*outputs)))
    first, second, _ = db("SELECT * FROM labels ORDER BY id")
    assert (run.output["errors"], first) == (1, (0, *EVERYTHING.model_dump().values(), None))
    assert "The table refused" in second[-1]


@pytest.mark.only("sqlite", "postgres", "mysql")
@pytest.mark.parametrize("key", ["", "PRIMARY KEY"])
def test_two_runs_that_write_at_once_leave_one_row_for_each_key(shop, key, monkeypatch):
    """Each write waits, once it has seen which keys the table has, for the other to have done so too."""
    shop(f"CREATE TABLE labels (id INTEGER {key}, result TEXT, row_error TEXT)")
    both, matched = threading.Barrier(2), Stage.matched

    def matched_and_waiting(stage, **options):
        found = matched(stage, **options)
        with suppress(threading.BrokenBarrierError):
            both.wait(2)
        return found

    monkeypatch.setattr(Stage, "matched", matched_and_waiting)
    sinks = [open_table("db", "labels", [], [], Shape({"id": int}, layout_for(str, ["id"]), True)) for _ in range(2)]
    rows = [[OutputRow(Row({"id": n}), name) for n in range(3)] for name in "ab"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda sink, some: sink.write(some, lambda: None), sinks, rows))
    assert [it.refusal for some in rows for it in some] == [None] * 6
    assert shop("SELECT count(*), count(DISTINCT id), count(DISTINCT result) FROM labels") == [(3, 3, 1)]


@pytest.mark.but("redshift")
def test_a_key_of_bytes_finds_its_row_again(shop):
    keys = [b"\0\xff'", b"ab"]
    shape = Shape({"id": bytes}, layout_for(str, ["id"]), False)
    rows = [Row({"id": key}, position) for position, key in enumerate(keys)]
    for text in ("old", "new"):
        written = [OutputRow(row, text) for row in rows]
        open_table("db", shop.name("labels"), rows, (), shape).write(written, lambda: None)
    found = shop.portable("SELECT id, result FROM shop.labels")
    assert sorted((bytes(key), text) for key, text in found) == [(key, "new") for key in keys]


class Measured(BaseModel):
    found: dict[str, float]
    sure: bool


def test_a_plain_float_in_json_and_both_booleans_are_written(shop):
    model = ScriptedModel(lambda turn: Measured(found={"x": 67.174118}, sure=turn.prompt == "1"))
    label(shop, model, output_type=Measured)
    rows = shop.portable("SELECT found, sure FROM shop.labels ORDER BY id")
    read = [(json.loads(found) if isinstance(found, str) else found, bool(sure)) for found, sure in rows]
    assert read == [({"x": 67.174118}, sure) for sure in (True, False, False)]


@pytest.mark.only("trino")
@pytest.mark.parametrize(
    "said",
    [
        "Failed to commit: Found conflicting files that can contain records matching true",
        "Found new conflicting delete files that can apply to records",
        "Resources exceeded: Too many DML statements outstanding against table a:shop.labels, limit is 20.",
        "000625 (57014): Your statement was aborted because the number of waiters for this lock exceeds the limit.",
    ],
)
def test_a_write_that_meets_anothers_is_tried_again(shop, said):
    shop.engine.conflicts += [said] * 2
    assert (label(shop, "ok")["rows"], shop.engine.conflicts) == (3, [])
    assert shop.portable("SELECT result FROM shop.labels") == [("ok",)] * 3


@pytest.mark.only("bigquery")
def test_a_table_whose_every_update_is_billed_is_updated_twice(shop, monkeypatch):
    monkeypatch.setattr("airflow_provider_agents.tables.writer._SECONDS_BETWEEN_WRITES", 0.01)
    shop.engine.duckdb.execute("INSERT INTO shop.notes SELECT range, 'x' FROM range(4, 6001)")
    shop.portable("CREATE TABLE shop.labels (id INTEGER, result VARCHAR)")
    shop.portable("INSERT INTO shop.labels SELECT id, 'old' FROM shop.notes")
    label(shop, "new")
    assert shop.portable("SELECT result, COUNT(*) FROM shop.labels GROUP BY result") == [("new", 6000)]
    assert sum(sql.startswith("UPDATE") for sql in shop.engine.statements) == 2


@pytest.mark.only("databricks")
def test_databricks_connector_is_told_to_leave_pandas_out(shop):
    import pyarrow
    from databricks.sql.result_set import ResultSet

    label(shop, "ok")
    connection = SimpleNamespace(disable_pandas=shop.engine.arguments.get("_disable_pandas"))
    results = SimpleNamespace(connection=connection, description=[("items",)])
    ((items,),) = ResultSet._convert_arrow_table(results, pyarrow.table({"items": [[None, 2**53 + 1] * 1000]}))
    assert str(items) == str([None, 2**53 + 1] * 1000)
