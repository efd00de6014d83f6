"""Files as the source and the destination of a table. What is written is read back by pyarrow and json alone."""

import gc
import io
import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.providers.agents import AgentTableOperator, EachFile
from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowFailException
from pydantic import BaseModel
from pydantic_ai import ModelHTTPError

from airflow_provider_agents.testing import ScriptedModel, run_task
from tests.support.tables import labelling, notes, refused


def echo():
    return ScriptedModel(lambda turn: refused() if turn.prompt == "bad" else turn.prompt)


@pytest.fixture
def table(tmp_path):
    """A task on the files in `in`, which are given by name."""

    def make(files, **arguments):
        (tmp_path / "in").mkdir(exist_ok=True)
        for name, content in files.items():
            (tmp_path / "in" / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        given = {"source": f"{tmp_path}/in/*", "output_path": f"{tmp_path}/out.jsonl", "row_prompt": "{body}"}
        return AgentTableOperator(task_id="t", **{"key": "id", **given, **arguments})

    return make


def written(run):
    with open(run.output["path"], encoding="utf-8") as file:
        return [tuple(json.loads(line).values()) for line in file]


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        'id,body\n01234,"Øl, ""5"";\nx"\nNA,1.50\n',
        '\ufeffID , Body\r\n01234, "Øl, ""5"";\nx"\r\nNA, 1.50',
        'sep=;\nSales, by id, 2026\n\nid;body\n01234;"Øl, ""5"";\nx"\n;\n  \nNA;1.50\n\n',
        'Report,,,\n,id,body,\n0,01234,"Øl, ""5"";\nx",\n,,,\n,id,body,\n1,NA,1.50,\n',
        'body\tid\r"Øl, ""5"";\nx"\t01234\r1.50\tNA\r',
    ],
    ids=["clean", "from Windows", "a title and semicolons", "padded, and two in one", "tabs"],
)
def test_a_csv_file_reads_as_it_was_typed_however_it_was_saved(table, text):
    assert written(run_task(table({"a.CSV": text}), echo())) == [("01234", 'Øl, "5";\nx'), ("NA", "1.50")]


def test_files_of_any_format_are_one_table_and_hidden_or_empty_ones_add_nothing(table):
    files = {
        "a.jsonl": '\ufeff{"id": 9007199254740993}\r\n\n{"id": 2, "body": "é\u2028b"}',
        "b.parquet": parquet(BODY=["c"], ID=[3]),
        "c.jsonl": "",
        "_SUCCESS": "",
        ".a.partial": "{",
    }
    run = run_task(table(files, row_prompt="<{body}>"), echo())
    assert written(run) == [(9007199254740993, "<>"), (2, "<é\u2028b>"), (3, "<c>")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": "id,body\n1,a\n2,b,c\n3,d,e\n"}, "a.csv has 3 values on line 3, and 2 columns"),
        ({"a.csv": 'Title\nid,body\n1,"a\nb"\n2\n'}, "a.csv has 1 values on line 5"),
        ({"a.csv": 'id,body\n1,"a\n2,b\n'}, "a.csv has a quote that is not closed or not doubled, from line 2"),
        ({"a.csv": "id,body\n1,café\n".encode("cp1252")}, "a.csv is not UTF-8 on line 2"),
        ({"a.csv": "id,body\n".encode("utf-16")}, "a.csv is not UTF-8 on line 1"),
        ({"a.csv": "1,a\n"}, "a.csv has no header with 'id'"),
        ({"a.csv": "id,body\n1,a\n", "b.csv": "id,text\n2,b\n"}, "b.csv has the columns id, text, and .*a.csv has"),
        ({"a.jsonl": '{"id": 1}\n{"id": 2,\n'}, "a.jsonl has no JSON on line 2"),
        ({"a.jsonl": '[{"id": 1}]'}, "a.jsonl has JSON that is no object on line 1"),
        ({"a.parquet": "id,body"}, "a.parquet is not Parquet"),
        ({"a.pdf": "%PDF"}, r"a.pdf is no .csv.*EachFile"),
    ],
)
def test_a_bad_file_is_named_with_its_line_before_any_request(table, files, message):
    with pytest.raises(AirflowFailException, match=message):
        run_task(table(files), model := echo())
    assert model.requests == []


@pytest.mark.parametrize("source", ["in", "in/*.csv", "in/a.csv"])
def test_a_source_that_matches_no_file_fails_the_try(table, tmp_path, source):
    with pytest.raises(ConnectionError, match="No file matches"):
        run_task(table({"a.jsonl": ""}, source=f"{tmp_path}/{source}"), echo())


@pytest.mark.parametrize("name", ["a.jsonl", "new.jsonl"])
def test_the_output_may_not_be_or_become_an_input(table, tmp_path, name):
    with pytest.raises(AirflowFailException, match="is among the files of source"):
        run_task(table({"a.jsonl": '{"id": 1, "body": "a"}'}, output_path=f"{tmp_path}/in/{name}"), echo())


class Everything(BaseModel):
    count: int
    share: float
    price: Decimal
    on: date
    at: datetime
    sure: bool | None
    tags: list[str]


FIRST = {"count": 2**63 - 1, "share": 0.1, "price": "19.99", "on": "2026-01-31", "sure": None, "tags": ["é"]}
FIRST |= {"at": "2026-01-01T10:00:00.000001+05:00"}


def test_parquet_holds_each_value_exactly_or_that_is_its_rows_error(table, tmp_path):
    changes = [{}, {"price": "1E-9"}, {"count": 2**63}, {"price": "1E30"}, {"at": "2026-01-01T10:00:00"}]
    model = ScriptedModel(lambda turn: FIRST | changes[int(turn.prompt)])
    arguments = {"output_type": Everything, "on_row_error": "record", "concurrency": 1, "row_prompt": "{id}"}
    arguments["max_error_rate"] = 0.6
    run_task(table({"a.parquet": parquet(id=range(5))}, output_path=f"{tmp_path}/o.parquet", **arguments), model)
    first, second, *others = pq.read_table(tmp_path / "o.parquet").to_pylist()
    at = datetime(2026, 1, 1, 5, 0, 0, 1, UTC)
    assert list(first.values()) == [0, 2**63 - 1, 0.1, Decimal("19.99"), date(2026, 1, 31), at, None, '["é"]', None]
    assert second["price"] == Decimal("1E-9")
    for row, name in zip(others, ("count", "price", "at"), strict=True):
        assert (row["count"], f"refused the result: {name} " in row["row_error"]) == (None, True)


def test_one_column_of_times_may_have_a_zone_and_another_none(table, tmp_path):
    class Flight(BaseModel):
        booked: datetime
        departs: datetime

    model = ScriptedModel({"booked": "2026-01-01T10:30:00+05:30", "departs": "2026-02-01T09:00:00"})
    run_task(table({"a.csv": "id,body\n1,a"}, output_path=f"{tmp_path}/o.parquet", output_type=Flight), model)
    (row,) = pq.read_table(tmp_path / "o.parquet").to_pylist()
    assert (row["booked"], row["departs"]) == (datetime(2026, 1, 1, 5, tzinfo=UTC), datetime(2026, 2, 1, 9))


def test_a_decimal_column_that_is_null_in_every_row_is_still_a_decimal(table, tmp_path):
    class Offer(BaseModel):
        price: Decimal | None

    task = table({"a.csv": "id,body\n1,a\n"}, output_type=Offer, output_path=f"{tmp_path}/o.parquet")
    run_task(task, ScriptedModel(Offer(price=None)))
    column = pq.read_table(tmp_path / "o.parquet")["price"]
    assert (pa.types.is_decimal(column.type), column.to_pylist()) == (True, [None])


@pytest.mark.parametrize("name", ["o.jsonl", "o.parquet"])
def test_the_file_appears_whole_or_not_at_all_and_a_retry_pays_for_no_row_again(table, tmp_path, name):
    (output := tmp_path / "out" / name).parent.mkdir()
    output.write_text("old")
    files = {"a.csv": "id,body\n1,a\n2,bad\n3,c\n"}
    with pytest.raises(ModelHTTPError):
        run_task(table(files, output_path=output, concurrency=1), echo())
    assert [(path.name, path.read_text()) for path in output.parent.iterdir()] == [(name, "old")]

    task = table(files, output_path=output, concurrency=1, durable=True, on_row_error="record")
    run = run_task(task, model := echo(), crash_at=1)
    rows = written(run) if name == "o.jsonl" else [tuple(row.values()) for row in pq.read_table(output).to_pylist()]
    assert [(key, result, bool(error)) for key, result, error in rows] == [
        ("1", "a", False),
        ("2", None, True),
        ("3", "c", False),
    ]
    assert (run.tries, [turn.prompt for turn in model.requests].count("a")) == (2, 1)
    again = table(files, output_path=output, on_row_error="record", max_error_rate=0)
    assert run_task(again, echo()).output["errors"] == 1


def test_any_source_works_with_any_destination(table, new_db, tmp_path):
    db = notes(new_db("sqlite"), ["a"])
    run_task(table({"a.csv": "id,body\n007,b\n"}, output_path=None, output_table="o", output_conn_id="db"), echo())
    run_task(labelling(output_table=None, output_path=f"{tmp_path}/o.parquet"), echo())
    assert db("SELECT * FROM o") == [("007", "b")]
    assert pq.read_table(tmp_path / "o.parquet").to_pylist() == [{"id": 0, "result": "a"}]


def describe(turn):
    text, file = turn.prompt
    return f"{text} {file.media_type} {file.data.decode()}"


def test_each_file_is_a_row_and_is_attached_with_its_type(table, tmp_path):
    files = {"a #1?.PDF": "%PDF", "b.md": "# é", "c.bin2": "x", "d.png": ""}
    arguments = {"key": "name", "row_prompt": "Read.", "on_row_error": "record"}
    task = table(files, source=EachFile(f"{tmp_path}/{{{{ 'in' }}}}/*"), **arguments)
    first, second, unknown, empty = written(run_task(task, ScriptedModel(describe)))
    assert (first, second) == (
        ("a #1?.PDF", "Read. application/pdf %PDF", None),
        ("b.md", "Read. text/markdown # é", None),
    )
    assert ("what kind of file" in unknown[2], "is empty" in empty[2]) == (True, True)


@pytest.mark.heavy
def test_a_bucket_is_read_and_written_through_the_storage_connection(bucket):
    for key, data in {"in/[eu]/a.txt": b"one", "in/b.txt": b"two", "in/": b""}.items():
        bucket.put(key, data)
    top = f"s3://{bucket.name}"
    shared = {"task_id": "t", "storage_conn_id": "store", "key": "path"}
    reading = {"source": EachFile(f"{top}/in/**"), "row_prompt": "{name}", **shared}
    run_task(AgentTableOperator(output_path=f"{top}/[1].parquet", **reading), ScriptedModel(describe))
    copying = {"source": f"{top}/[1].parquet", "row_prompt": "{result}", **shared}
    run_task(AgentTableOperator(output_path=f"{top}/2.jsonl", **copying), echo())
    assert [json.loads(line) for line in bucket.contents()["2.jsonl"].splitlines()] == [
        {"path": f"{top}/in/[eu]/a.txt", "result": "a.txt text/plain one"},
        {"path": f"{top}/in/b.txt", "result": "b.txt text/plain two"},
    ]
    with pytest.raises(ConnectionError, match="bucket mistyped does not exist"):
        run_task(AgentTableOperator(output_path="s3://mistyped/o.jsonl", **copying), model := echo())
    assert (model.requests, len(bucket.contents())) == ([], 5)


@pytest.mark.parametrize("wrap", [lambda path: path, EachFile])
def test_a_path_from_another_task_makes_this_one_wait_for_it(table, wrap):
    with DAG("files"):
        assert table({}, source=wrap(task(lambda: "a.csv", task_id="find")())).upstream_task_ids == {"find"}


def test_a_hidden_folder_is_read_only_if_the_pattern_names_it(table, tmp_path):
    (tmp_path / "in/_temporary").mkdir(parents=True)
    files = {"a.csv": "id,body\n1,a\n", "_temporary/b.csv": "id,body\n2,b\n"}
    assert written(run_task(table(files, source=f"{tmp_path}/in/**/*.csv"), echo())) == [("1", "a")]
    assert written(run_task(table(files, source=f"{tmp_path}/in/_temporary/*"), echo())) == [("2", "b")]


def test_values_reach_the_prompt_as_the_file_spells_them(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1, "n": 12345678901234567890.123, "o": {"é": [true, null]}, "e": null}')
    given = {"task_id": "t", "source": f"{tmp_path}/a.jsonl", "key": "id", "output_path": f"{tmp_path}/b.jsonl"}
    run_task(AgentTableOperator(row_prompt="{n} {o}", **given), model := ScriptedModel("a"))
    assert model.requests[0].prompt == '12345678901234567890.123 {"é": [true, null]}'
    with pytest.raises(AirflowFailException, match="in row id=1, the prompt is empty"):
        run_task(AgentTableOperator(row_prompt="{e}", **given), model)


def test_the_garbage_of_attached_files_is_collected_as_often_as_usual(table, tmp_path, request):
    usual = gc.get_threshold()
    request.addfinalizer(lambda: gc.set_threshold(*usual))
    gc.set_threshold(700)
    task = table({"a.txt": "é"}, source=EachFile(f"{tmp_path}/in/*"), key="name", row_prompt="Read it.")
    seen = []
    run_task(task, ScriptedModel(lambda turn: seen.append(gc.get_threshold()[0]) or "ok"))
    assert seen == [700]
