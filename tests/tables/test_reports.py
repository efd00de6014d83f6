"""What a table task says in its log, and what it does again after an edit, a wait or a crash."""

import re
from contextlib import nullcontext
from datetime import timedelta
from typing import Literal

import pytest
from airflow.providers.agents import Accuracy, Cascade, EachFile, Quote, SpotCheck
from airflow.sdk.exceptions import AirflowFailException, TaskAwaitingInput
from pydantic import BaseModel
from pydantic_ai import Agent, FunctionToolset

from airflow_provider_agents.tables.decisions import decision_key
from airflow_provider_agents.testing import ScriptedModel, approve, call, edit, reject, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import clear, killed_after, retry, unnoticed_success, waits
from tests.support.journals import step
from tests.support.packs import prompts_sent
from tests.support.tables import labelling, notes, refused
from tests.support.topics import TOPICS, texts_by_topic


@pytest.fixture
def lite(new_db, storage, monkeypatch):
    monkeypatch.setattr("airflow_provider_agents.tables.progress._LOG_EVERY_SECONDS", 3600)
    return notes(new_db("sqlite"), "abcdef")


def shouting(**tokens):
    return ScriptedModel(lambda turn: refused() if turn.prompt == "bad" else turn.prompt.upper(), **tokens)


def said(log):
    """Return the lines since the last call, without times and paths."""
    lines = [re.sub(r"[\d.]+ s\b|file:\S+", "…", line) for line in log]
    log.clear()
    return lines


def test_each_night_says_what_it_wrote_reused_and_deleted(lite, log):
    task = labelling(reuse=True, delete_missing=True)
    run_task(task, shouting())
    assert said(log) == [
        "Replies are kept for reuse in …",
        "6 of 6 rows written, 0 replayed, 0 with errors. Cost so far: unknown.",
        "Reused 0 of 6 rows.",
        "Ran 6 steps and replayed 0 in …. "
        "Over all tries: 6 requests, 0 tool calls, 60 tokens in, 30 out, cost unknown.",
    ]
    notes(lite, "abcz")
    run_task(task, shouting())
    assert said(log)[1:4] == [
        "Deleted 2 rows whose keys the source no longer has.",
        "4 of 4 rows written, 0 replayed, 0 with errors. Cost so far: unknown.",
        "Reused 3 of 4 rows, which saved 3 requests, 0 tool calls, 30 tokens in, 15 out, cost unknown.",
    ]


async def shout(text: str) -> str:
    return text.upper()


@pytest.mark.parametrize(("options", "ran", "replayed"), [({}, 3, 3), ({"rows_per_request": 3}, 1, 3)])
def test_a_retry_says_how_many_rows_and_steps_it_replayed(lite, log, options, ran, replayed):
    instance = killed_after(3, labelling(durable=True, concurrency=1, **options), shouting())
    log.clear()
    instance.attempt()
    rows, steps = said(log)
    assert rows.startswith("6 of 6 rows written, 3 replayed, ")
    assert steps.startswith(f"Ran {ran} steps and replayed {replayed} in")


def test_rows_that_were_finished_count_one_step_each_and_keep_what_they_saved(lite, log):
    def outage(turn):
        return ConnectionError() if turn.prompt == "f" and instance.run.tries == 1 else turn.prompt

    model = ScriptedModel(lambda turn: call("shout", text=turn.prompt), outage)
    task = labelling(durable=True, reuse=True, concurrency=1, toolsets=[FunctionToolset([shout])])
    notes(lite, "aaabcf")
    with pytest.raises(ConnectionError):
        (instance := Instance(task, model)).attempt()
    assert "Row id=5 failed, so no more are begun. Those under way will finish." in said(log)
    assert retry(instance).attempt().output["reused"] == 2
    assert said(log)[1:] == [
        "6 of 6 rows written, 3 replayed, 0 with errors. Cost so far: unknown.",
        "Reused 2 of 6 rows, which saved 4 requests, 0 tool calls, 40 tokens in, 20 out, cost unknown.",
        "Ran 7 steps and replayed 5 in …. "
        "Over all tries: 8 requests, 6 tool calls, 80 tokens in, 40 out, cost unknown.",
    ]


def test_a_retry_says_once_that_it_keeps_a_prompt_that_would_now_differ(lite, log):
    instance = killed_after(
        2,
        labelling(durable=True, concurrency=1, row_prompt="{{ params.day }} {body}", params={"day": "Monday"}),
        model := shouting(),
    )
    instance.context = {"params": {"day": "Tuesday"}}
    instance.attempt()
    assert [line[:32] for line in said(log) if "differ" in line] == ["The row_prompt would differ now."]
    assert prompts_sent(model) == [f"Monday {body}" for body in "abcdef"]


def test_a_clear_says_how_many_begun_rows_have_changed_or_left(lite, log):
    instance = killed_after(4, labelling(durable=True, concurrency=1), model := shouting())
    lite("UPDATE notes SET body = 'new' WHERE id IN (0, 1, 5)", "DELETE FROM notes WHERE id = 2")
    clear(instance).attempt()
    assert "Of the rows that were begun, 2 have changed in the source and 1 have left it. They stay as read." in said(
        log
    )
    assert [it for (it,) in lite("SELECT result FROM labels ORDER BY id")] == [*"ABCDE", "NEW"]
    assert len(model.requests) == 6


def test_an_edit_during_a_packed_run_is_said_once(lite, log):
    instance = killed_after(3, labelling(durable=True, concurrency=1, rows_per_request=3), shouting())
    retry(instance, labelling(durable=True, rows_per_request=3, system_prompt="New.")).attempt()
    assert said(log).count("The agent or the prompt has changed, so the rows that were begun are asked again.") == 1


ERASED = {"durable": True, "keep_transcript": False, "llm_conn_id": "llm"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"output_table": "other"}),
        ({}, {"provenance": True}),
        ({}, {"delete_missing": True}),
        ({}, {"row_prompt": "Say {body}"}),
        ({}, {"agent_params": {"instructions": "New."}}),
        ({"agent": Agent(instructions="Old.")}, {"agent": Agent(instructions="New.")}),
        ({"agent": Agent(system_prompt="Old.")}, {"agent": Agent(system_prompt="New.")}),
    ],
)
def test_a_result_with_no_steps_is_returned_only_for_the_same_task(lite, before, after):
    instance = unnoticed_success(labelling(**ERASED, **before), model := shouting())
    state = dict(instance.store.values)
    for arguments, requests in (before, 6), (after, 12):
        instance.store.values = dict(state)
        lite("DROP TABLE IF EXISTS labels")
        retry(instance, labelling(**ERASED, **arguments)).attempt()
        assert len(model.requests) == requests


def test_a_sample_shows_each_row_and_the_forecast(lite, log):
    notes(lite, ["a", "bad", "é"])
    run_task(labelling(sample=5, on_row_error="record", output_type=Literal["A", "É"], cascade=Cascade()), shouting())
    first, second, third, *ending, _ = said(log)
    assert (first, third, second[:33]) == ("Row id=0: A", "Row id=2: É", "Row id=1 failed: ModelHTTPError: ")
    assert ending == [
        "Forecast for 3 rows, of which 3 would be asked: an unknown cost, 30 tokens and …. Nothing was written.",
        "That is without the cascade, whose saving only a whole run can show.",
    ]


def test_a_sample_of_rows_that_are_all_known_forecasts_nothing(lite, log, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"Paragraph {name}. " * 3 + "\n\n" + "More of it. " * 5)
    files = {
        "source": EachFile(f"{tmp_path}/*.txt"),
        "sql": None,
        "key": "path",
        "row_prompt": "Read.",
        "output_table": "read",
    }
    notes(lite, [(tmp_path / "a.txt").read_text(), "short"])
    parts = {"split": "body", "max_prompt_tokens": 25}
    for arguments in files, parts:
        task, model = {"reuse": True, "output_type": list[int], **arguments}, ScriptedModel([1])
        assert run_task(labelling(sample=9, **task), model).output["forecast"]["asked"] == 2
        run_task(labelling(**task), model)
        nothing = {"rows": 2, "asked": 0, "requests": 0, "cost": 0, "tokens": 0, "seconds": 0}
        assert run_task(labelling(sample=9, **task), model).output == {"rows": 0, "errors": 0, "forecast": nothing}
    assert "Forecast for 2 rows, of which 0 would be asked: $0.0000, 0 tokens and …. Nothing was written." in said(log)


def test_a_packed_sample_says_which_rows_differ_when_asked_alone(lite, log):
    def reply(turn):
        is_alone = "separate request" not in str(model.requests[-1].prompt)
        return refused() if is_alone and turn.prompt == "b" else turn.prompt + "!" * (is_alone and turn.prompt == "a")

    output = run_task(
        labelling(sample=6, rows_per_request=3, on_row_error="record"), model := ScriptedModel(reply)
    ).output
    assert (output["packing"], output["forecast"]["requests"]) == ({"agreement": 0.6667, "saving": 0.6}, 2)
    assert said(log)[6:9] == [
        "Row id=0, asked alone: a!",
        "Row id=1, asked alone: an error",
        "Asked together and alone, 4 of 6 rows got the same answer. Packing would save 60% of the tokens.",
    ]


def test_and_when_it_could_show_nothing_of_packing(lite, log):
    run_task(labelling(sample=2, rows_per_request=3), shouting())
    assert [line for line in said(log) if "rows_per_request" in line or "alone both" in line] == [
        "The sample does not fill one request. Raise it to rows_per_request, to try a full one."
    ]
    model = ScriptedModel(lambda turn: refused() if "separate request" in model.requests[-1].prompt else "x")
    run_task(labelling(sample=2, rows_per_request=2), model)
    assert said(log)[3] == "2 of those rows got no answer in a pack, and were asked alone both times."


KNOWN = "SELECT id, body, upper(body) AS expected_result FROM notes WHERE id < 2"


@pytest.mark.parametrize(
    ("change", "is_checked_again"),
    [
        ({}, False),
        ({"checks": [Accuracy(sql=KNOWN, at_least=0.5)]}, False),
        ({"checks": [Accuracy(sql=KNOWN.replace("< 2", "< 3"), at_least=0.9)]}, True),
        ({"checks": [Accuracy(sql=KNOWN.replace("upper(body)", "'A'"), at_least=0.5)]}, True),
        ({"rows_per_request": 2}, True),
        ({"system_prompt": "New."}, True),
        ({"durable": False}, True),
    ],
)
def test_a_check_that_passed_is_run_again_only_on_other_terms(lite, log, change, is_checked_again):
    arguments = {"durable": True, "concurrency": 1, "checks": [Accuracy(sql=KNOWN, at_least=0.9)]}
    instance = killed_after(4, labelling(**arguments), shouting())
    assert said(log)[:2] == [
        "Checking the accuracy on 2 rows whose right answers are known.",
        "Accuracy(at_least=0.9) passed.\nresult is right in 2 of 2 rows, 100% (95% interval 34.2% to 100.0%).",
    ]
    (finding,) = retry(instance, labelling(**arguments | change)).attempt().output["checks"]
    assert (any("Checking" in line for line in log), finding["passed"]) == (is_checked_again, True)


def test_a_spot_check_that_failed_says_the_way_out_on_each_night(lite):
    task = labelling(checks=[SpotCheck(rows=2)], reuse=True)
    for answers, worst in ([reject("é" * 500)], 2), ([], 0):
        with pytest.raises(
            AirflowFailException, match=r"no others were asked. Mend the prompt or the model, lower"
        ) as raised:
            run_task(task, shouting(), answers=answers)
        text = str(raised.value)
        assert (text.count("The worst rows:"), text.count("… (143 more characters)")) == (worst // 2, worst)


class Label(BaseModel):
    name: str
    passage: Quote = ""


def reviewing(**arguments):
    return labelling(
        **{
            "output_type": Label,
            "review_when": lambda label: label.name == "?",
            "allow_modifications": True,
            "provenance": True,
            **arguments,
        }
    )


DOUBTING = ScriptedModel(lambda turn: {"name": "?" if turn.prompt < "c" else "sure", "passage": turn.prompt})
REVIEWER = "the scripted reviewer"


@pytest.mark.parametrize("later", [{}, {"review_when": None}])
def test_a_decision_keeps_its_reviewer_and_its_model_on_later_nights(lite, later):
    notes(lite, ["a", "b", "bb", "c"])
    run_task(reviewing(reuse=True), DOUBTING, answers=[edit({0: {"name": "A"}}, reject_rows={1: "Odd."})])
    query = "SELECT name, row_reviewer, row_model, row_error FROM labels ORDER BY id"
    first = lite(query)
    assert [row[:3] for row in first] == [
        (name, by, "scripted") for name, by in [("A", REVIEWER), (None, REVIEWER), ("?", REVIEWER), ("sure", None)]
    ]
    run = run_task(reviewing(reuse=True, **later), DOUBTING, answers=[reject("Odd.")])
    notes_shown = [row["refusal"] for it in run.questions for row in it.content]
    assert (lite(query), notes_shown) == (
        first,
        [] if later else [f"The model has given this answer before. {first[1][3]}"],
    )


def test_a_question_says_how_many_rows_it_decides_and_how_many_wait(lite, monkeypatch):
    monkeypatch.setattr("airflow_provider_agents.tables.held.ROWS_PER_QUESTION", 1)
    notes(lite, "aab")
    run = run_task(reviewing(reuse=True, hitl_timeout=timedelta(days=1)), DOUBTING, answers=[approve(), approve()])
    assert [it.subject for it in run.questions] == ["Review 1 row, which stands for 2, of 2 that wait", "Review 1 row"]
    assert all(it.deadline for it in run.questions)


@pytest.mark.parametrize(
    ("reply", "said", "faults"),
    [
        (edit([1]), 'the edit must give an output for each row, such as {"id=0": ...}', []),
        (edit({0: {"name": "A"}}, reject_rows=[0]), "row id=0 is both edited and rejected", []),
        (edit({1: {"nam": "A"}}), "in row id=1, there is no field 'nam'", [([], "id=1", "there is no")]),
        (
            edit({0: {"name": 1}, 1: {"name": 2}}),
            "; in row id=1",
            [(["name"], f"id={n}", "Input shoul") for n in range(2)],
        ),
    ],
)
def test_a_fault_in_an_answer_is_marked_at_its_row_and_field(lite, reply, said, faults):
    waits(instance := Instance(reviewing(), DOUBTING))
    instance.answer(reply)
    again = waits(instance, resumed=True)
    assert (said in again.notice, [(it["path"], it["row"], it["text"][:11]) for it in again.faults]) == (True, faults)


def test_a_retry_during_a_review_keeps_the_open_question_and_reuse_may_be_turned_on(lite):
    asked = waits(instance := Instance(reviewing(), DOUBTING))
    with pytest.raises(TaskAwaitingInput):
        retry(instance, reviewing(reuse=True)).attempt()
    assert instance.run.questions[-1].code == asked.code
    instance.answer(edit({0: {"name": "A"}}))
    instance.attempt(resumed=True)
    assert lite("SELECT name FROM labels WHERE id < 2 ORDER BY id") == [("A",), ("?",)]


def test_a_cached_quote_is_checked_and_respelled_as_a_new_one_is(lite):
    notes(lite, ["say  “hi”"])
    task, model = labelling(output_type=Label, reuse=True), ScriptedModel({"name": "", "passage": 'say "hi"'})
    for _ in range(2):
        run_task(task, model)
        assert (lite("SELECT passage FROM labels"), len(model.requests)) == ([("say  “hi”",)], 1)


def test_a_long_rows_question_says_that_its_prompt_is_only_the_first_part(lite):
    notes(lite, ["First one. " * 5 + "\n\n" + "Then é. " * 6, "Short."])
    task = labelling(split="body", max_prompt_tokens=30, output_type=list[int], review_when=bool)
    prompts = [row["prompt"][:34] for row in waits(Instance(task, ScriptedModel([1]))).content]
    assert prompts == ["(The first of 2 parts.)\nFirst one.", "Short."]


@pytest.mark.heavy
def test_a_cascade_says_what_each_round_is_for_and_what_a_later_night_takes_from_it(lite, log):
    texts = texts_by_topic(900, vague=0)
    task = labelling(cascade=Cascade(agreement=0.9), output_type=Literal[TOPICS], rows_per_request=50, reuse=True)

    def night(bodies):
        notes(lite, bodies)
        return run_task(task, ScriptedModel(lambda turn: texts[turn.prompt])).output, "\n".join(said(log))

    output, text = night(first := list(texts)[:600])
    asked = re.findall(r"asks about (\d+) rows", text)
    assert (sum(map(int, asked)), "50 rows, to learn from" in text, "to audit its guesses" in text) == (
        output["asked"],
        True,
        True,
    )
    assert re.search(r"In the audit, \d+ of \d+ guesses .*\nAgreement by label", text)
    assert f"Inferred {output['inferred']} of 600 rows. At least {output['agreement']:.2%} of all rows have" in text
    again, text = night([*first, *list(texts)[600:603]])
    assert (again["inferred"], "Rows that are new to it: 3." in text) == (output["inferred"], True)
    assert f"begins with {output['asked']} rows that were answered before" in text
    assert 603 * (1 - again["agreement"]) == pytest.approx(600 * (1 - output["agreement"]), abs=0.1)
    _, text = night(list(texts)[603:])
    assert f"The cascade learns from {output['asked'] + 3} answers of earlier runs." in text


def test_an_outage_in_one_part_begins_no_more_and_the_retry_counts_no_row_as_replayed(lite, log):
    notes(lite, ["\n\n".join(f"Paragraph {n}. " + "x" * 50 for n in range(5))])
    outages = [ConnectionError()]
    model = ScriptedModel(
        lambda turn: outages.pop() if outages and "Paragraph 1" in turn.prompt else [turn.prompt[-99:]]
    )
    task = labelling(split="body", max_prompt_tokens=30, output_type=list[str], durable=True, concurrency=1)
    with pytest.raises(ConnectionError):
        (instance := Instance(task, model)).attempt()
    assert (len(model.requests), said(log)[0]) == (
        2,
        "Row id=0 failed, so no more are begun. Those under way will finish.",
    )
    retry(instance).attempt()
    assert (len(model.requests), said(log)[0][:32]) == (6, "1 of 1 rows written, 0 replayed,")


@pytest.mark.parametrize(
    ("left", "said"),
    [
        ("abcd", None),
        ("abc", None),
        ("ab", r"4 of the 6 rows of labels, which is over 50%, .* Check the source\. "),
        ("", "none of its keys"),
    ],
)
def test_up_to_half_of_a_table_is_deleted(lite, left, said):
    run_task(task := labelling(delete_missing=True), shouting())
    lite(f"DELETE FROM notes WHERE id >= {len(left)}")
    with pytest.raises(AirflowFailException, match=said) if said else nullcontext():
        run_task(task, shouting())
    assert len(lite("SELECT * FROM labels")) == (6 if said else len(left))


@pytest.mark.parametrize(
    ("first", "second", "is_the_same"),
    [('{"b": 1.0, "a": 2}', '{"a": 2,  "b": 1.0}', True), ("0.10000000000000000001", "0.1", False), ("a", "b", False)],
)
def test_a_decision_is_on_what_the_model_said_however_its_json_is_laid_out(first, second, is_the_same):
    for part in {"part_kind": "text"}, {"part_kind": "tool-call", "tool_name": "final"}:
        keys = {decision_key("p", step(data={"parts": [part | {"content": it, "args": it}]})) for it in (first, second)}
        assert (len(keys) == 1) == is_the_same


@pytest.mark.heavy
def test_a_row_is_stopped_after_fifty_requests_of_its_own(lite):
    notes(lite, ["loop", "a"])
    model = ScriptedModel(*[lambda turn: call("shout", text="x") if turn.prompt == "loop" else "done"] * 99)
    run_task(
        labelling(toolsets=[FunctionToolset([shout])], on_row_error="record", usage_limits={"request_limit": 99}), model
    )
    assert (len(model.requests), "request_limit of 50" in lite("SELECT max(row_error) FROM labels")[0][0]) == (51, True)
