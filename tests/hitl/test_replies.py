"""A question on its card, and what is made of all that can come back."""

import asyncio
import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from airflow.sdk.exceptions import AirflowFailException, TaskAwaitingInput
from pydantic import BaseModel, Field, computed_field
from pydantic_ai import FunctionToolset, ModelRetry, Tool

from airflow_provider_agents.errors import JournalError
from airflow_provider_agents.hitl.asking import AskHumanToolset, ask_human
from airflow_provider_agents.hitl.edits import InvalidAnswer, OutputEditor, parsed
from airflow_provider_agents.hitl.questions import Question, Reply
from airflow_provider_agents.testing import ScriptedModel, answer, approve, call, edit, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import Bank, agent, last_result, waits

ROWS = [
    {"row": "id=1", "prompt": "Two\nlines", "output": {"a": "é`"}, "covers": 2},
    {"row": "id=2", "prompt": "x" * 3000, "output": None, "refusal": "Too long."},
]


def question(kind, content, **fields):
    return Question(code="c0de", kind=kind, subject="Look", content=content, **fields)


@pytest.mark.parametrize(
    ("asked", "replaceable", "options", "fields", "flags"),
    [
        (question("tool", {}), True, "Approve, Reject", "", "--approve"),
        (question("tool", {}), False, "Approve, Request changes, Reject", "", "--approve"),
        (
            question("review", "", form={"schema": {}}),
            True,
            "Approve, Request changes, Reject",
            "edit",
            "--approve --changes --edit",
        ),
        (question("rows", ROWS), True, "Approve, Reject", "reject", "--approve --reject-row"),
        (question("text", {"question": "?", "choices": []}), True, "Approve, Reject", "", "--text"),
    ],
)
def test_a_card_and_the_commands_offer_what_the_question_can_take(asked, replaceable, options, fields, flags):
    card = asked.card(replaceable=replaceable)
    assert (card["subject"], ", ".join(card["options"])) == ("Look [c0de]", options)
    assert {name: it["value"] for name, it in card["params"].items()} == {
        "code": "c0de",
        "comment": "",
    } | dict.fromkeys(fields.split(), "")
    assert all(it["description"] for it in card["params"].values())
    assert [it.split()[4] for it in asked.commands if it.split()[4] != "--reject"] == flags.split()
    assert ("always shows the task's first question, `c0de`" in card["body"]) != replaceable


def test_a_cards_body_is_code_that_its_text_cannot_end():
    asked = question("text", {"question": "Is ```` é?", "choices": ["Yes", "No"]}, notice="Again.", files="+ a\x1b")
    assert asked.card(replaceable=True)["body"] == (
        "Again.\n\n`````\nIs ```` é?\n- Yes\n- No\n\n+ a\\x1b\n`````\n\n"
        "Write your answer as the comment, and choose Approve."
    )


def test_each_row_is_a_line_of_its_own():
    first = 'id=1: {"a": "é`"}\n  > Two\n  > lines\nThis decides 2 rows, which have the same prompt and answer.'
    assert question("rows", ROWS).text == f"{first}\n\nid=2: null\n  > {'x' * 3000}\nToo long."
    lines = question("rows", ROWS).card(replaceable=True)["body"].split("\n")
    assert lines == [f"- ``` {' '.join(first.split())} ```", f"- ``` id=2: null > {'x' * 1987} ```"]


@pytest.mark.parametrize(
    ("asked", "shown", "is_cut"),
    [
        (question("review", "x" * 15_000), 15_000, False),
        (question("review", "x" * 15_001), 15_000, True),
        (question("rows", ROWS[1:] * 9), 7 * 1987, True),
    ],
)
def test_a_card_that_cannot_hold_it_all_says_so(asked, shown, is_cut):
    body = asked.card(replaceable=True)["body"]
    assert (body.count("x"), "only the beginning" in body) == (shown, is_cut)


@pytest.mark.parametrize(
    ("form", "fields"),
    [
        ({"code": " C0DE ", "comment": " é "}, {"code": "c0de", "comment": "é"}),
        ({"edit": " ", "other": "", "more": None}, {}),
        ({"edit": {"a": 1}, "other": 0}, {"edit": '{"a": 1}', "other_fields": ["other"]}),
        ({"reject": '["id=1", 2, ""]'}, {"rejected_rows": ["id=1", "2"]}),
        ({"reject": "id=1"}, {"rejected_rows": ["id=1"]}),
        ({"reject": "[" * 9999}, {"rejected_rows": ["[" * 9999]}),
        ({"reject": {1: " No. ", 2: None}}, {"rejected_rows": ["1", "2"], "reasons": {"1": "No."}}),
    ],
    ids=range(7),
)
def test_a_form_is_read_as_people_and_programs_fill_it_in(form, fields):
    at = datetime(2026, 1, 31, tzinfo=UTC)
    event = {"chosen_options": ["Approve", "Reject"], "params_input": form, "responded_at": at}
    assert Reply.of(event) == Reply(choice="Approve, Reject", at=at, **fields)


@pytest.mark.parametrize(("kind", "name"), [(Question, "open question"), (Reply, "answer")])
def test_one_of_a_newer_format_is_not_guessed_at(kind, name):
    with pytest.raises(JournalError, match=f"The {name} has format 99. Upgrade"):
        kind.load({"format": 99})


REVIEW = {"enable_hitl_review": True}, "Done."
WORDS = {"toolsets": [AskHumanToolset()], "allow_modifications": True}, call("ask_human", question="Whom?")


@pytest.mark.parametrize(
    ("task", "option", "form", "why"),
    [
        (REVIEW, "Approve", {"code": "a" * 13}, f"it came with the code {'a' * 12}, and the open question is CODE"),
        (REVIEW, "Approve", {"code": "<b>"}, "it came with a typo, and the open question is CODE"),
        (REVIEW, "Answer", {"comment": "Yes."}, "it chose none of the options"),
        (REVIEW, "Request changes", {}, "it asked for changes, and its comment did not say which"),
        (REVIEW, "Approve", {"x" * 51: 1, "y": 1}, f"it had the field '{'x' * 50}', which would have been passed over"),
        (REVIEW, "Approve", {"edit": "1"}, "it had an edit, and the task does not have allow_modifications=True"),
        (REVIEW, "Approve", {"reject": "1"}, "it rejected rows, and the question has none"),
        (WORDS, "Request changes", {"comment": "a"}, "it asked for changes, which only the review of one output can"),
        (WORDS, "Approve", {}, "the question needs an answer in words, and the comment was empty"),
        (WORDS, "Approve", {"comment": "a", "edit": "1"}, "it had an edit, and this question takes none"),
    ],
)
def test_an_answer_that_does_not_fit_is_told_why(task, option, form, why):
    asked = waits(instance := Instance(agent(**task[0]), ScriptedModel(task[1])))
    instance.store.values.pop("agents/reply", None)
    instance.event = {"chosen_options": [option], "params_input": form}
    with pytest.raises(TaskAwaitingInput):
        instance.attempt(resumed=True)
    notice = json.loads(instance.store.values["agents/question"])["notice"]
    assert notice == f"An answer was not applied: {why.replace('CODE', asked.code)}."


def test_a_timeout_names_its_question():
    asked = waits(instance := Instance(agent(**REVIEW[0]), ScriptedModel("Done.")))
    instance.event = {"timedout": True}
    with pytest.raises(AirflowFailException, match=f"No one answered question {asked.code} within"):
        instance.attempt(resumed=True)


def test_a_question_that_changed_during_the_wait_says_that_the_answer_was_not_applied():
    asked = waits(instance := Instance(agent(**REVIEW[0], output_type=[int]), ScriptedModel(1)))
    instance.answer(approve())
    instance.task, instance.model = agent(**REVIEW[0], output_type=[float]), ScriptedModel(2.5)
    assert waits(instance, resumed=True).notice.startswith(f"Question {asked.code} changed while the task waited")


@pytest.mark.parametrize(
    ("said", "result"),
    [
        ("two\nLINES", "Two\nlines"),
        ("Two\nlines\n\n Soon. ", "Two\nlines\nThe person adds: Soon."),
        ("two\nNow.", "Two\nThe person adds: Now."),
        ("TWO", "TWO"),
    ],
)
def test_the_longest_choice_that_an_answer_begins_with_is_the_one(said, result):
    model = ScriptedModel(call("ask_human", question="?", choices=["Two", "TWO", "Two\nlines"]), last_result)
    assert run_task(agent(**WORDS[0]), model, answers=[answer(said)]).output == result


@pytest.mark.parametrize("arguments", [(" ",), ("Whom?", ["Bo", " "])])
def test_no_one_is_asked_an_empty_question(arguments):
    with pytest.raises(ModelRetry, match="may be empty"):
        asyncio.run(ask_human(*arguments))


def test_a_number_in_an_edit_keeps_all_its_digits():
    assert parsed("[0.10000000000000, 0.100000000000000, 0.30000000000000004]") == [0.1, "0.100000000000000", 0.1 + 0.2]
    assert parsed('"' + "x" * (2**21 - 2) + '"')
    for text, said in (
        ("x" * (2**21 + 1), "over 2,097,152 characters"),
        ("[" * 9999, "not JSON"),
        ("a", "double quotes"),
    ):
        with pytest.raises(InvalidAnswer, match=said):
            parsed(text)


class Line(BaseModel):
    price: Decimal = Field(alias="Price")
    due: date | None = None

    @computed_field
    def double(self) -> Decimal:
        return 2 * self.price


class Order(BaseModel):
    first: Line
    lines: list[Line] = []
    counts: list[int] = []


ORDER = Order(first=Line(Price=1, due="2026-01-31"), lines=[Line(Price=2)])
FAULTS = [
    ({"first": {"double": "9"}}, "'double' is computed from the other fields, so edit those"),
    ({"lines": [{"Price": 2, "dew": None}]}, "there is no field 'dew'. The fields are: Price, due, double"),
    (
        {"first": {"due": "31.1.26"}},
        r"the edit is not valid: first.due: Input should be a valid date.*Write it as 2026-01-31$",
    ),
    ({"counts": ["x"] * 5}, r"counts\.4: [^;]*$"),
    ({"counts": ["x"] * 6}, r"counts\.4: [^;]*; and 1 more$"),
]


@pytest.mark.parametrize(("change", "said"), FAULTS)
def test_an_edit_that_would_be_lost_or_is_invalid_says_where(change, said):
    with pytest.raises(InvalidAnswer, match=said):
        OutputEditor(Order, ORDER).apply(change)


@pytest.mark.parametrize(
    ("change", "said"),
    [*FAULTS[:2], ([], "must be an object of the arguments"), ({"order": 7}, "must be an object of the fields")],
)
def test_so_does_one_of_a_calls_arguments(change, said):
    def place(order: Order) -> str:
        return order.model_dump_json(include={"first"})

    task = agent(toolsets=[FunctionToolset([Tool(place, requires_approval=True)])], allow_modifications=True)
    model = ScriptedModel(call("place", **ORDER.model_dump(by_alias=True, exclude_computed_fields=True)), last_result)
    waits(instance := Instance(task, model))
    instance.answer(edit(change))
    assert said in waits(instance, resumed=True).notice
    instance.answer(edit({"first": {"Price": "3", "double": "2"}}))
    assert instance.attempt(resumed=True).output == '{"first":{"price":"3","due":"2026-01-31","double":"6"}}'


def test_the_form_of_an_output_function_is_for_what_it_returned():
    def count(text: str):
        return len(text)

    editor = OutputEditor(count, 7)
    assert (editor.schema(), editor.apply("8")) == ({"type": "integer"}, 8)
    assert list(OutputEditor([int, Line], ORDER.first).schema()["properties"]) == ["Price", "due"]
    assert OutputEditor(Bank, object()).apply({"paid": ["Bo"]}) == Bank(["Bo"])
