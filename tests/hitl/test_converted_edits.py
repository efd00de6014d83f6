"""No value arrives that a person neither typed nor saw."""

import enum
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

import pytest
from airflow.sdk.exceptions import AirflowFailException
from pydantic import AfterValidator, BaseModel, SecretStr, model_validator
from pydantic_ai import FunctionToolset, Tool

from airflow_provider_agents.testing import ScriptedModel, approve, call, edit, reject, replay, run_task
from tests.support.agents import agent
from tests.support.tables import labelling, notes

Cents = Annotated[int, AfterValidator(lambda dollars: dollars * 100)]


class Payment(BaseModel):
    cents: Cents
    note: str = "rent"


def output(answers, **options):
    task = agent(output_type=Payment, enable_hitl_review=True, allow_modifications=True, durable=True)
    run = run_task(task, ScriptedModel({"cents": 4}), answers=answers, **options)
    assert replay(task, run.recording).output == run.output
    return run, [(run.output.cents, run.output.note)]


def arguments(answers, **options):
    paid = []

    def pay(cents: Cents, note: str = "rent"):
        paid.append((cents, note))

    task = agent(
        toolsets=[FunctionToolset([Tool(pay, requires_approval=True)])], allow_modifications=True, durable=True
    )
    run = run_task(task, ScriptedModel(call("pay", cents=4), "done"), answers=answers, **options)
    assert replay(task, run.recording).output == "done"
    return run, paid


@pytest.mark.parametrize("reviewed", [output, arguments])
@pytest.mark.parametrize(
    ("edits", "shown", "result"),
    [
        ([{"cents": 500}, None], [400, 50_000], (50_000, "rent")),
        ([{"cents": 500}, {"cents": 5}, None], [400, 50_000, 500], (500, "rent")),
        ([{"cents": 500}, {"note": "é"}], [400, 50_000], (50_000, "é")),
        ([{"note": "é"}], [400], (400, "é")),
    ],
)
@pytest.mark.parametrize("crash_at", [(), 2])
def test_an_edit_that_validation_changes_is_shown_and_asked_about_again(reviewed, edits, shown, result, crash_at):
    run, arrived = reviewed([edit(it) if it else approve() for it in edits], crash_at=crash_at)
    assert [question.content.get("arguments", question.content)["cents"] for question in run.questions] == shown
    assert (arrived, len({question.code for question in run.questions})) == ([result], len(shown))
    assert ["validation changed" in it.subject for it in run.questions] == [cents != 400 for cents in shown]


def test_its_result_can_be_rejected():
    assert arguments([edit({"cents": 500}), reject()])[1] == []
    with pytest.raises(AirflowFailException, match="Rejected"):
        output([edit({"cents": 500}), reject()])


@pytest.mark.heavy
def test_such_a_row_waits_again_while_the_others_are_written(new_db):
    db = notes(new_db("sqlite"), ["a", "b"])
    task = labelling(output_type=Payment, review_when=lambda _: True, allow_modifications=True)

    def confirm(question):
        assert db("SELECT id, note FROM labels") == [(1, "é")]
        assert ('"cents": 50000' in question.text, "Validation changed" in question.text) == (True, True)
        return edit({"id=0": {"cents": 5}})

    answers = [edit({"id=0": {"cents": 500}, "id=1": {"note": "é"}}), confirm, approve()]
    run = run_task(task, ScriptedModel({"cents": 4}), answers=answers)
    assert (len(run.questions), db("SELECT cents FROM labels ORDER BY id")) == (3, [(500,), (400,)])
    replay(task, run.recording)


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Line(BaseModel):
    name: str
    count: int = 1


class Spelled(BaseModel):
    price: Decimal = Decimal(1)
    share: float = 0.5
    at: datetime = datetime(2026, 1, 1, tzinfo=UTC)
    size: Size = Size.SMALL
    tags: set[str] = set()
    token: SecretStr = SecretStr("old")
    lines: list[Line] = []
    code: Annotated[str, AfterValidator(str.upper)] = "A"


@pytest.mark.parametrize(
    ("typed", "questions"),
    [
        ({"price": 19.9, "share": 1, "at": "2026-01-31T10:00+00:00", "size": "l", "tags": ["b", "a"], "token": "x"}, 1),
        ({"lines": [{"name": "a", "count": "2"}], "code": "B"}, 1),
        ({"lines": [{"name": "a"}]}, 2),
        ({"code": "b"}, 2),
    ],
    ids=["other spellings", "a whole new item", "a default in one", "capitals"],
)
def test_only_another_value_is_a_change_and_not_another_spelling(typed, questions):
    task = agent(output_type=Spelled, enable_hitl_review=True, allow_modifications=True)
    assert len(run_task(task, ScriptedModel({"share": 0.5}), answers=[edit(typed), approve()]).questions) == questions


def test_a_recording_has_both_edits_of_a_row_whose_first_the_table_refused(new_db):
    db = notes(new_db("sqlite"), ["a"])
    db("CREATE TABLE labels (id INTEGER, name TEXT, count INTEGER CHECK (count < 9), row_error TEXT)")
    task = labelling(output_type=Line, review_when=lambda _: True, allow_modifications=True)
    answers = [edit({"id=0": {"name": "é", "count": 9}}), edit({"id=0": {"count": 2}})]
    recording = run_task(task, ScriptedModel({"name": "a"}), answers=answers).recording
    assert (db("SELECT name, count FROM labels"), len(replay(task, recording).questions)) == ([("é", 2)], 2)


class Item(Payment):
    count: int
    total: int = 0

    @model_validator(mode="after")
    def add_up(self):
        self.total = self.count * 10
        return self


@pytest.mark.parametrize("in_a_list", [False, True])
def test_a_field_that_a_validator_derives_from_the_edit_follows_it_and_is_shown(in_a_list):
    def whole(item):
        return [item] if in_a_list else item

    def five(question):
        return edit(whole((question.content[0] if in_a_list else question.content) | {"count": 5}))

    task = agent(output_type=list[Item] if in_a_list else Item, enable_hitl_review=True, allow_modifications=True)
    run = run_task(task, ScriptedModel(whole({"cents": 4, "count": 1})), answers=[five, approve()])
    expected = {"cents": 400, "note": "rent", "count": 5, "total": 50}
    assert (run.questions[1].content, dict(run.output[0] if in_a_list else run.output)) == (whole(expected), expected)
