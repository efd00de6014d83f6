"""A source other than SQL needs no change to the operator."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import pytest
from airflow.providers.agents import AgentConfigError, AgentTableOperator
from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_agents.tables.sources import Rows, RowSource
from airflow_provider_agents.testing import ScriptedModel, run_task


@dataclass(frozen=True)
class Words(RowSource):
    text: str
    template_fields = ("text",)

    @contextmanager
    def read(self):
        yield Rows(["Position", "word"], enumerate(self.text.split()))


@dataclass
class Listed(RowSource):
    rows: Rows

    def read(self):
        return nullcontext(self.rows)


def table(**arguments):
    return AgentTableOperator(
        task_id="t", **{"key": "position", "row_prompt": "{word}", "output_table": "o"} | arguments
    )


def test_its_rendered_rows_are_run_once_each_through_a_crash(new_db):
    db, model = new_db("sqlite"), ScriptedModel(lambda turn: turn.prompt.upper())
    task = table(source=Words("größe {{ ds }}"), output_conn_id="db", durable=True, concurrency=1)
    run = run_task(task, model, context={"ds": "today"}, crash_at=1)
    assert db("SELECT position, result FROM o ORDER BY 1") == [(0, "GRÖSSE"), (1, "TODAY")]
    assert (run.output, run.tries, len(model.requests)) == ({"table": "o", "rows": 2, "errors": 0}, 2, 2)


def test_an_error_names_its_columns(new_db):
    new_db("sqlite")
    with pytest.raises(AirflowFailException, match="key names 'id', and the source has only: Position, word"):
        run_task(table(source=Words("a"), output_conn_id="db", key="id"), ScriptedModel("b"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs conn_id and sql, or else a source"),
        ({"sql": "SELECT 1"}, "needs conn_id and sql, or else a source"),
        ({"conn_id": "db", "sql": "SELECT 1", "source": Words("a")}, "needs conn_id and sql, or else a source"),
        ({"source": Words("a")}, "needs output_conn_id"),
        ({"source": "a.csv", "output_path": "b.jsonl"}, "needs an output_table, or else an output_path"),
        ({"source": "a.csv", "output_table": None, "output_path": "b.csv"}, r"must end in \.parquet or \.jsonl"),
    ],
)
def test_a_task_has_a_query_or_else_a_source_and_somewhere_to_write(arguments, message):
    with pytest.raises(AgentConfigError, match=message):
        table(**arguments)


def test_each_task_instance_renders_a_shared_source_for_itself(new_db):
    db, source = new_db("sqlite"), Words("{{ ds }}")
    for day in ("monday", "tuesday"):
        task = table(source=source, output_conn_id="db", output_table=day)
        run_task(task, ScriptedModel(lambda turn: turn.prompt), context={"ds": day})
    assert db("SELECT result FROM monday UNION ALL SELECT result FROM tuesday") == [("monday",), ("tuesday",)]


def test_a_source_that_reads_another_tasks_output_runs_after_it():
    with DAG("sources"):
        words = task(lambda: "a b", task_id="words")()
        plain = table(source=Words(words), output_conn_id="db")
        arguments = {"key": "position", "row_prompt": "{word}", "output_conn_id": "db", "source": Words(words)}
        mapped = AgentTableOperator.partial(task_id="mapped", **arguments).expand(output_table=["a", "b"])
    assert plain.upstream_task_ids == mapped.upstream_task_ids == {"words"}


@pytest.mark.parametrize(
    ("values", "prompt", "error"),
    [
        ([(1, "a"), (2,)], "{review text}", "row 2 of the source has 1 values for 2 columns"),
        ([(1, "a"), (None, "b")], "{review text}", "row 2 of .* has NULL in its key position=None"),
        ([(1, "a")], "{position} {Review Txet}", "row_prompt names 'Review Txet', and the source has only"),
        ([(1, "a")], "{position} {x}", "row_prompt names 'x', and the source has only"),
    ],
)
def test_a_bad_row_or_a_misspelt_column_is_named_before_any_request(new_db, values, prompt, error):
    new_db("sqlite")
    source, model = Listed(Rows(["position", "Review Text"], values)), ScriptedModel("a")
    with pytest.raises(AirflowFailException, match=error):
        run_task(table(source=source, output_conn_id="db", row_prompt=prompt, on_row_error="record"), model)
    assert model.requests == []


def test_braces_that_only_look_like_a_column_stay_text(new_db):
    new_db("sqlite")
    source, model = Listed(Rows(["position", "Review Text"], [(1, "Fine.")])), ScriptedModel("a")
    example = 'Answer as {"review text": "..."} or {in your words}: '
    run_task(table(source=source, output_conn_id="db", row_prompt=example + "{REVIEW TEXT}"), model)
    assert model.requests[0].prompt == example + "Fine."
