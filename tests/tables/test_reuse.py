import asyncio
import gzip
import json
import os
import subprocess
import sys
import time
from datetime import timedelta
from typing import Annotated

import pytest
from airflow.providers.agents import (
    AgentConfigError,
    AgentDefinition,
    AgentTableOperator,
    EachFile,
    SQLToolset,
    unsafe_to_repeat,
)
from airflow.sdk.exceptions import AirflowFailException
from pydantic import AfterValidator, Field
from pydantic_ai import FunctionToolset, ModelHTTPError, Tool

from airflow_provider_agents.testing import ScriptedModel, call, run_task
from tests.support.agents import Bank
from tests.support.tables import labelling, notes, refused


@pytest.fixture
def lite(new_db, storage):
    return notes(new_db("sqlite"), ["a", "b", "a"])


def asked(reply=lambda turn: turn.prompt.upper(), **arguments):
    run_task(labelling(**{"reuse": True, **arguments}), model := ScriptedModel(reply))
    return len(model.requests)


def test_three_nights_send_100_then_0_then_10(lite, log):
    bodies = [f"né {n // 2}" for n in range(200)]
    notes(lite, bodies)
    assert asked() == 100
    lite("DELETE FROM labels WHERE id < 50")
    assert asked() == 0
    notes(lite, bodies := [*bodies, *map(str, range(10))])
    assert asked() == 10
    assert lite("SELECT result FROM labels ORDER BY id") == [(body.upper(),) for body in bodies]
    assert "Reused 200 of 210 rows, which saved 200 requests, 0 tool calls, 2,000 tokens in" in str(log)


NIGHT = """
import sys

from airflow.providers.agents import HookToolset, ObjectStorageToolset, SQLToolset
from airflow.providers.sqlite.hooks.sqlite import SqliteHook
from pydantic_ai import FunctionToolset

from tests.tables.test_reuse import asked

REGIONS = {"north", "south", "east", "west"}


def is_region(name: str) -> bool:
    return name in REGIONS or name in {"up", "down", "left", "right"}


toolsets = [
    SQLToolset("db", allowed_tables=["notes", "labels"]),
    HookToolset(SqliteHook("db"), ["get_first"]),
    ObjectStorageToolset(sys.argv[1]),
    FunctionToolset([is_region]),
]
print("requests:", asked(toolsets=toolsets))
"""


@pytest.mark.slow
def test_another_process_finds_what_an_agent_with_tools_kept(lite, tmp_path):
    for hash_seed, requests in (("1", 2), ("2", 0)):
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        printed = subprocess.check_output([sys.executable, "-c", NIGHT, tmp_path], env=environment, text=True)
        assert f"requests: {requests}\n" in printed


def look(key: str) -> str:
    return key


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"system_prompt": "Be brief."}),
        ({}, {"agent_params": {"system_prompt": "Be brief."}}),
        ({}, {"row_prompt": "{body}!"}),
        ({}, {"task_id": "other"}),
        ({}, {"agent_params": {"model_settings": {"temperature": 0.5}}}),
        ({}, {"toolsets": [FunctionToolset([look])]}),
        ({}, {"output_type": Annotated[str, Field(description="In capitals.")] | int}),
        tuple({"toolsets": [FunctionToolset([Tool(look, description=text)])]} for text in ("Old.", "New.")),
        tuple(
            {"agent_params": {"instructions": lambda ctx, day=day: f"It is {day}."}} for day in ("Monday", "Tuesday")
        ),
    ],
)
def test_an_edit_of_the_request_asks_again_and_its_undoing_does_not(lite, before, after):
    assert [asked(**before), asked(**after), asked(**after), asked(**before)] == [2, 2, 0, 0]


def results(db):
    return [result for (result,) in db("SELECT result FROM labels ORDER BY id")]


def test_an_edited_validator_applies_to_cached_replies(lite):
    notes(lite, bodies := [f"n{n}" for n in range(300)])
    assert asked(output_type=Annotated[str, AfterValidator(lambda text: text + "?")]) == 300
    assert asked(output_type=Annotated[str, AfterValidator(lambda text: text + "!")]) == 0
    assert results(lite) == [f"{body.upper()}!" for body in bodies]


@pytest.mark.parametrize("batch", [False, True])
def test_tools_always_run_and_only_the_turns_after_a_new_result_are_paid_for(lite, batch):
    calls = []

    def night(rate):
        def rate_of(key: str) -> dict:
            calls.append(key)
            return {"timestamp": rate if key == "a" else 0}

        model = ScriptedModel(lambda turn: call("rate_of", key=turn.prompt), lambda turn: str(turn.results[0]))
        tools = FunctionToolset([Tool(rate_of, metadata=unsafe_to_repeat())])
        run = run_task(labelling(reuse=True, batch=batch, toolsets=[tools]), model)
        assert run.xcom["usage"]["requests"] == len(model.requests)
        return len(model.requests), run.output["reused"]

    assert [night(1.1), night(1.1), night(1.25)] == [(4, 1), (0, 3), (1, 2)]
    assert (len(calls), results(lite)[2]) == (9, "{'timestamp': 1.25}")


def test_equal_requests_of_children_in_flight_are_sent_once(lite):
    async def slowly(turn):
        await asyncio.sleep(0.05)
        return "ok"

    notes(lite, map(str, range(8)))
    models = {"root": ScriptedModel(call("subagent_kid", input="Go."), "done"), "kid": ScriptedModel(slowly)}
    run_task(labelling(reuse=True, llm_conn_id="root", subagents={"kid": AgentDefinition(llm_conn_id="kid")}), models)
    assert [len(model.requests) for model in models.values()] == [16, 1]


def test_a_fallbacks_reply_is_reused_only_as_its_own(lite):
    def night(reply):
        models = {"first": ScriptedModel(reply), "spare": ScriptedModel("weak")}
        models["spare"]._model_name = "spare"
        run_task(labelling(reuse=True, llm_conn_id="first", fallback_conn_ids=["spare"]), models)
        return len(models["spare"].requests), results(lite)[0]

    down = ModelHTTPError(503, "m")
    assert [night(down), night(down), night("strong"), night(down)] == [(2, "weak"), (0, "weak"), *[(0, "strong")] * 2]


def test_what_was_paid_for_before_an_outage_is_not_bought_again(lite):
    first, tools = lambda turn: call("look", key=turn.prompt), [FunctionToolset([look])]
    with pytest.raises(ModelHTTPError):
        run_task(labelling(reuse=True, toolsets=tools), ScriptedModel(first, ModelHTTPError(503, "m")))
    run_task(labelling(reuse=True, toolsets=tools), model := ScriptedModel(first, "done"))
    assert [len(turn.results) for turn in model.requests] == [1, 1]


@pytest.mark.heavy
def test_expired_replies_are_removed_and_not_read(lite, storage, monkeypatch):
    start = time.time()
    for night in range(30):
        monkeypatch.setattr(time, "time", lambda night=night: start + night * 86400)
        notes(lite, [str(night)])
        asked(reuse=timedelta(days=2, hours=1))
    assert len(list(storage.rglob("*.gz"))) == 3


def test_another_model_asks_again(lite):
    assert asked() == 2
    (other := ScriptedModel("x"))._model_name = "other"
    run_task(labelling(reuse=True), other)
    assert len(other.requests) == 2


def test_a_file_counts_by_its_content(lite, tmp_path):
    def files_asked():
        given = {"source": EachFile(f"{tmp_path}/*.txt"), "key": "name", "row_prompt": "Read it.", "reuse": True}
        run_task(
            AgentTableOperator(task_id="t", output_path=f"{tmp_path}/o.jsonl", **given), model := ScriptedModel("a")
        )
        return len(model.requests)

    for name, text in {"a": "one", "b": "one", "c": "two"}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    first = files_asked()
    (tmp_path / "a.txt").write_text("owe")
    assert (first, files_asked()) == (2, 1)


def test_a_result_is_reused_only_for_its_lifetime(lite, monkeypatch):
    assert [asked(reuse=timedelta(days=2)), asked(reuse=timedelta(days=2))] == [2, 0]
    later = time.time() + timedelta(days=3).total_seconds()
    monkeypatch.setattr("airflow_provider_agents.storage.cache.time", type("Time", (), {"time": lambda: later}))
    assert [asked(reuse=timedelta(days=4)), asked(reuse=timedelta(days=2))] == [0, 2]


def test_an_error_is_reused_neither_in_its_run_nor_later(lite):
    failing = lambda turn: refused() if turn.prompt == "a" else "fine"  # noqa: E731
    assert [asked(failing, on_row_error="record", max_error_rate=1), asked(on_row_error="record")] == [3, 1]
    assert lite("SELECT result, row_error FROM labels ORDER BY id") == [("A", None), ("fine", None), ("A", None)]


def test_a_kept_result_that_the_table_now_refuses_is_asked_for_again(lite):
    asked()
    lite("DROP TABLE labels", "CREATE TABLE labels (id INTEGER, result TEXT CHECK (result <> 'A'))")
    assert asked("new", retries=1) == 1
    assert lite("SELECT result FROM labels ORDER BY id") == [("new",), ("B",), ("new",)]


@pytest.mark.parametrize("crash_at", [1, 2, 3, 4])
def test_a_retry_goes_on_with_the_row_that_had_begun_whatever_the_order(lite, crash_at):
    orders = iter(["ASC", "DESC"])
    model = ScriptedModel(lambda turn: call("look", key=turn.prompt), lambda turn: turn.results[0])
    sql, tools = "SELECT * FROM notes ORDER BY id {{ order() }}", [FunctionToolset([look])]
    task = labelling(reuse=True, durable=True, concurrency=1, sql=sql, toolsets=tools)
    run_task(task, model, crash_at=crash_at, context={"order": orders.__next__})
    assert (len(model.requests), lite("SELECT result FROM labels ORDER BY id")) == (4, [("a",), ("b",), ("a",)])


@pytest.mark.heavy
def test_small_segments_are_merged_and_a_damaged_one_only_costs_its_requests(lite, storage, log):
    for night in range(25):
        notes(lite, [str(night)])
        asked()
    segments = list(storage.rglob("*.gz"))
    notes(lite, map(str, range(25)))
    assert (len(segments) < 10, asked()) == (True, 0)
    min(segments, key=lambda path: path.stat().st_size).write_bytes(b"damaged")
    assert (asked(), "is damaged" in str(log)) == (1, True)


def test_a_sample_refuses_tools_that_write_when_parsed_or_else_before_they_run(lite):
    argument = {"sample": 2}
    bank = Bank()
    for tools in (bank.tools(metadata=unsafe_to_repeat()), SQLToolset("db", ["notes"], allow_writes=True)):
        with pytest.raises(AgentConfigError, match="writes or is unsafe to repeat"):
            labelling(toolsets=[tools], **argument)
    hidden = labelling(
        toolsets=[lambda ctx: bank.tools(metadata=unsafe_to_repeat())], on_row_error="record", **argument
    )
    with pytest.raises(AirflowFailException, match="writes or is unsafe to repeat"):
        run_task(hidden, ScriptedModel(call("pay", to="a"), "done"))
    assert bank.paid == []


def test_what_version_1_kept_is_still_reused(lite, storage, request):
    """The folders' names are hashes, so this pins what goes into them too."""
    kept = json.loads((request.path.parent.parent / "formats" / "reuse-1.json").read_text())
    (folder := storage / kept["folder"]).mkdir(parents=True)
    (folder / "0.jsonl.gz").write_bytes(gzip.compress("\n".join(kept["lines"]).encode()))
    assert (asked("new"), lite("SELECT result FROM labels ORDER BY id")) == (0, [("A",), ("B",), ("A",)])
