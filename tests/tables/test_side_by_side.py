"""Shards, other mapped instances, and runs at the same time."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow.dataset
import pytest
from airflow.providers.agents import AgentConfigError, AgentTableOperator
from airflow.sdk import DAG, task_group
from airflow.sdk.exceptions import AirflowFailException
from pydantic import BaseModel

from airflow_provider_agents.testing import ScriptedModel, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.tables import labelling, notes

ROWS = {"task_id": "t", "conn_id": "db", "key": "id", "row_prompt": "{body}"}
QUERIES = ["SELECT * FROM notes WHERE id < 2", "SELECT * FROM notes WHERE id >= 2"]


@pytest.fixture
def lite(new_db, storage):
    return notes(new_db("sqlite"), map(str, range(40)))


def test_each_row_is_in_one_shard_though_rows_change_between_them(lite):
    counts = []
    for index in range(3):
        counts.append(run_task(labelling(shard=(index, 3)), ScriptedModel("ok")).output["rows"])
        lite("UPDATE notes SET body = body || ' edited'")
    assert (sum(counts), lite("SELECT count(*) FROM labels")) == (40, [(40,)])


class Sale(BaseModel):
    amount: Decimal
    at: datetime


@pytest.mark.heavy
def test_parquet_parts_read_as_one_table_and_those_of_another_count_are_removed(lite, tmp_path):
    def sale(turn):
        return {
            "amount": "19.99" if turn.prompt == "39" else "20",
            "at": f"2026-01-31T10:00{'Z' * (turn.prompt == '7')}",
        }

    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "_other-00000-of-00002.parquet").touch()
    given = {"output_table": None, "output_path": f"{tmp_path}/out/a.parquet", "output_type": Sale}
    for shard in [(0, 2), (1, 2), *((index, 30) for index in range(30))]:
        run_task(labelling(shard=shard, **given), ScriptedModel(sale))
    read = pyarrow.dataset.dataset(tmp_path / "out").to_table().sort_by("id").to_pydict()
    assert (read["id"], read["amount"]) == (list(range(40)), [20] * 39 + [Decimal("19.99")])
    assert (set(read["at"]), len(list((tmp_path / "out").iterdir()))) == ({datetime(2026, 1, 31, 10, tzinfo=UTC)}, 31)


def test_a_file_and_its_parts_replace_each_other(lite, tmp_path):
    def files_after(*shards):
        for shard in shards:
            run_task(
                labelling(shard=shard, output_table=None, output_path=f"{tmp_path}/o/a.jsonl"), ScriptedModel("ok")
            )
        return sorted(path.name for path in (tmp_path / "o").iterdir())

    assert files_after(None, (0, 2), (1, 2)) == ["a-00000-of-00002.jsonl", "a-00001-of-00002.jsonl"]
    assert files_after(None) == ["a.jsonl"]


def test_mapped_instances_with_one_path_are_refused_when_parsed():
    partial = {"output_path": "/data/a.jsonl", **ROWS}
    for expanded in ({"sql": QUERIES}, {"sql": QUERIES, "shard": [(0, 2), (1, 2)]}):
        with DAG("one_path"), pytest.raises(AgentConfigError, match="would replace each other's output_path"):
            AgentTableOperator.partial(**partial).expand(**expanded)
    with DAG("one_path"), pytest.raises(AgentConfigError, match="would replace each other's output_path"):
        task_group(group_id="g")(lambda sql: AgentTableOperator(sql=sql, **partial)).expand(sql=QUERIES)


@pytest.mark.parametrize(("name", "written"), [("{{ ti.map_index }}", 40), ("{{ 1 + 1 }}", 2)])
def test_or_else_before_the_second_asks_anything(lite, tmp_path, name, written):
    with DAG("one_path"):
        task = AgentTableOperator.partial(output_path=f"{tmp_path}/out/{name}.jsonl", **ROWS).expand(sql=QUERIES)
    model = ScriptedModel("ok")
    Instance(task, model, run_id="run", map_index=0).finish()
    if written == 2:
        with pytest.raises(AirflowFailException, match=r"is that of one_path\.t\[0\] in run too"):
            Instance(task, model, run_id="run", map_index=1).finish()
    else:
        Instance(task, model, run_id="run", map_index=1).finish()
    rows = [json.loads(line) for path in tmp_path.glob("out/*.jsonl") for line in path.read_text().splitlines()]
    assert (len(rows), len(model.requests)) == (written, written)
