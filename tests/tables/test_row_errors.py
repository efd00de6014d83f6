"""With on_row_error="record", an error costs its own row's result and no other's."""

import re
from collections import Counter

import pytest
from airflow.providers.agents import AgentConfigError, AgentDefinition, unsafe_to_repeat
from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai import ModelHTTPError, Tool, UsageLimitExceeded, UsageLimits
from pydantic_ai.exceptions import FallbackExceptionGroup, ModelAuthenticationError, ModelQuotaExceededError

from airflow_provider_agents.testing import ScriptedModel, call, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import Bank, clear, retry, unnoticed_success
from tests.support.tables import labelling, notes

NO_CREDIT = ModelHTTPError.for_category(ModelQuotaExceededError, status_code=400, model_name="m")
BAD_KEY = ModelHTTPError.for_category(ModelAuthenticationError, status_code=400, model_name="m")


def http(status):
    return ModelHTTPError(status, "m")


def recording(**arguments):
    return labelling(on_row_error="record", **arguments)


def failing(error, when=lambda prompt: prompt == "bad"):
    return ScriptedModel(lambda turn: error if when(turn.prompt) else "new")


def failing_after(count, error):
    model = ScriptedModel(lambda turn: "new" if len(model.requests) <= count else error)
    return model


@pytest.fixture
def labelled(new_db):
    """Notes that all have the result `old`."""

    def fill(bodies):
        db = notes(new_db("sqlite"), bodies)
        db("CREATE TABLE labels (id INTEGER PRIMARY KEY, result TEXT, row_error TEXT)")
        db("INSERT INTO labels SELECT id, 'old', NULL FROM notes")
        return lambda: Counter(result for (result,) in db("SELECT result FROM labels"))

    return fill


@pytest.mark.parametrize("error", [NO_CREDIT, BAD_KEY, *map(http, (400, 402, 404, 429, 500, 503))], ids=repr)
def test_a_model_that_stops_answering_near_the_end_costs_no_result(labelled, error):
    results = labelled(["a"] * 7)
    with pytest.raises(ModelHTTPError):
        run_task(recording(concurrency=1), failing_after(3, error))
    assert results() == {"new": 3, "old": 4}


@pytest.mark.parametrize("status", [400, 500])
def test_one_that_stops_in_the_middle_is_not_asked_about_every_row(labelled, status):
    results = labelled(["a"] * 300)
    with pytest.raises(ModelHTTPError, match=str(status)):
        run_task(recording(concurrency=1), model := failing_after(3, http(status)))
    assert (results(), len(model.requests) < 60) == ({"new": 3, "old": 297}, True)


@pytest.mark.parametrize("bodies", [["bad"], ["bad"] * 3])
def test_a_run_in_which_every_row_fails_is_no_success_however_few_they_are(labelled, bodies):
    results = labelled(bodies)
    with pytest.raises(RuntimeError, match=r"rows all failed.*The last was row id=\d: ModelHTTPError"):
        run_task(recording(), failing(http(400)))
    assert results() == {"old": len(bodies)}


@pytest.mark.parametrize(("bodies", "checks"), [(["bad", "a", "a"], 0), (["a", "a", "bad"], 1)])
def test_a_row_that_always_gets_a_500_is_at_fault_if_the_model_answers_others(labelled, bodies, checks):
    results = labelled(bodies)
    run = run_task(recording(concurrency=1), model := failing(http(500)))
    asked = Counter(turn.prompt for turn in model.requests)
    assert (run.output["errors"], results()) == (1, {"new": 2, None: 1})
    assert (asked["bad"], asked["Reply with OK."], run.xcom["usage"]["requests"]) == (2, checks, 2 + checks)


@pytest.mark.parametrize("durable", [True, False])
def test_a_500_that_passes_costs_nothing_and_repeats_no_tool(labelled, durable):
    results, bank, errors = labelled(["a", "b"]), Bank(), [http(500)]
    model = ScriptedModel(lambda turn: call("pay", to=turn.prompt), lambda turn: errors.pop() if errors else "new")
    run = run_task(recording(toolsets=[bank.tools()], durable=durable), model)
    assert (run.output["errors"], results(), sorted(bank.paid)) == (0, {"new": 2}, ["a", "b"])


def test_through_fallbacks_it_is_the_rows_fault_only_if_each_model_says_so(labelled):
    results = labelled(["a", "bad"])
    task = recording(llm_conn_id="first", fallback_conn_ids=["spare"], concurrency=1)
    with pytest.raises(FallbackExceptionGroup):
        run_task(task, {"first": failing(http(400)), "spare": failing(NO_CREDIT)})
    assert results() == {"new": 1, "old": 1}
    run_task(task, {"first": failing(http(400)), "spare": failing(http(413))})
    assert results() == {"new": 1, None: 1}


def test_a_childs_bad_key_is_the_tasks_fault(labelled):
    results = labelled(["a", "b"])
    root = ScriptedModel(lambda turn: call("subagent_kid", input="Go.") if turn.prompt == "b" else "new", "new")
    task = recording(llm_conn_id="root", subagents={"kid": AgentDefinition(llm_conn_id="kid")}, concurrency=1)
    with pytest.raises(ModelHTTPError):
        run_task(task, {"root": root, "kid": ScriptedModel(BAD_KEY)})
    assert results() == {"new": 1, "old": 1}


def test_a_row_that_uses_up_its_own_requests_is_at_fault(labelled, monkeypatch):
    monkeypatch.setattr("airflow_provider_agents.tables.row_runner._REQUESTS_PER_ROW", 2)
    results = labelled(["a", "bad"])
    model = ScriptedModel(*[lambda turn: call("pay", to="a") if turn.prompt == "bad" else "new"] * 3)
    assert run_task(recording(toolsets=[Bank().tools()]), model).output["errors"] == 1
    assert results() == {"new": 1, None: 1}


@pytest.mark.parametrize("bodies", [["bad"] * 40 + ["a"] * 10, ["a"] * 2 + ["bad"] * 40], ids=["first", "last"])
def test_a_stretch_of_bad_rows_stops_no_other_and_each_is_asked_once(labelled, bodies):
    results = labelled(bodies)
    run_task(recording(concurrency=1), model := failing(http(400)))
    assert results() == {"new": bodies.count("a"), None: 40}
    assert sorted(turn.prompt for turn in model.requests if turn.prompt in bodies) == sorted(bodies)


def test_max_error_rate_is_the_largest_share_that_stands(labelled):
    results = labelled(["bad", "a", "a", "a"])
    with pytest.raises(RuntimeError, match=r"1 of 4 rows failed, which is over max_error_rate=0\.24"):
        run_task(recording(max_error_rate=0.24, concurrency=1), model := failing(http(400)))
    assert (results(), len(model.requests)) == ({"old": 4}, 1)
    run_task(recording(max_error_rate=0.25), model)
    assert results() == {"new": 3, None: 1}


def test_rows_that_had_a_result_and_now_fail_do_count(new_db):
    lite = notes(new_db("sqlite"), ["a", "b", "bad"])
    run_task(recording(), failing(http(400)))
    with pytest.raises(RuntimeError, match="The 2 rows all failed"):
        run_task(recording(), failing(http(400), when=lambda prompt: True))
    assert lite("SELECT result FROM labels ORDER BY id") == [("new",), ("new",), (None,)]


def test_rows_that_already_had_an_error_do_not_count(db):
    notes(db, ["bad", "bad", "a"])
    run_task(recording(), model := failing(http(400)))
    nightly = "SELECT id, body FROM notes LEFT JOIN labels USING (id) WHERE result IS NULL"
    assert run_task(recording(sql=nightly, max_error_rate=0), model).output["errors"] == 2
    db("INSERT INTO notes VALUES (3, 'bad'), (4, 'a')")
    with pytest.raises(RuntimeError, match="1 of 2 rows failed"):
        run_task(recording(sql=nightly, max_error_rate=0.4), model)


@pytest.mark.parametrize("rate", [5, -0.1, "5%"])
def test_a_rate_that_is_no_share_is_refused(rate):
    with pytest.raises(AgentConfigError, match="max_error_rate must be a share from 0 to 1"):
        recording(max_error_rate=rate)


@pytest.mark.parametrize(
    ("kind", "column", "keys", "twins"),
    [
        ("sqlite", "TEXT COLLATE NOCASE", ["é", "É", "x", "ab", "AB"], "'ab' and 'AB'"),
        ("sqlite", "TEXT COLLATE RTRIM", ["a", "A", "a "], "'a' and 'a '"),
        ("sqlite", "TEXT", ["ab", "AB", "ab "], None),
        ("postgres", "citext", ["e", "é", "ab", "AB"], "'ab' and 'AB'"),
        ("postgres", "CHAR(4)", ["a", "A", "a "], "'a' and 'a '"),
        ("postgres", "TEXT", ["ab", "AB", "ab "], None),
    ],
)
def test_two_keys_that_the_destination_takes_for_one_are_named_before_any_request(new_db, kind, column, keys, twins):
    db = notes(new_db(kind), keys)
    db(*["CREATE EXTENSION citext"] * (column == "citext"), f"CREATE TABLE labels (body {column}, result TEXT)")
    model = ScriptedModel(lambda turn: f"[{turn.prompt}]")
    if twins:
        with pytest.raises(AirflowFailException, match=f"takes the keys {twins} for one"):
            run_task(labelling(key="body"), model)
        assert model.requests == []
    else:
        run_task(labelling(key="body"), model)
        assert sorted(db("SELECT * FROM labels")) == sorted((key, f"[{key}]") for key in keys)


@pytest.mark.slow
def test_a_request_limit_of_fifty_is_kept_unless_it_may_be_only_the_default(new_db, log):
    notes(new_db("sqlite"), ["a"] * 55)
    with pytest.raises(UsageLimitExceeded):
        run_task(labelling(usage_limits=UsageLimits(request_limit=50)), model := ScriptedModel("new"))
    assert (len(model.requests), "as a dict" in str(log)) == (50, False)
    assert run_task(labelling(usage_limits=UsageLimits(output_tokens_limit=900)), model).output["rows"] == 55
    assert "as a dict" in str(log)


@pytest.mark.parametrize(
    ("edit", "requests"),
    [
        ({}, 0),
        ({"toolsets": [Bank().tools()]}, 1),
        ({"output_type": int}, 1),
        ({"agent_params": {"model_settings": {"temperature": 1}}}, 1),
        ({"agent_params": {"instructions": "Be kind."}}, 1),
    ],
)
def test_a_result_whose_steps_were_erased_is_not_returned_for_an_edited_agent(new_db, edit, requests):
    db = notes(new_db("sqlite"), ["a"])
    instance = unnoticed_success(labelling(durable=True, keep_transcript=False), ScriptedModel("1"))
    db("DROP TABLE labels")
    model = ScriptedModel(1 if "output_type" in edit else "1")
    retry(instance, labelling(durable=True, keep_transcript=False, **edit), model).attempt()
    assert len(model.requests) == requests


@pytest.mark.parametrize(("concurrency", "told"), [(1, [["0"], ["1"]]), (2, [["0", "1"]])])
def test_clearing_waives_the_unsafe_calls_of_the_rows_that_were_named_and_no_others(new_db, concurrency, told):
    notes(new_db("sqlite"), ["a", "b"])
    paid = []

    async def pay(to: str):
        paid.append(to)
        if instance.run.tries == 1:
            raise ConnectionError

    def task(concurrency):
        tools = {"tools": [Tool(pay, metadata=unsafe_to_repeat())]}
        return labelling(durable=True, concurrency=concurrency, agent_params=tools)

    instance = Instance(task(2), ScriptedModel(lambda turn: call("pay", to=turn.prompt), "new"))
    with pytest.raises(ConnectionError):
        instance.attempt()
    retry(instance, task(concurrency))
    for rows in told:
        with pytest.raises(AirflowFailException) as raised:
            instance.attempt()
        assert sorted(re.findall(r"Row id=(\d): Try 1 started", str(raised.value))) == rows
        assert all(paid.count("ab"[int(row)]) == 1 for row in rows)
        clear(instance)
    instance.attempt()
    assert sorted(paid) == ["a", "a", "b", "b"]
