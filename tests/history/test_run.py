import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import groupby
from types import SimpleNamespace

import pytest
from airflow.providers.agents import AgentDefinition, AgentTableOperator, current_team
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from pydantic_ai import FunctionToolset, ModelHTTPError

from airflow_provider_agents.cli.show import print_run
from airflow_provider_agents.compat import database
from airflow_provider_agents.history.run import NoRun, read
from airflow_provider_agents.history.view import Selection
from airflow_provider_agents.journal import log as step_log
from airflow_provider_agents.journal.journal import mark_reset
from airflow_provider_agents.tables import row_index
from airflow_provider_agents.testing import ScriptedModel, approve, call, reject
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import Bank, agent, clear, retry
from tests.support.tables import labelling, notes, refused

pytestmark = pytest.mark.airflow


@pytest.fixture
def shown(monkeypatch):
    """Read what an instance stored, as if it were in Airflow's database."""

    def shown(instance, page=None, state="success", **selection):
        backend = SimpleNamespace(get=lambda scope, key: shown.keys.append(key) or instance.store.values.get(key))
        monkeypatch.setattr(database, "get_state_backend", lambda: backend)
        names = {"operator": "AgentOperator", "custom_operator_name": None, "try_number": instance.try_number}
        return read(SimpleNamespace(**vars(instance), **names, state=state), Selection(page, **selection))

    shown.keys = []
    return shown


def finished(task, model, *crash_at):
    instance = Instance(task, model)
    instance.store.crash_at = list(crash_at)
    instance.finish()
    return instance


def test_children_are_nested_under_their_calls_whoever_calls_them(shown):
    async def both() -> str:
        return str(await current_team().gather(*(current_team().submit("kid", name) for name in "cd")))

    kid = AgentDefinition(llm_conn_id="kid", toolsets=[Bank().tools()])
    root = ScriptedModel([call("subagent_kid", input=name) for name in "ab"], call("both"), "done")
    models = {"root": root, "kid": ScriptedModel(lambda turn: call("pay", to=turn.prompt), "ok")}
    run = shown(finished(agent(llm_conn_id="root", subagents={"kid": kid}, toolsets=[FunctionToolset([both])]), models))
    child = ["kid", " Reply 1", " pay", " Reply 2"]
    titles = [" " * step.depth + step.title for step in run.steps]
    assert titles == ["Reply 1", *child * 2, "Reply 2", "both", *child * 2, "Reply 3"]
    assert [step.details["Result"] for step in run.steps if step.title == "pay"] == [f"paid {name}" for name in "abcd"]
    assert (run.result, run.usage.requests, run.by_agent["kid"].usage.requests) == ("done", 11, 8)


@pytest.mark.parametrize(("durable", "saved", "set_aside"), [(True, 2, 0), (False, 0, 2)])
def test_steps_are_marked_with_their_try_and_replay_is_credited(shown, durable, saved, set_aside):
    run = shown(
        finished(agent(durable=durable, toolsets=[Bank().tools()]), ScriptedModel(call("pay", to="a"), "ok"), 2)
    )
    assert (run.replayed.steps, sum(step.withdrawn for step in run.steps)) == (saved, set_aside)
    assert (run.steps[0].try_number, run.steps[-1].try_number) == (1, 2)


@pytest.mark.slow
def test_a_killed_run_is_read_past_its_head_and_in_pages(shown):
    task = agent(toolsets=[Bank().tools()], usage_limits={"request_limit": None})
    instance = Instance(task, ScriptedModel(*[call("pay", to="a")] * 70))
    instance.store.crash_at = [123]
    with suppress(Exception):
        instance.attempt()
    runs = [shown(instance, page, "failed") for page in (1, 0, 99)]
    assert [(run.page, run.pages, len(run.steps)) for run in runs] == [(1, 2, 100), (2, 2, 23), (2, 2, 23)]
    assert runs[0].usage.requests == 62


def counting(rows, **arguments):
    sql = f"with recursive n(id) as (select 1 union all select id + 1 from n where id < {rows}) select id from n"
    return labelling(sql=sql, row_prompt="Note {id}.", **arguments)


@pytest.mark.parametrize("options", [{"concurrency": 1}, {"concurrency": 7, "durable": True}, {"batch": True}])
@pytest.mark.heavy
def test_each_row_of_a_table_is_on_one_page_with_all_its_steps(shown, new_db, storage, options):
    new_db("sqlite")
    model = ScriptedModel(call("pay", to="a"), "ok")
    instance = finished(counting(70, toolsets=[Bank().tools()], **options), model, *[30] * ("durable" in options))
    pages = [shown(instance, number + 1) for number in range(shown(instance, 1).pages)]
    rows = [(row, [s.kind for s in steps]) for run in pages for row, steps in groupby(run.steps, lambda s: s.row)]
    assert sorted(rows) == sorted((f"id={n + 1}", ["model", "tool", "model", "result"]) for n in range(70))
    assert (pages[0].usage.requests, json.loads(pages[0].result)["rows"]) == (140, 70)
    assert len(shown(instance).steps) == 280
    assert [len({step.row for step in shown(instance, 1, most_rows=n).steps}) for n in (0, 3)] == [0, 3]


@pytest.mark.parametrize("index", ["whole", "lost", "half rewritten"])
def test_a_row_is_found_by_its_key_its_text_or_its_failure(shown, new_db, monkeypatch, index):
    new_db("sqlite")
    monkeypatch.setattr(row_index, "_PAIRS_PER_PART", 16)
    model = ScriptedModel(lambda turn: refused() if "13" in turn.prompt else f'Größe "{turn.prompt}"')
    instance = finished(counting(60, concurrency=1, on_row_error="record"), model)
    for key in [key for key in instance.store.values if "row-index" in key]:
        if index == "lost" or (index == "half rewritten" and not key.endswith("/0")):
            del instance.store.values[key]

    def rows(**selection):
        return [step.row for step in shown(instance, 1, **selection).steps]

    assert rows(search="5") == ["id=5", "id=5"]
    assert (len(shown.keys) < 20) == (index == "whole")
    assert (rows(search="ID=41"), rows(search='GRÖSSE "note 7.'), rows(search="61")) == (
        ["id=41"] * 2,
        ["id=7"] * 2,
        [],
    )
    assert (rows(failed_only=True), rows(failed_only=True, search="Note 7")) == (["id=13"], [])


def test_the_index_goes_with_the_steps(new_db):
    new_db("sqlite")
    instance = finished(counting(3), ScriptedModel("ok"))
    assert any("row-index" in key for key in instance.store.values)
    clear(retry(instance, counting(3, keep_transcript=False))).attempt()
    assert not any("row-index" in key for key in instance.store.values)


def test_reused_rows_are_counted(shown, new_db, storage):
    notes(new_db("sqlite"), ["a", "a", "b"])
    run = shown(finished(labelling(reuse=True), ScriptedModel("ok")), 1)
    assert (run.reused_rows, run.reuse_saved.requests, run.usage.money) == (1, 1, "unknown")


def test_a_night_with_every_row_reused_costs_nothing_and_says_what_it_saved(shown, new_db, storage, log, capsys):
    notes(new_db("sqlite"), ["a", "a", "b"])
    finished(labelling(reuse=True), ScriptedModel("ok"))
    print_run(shown(finished(labelling(reuse=True), ScriptedModel("ok"))))
    assert "0 out, cost $0.0000\nReused 3 rows, which saved 3 requests" in capsys.readouterr().out
    assert [line.rpartition(": ")[2] for line in log if "Cost so far" in line] == ["unknown.", "$0.0000."]


def test_a_result_that_the_table_refuses_is_set_aside_for_that_reason(shown, new_db):
    notes(new_db("sqlite"), ["a", "b"])(
        "CREATE TABLE labels (id INT, result TEXT CHECK (result = 'a'), row_error TEXT)"
    )
    run = shown(finished(labelling(on_row_error="record"), ScriptedModel(lambda turn: turn.prompt)))
    titles = [step.title for step in run.steps if step.kind == "rewind"]
    assert titles == ["Set 1 step aside, after the table refused the result"]


def test_the_terminal_keeps_earlier_failures_apart_from_the_steps(shown, log, capsys):
    replies = iter([ModelHTTPError(500, "m"), "ok"])
    print_run(shown(finished(agent(durable=True, retries=1), ScriptedModel(lambda turn: next(replies)))))
    starts = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()[1:] if line[:1].strip()]
    assert starts[:4] == ["Earlier tries", "error", "Steps", "model"]


@pytest.mark.parametrize("way", ["clear", "reset"])
def test_a_rejection_and_its_cost_outlast_a_new_start(shown, way):
    instance = Instance(agent(enable_hitl_review=True, durable=way == "reset"), ScriptedModel("Secret draft."))
    with pytest.raises(Exception, match="Rejected"):
        instance.finish([reject("Off topic.")])
    if way == "reset":
        mark_reset(instance.store)
    clear(instance).finish([approve()])
    run = shown(instance)
    (answer,) = (step for step in run.earlier if step.kind == "answer")
    assert (answer.title, answer.preview, answer.try_number) == ("the scripted reviewer rejected", "Off topic.", 1)
    assert (run.earlier_usage.requests, run.usage.requests) == (1, 1)
    clear(instance).finish([approve()])
    assert shown(instance).earlier_usage.requests == 2


def test_long_arguments_are_whole_in_a_terminal_and_searched_on_the_page(shown):
    to = "é" * 5000 + "needle" + "x" * 30_000
    instance = finished(agent(toolsets=[Bank().tools()]), ScriptedModel(call("pay", to=to), "ok"))
    assert json.loads(shown(instance).steps[1].details["Arguments"]) == {"to": to}
    (step,) = shown(instance, 1, search="NEEDLE").steps
    assert len(step.details["Arguments"]) < 21_000


def test_erased_expired_and_corrupt_journals_are_explained(shown):
    erased = shown(finished(agent(keep_transcript=False), ScriptedModel("ok")))
    assert (erased.steps, erased.result, erased.usage.requests, "erased" in erased.notes[0]) == ([], "ok", 1, True)
    instance = finished(agent(), ScriptedModel("ok"))
    del instance.store.values["agents/step/0"]
    assert "1 steps have expired" in shown(instance).notes[0]
    instance.store.values["agents/step/1"] = "{}"
    with pytest.raises(NoRun, match="corrupt"):
        shown(instance)


def test_no_secret_and_no_terminal_escape_is_shown(shown, secret):
    def read() -> str:
        return f"{'x' * 285}{secret}"

    model = ScriptedModel(call("read"), "\x1b[2J\u202e")
    instance = finished(agent(prompt=f"{'x' * 1985}{secret}", toolsets=[FunctionToolset([read])]), model)
    run = shown(instance).model_dump_json()
    assert run.count("***") > 1
    assert (secret[:5] in run, shown(instance).result) == (False, r"\x1b[2J\u202e")


def test_an_approved_call_comes_after_its_approval_and_a_new_try_after_the_rewind(shown):
    gated = Instance(
        agent(toolsets=[Bank().tools().approval_required()]), model := ScriptedModel(call("pay", to="a"), "ok")
    )
    gated.finish([approve()])
    titles = [step.title for step in shown(gated).steps]
    assert titles == ["Reply 1", "pay asks for approval", "the scripted reviewer approved", "pay", "Reply 2"]
    steps = shown(finished(agent(toolsets=[Bank().tools()]), model, 2)).steps
    assert [step.kind for step in steps] == ["model", "tool", "rewind", "model", "tool", "model"]


def test_who_answered_outlasts_the_transcript(shown):
    instance = Instance(agent(keep_transcript=False, enable_hitl_review=True), ScriptedModel("ok"))
    instance.finish([approve()])
    run = shown(instance)
    assert ([step.title for step in run.steps], run.seconds) == (["the scripted reviewer approved"], None)


def test_a_failed_try_says_where_and_why_until_the_next_one(shown, secret):
    def pay(to: str) -> str:
        raise OSError(f"The bank refused {secret}\udcff.")

    instance = Instance(agent(toolsets=[FunctionToolset([pay])]), ScriptedModel(call("pay", to="a"), "ok"))
    with pytest.raises(OSError, match="refused"):
        instance.attempt()
    failure = shown(instance, state="failed").failure
    assert (failure.title, failure.try_number) == ("Failed in tool 'pay' of reply 1", 1)
    assert failure.details == {"Arguments": '{"to": "a"}', "Error": r"OSError: The bank refused ***\udcff."}
    retry(instance, agent(toolsets=[Bank().tools()])).attempt()
    run = shown(instance)
    assert (run.failure, run.earlier, [step.replayed for step in run.steps if step.withdrawn]) == (
        None,
        [failure],
        [False],
    )


def test_a_tables_errors_name_their_rows(shown, new_db):
    new_db("sqlite")
    query = {"conn_id": "db", "sql": "select 1 as id union select 2", "key": "id", "row_prompt": "{id}"}
    model = ScriptedModel(lambda turn: refused() if turn.prompt == "2" else "ok")
    instance = Instance(AgentTableOperator(task_id="t", output_table="a", **query), model)
    with pytest.raises(ModelHTTPError):
        instance.attempt()
    failure = shown(instance, state="failed").failure
    assert (failure.title, failure.row) == ("Failed in model reply 1", "id=2")
    run = shown(finished(AgentTableOperator(task_id="t", output_table="b", on_row_error="record", **query), model))
    assert [(step.row, "400" in step.summary) for step in run.steps if not step.ok] == [("id=2", True)]


def test_a_failure_does_not_quote_what_pydantic_refused(shown, secret):
    def instructions():
        TypeAdapter(int).validate_python(f"{secret} and enough besides for pydantic to cut it short")

    instance = Instance(agent(agent_params={"instructions": instructions}), ScriptedModel("ok"))
    with pytest.raises(ValidationError, match=secret[:12]):
        instance.attempt()
    error = shown(instance, state="failed").failure.details["Error"]
    assert error == "ValidationError: Input should be a valid integer, unable to parse string as an integer"


class Verdict(BaseModel):
    is_fraud: bool = Field(default=False, alias="isFraud")
    amounts: dict[int, Decimal]


def test_an_output_in_the_exact_form_is_shown_as_plain_data(shown):
    run = shown(finished(agent(output_type=Verdict), ScriptedModel({"isFraud": True, "amounts": {1: "0.10"}})))
    assert json.loads(run.result) == {"is_fraud": True, "amounts": {"1": "0.10"}}


@pytest.mark.parametrize("durable", [True, False])
def test_a_step_that_is_kept_by_reference_is_shown_by_its_size(shown, storage, monkeypatch, durable):
    def fetch():
        return "x" * 2**19

    monkeypatch.setattr(step_log, "MAX_STEP_BYTES", 1000)
    task = agent(toolsets=[FunctionToolset([fetch])], durable=durable)
    run = shown(finished(task, ScriptedModel(call("fetch"), lambda turn: turn.results[0])))
    size = "(0.5 MB, too large to show)"
    assert ([(step.title, step.summary) for step in run.steps][1], run.result) == (("fetch", size), size)


@pytest.mark.parametrize(
    ("days", "tries", "said"), [(1, 1, "ended before"), (40, 1, "have expired"), (40, 0, "marked")]
)
def test_only_a_journal_that_is_old_enough_is_said_to_have_expired(shown, days, tries, said):
    instance = Instance(agent())
    instance.start_date, instance.run.tries = datetime.now(UTC) - timedelta(days=days), tries
    with pytest.raises(NoRun, match=said):
        shown(instance, state="failed")


@pytest.mark.parametrize(
    ("text", "shown_as"),
    [
        ("👨‍👩‍👧 ❤️‍🔥 می‌خواهم", None),
        ("pay\u200dpal", r"pay\u200dpal"),
        ("🏴\U000e0068\U000e007f", r"🏴\U000e0068\U000e007f"),
    ],
)
def test_a_joiner_is_spelled_out_only_where_it_joins_nothing(shown, text, shown_as):
    assert shown(finished(agent(), ScriptedModel(text))).result == (shown_as or text)
