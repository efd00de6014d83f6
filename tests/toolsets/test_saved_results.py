"""`SQLToolset(results_to=sandbox)`. Each file is read back with the csv module or pyarrow."""

import csv
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow.parquet
import pytest
from airflow.providers.agents import AgentConfigError, AgentDefinition, AgentTableOperator, Checkpoint, SQLToolset
from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai import Agent, FunctionToolset
from pydantic_ai.models.test import TestModel

from airflow_provider_agents.testing import ScriptedModel, call, run_task
from tests.support.agents import agent, killed_after, sandbox

pytestmark = pytest.mark.usefixtures("storage")

NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 5000)"


@pytest.fixture
def sqlite(new_db):
    (db := new_db("sqlite"))("CREATE TABLE t (id INTEGER)", "INSERT INTO t VALUES (1), (2)")
    return db


@pytest.fixture
def save(tmp_path):
    """Return a function that runs one query, and returns what the model saw and the files that it left."""

    def save(sql, save_as, checkpoint=True, **options):
        box = sandbox(checkpoint=checkpoint, exports={".": (out := tmp_path / "out")})
        model = ScriptedModel(call("query", sql=sql, save_as=save_as), call("list_directory"), "done")
        run_task(agent(toolsets=[SQLToolset("db", ["t"], results_to=box, **options), box]), model)
        return model.requests[-1].results[0], {str(p.relative_to(out)): p for p in out.rglob("*") if p.is_file()}

    return save


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("checkpoint", [True, False])
def test_every_row_is_saved_and_the_model_sees_a_few(sqlite, save, checkpoint):
    text = "'Größe, \"' || i || char(10, 13)"
    seen, files = save(f'{NUMBERS} SELECT i AS "No.", {text} AS t FROM n', "-a b/$x.CSV", checkpoint)
    rows = [[i, f'Größe, "{i}\n\r'] for i in range(1, 5001)]
    assert seen == {"saved_as": "-a b/$x.CSV", "row_count": 5000, "columns": ["No.", "t"], "first_rows": rows[:5]}
    assert (list(files), read_csv(*files.values())) == (
        ["-a b/$x.CSV"],
        [["No.", "t"], *([str(i), t] for i, t in rows)],
    )


def test_postgresqls_types_arrive_exactly(new_db, save):
    new_db("postgres")
    values = {
        "123456789012345678901234.000000000001": (number := Decimal("123456789012345678901234.000000000001")),
        "9007199254740993": 2**53 + 1,
        "timestamptz '2026-01-31 23:30:00.000001+05:30'": datetime(2026, 1, 31, 18, 0, 0, 1, UTC),
        "timestamp '2026-03-29 02:30'": datetime(2026, 3, 29, 2, 30),
        "date '0001-01-01'": date(1, 1, 1),
        "timetz '10:00+02'": "10:00:00+02:00",
        "bytea '\\x00ff'": b"\0\xff",
        """jsonb '{"é": [1, null]}'""": '{"é": [1, null]}',
        "numeric 'NaN'": "NaN",
        "''": "",
        "CAST(NULL AS int)": None,
        "true": True,
    }
    sql = "SELECT " + ", ".join(f"{text} AS c{place}" for place, text in enumerate(values))
    (row,) = pyarrow.parquet.read_table(save(sql, "a.parquet")[1]["a.parquet"]).to_pylist()
    assert list(row.values()) == list(values.values())
    _, cells = read_csv(save(sql, "a.csv")[1]["a.csv"])
    assert (Decimal(cells[0]), datetime.fromisoformat(cells[2])) == (number, row["c2"])
    assert cells[6:8] == ["0x00ff", '{"é": [1, null]}']


def test_a_columns_type_may_show_only_after_thousands_of_rows(db, save):
    late = {"a": ("NULL", "7"), "b": ("1", "0.125"), **({"c": ("1", "'n/a'")} if db.kind == "sqlite" else {})}
    columns = ", ".join(f"CASE WHEN i < 5000 THEN {one} ELSE {last} END AS {c}" for c, (one, last) in late.items())
    rows = pyarrow.parquet.read_table(save(f"{NUMBERS} SELECT {columns} FROM n", "a.parquet")[1]["a.parquet"])
    assert rows.to_pylist()[::4999] == [
        {name: value for name, value in row.items() if name in late}
        for row in ({"a": None, "b": 1, "c": "1"}, {"a": 7, "b": 0.125, "c": "n/a"})
    ]


def test_an_empty_result_has_its_columns(sqlite, save):
    assert read_csv(save("SELECT id FROM t WHERE id > 2", "a.csv")[1]["a.csv"]) == [["id"]]
    seen, files = save("SELECT id FROM t WHERE id > 2", "a.parquet")
    assert (seen["row_count"], pyarrow.parquet.read_table(files["a.parquet"]).to_pydict()) == (0, {"id": []})


@pytest.mark.parametrize(
    ("sql", "save_as", "told"),
    [
        ("SELECT * FROM sqlite_master", "a.csv", "sqlite_master"),
        ("DELETE FROM t", "a.csv", "is for a SELECT"),
        ("SELECT id, id FROM t", "a.csv", "Two columns are named 'id'"),
        ("SELECT id FROM t", "a.xlsx", ".csv or .parquet"),
        ("SELECT id FROM t", "../a.csv", "not inside the working directory"),
        ("SELECT id FROM t", "/tmp/a.csv", "not inside the working directory"),
        ("SELECT id FROM t", "cache/a.csv", "would not be kept"),
        (f"{NUMBERS} SELECT printf('%100d', i) FROM n", "a.csv", "over 100000 bytes"),
        (f"{NUMBERS} SELECT printf('%100d', i) FROM n", "a.parquet", "over 100000 bytes"),
        (f"{NUMBERS} SELECT CASE i WHEN 1 THEN 9007199254740993 WHEN 5000 THEN 0.5 END FROM n", "a.parquet", "Cast it"),
        (f"{NUMBERS} SELECT CASE i WHEN 5000 THEN json('{{') END FROM n", "a.csv", "malformed JSON"),
    ],
)
def test_a_result_that_cannot_be_saved_whole_leaves_no_file(sqlite, save, sql, save_as, told):
    options = {"allow_writes": True, "max_saved_bytes": 100_000, "allowed_functions": ["json"]}
    seen, files = save(sql, save_as, Checkpoint(exclude=["cache"]), **options)
    assert (told in seen, files, sqlite("SELECT count(*) FROM t")) == (True, {}, [(2,)])


def test_a_retry_has_the_file_without_asking_the_database_again(sqlite, tmp_path):
    box = sandbox(checkpoint=True, exports={"a.csv": tmp_path / "a.csv"})
    task = agent(durable=True, toolsets=[SQLToolset("db", ["t"], results_to=box)])
    instance = killed_after(3, task, ScriptedModel(call("query", sql="SELECT id FROM t", save_as="a.csv"), "done"))
    sqlite("DROP TABLE t")
    instance.attempt()
    assert read_csv(tmp_path / "a.csv") == [["id"], ["1"], ["2"]]


def test_a_command_in_the_same_reply_and_a_child_find_the_file(sqlite):
    box = sandbox(checkpoint=True).prefixed("py")
    count = call("py_run_command", command="wc -l <a.csv")
    saving = call("query", sql="SELECT id FROM t", save_as="a.csv")
    root = ScriptedModel([saving, count], call("subagent_kid", input="Go."), "done")
    kid = ScriptedModel(count, lambda turn: turn.results[0]["stdout"])
    team = {"kid": AgentDefinition(llm_conn_id="kid", toolsets=[box])}
    task = agent(llm_conn_id="root", toolsets=[box, SQLToolset("db", ["t"], results_to=box)], subagents=team)
    run_task(task, {"root": root, "kid": kid})
    assert (root.requests[-1].results[1]["stdout"], root.requests[-1].results[2]["result"]) == ("3\n", "3\n")


def test_a_plain_sandbox_is_refused_by_this_route_too(sqlite):
    plain = SQLToolset("db", ["t"], results_to=sandbox())
    for flag in ("durable", "enable_hitl_review"):
        with pytest.raises(AgentConfigError, match=r"the sandbox at toolsets\[0\] > SQLToolset\.results_to"):
            agent(toolsets=[plain], **{flag: True})
    with pytest.raises(AirflowFailException, match="durable=True cannot be used with the sandbox"):
        run_task(agent(toolsets=[lambda ctx: plain], durable=True), model := ScriptedModel("done"))
    assert model.requests == []
    table = {"conn_id": "db", "sql": "SELECT id FROM t", "key": "id", "row_prompt": "{id}", "output_table": "o"}
    with pytest.raises(AgentConfigError, match="rows would see each other's files"):
        AgentTableOperator(task_id="table", toolsets=[plain], **table)
    with pytest.raises(AgentConfigError, match="takes a SandboxToolset"):
        SQLToolset("db", ["t"], results_to="sandbox")


def test_a_sandbox_that_nothing_could_read_is_refused():
    saving = SQLToolset("db", ["t"], results_to=(box := sandbox()))
    with pytest.raises(AgentConfigError, match="List that same object in toolsets"):
        agent(toolsets=[saving, sandbox()])
    with pytest.raises(AgentConfigError, match=r"the sandbox at toolsets\[1\]"):
        agent(toolsets=[saving, box], durable=True)


def test_an_agent_inside_a_tool_is_refused_since_it_would_get_another_sandbox(sqlite):
    async def nested() -> str:
        toolsets = [box := sandbox(), SQLToolset("db", ["t"], results_to=box)]
        return (await Agent(TestModel(), toolsets=toolsets).run("Go.")).output

    with pytest.raises(AirflowFailException, match="Make that agent a sub-agent"):
        run_task(agent(toolsets=[FunctionToolset([nested])]), ScriptedModel(call("nested"), "done"))
