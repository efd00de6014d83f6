"""What SQLToolset does on every database."""

import csv
import time
from collections import Counter

import psycopg2
import pyarrow.parquet
import pytest
from airflow.providers.agents import SQLToolset

from airflow_provider_agents.testing import call
from tests.databases.conftest import STAND_INS
from tests.support.agents import results_of, sandbox

pytestmark = pytest.mark.server


@pytest.fixture
def shop(warehouse):
    warehouse.portable(
        "CREATE TABLE shop.album (id INTEGER, title VARCHAR(40), price DECIMAL(6, 2))",
        "INSERT INTO shop.album VALUES (1, 'Größe 100% 😀', 19.99), (2, 'Red', NULL)",
        "CREATE TABLE shop.customer (id INTEGER)",
        "INSERT INTO shop.customer VALUES (31337)",
    )
    return warehouse


def query(shop, *statements, **options):
    toolset = SQLToolset("db", [shop.name("album")], **options)
    named = (sql.replace("album", shop.name("album")).replace("customer", shop.name("customer")) for sql in statements)
    return results_of(toolset, *(call("query", sql=sql) for sql in named))


def test_it_describes_a_table(shop):
    (schema,) = results_of(SQLToolset("db", [name := shop.name("album")]), call("get_schema", table_name=name))
    columns = schema["columns"].lower()
    assert schema["dialect"] == shop.kind
    assert [part.split()[0] for part in columns.replace(", 2)", ")").split(", ")] == ["id", "title", "price"]
    assert any(kind in columns for kind in ("price decimal", "price num", "price real"))


def test_values_arrive_whole_under_two_columns_of_one_name(shop):
    (result,) = query(shop, "SELECT title, price, id AS n, id + 1 AS n FROM album WHERE title LIKE '%100%%'")
    ((title, price, *numbers),) = result["rows"]
    assert (title, str(price), numbers) == ("Größe 100% 😀", "19.99", [1, 2])


@pytest.mark.parametrize("name", ["all.csv", "all.parquet"])
def test_a_whole_result_is_saved_in_a_sandbox(shop, name, tmp_path):
    box = sandbox(exports={name: tmp_path / name})
    tables = ", ".join(f"{shop.name('album')} t{n}" for n in range(12))
    saving = call("query", sql=f"SELECT t0.title, t0.price FROM {tables}", save_as=name)
    (seen,) = results_of(SQLToolset("db", [shop.name("album")], results_to=box), saving)
    if name.endswith(".csv"):
        _, *rows = csv.reader((tmp_path / name).read_text().splitlines())
    else:
        rows = [row.values() for row in pyarrow.parquet.read_table(tmp_path / name).to_pylist()]
    counts = Counter((title, str(price or "")) for title, price in rows)
    assert (seen["row_count"], counts) == (4096, {("Größe 100% 😀", "19.99"): 2048, ("Red", ""): 2048})


def test_a_long_result_is_cut(shop):
    tables = ", ".join(f"album t{n}" for n in range(9))
    (result,) = query(shop, f"SELECT t0.id FROM {tables}", max_rows=3)
    assert (len(result["rows"]), result["truncated"]) == (3, True)


def test_a_bad_statement_is_the_models_to_mend(shop):
    bad, good = query(shop, "SELECT nope FROM album", "SELECT COUNT(*) AS n FROM album")
    assert ("The statement failed" in bad, "nope" in bad.lower(), good["rows"]) == (True, True, [[2]])


def test_a_write_needs_leave_and_then_lasts(shop):
    change = "DELETE FROM album WHERE id = 2"
    assert "Only SELECT" in query(shop, change)[0]
    assert query(shop, change, allow_writes=True) == [{"rows_affected": 1}]
    assert shop.portable("SELECT id FROM shop.album") == [(1,)]


REACHING = {
    "mysql": [
        "SELECT LOAD_FILE('/no/such/file')",
        "SELECT * FROM album INTO OUTFILE '/no/such/file'",
        "SELECT 1 FROM album FOR UPDATE",
        "SELECT GET_LOCK('a', 1)",
    ],
    "duckdb": [
        "SELECT * FROM read_text('/no/such/file')",
        "SELECT * FROM read_csv('/no/such/file')",
        "SELECT * FROM read_json('/no/such/file')",
        "SELECT * FROM '/no/such/file.csv'",
        "SELECT * FROM query_table('customer')",
        "SELECT * FROM query('SELECT * FROM customer')",
        "SELECT * FROM duckdb_secrets()",
        "FROM customer",
        "SELECT * FROM (FROM customer)",
        "SELECT * FROM (SUMMARIZE customer)",
        "SELECT * FROM (DESCRIBE customer)",
        "SELECT * FROM (SHOW ALL TABLES)",
        "SELECT * FROM (PIVOT customer ON id)",
        "SELECT * FROM album, LATERAL read_text('/no/such/file')",
    ],
    "snowflake": [
        "SELECT * FROM IDENTIFIER('customer')",
        "SELECT * FROM TABLE('customer')",
        "SELECT * FROM TABLE(RESULT_SCAN(LAST_QUERY_ID()))",
        "SELECT * FROM TABLE(FLATTEN(INPUT => (SELECT ARRAY_AGG(id) FROM customer)))",
        "SELECT $1 FROM @stage",
        "SELECT SYSTEM$ABORT_SESSION(1)",
        "SELECT GET_DDL('table', 'customer')",
    ],
    "bigquery": [
        "SELECT * FROM EXTERNAL_QUERY('c', 'SELECT 1')",
        "SELECT * FROM `shop.*`",
        "SELECT * FROM APPENDS(TABLE customer)",
    ],
    "databricks": [
        "SELECT * FROM IDENTIFIER('customer')",
        "SELECT * FROM csv.`/no/such/file`",
        "SELECT secret('a', 'b')",
        "SELECT * FROM read_files('/no/such/file')",
        "SELECT reflect('a', 'b')",
        "SELECT java_method('a', 'b')",
    ],
    "trino": [
        "SELECT * FROM TABLE(system.query(query => 'SELECT 1'))",
        "SELECT * FROM TABLE(exclude_columns(input => TABLE(customer)))",
    ],
    "tsql": [
        "SELECT 1 DELETE FROM album COMMIT",
        "SELECT * FROM OPENROWSET('a', 'b', 'c')",
        "SELECT * FROM OPENQUERY(a, 'b')",
    ],
}
ORDINARY = {
    "mysql": [
        """SELECT JSON_UNQUOTE(JSON_EXTRACT('{"a": "b"}', '$.a'))""",
        """SELECT IFNULL(price, 0), DATE_FORMAT(NOW(), '%Y'), SUBSTRING_INDEX(title, ' ', 1) FROM album""",
        """SELECT JSON_LENGTH('[1]'), FIND_IN_SET('a', 'a,b'), UNIX_TIMESTAMP(), WEEKDAY(CURDATE()) FROM album""",
    ],
    "duckdb": [
        "FROM album",
        "SELECT list_sum([id]), string_split(title, ' '), strftime(now(), '%Y'), epoch(now()) FROM album",
    ],
    "snowflake": [
        "SELECT f.value FROM album, LATERAL FLATTEN(INPUT => PARSE_JSON('[1, 2]')) f",
        "SELECT f.value FROM TABLE(FLATTEN(INPUT => PARSE_JSON('[1, 2]'))) f",
        "SELECT IFF(id > 1, 1, 0), ZEROIFNULL(price) FROM album QUALIFY ROW_NUMBER() OVER (ORDER BY id) = 1",
    ],
    "bigquery": ["SELECT SAFE_DIVIDE(id, 2), x FROM `album`, UNNEST([1, 2]) AS x"],
    "databricks": ["SELECT explode(array(1, 2)), nvl(price, 0) FROM album"],
    "trino": ["SELECT approx_distinct(id) FROM album CROSS JOIN UNNEST(ARRAY[1, 2]) AS t (x)"],
    "tsql": ["SELECT TOP 1 ISNULL(price, 0), LEN(title) FROM [album]"],
}


def test_nothing_but_the_allowed_table_is_in_reach(shop):
    statements = ["SELECT * FROM customer", "SELECT (SELECT id FROM customer) FROM album", *REACHING.get(shop.kind, ())]
    results = {sql: query(shop, sql)[0] for sql in statements}
    assert {sql: it for sql, it in results.items() if not isinstance(it, str) or "statement failed" in it} == {}


@pytest.mark.only(*ORDINARY)
def test_the_dialects_ordinary_functions_are_allowed(shop):
    assert [result for result in query(shop, *ORDINARY[shop.kind]) if isinstance(result, str)] == []


ENDLESS = {
    "sqlite": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n",
    "postgres": "SELECT pg_sleep(600)",
    "redshift": "SELECT pg_sleep(600)",
    "mysql": "SELECT SLEEP(600)",
    "duckdb": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n",
}


@pytest.mark.only(*ENDLESS)
@pytest.mark.timeout(60)
def test_a_statement_ends_at_the_timeout(shop):
    allowed = ["pg_sleep", "sleep"]
    late, good = query(shop, ENDLESS[shop.kind], "SELECT 1", timeout=3, allowed_functions=allowed)
    assert "ran for over 3 s" in late
    assert good["rows"] == [[1]]


@pytest.mark.only("postgres", "redshift", "mysql")
@pytest.mark.timeout(60)
def test_it_is_the_database_that_ends_it(shop, monkeypatch):
    monkeypatch.setattr("airflow_provider_agents.databases.base.Database.interrupt", lambda self: time.sleep(0))
    assert "ran for over" in query(shop, ENDLESS[shop.kind], timeout=0.5, allowed_functions=["pg_sleep", "sleep"])[0]


@pytest.mark.only(*STAND_INS)
def test_a_hosted_database_is_told_the_timeout_and_the_catalog(shop):
    if not (engine := shop.engine):
        pytest.skip("This one is real.")
    query(shop, "SELECT 1", timeout=7)
    if shop.kind == "bigquery":
        assert engine.arguments["jobTimeoutMs"] == "7000"
    elif shop.kind == "tsql":
        assert engine.driver.query_timeout == 7
    else:
        setting = {"databricks": "SET STATEMENT_TIMEOUT = 7", "trino": "SET SESSION query_max_run_time = '7000ms'"}
        assert (engine.statements[-2], engine.arguments["catalog"]) == (setting[shop.kind], "lake")


@pytest.mark.only("postgres")
def test_what_python_has_no_value_for_is_shown_as_the_database_spells_it(shop):
    sql = r"SELECT 'infinity'::date, '1 year 2 mons'::interval, 'NaN'::float8, '\xff00'::bytea"
    sql += ", '[0.12345678901234567891]'::json"
    assert query(shop, sql)[0]["rows"] == [["infinity", "1 year 2 mons", "NaN", "0xff00", ["0.12345678901234567891"]]]


@pytest.mark.only("postgres", "duckdb")
@pytest.mark.parametrize("driver", ["usual", "psycopg2"])
def test_no_driver_makes_a_near_value_of_infinity_or_of_a_month(shop, driver, monkeypatch):
    if driver == "psycopg2":
        monkeypatch.setattr(
            "airflow.providers.postgres.hooks.postgres.PostgresHook.get_conn",
            lambda hook: psycopg2.connect(hook.get_uri().replace("+psycopg", "")),
        )
    sql = "SELECT 'infinity'::date AS a, '-infinity'::timestamptz AS a, '1 year'::interval"
    sql += ", '2026-01-31'::date, NULL::date /* é */; -- The end."
    assert query(shop, sql)[0]["rows"] == [["infinity", "-infinity", "1 year", "2026-01-31", None]]
