"""cascade: the model answers some rows, and the others are inferred as far as an audit allows."""

import enum
import itertools
import json
import math
import random
import sys
from collections import Counter
from typing import Literal

import numpy as np
import pytest
from airflow.providers.agents import AgentConfigError, AgentTableOperator, Cascade, EachFile, SQLToolset
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException
from pydantic import BaseModel, model_validator
from pydantic_ai import FunctionToolset, NativeOutput

from airflow_provider_agents.tables.cascade.audit import Audit
from airflow_provider_agents.testing import ScriptedModel, call, edit, replay, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import clear
from tests.support.packs import prompts_sent
from tests.support.tables import labelling, notes, refused
from tests.support.topics import TOPICS, Ticket, texts_by_topic, tickets

pytestmark = pytest.mark.heavy

TEXTS = texts_by_topic(1200)
TICKETS = tickets(TEXTS)
Topic = Literal[TOPICS]


@pytest.fixture
def lite(new_db, storage):
    return notes(new_db("sqlite"), TEXTS)


def cascading(**arguments):
    return labelling(**{"cascade": Cascade(), "output_type": Topic, "rows_per_request": 50, **arguments})


def knowing(answers):
    return ScriptedModel(lambda turn: answers[turn.prompt])


def check(db, answers, run, asked, *, by="cascade:classifier"):
    """Check a table against what the model would say of each row, and return the share that agrees."""
    rows = db("SELECT body, result, row_model FROM notes JOIN labels USING (id)")
    inferred = [body for body, _, model in rows if model == by]
    assert {body for body, _, model in rows if model == "scripted"} == set(asked) & {body for body, _, _ in rows}
    assert [body for body, result, model in rows if model != by and result != answers[body]] == []
    assert (run.output["asked"], run.output["inferred"]) == (len(rows) - len(inferred), len(inferred))
    agreement = sum(result == answers[body] for body, result, _ in rows) / len(rows)
    assert min(agreement, run.output["agreement"]) >= 0.95
    return agreement


@pytest.mark.parametrize("has_spaces", [True, False])
def test_most_rows_are_inferred_and_each_says_who_answered_it(db, storage, has_spaces, log):
    notes(db, texts := texts_by_topic(1200, has_spaces=has_spaces))
    run = run_task(cascading(), model := knowing(texts))
    assert check(db, texts, run, prompts_sent(model)) < 1
    assert run.output["asked"] == len(prompts_sent(model)) < 500
    assert all(f'"{topic}": ' in str(log).partition("Agreement by label")[2] for topic in TOPICS)


@pytest.mark.parametrize(("rows", "size", "allowed"), [(12, 5, 2), (12, 6, 1), (13, 4, 3)])
@pytest.mark.parametrize("risk", [0.05, 0.3])
def test_over_all_samples_an_audit_misleads_no_more_often_than_its_risk(rows, size, allowed, risk):
    audit, samples = Audit(rows, size, allowed, risk), list(map(set, itertools.combinations(range(rows), size)))
    draw, cuts, worst = random.Random(0), {}, 0
    for errors in (set(draw.sample(range(rows), count)) for count in range(rows + 1) for _ in range(2)):
        misled = 0
        for sample in samples:
            found = tuple(sorted(errors & sample))
            cut, bound = cuts[found] = cuts.get(found) or audit.cut(np.array(found))
            misled += sum(place < cut for place in errors - sample) > bound
            assert bound <= allowed
        worst = max(worst, misled / len(samples))
    assert worst <= risk
    if audit.tolerated >= 0:
        assert worst > 0


def test_an_audit_tolerates_as_many_errors_as_counting_allows():
    def chance(tolerated):
        errors = 50 + 1 + tolerated
        ways = sum(math.comb(errors, found) * math.comb(1000 - errors, 200 - found) for found in range(tolerated + 1))
        return ways / math.comb(1000, 200)

    tolerated = Audit(1000, 200, 50, 0.05).tolerated
    assert chance(tolerated) <= 0.05 < chance(tolerated + 1)


def test_a_small_table_is_asked_whole_and_the_log_says_why(lite, log):
    notes(lite, list(TEXTS)[:120])
    run = run_task(cascading(), model := knowing(TEXTS))
    assert (check(lite, TEXTS, run, prompts_sent(model)), run.output["agreement"], len(model.requests)) == (1, 1, 3)
    assert "every row: 120 rows to ask are too few" in str(log)


@pytest.mark.parametrize("bodies", [[], ["a"], [""] * 300, ["same"] * 300])
def test_tables_with_nothing_to_learn_from(lite, bodies):
    lite("DELETE FROM notes")
    if bodies:
        notes(lite, bodies)
    run = run_task(cascading(output_type=bool, row_prompt="Is it? {body}"), ScriptedModel(True))
    assert (run.output["rows"], lite("SELECT result FROM labels")) == (len(bodies), [(1,)] * len(bodies))


def test_answers_that_cannot_be_learned_are_all_asked_for(lite, log):
    answers = {text: random.Random(text).choice(TOPICS) for text in TEXTS}
    run = run_task(cascading(), model := knowing(answers))
    assert (check(lite, answers, run, prompts_sent(model)), len(prompts_sent(model))) == (1, 1200)
    assert "asks the model about every row" in str(log)


def test_a_stricter_promise_asks_more(lite):
    asked = [run_task(cascading(cascade=Cascade(agreement=it)), knowing(TEXTS)).output for it in (0.8, 0.95, 0.995)]
    assert asked[0]["asked"] < asked[1]["asked"] < asked[2]["asked"]
    assert asked[2]["agreement"] >= 0.995


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_label_is_not_lost(lite, seed):
    notes(lite, texts := texts_by_topic(2500, seed=seed, weights=[49, 49, 0, 2], vague=0))
    run = run_task(cascading(), knowing(texts))
    found = lite(f"SELECT count(*) FROM labels WHERE result = '{TOPICS[3]}'")[0][0]
    assert (found >= 0.9 * Counter(texts.values())[TOPICS[3]], run.output["asked"] < 800) == (True, True)


def test_nor_is_one_that_no_text_gives_away(lite, log):
    answers = {text: random.Random(text).random() < 0.03 for text in texts_by_topic(3000)}
    notes(lite, answers)
    run_task(cascading(output_type=bool, cascade=Cascade(agreement=0.9)), knowing(answers))
    assert lite("SELECT sum(result) FROM labels") == [(sum(answers.values()),)]
    assert "Most rows with true would be lost" in str(log)


class Team(enum.Enum):
    A = "a"
    B = "b"


class Routing(BaseModel):
    team: Team | None
    level: Literal[1, 2]

    @model_validator(mode="after")
    def _no_team_has_level_one(self):
        assert self.team or self.level == 1
        return self


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_each_field_is_learned_and_only_what_the_model_has_said_is_inferred(lite, tmp_path, suffix):
    teams = dict(zip(TOPICS, [Team.A, Team.B, None, None], strict=True))
    answers = {text: Routing(team=teams[it], level=1 + (bool(teams[it]) and "!" in text)) for text, it in TEXTS.items()}
    task = cascading(output_type=NativeOutput(Routing), output_table=None, output_path=tmp_path / f"out.{suffix}")
    run = run_task(task, knowing(answers))
    if suffix == "jsonl":
        rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    else:
        rows = pytest.importorskip("pyarrow.parquet").read_table(tmp_path / "out.parquet").to_pylist()
    assert sum(Routing(**row) == right for row, right in zip(rows, answers.values(), strict=True)) >= 1140
    assert Counter(row["row_model"] for row in rows)["cascade:classifier"] == run.output["inferred"] > 400


def cheap_model(wrong_share):
    return ScriptedModel(
        lambda turn: TOPICS[0] if random.Random(turn.prompt).random() < wrong_share else TEXTS[turn.prompt]
    )


def test_a_cheaper_model_answers_first_and_its_rows_are_marked(lite):
    models = {"llm": knowing(TEXTS), "cheap": cheap_model(0.02)}
    run = run_task(cascading(llm_conn_id="llm", cascade=Cascade(llm_conn_id="cheap"), reuse=True), models)
    check(lite, TEXTS, run, prompts_sent(models["llm"]), by="cascade:cheap")
    assert (sorted(prompts_sent(models["cheap"])), run.output["asked"] < 500) == (sorted(TEXTS), True)
    assert run.xcom["usage"]["requests"] == sum(len(model.requests) for model in models.values())


def test_a_cheaper_model_that_is_often_wrong_is_overruled(lite):
    models = {"llm": knowing(TEXTS), "cheap": cheap_model(0.4)}
    run = run_task(cascading(llm_conn_id="llm", cascade=Cascade(llm_conn_id="cheap")), models)
    check(lite, TEXTS, run, prompts_sent(models["llm"]), by="cascade:cheap")


def test_a_row_that_the_cheaper_model_refuses_is_the_tasks_models(lite):
    bad = set(list(TEXTS)[::100])
    models = {
        "llm": knowing(TEXTS),
        "cheap": ScriptedModel(lambda it: refused() if it.prompt in bad else TEXTS[it.prompt]),
    }
    run = run_task(cascading(llm_conn_id="llm", cascade=Cascade(llm_conn_id="cheap")), models)
    assert (run.output["errors"], bad - set(prompts_sent(models["llm"]))) == (0, set())


def kill_at(instance, step):
    """Have the store die right after it has recorded a step of the cascade's own."""

    def set_then_die(key, value):
        usual(key, value)
        if step in json.dumps(value) and not killed:
            killed.append(key)
            instance.store.crashed = True
            instance.store.check()

    usual, instance.store.set, killed = instance.store.set, set_then_die, []
    return killed


@pytest.mark.parametrize("options", [{}, {"reuse": True}, {"batch": True}, {"cheap": True}], ids=str)
def test_a_crash_in_each_phase_buys_nothing_twice_and_gives_the_same_table(lite, options, tmp_path, monkeypatch):
    texts = texts_by_topic(900, weights=[30, 30, 37, 3], vague=0.1)
    notes(lite, texts)
    options = dict(options)
    cascade = Cascade(agreement=0.9, llm_conn_id="cheap" if options.pop("cheap", False) else None)

    def night(name, crash_at=()):
        monkeypatch.setenv("AIRFLOW__AGENTS__CHECKPOINT_PATH", str(tmp_path / name))
        models = {
            "llm": knowing(texts),
            "cheap": knowing({text: texts[text] if "!" in text else "billing" for text in texts}),
        }
        task = cascading(llm_conn_id="llm", cascade=cascade, output_table=name, concurrency=1, **options)
        instance = Instance(task, models)
        instance.store.crash_at = list(crash_at)
        run = instance.finish()
        bought = [sorted(prompts_sent(model)) for model in models.values()]
        return (bought, lite(f"SELECT * FROM {name} ORDER BY id"), run.output | {"table": ""}), instance

    expected, instance = night("calm", [10**6])  # So that its steps are counted.
    crashed, instance = night("crashed", range(1, instance.store.steps, 52))
    assert (crashed, instance.run.tries > 3, expected[2]["inferred"] > 0) == (expected, True, True)


@pytest.mark.parametrize("number", range(5))
def test_so_does_a_crash_just_as_a_round_is_chosen(lite, number):
    run_task(cascading(output_table="calm"), calm := knowing(TEXTS))
    instance = Instance(cascading(), knowing(TEXTS))
    killed = kill_at(instance, f"the cascade's round {number}")
    instance.finish()
    assert (len(killed), sorted(prompts_sent(instance.model))) == (1, sorted(prompts_sent(calm)))
    assert lite("SELECT * FROM labels ORDER BY id") == lite("SELECT * FROM calm ORDER BY id")


def test_after_a_limit_and_a_change_of_the_source_a_clear_learns_from_what_was_bought(lite):
    instance = Instance(cascading(usage_limits={"request_limit": 2}), model := knowing(TEXTS))
    with pytest.raises(AirflowFailException, match="request_limit"):
        instance.attempt()
    assert lite("SELECT DISTINCT row_model FROM labels") == [("scripted",)]
    lite("DELETE FROM notes WHERE id % 100 = 0 AND id NOT IN (SELECT id FROM labels)")
    instance.task = cascading()
    run = clear(instance).attempt()
    check(lite, TEXTS, run, prompts_sent(model))
    assert len(prompts_sent(model)) == run.output["asked"] < 500


def test_an_unchanged_night_is_free_and_no_inferred_answer_becomes_the_models(lite):
    first = run_task(cascading(reuse=True), model := knowing(TEXTS))
    table, bought = lite("SELECT * FROM labels ORDER BY id"), len(prompts_sent(model))
    second = run_task(cascading(reuse=True), model)
    assert (second.output, len(prompts_sent(model))) == (first.output | {"reused": first.output["asked"]}, bought)
    assert lite("SELECT * FROM labels ORDER BY id") == table
    run_task(cascading(reuse=True, cascade=None), model)
    assert sorted(prompts_sent(model)) == sorted(TEXTS)
    assert lite("SELECT result, row_model FROM labels ORDER BY id") == [(it, "scripted") for it in TEXTS.values()]


def test_a_few_new_rows_cost_only_themselves(lite):
    first = run_task(cascading(reuse=True), model := knowing(texts := texts_by_topic(1203))).output
    for count in (1201, 1203):
        notes(lite, list(texts)[:count])
        run = run_task(cascading(reuse=True), model)
        check(lite, texts, run, prompts_sent(model))
        assert (len(prompts_sent(model)), run.output["inferred"]) == (first["asked"] + count - 1200, first["inferred"])


def test_an_old_audit_does_not_hold_for_a_table_that_its_errors_could_fill(lite, log):
    run_task(cascading(reuse=True), knowing(TEXTS))
    lite("DELETE FROM notes WHERE id >= 40", "DELETE FROM labels")
    assert run_task(cascading(reuse=True), knowing(TEXTS)).output["inferred"] == 0


def test_a_cheaper_model_that_fails_on_every_row_is_soon_left_out(lite, log):
    models = {"llm": knowing(TEXTS), "cheap": ScriptedModel(refused())}
    run = run_task(cascading(llm_conn_id="llm", cascade=Cascade(llm_conn_id="cheap"), rows_per_request=1), models)
    assert (len(models["cheap"].requests), run.output["inferred"]) == (50, 0)
    assert "The cheaper model failed on most of 50 rows" in str(log)


def test_the_tasks_own_model_is_no_cheaper_one(lite, monkeypatch):
    settings = {"host": "http://127.0.0.1:9/v1", "password": "not-a-real-key-0001", "extra": {"model": "openai-chat:a"}}
    monkeypatch.setenv("AIRFLOW_CONN_LLM", json.dumps({"conn_type": "agents_llm", **settings}))
    with pytest.raises(AirflowFailException, match="is the task's own"):
        run_task(cascading(llm_conn_id="llm", cascade=Cascade(model_id="openai-chat:a")))


def test_earlier_nights_train_tonights_classifier_unless_the_agent_was_edited(lite, log):
    def night(seed, **more):
        notes(lite, texts := texts_by_topic(800, seed=seed, vague=0))
        run = run_task(cascading(reuse=True, **more), model := knowing(texts))
        check(lite, texts, run, prompts_sent(model))
        return run.output["asked"]

    first, second = night(1), night(2)
    assert (second < first, f"learns from {first} answers of earlier runs" in str(log)) == (True, True)
    log.clear()
    night(3, system_prompt="Edited.")
    assert "earlier runs" not in str(log)


def test_with_reuse_a_row_equal_to_an_asked_one_gets_the_models_answer(lite):
    notes(lite, list(TEXTS)[:600] * 2)
    run = run_task(cascading(reuse=True), model := knowing(TEXTS))
    check(lite, TEXTS, run, prompts_sent(model))
    assert run.output["asked"] == 2 * len(prompts_sent(model))


def test_a_person_reviews_only_the_models_own_answers_and_no_guess_outranks_a_decision(lite):
    def decide(question):
        first, second, *_ = (row["row"] for row in question.content)
        decided.extend(int(label.removeprefix("id=")) for label in (first, second))
        return edit({first: {"team": "billing"}}, reject_rows=[second])

    decided, model = [], knowing(TICKETS)
    rules = {"review_when": lambda it: it.team == "shipping" and it.is_urgent, "allow_modifications": True}
    run = run_task(cascading(output_type=Ticket, reuse=True, **rules), model, answers=[decide])
    doubtful = "SELECT row_model, count(*) FROM labels WHERE team = 'shipping' AND is_urgent GROUP BY 1"
    assert (lite(doubtful), run.output["inferred"] > 400) == ([("scripted", len(run.questions[0].content) - 2)], True)
    lite("DELETE FROM notes WHERE id = (SELECT max(id) FROM notes)")
    run_task(cascading(output_type=Ticket, reuse=True), model)
    after = [lite(f"SELECT team, row_error IS NULL FROM labels WHERE id = {key}") for key in decided]
    assert after == [[("billing", 1)], [(None, 0)]]


def test_a_row_that_fails_has_its_error_and_no_model(lite):
    model = ScriptedModel(lambda turn: refused() if len(turn.prompt) == 36 else TEXTS[turn.prompt])
    run = run_task(cascading(on_row_error="record", rows_per_request=1), model)
    failed = lite("SELECT result, row_model FROM labels WHERE row_error IS NOT NULL")
    assert (failed, run.output["inferred"] > 0) == ([(None, None)] * run.output["errors"], True)
    assert failed


def test_a_model_that_fails_on_every_row_fails_the_try(lite):
    with pytest.raises(Exception, match="all failed"):
        run_task(cascading(on_row_error="record", rows_per_request=1), ScriptedModel(refused()))
    assert lite("SELECT * FROM labels") == []


def test_shards_each_keep_the_promise(lite):
    notes(lite, texts := texts_by_topic(1600))
    model = knowing(texts)
    outputs = [run_task(cascading(shard=(index, 2), reuse=True), model).output for index in range(2)]
    right = sum(result == texts[body] for body, result in lite("SELECT body, result FROM notes JOIN labels USING (id)"))
    assert (right >= 0.95 * 1600, all(it["inferred"] > 200 for it in outputs)) == (True, True)
    assert len(prompts_sent(model)) == sum(it["asked"] for it in outputs)


def test_an_agent_may_have_tools_and_its_recording_has_the_asked_rows(lite):
    def look(text: str) -> str:
        return TEXTS[text]

    notes(lite, list(TEXTS)[:500])
    model = ScriptedModel(lambda turn: call("look", text=turn.prompt), lambda turn: turn.results[0])
    task = cascading(rows_per_request=1, toolsets=[FunctionToolset([look])], cascade=Cascade(agreement=0.9))
    run = run_task(task, model)
    assert (len(model.requests), run.output["inferred"] > 0) == (2 * run.output["asked"], True)
    replay(task, run.recording)


def test_a_sample_forecasts_the_bill_without_it(lite, log):
    run = run_task(cascading(sample=5, rows_per_request=1), knowing(TEXTS))
    assert (run.output["forecast"]["requests"], "without the cascade" in str(log)) == (1200, True)


def test_a_table_that_lacks_row_model_is_refused_before_any_request(lite):
    lite("CREATE TABLE labels (id INTEGER, result TEXT)")
    with pytest.raises(AirflowFailException, match="no column row_model"):
        run_task(cascading(), model := knowing(TEXTS))
    assert model.requests == []


def test_a_worker_with_no_extra_is_told_which(lite, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(AirflowFailException, match=r"airflow-provider-agents\[cascade\]"):
        run_task(cascading(), knowing(TEXTS))


class Open(BaseModel):
    team: Team
    reason: str


class Thread(BaseModel):
    reply: "Reply | None"


class Reply(BaseModel):
    thread: Thread | None


class Named(BaseModel):
    row_model: bool


def decide(is_so: bool) -> bool:
    return is_so


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"output_type": str}, "closed set, and output_type can have any number"),
        ({"output_type": int}, "closed set"),
        ({"output_type": list[Team]}, "closed set"),
        ({"output_type": dict[str, bool]}, "closed set"),
        ({"output_type": Topic | str}, "closed set"),
        ({"output_type": Open}, "its field reason"),
        ({"output_type": Thread}, "its field thread can have any number"),
        ({"output_type": decide}, "output function"),
        ({"output_type": Named}, "writes the column row_model"),
        ({"cascade": True}, "must be a Cascade"),
        ({"toolsets": [SQLToolset("db", allowed_tables=["notes"], allow_writes=True)]}, "a tool that writes"),
        ({"sql": None, "source": EachFile("*.pdf")}, "Name a cheaper model"),
    ],
)
def test_what_cannot_have_a_cascade_is_refused_when_the_dag_is_parsed(arguments, said):
    with pytest.raises(AgentConfigError, match=said):
        cascading(rows_per_request=1, **arguments)


def test_and_so_it_is_in_a_mapped_task():
    rows = {"conn_id": "db", "sql": "SELECT 1", "key": "id", "row_prompt": "{body}", "output_table": "t"}
    with DAG("mapped"):
        AgentTableOperator.partial(task_id="a", cascade=Cascade(), **rows).expand(output_type=[bool])
        with pytest.raises(AgentConfigError, match="closed set"):
            AgentTableOperator.partial(task_id="b", cascade=Cascade(), **rows).expand(shard=[(0, 2), (1, 2)])


@pytest.mark.parametrize(
    "arguments", [{"agreement": 95}, {"agreement": 1.0}, {"confidence": math.nan}, {"model_id": ""}]
)
def test_a_cascades_own_arguments_are_checked(arguments):
    with pytest.raises(AgentConfigError, match="Cascade's"):
        Cascade(**arguments)
