"""Each kind of destination by itself. SQLite plays a database with small limits, and one that has no module here."""

import io
import json
import re
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pyarrow.parquet
import pytest
from airflow.providers.agents import AgentConfigError

from airflow_provider_agents import databases
from airflow_provider_agents.databases.syntax import Syntax
from airflow_provider_agents.tables.row import OutputRow, Row
from airflow_provider_agents.tables.sinks.parquet import ParquetColumns
from airflow_provider_agents.tables.sinks.shape import Shape
from airflow_provider_agents.tables.sinks.sql import open_table
from airflow_provider_agents.tables.sinks.sql.collation import refuse_merged_keys
from airflow_provider_agents.values.columns import MODEL, Column, Layout, layout_for, layout_of_items
from airflow_provider_agents.values.vectors import Vector

TEXT, ITEMS = layout_for(str, ["id"]), layout_of_items(list[str], ["id"])
VECTORS = Layout({"embedding": Column(Vector)}, True, frozenset(), {})


@pytest.fixture(params=["staged", "other"])
def lite(request, new_db, monkeypatch):
    if request.param == "other":
        monkeypatch.delitem(databases._BY_CONN_TYPE, "sqlite")
    return new_db("sqlite")


def sink(keys=(), layout=TEXT, *, errors=False, kind=int, others=(), **options):
    rows = [Row({"id": key}, at) for at, key in enumerate(keys)]
    return open_table("db", "labels", rows, others, Shape({"id": kind}, layout, errors, **options))


def write(to, outputs, **fields):
    """Return what was refused, and how many transactions it took."""
    rows, commits = [OutputRow(Row({"id": key}), output, **fields) for key, output in outputs.items()], []
    to.write(rows, lambda: commits.append(1))
    return {it.row.key["id"]: it.refusal for it in rows if it.refusal}, len(commits)


def test_a_rows_items_replace_all_that_it_had_and_a_refused_list_replaces_none(lite):
    lite("CREATE TABLE labels (id INTEGER, item INTEGER, result TEXT CHECK (result <> 'bad'), row_error TEXT)")
    write(to := sink([1, 2, 3, 4], ITEMS, errors=True), dict.fromkeys([1, 2, 3, 4], ("a", "b", "c")))
    refused, _ = write(to, {1: ["é"], 2: [], 3: ["fine", "bad"]})
    write(to, {4: None}, error="No.")
    assert lite("SELECT * FROM labels ORDER BY 1, 2") == [
        (1, 0, "é", None),
        *((3, n, it, None) for n, it in enumerate("abc")),
        (4, 0, None, "No."),
    ]
    assert (list(refused), refused[3].startswith("CHECK constraint failed")) == ([3], True)
    again = sink([4, 3], ITEMS, errors=True)
    assert [again.had_error(Row({"id": key}, at)) for at, key in enumerate([4, 3])] == [True, False]


def test_rows_outside_some_keys_are_counted_and_deleted_unless_a_newer_try_has_begun(lite):
    lite(
        "CREATE TABLE labels (id INTEGER, result TEXT)",
        "INSERT INTO labels (id) VALUES (1), (2), (2), (3), (4), (NULL)",
    )
    outside = (to := sink()).rows_outside([(1,), ("3",), ("no number",), (9,)])
    assert (list(outside.keys), outside.rows, outside.all_rows) == ([(2,), (4,)], 3, 5)
    with pytest.raises(ZeroDivisionError):
        to.delete(outside.keys, lambda: 1 / 0)
    assert (to.delete(outside.keys, lambda: None), lite("SELECT id FROM labels")) == (3, [(1,), (3,), (None,)])


def test_only_vectors_of_another_model_or_of_none_are_in_the_way(lite):
    to = sink(layout=VECTORS, errors=True, origin=[MODEL])
    for key, model in enumerate(["ours", "theirs", None, "theirs"]):
        write(to, {key: {"embedding": Vector([0.5, 1])}}, model=model)
    write(to, {4: None}, error="No.")
    assert list(to.rows_outside([(3,)], not_of_model="ours").keys) == [(1,), (2,)]
    assert json.loads(lite("SELECT embedding FROM labels")[0][0]) == [0.5, 1]


@pytest.mark.parametrize(
    ("table", "arguments", "said"),
    [
        ("(id INTEGER)", {}, "does not fit: it has no column result"),
        (
            "(id INTEGER, result BLOB, row_error TEXT NOT NULL)",
            {"errors": True},
            "does not fit: result is (?i:BLOB), which cannot hold text; row_error must allow NULL",
        ),
        (
            "(id INTEGER, result TEXT, row_model TEXT NOT NULL)",
            {"origin": [MODEL]},
            "does not fit: row_model must allow NULL",
        ),
        (
            "(id INTEGER, result TEXT, due DATE NOT NULL)",
            {"keys": [5]},
            "does not fit: it has no row id=5, and nothing would fill its column due",
        ),
        ("(id INTEGER, result TEXT)", {"keys": ["007"], "kind": str}, "does not fit: id is .*007"),
        (
            "(id TEXT COLLATE NOCASE, result TEXT)",
            {"keys": ["a"], "others": [("A",)], "kind": str},
            "does not fit: it takes the keys 'a' and 'A' for one",
        ),
        (
            "AS SELECT 1 AS id, '' AS result UNION ALL SELECT 1, ''",
            {"keys": [2, 1]},
            "has several rows with the key id=1",
        ),
    ],
)
def test_a_table_that_does_not_fit_is_named_with_the_reason(lite, table, arguments, said):
    lite(f"CREATE TABLE labels {table}")
    with pytest.raises(AgentConfigError, match=f"^the table labels {said}"):
        sink(**arguments)


def test_json_goes_into_text_as_it_reads_and_an_error_is_cut_to_its_column(lite):
    lite("CREATE TABLE labels (ID INTEGER, Result TEXT, row_error VARCHAR(5), row_model INTEGER)")
    write(to := sink([1, 2, 3], layout_for(list[str] | str, []), errors=True), {1: ["é"], 2: "é"}, model="m")
    write(to, {3: None}, error="\0aé\ud800éé")
    assert lite("SELECT * FROM labels") == [(1, '["é"]', None, None), (2, '"é"', None, None), (3, None, "aé?", None)]


@pytest.mark.parametrize("kind", ["STRING", "VARIANT"])
def test_text_is_refused_where_sqlite_would_make_another_number_of_it_and_a_decimal_is_not(new_db, kind):
    (lite := new_db("sqlite"))(f"CREATE TABLE labels (id INTEGER, result {kind})")
    refused, _ = write(sink(), dict(enumerate(["02134", "1.10", "1e3", "é", "12"])))
    assert (list(refused), refused[0]) == (
        [0, 1, 2],
        f"result is {kind}, which would change 02134 to 2134, where TEXT would not",
    )
    if kind == "VARIANT":
        assert write(sink(layout=layout_for(Decimal, [])), {4: "1.10"}) == ({}, 1)
    assert lite("SELECT * FROM labels") == [(3, "é"), (4, 12 if kind == "STRING" else 1.1)]


@pytest.mark.parametrize("kind", ["STRING", "VARIANT"])
@pytest.mark.parametrize(("key", "changed"), [("1.10", "1.1"), ("02134", "2134"), ("1e3", "1000"), ("5.0", "5")])
def test_a_text_key_is_refused_where_sqlite_would_make_another_number_of_it(new_db, kind, key, changed):
    (lite := new_db("sqlite"))(f"CREATE TABLE labels (id {kind}, result TEXT)")
    with pytest.raises(AgentConfigError, match=f"id is {kind}, which would change the key '{key}' to {changed}"):
        write(sink([key], kind=str), {key: "a"})
    assert lite("SELECT * FROM labels") == []


def test_a_text_key_may_be_a_decimal_in_a_column_of_decimals(lite):
    lite("CREATE TABLE labels (id NUMERIC, result TEXT)")
    assert write(sink(["1.10"], kind=str), {"1.10": "a"}) == ({}, 1)
    assert lite("SELECT * FROM labels") == [(1.1, "a")]


def test_but_not_beside_another_spelling_of_it(lite):
    lite("CREATE TABLE labels (id NUMERIC, result TEXT)")
    with pytest.raises(AgentConfigError, match=r"takes the keys '1\.1' and '1\.10' for one"):
        sink(["1.1"], kind=str, others=[("1.10",)])


@pytest.mark.parametrize("column", ["", "BLOB"])
@pytest.mark.parametrize(
    ("stored", "keys"),
    [([1], ["1"]), (["A3", 1, "01"], ["A3", "1"]), (["1"], ["A3", 1]), ([2.5], ["2.50"])],
)
def test_a_key_gets_no_twin_in_a_column_where_sqlite_tells_a_number_from_its_text(new_db, column, stored, keys):
    (lite := new_db("sqlite"))(f"CREATE TABLE labels (id {column}, result TEXT)")
    lite(f"INSERT INTO labels (id) VALUES (NULL), {', '.join(f'({it!r})' for it in stored)}")
    twin = next(it for it in stored if it != "A3")
    with pytest.raises(AgentConfigError, match=f"has the key {keys[-1]!r}, and the table labels has it as {twin!r},"):
        sink(keys, kind=str)


@pytest.mark.parametrize(("column", "said"), [("", "has it as '1'"), ("BLOB", "cannot hold")])
def test_nor_does_a_key_of_a_source_that_has_only_whole_numbers(new_db, column, said):
    new_db("sqlite")(f"CREATE TABLE labels (id {column}, result TEXT)", "INSERT INTO labels VALUES ('1', 'old')")
    with pytest.raises(AgentConfigError, match=said):
        sink([1])


@pytest.mark.parametrize(
    ("column", "stored", "key"),
    [
        ("DATETIME", "2026-01-31 10:00:00.000000", datetime(2026, 1, 31, 10, tzinfo=UTC)),
        ("DATETIME", "2026-01-31T15:30+05:30", "2026-01-31 10:00Z"),
        ("DATE", "2026-01-31 00:00:00", "2026-01-31"),
        ("TEXT", "2026-01-31 00:00:00", date(2026, 1, 31)),
        ("TEXT", str(UUID(int=0xABC)).upper(), UUID(int=0xABC)),
        ("UUID", str(UUID(int=0xABC)).upper(), str(UUID(int=0xABC))),
    ],
)
def test_nor_does_a_time_or_a_uuid_that_the_table_spells_otherwise(new_db, column, stored, key):
    (lite := new_db("sqlite"))(f"CREATE TABLE labels (id {column}, result TEXT)")
    lite(f"INSERT INTO labels VALUES ('{stored}', 'old')")
    with pytest.raises(AgentConfigError, match=re.escape(f"the table labels has it as '{stored}'")):
        sink([key], kind=type(key))
    lite("UPDATE labels SET id = replace(replace(id, '31', '30'), 'C', 'D')")
    for result in "first", "second":
        write(sink([key], kind=type(key)), {key: result})
    assert lite("SELECT result FROM labels") == [("old",), ("second",)]


@pytest.mark.parametrize(
    ("column", "stored", "keys"),
    [
        ("", [1, 2], ["x", "y"]),
        ("", ["1.1"], ["1.10"]),
        ("TEXT", ["1.1", "007"], ["1.10", "7"]),
        ("TEXT", ["7", "007", "-1"], [7, -1, -2]),
        ("TEXT", ["01"], ["01", 1]),
        ("TEXT", ["2026-01-31 00:00"], ["2026-01-31"]),
        ("TEXT", [str(10**30)], [10**30 + 1]),
    ],
)
def test_a_key_that_only_looks_like_a_stored_one_gets_its_own_row(lite, column, stored, keys):
    lite(f"CREATE TABLE labels (id {column}, result TEXT)")
    lite(f"INSERT INTO labels (id) VALUES {', '.join(f'({it!r})' for it in stored)}")
    assert write(sink(keys, kind=str), dict.fromkeys(keys, "new"))[0] == {}
    expected = dict.fromkeys(stored) | dict.fromkeys(map(str, keys), "new")
    assert sorted(lite("SELECT * FROM labels"), key=repr) == sorted(expected.items(), key=repr)


def test_nor_is_it_the_twin_of_another_shards_row_or_of_one_whose_other_part_differs(lite):
    lite("CREATE TABLE labels (id TEXT, result TEXT)", "INSERT INTO labels (id) VALUES ('01')")
    assert write(sink([1], kind=str, others=[("01",)]), {1: "a"})[0] == {}
    lite("CREATE TABLE pairs (id TEXT, code TEXT, result TEXT)", "INSERT INTO pairs VALUES ('01', '1', 'a')")
    shape = Shape({"id": int, "code": str}, layout_for(str, ["id", "code"]), False)
    open_table("db", "pairs", [Row({"id": 1, "code": "01"})], (), shape)
    with pytest.raises(AgentConfigError, match="has the key 1, '1', and the table pairs has it as '01', '1', so"):
        open_table("db", "pairs", [Row({"id": 1, "code": "1"})], (), shape)


@pytest.mark.parametrize(
    ("columns", "outputs"),
    [
        ("id TEXT, result TEXT, PRIMARY KEY (id COLLATE NOCASE) ON CONFLICT REPLACE", {"A": "z"}),
        ("id TEXT, result TEXT UNIQUE on\nconflict  replace", {"c": "x"}),
        ("id TEXT, result TEXT UNIQUE ON CONFLICT REPLACE", {"b": "x"}),
    ],
)
@pytest.mark.parametrize("name", ["labels", "main.LABELS"])
def test_a_row_is_refused_where_sqlite_would_delete_another_to_make_room(new_db, columns, outputs, name):
    (lite := new_db("sqlite"))(f"CREATE TABLE Labels ({columns})", "INSERT INTO labels VALUES ('a', 'x'), ('b', 'y')")
    refused, _ = write(open_table("db", name, [], (), Shape({"id": str}, TEXT, False)), outputs | {"d": "new"})
    assert (list(refused), "UNIQUE constraint failed" in str(refused)) == (list(outputs), True)
    assert lite("SELECT * FROM labels ORDER BY id") == [("a", "x"), ("b", "y"), ("d", "new")]


def test_a_trigger_may_still_replace_rows_of_its_own(new_db):
    (lite := new_db("sqlite"))("CREATE TABLE labels (id INTEGER, result TEXT)", "CREATE TABLE seen (it TEXT UNIQUE)")
    lite("CREATE TRIGGER t AFTER INSERT ON labels BEGIN INSERT OR REPLACE INTO seen VALUES (new.result); END")
    assert (write(sink(), {1: "a", 2: "a"})[0], lite("SELECT * FROM seen")) == ({}, [("a",)])


@pytest.mark.parametrize("keys", [[1, 2], ["1", "2"], [1.5, 2.5], ["1", 1]])
def test_such_a_column_takes_the_kind_of_keys_that_it_has(new_db, keys):
    (lite := new_db("sqlite"))("CREATE TABLE labels (id, result TEXT)")
    for result in "old", "new":
        write(sink(keys, kind=type(keys[0])), dict.fromkeys(keys, result))
    assert lite("SELECT * FROM labels") == [(key, "new") for key in keys]


@pytest.mark.parametrize("key", [float(123456789012345678), -(2.0**53)])
def test_a_float_that_may_have_lost_digits_is_no_key_for_whole_numbers(lite, key):
    lite("CREATE TABLE labels (id BIGINT, result TEXT)", "INSERT INTO labels VALUES (123456789012345678, 'old')")
    with pytest.raises(AgentConfigError, match=re.escape(f"the key {key!r} is a float, which has lost any digits")):
        sink([key], kind=float)
    assert write(sink([2.0**53 - 1], kind=float), {2.0**53 - 1: "new"})[0] == {}
    assert lite("SELECT * FROM labels") == [(123456789012345678, "old"), (2**53 - 1, "new")]


@pytest.mark.parametrize("column", ["NUMERIC(20, 0)", "TEXT"])
def test_nor_is_it_one_for_decimals_or_text(lite, column):
    lite(f"CREATE TABLE labels (id {column}, result TEXT)", "INSERT INTO labels VALUES ('123456789012345678', 'old')")
    with pytest.raises(AgentConfigError, match="is a float, which has lost any digits"):
        sink([float(123456789012345678)], kind=float)


def test_a_column_of_floats_takes_it(lite):
    lite("CREATE TABLE labels (id DOUBLE, result TEXT)", "INSERT INTO labels VALUES (1e20, 'old')")
    write(sink([1e20], kind=float), {1e20: "new"})
    assert lite("SELECT * FROM labels") == [(1e20, "new")]


def test_a_text_key_is_not_put_in_quotes_for_a_column_of_json(lite):
    lite("CREATE TABLE labels (id JSON, result TEXT)")
    with pytest.raises(AgentConfigError, match="id is JSON, which cannot hold text"):
        sink(["a"], kind=str)


def test_a_row_that_a_trigger_drops_is_refused(lite):
    lite("CREATE TABLE labels (id INTEGER, result TEXT)")
    lite("CREATE TRIGGER t BEFORE INSERT ON labels WHEN new.id = 2 BEGIN SELECT RAISE(IGNORE); END")
    refused, _ = write(sink([1, 2]), {1: "a", 2: "b"})
    assert (list(refused), "took no such row" in refused[2], lite("SELECT id FROM labels")) == ([2], True, [(1,)])


@pytest.fixture
def small(new_db, monkeypatch):
    """A statement takes twelve parameters, or 110 bytes."""
    db = new_db("sqlite")
    syntax = type(databases.connect("db").syntax)
    monkeypatch.setattr(syntax, "most_parameters", 12)
    monkeypatch.setattr(syntax, "most_bytes", 110)
    return db


@pytest.mark.parametrize(
    ("rows", "text", "transactions"),
    [(6, "a", 1), (7, "a", 2), (4, "é" * 19, 2), (4, "é" * 19 + "a", 4), (2, "x" * 999, 2)],
)
def test_rows_are_written_as_many_at_a_time_as_a_statement_takes(small, rows, text, transactions):
    assert write(sink(), dict.fromkeys(range(rows), text)) == ({}, transactions)
    assert small("SELECT * FROM labels") == [(n, text) for n in range(rows)]


@pytest.mark.parametrize("items", [5, 13])
def test_a_list_that_needs_several_statements_is_written_whole_or_not_at_all(small, items):
    small("CREATE TABLE labels (id INTEGER, item INTEGER, result STRING)")
    to = sink([1], layout_of_items(list[str], ["id"]))
    assert write(to, {1: ["a"] * items}) == ({}, 1)
    assert list(write(to, {1: ["007", *"b" * items]})[0]) == [1]
    assert small("SELECT * FROM labels") == [(1, n, "a") for n in range(items)]


def test_a_key_that_cannot_be_held_or_compared_and_a_database_in_memory_are_refused(small, monkeypatch):
    with pytest.raises(
        AgentConfigError, match=r"the table labels does not fit: it cannot hold the key id=a. \(.*surrogates"
    ):
        sink(["a\ud800"], kind=str)
    monkeypatch.setattr(Syntax, "inexact_keys", "TEXT")
    with pytest.raises(AgentConfigError, match=r"the table labels does not fit: id is .* too inexact for a key"):
        sink(kind=str)
    monkeypatch.setenv("AIRFLOW_CONN_DB", json.dumps({"conn_type": "sqlite", "host": ":memory:"}))
    with pytest.raises(AgentConfigError, match="'db' is to a database in memory, where labels would be lost"):
        sink()


@pytest.mark.parametrize(
    ("one", "other", "is_asked"),
    [("Straße", "STRASSE ", True), ("é", "e\u200b", True), ("a", " a", False), ("a", "a\t", False), ([1], [2], False)],
)
def test_the_database_is_asked_about_keys_that_a_collation_might_take_for_one(one, other, is_asked):
    asked = []
    refuse_merged_keys(
        "t", [Row({"a": 1, "b": one})], [(1, other), (2, one)], [int, str], lambda keys: not asked.append(keys)
    )
    assert asked == [[(1, one), (1, other)]] * is_asked


def test_it_is_asked_about_200_at_a_time_and_the_first_pair_that_it_merges_is_named():
    keys, sizes = [(f"{letter}{n}",) for n in range(150) for letter in "aA"], []

    def are_distinct(some):
        sizes.append(len(some))
        return not {("a149",), ("A149",)} <= set(some)

    with pytest.raises(AgentConfigError, match="the keys 'a149' and 'A149' for one"):
        refuse_merged_keys("t", [], keys, [str], are_distinct)
    assert sizes[:2] == [200, 100]


def parquet(kinds, *rows, is_part=False):
    columns = ParquetColumns(kinds, is_part=is_part)
    cells = [columns.cells(dict(zip(kinds, row, strict=True))) for row in rows]
    columns.write(iter(cells), file := io.BytesIO())
    return pyarrow.parquet.ParquetFile(file)


@pytest.mark.parametrize(
    ("kind", "values", "is_part", "stored", "read"),
    [
        (int, [-(2**63), 2**63 - 1], False, "int64", None),
        (float, [2**53], False, "double", None),
        (Decimal, ["1" * 36, "0.25"], False, "decimal128(38, 2)", [Decimal("1" * 36), Decimal("0.25")]),
        (Decimal, ["1" * 20], True, "decimal128(38, 18)", [Decimal("1" * 20)]),
        (Decimal, [None], False, "decimal128(38, 0)", None),
        (datetime, ["2026-01-31T01:00"], False, "timestamp[us]", [datetime(2026, 1, 31, 1)]),
        (datetime, ["2026-01-31T01:00"], True, "timestamp[us, tz=UTC]", [datetime(2026, 1, 31, 1, tzinfo=UTC)]),
        (datetime, [None], False, "timestamp[us, tz=UTC]", None),
        (date, ["2026-01-31", date(2026, 2, 1)], False, "date32[day]", [date(2026, 1, 31), date(2026, 2, 1)]),
        (dict, [{"é": None}], False, "string", ['{"é": null}']),
    ],
)
def test_a_parquet_column_has_the_type_that_its_values_need(kind, values, is_part, stored, read):
    column = parquet({"a": kind}, *zip(values), is_part=is_part).read()["a"]
    assert (str(column.type), column.to_pylist()) == (stored, read or values)


@pytest.mark.parametrize(
    ("kind", "values", "is_part", "said"),
    [
        (int, [2**63], False, "a cannot hold 9223372036854775808"),
        (int, [1.0], False, "a cannot hold 1.0"),
        (float, [2**53 + 1], False, "a cannot hold 9007199254740993"),
        (bool, [1], False, "a cannot hold 1"),
        (Decimal, ["1" * 37, "0.25"], False, "a holds 38 digits, and cannot hold 0.25 beside"),
        (Decimal, ["1" * 21], True, "a holds 20 digits before the point"),
        (Decimal, ["NaN"], False, "cannot hold NaN"),
        (datetime, ["2026-01-31T01:00", "2026-01-31T01:00Z"], False, "a has times with a zone and times without"),
        (dict, [[float("inf")]], False, "not JSON compliant"),
    ],
)
def test_a_value_that_it_would_change_is_refused(kind, values, is_part, said):
    with pytest.raises(ValueError, match=said):
        parquet({"a": kind}, *zip(values), is_part=is_part)


def test_vectors_go_in_small_groups_and_are_not_compressed():
    groups = parquet({"id": int, "v": Vector}, *[(1, Vector([0.5]))] * 1001).metadata
    first = groups.row_group(0)
    assert (groups.num_row_groups, first.num_rows) == (2, 1000)
    facts = [(it.compression, it.is_stats_set, it.has_dictionary_page) for it in map(first.column, range(2))]
    assert facts == [("SNAPPY", True, True), ("UNCOMPRESSED", False, False)]
    assert parquet({"id": int}, *[[1]] * 10_000).metadata.num_row_groups == 1
