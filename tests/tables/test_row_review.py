import itertools
import json
from dataclasses import dataclass
from decimal import Decimal
from unittest import mock

import pytest
from airflow.sdk.exceptions import TaskAwaitingInput
from pydantic import BaseModel, Field, computed_field, field_validator

from airflow_provider_agents.testing import ScriptedModel, approve, edit, reject, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import DyingStore, waits
from tests.support.tables import labelling, notes


class Label(BaseModel):
    name: str
    sure: Decimal


def model():
    return ScriptedModel(lambda turn: Label(name=turn.prompt, sure="0.1" if turn.prompt.startswith("?") else "0.9"))


def task(**arguments):
    given = {
        "output_type": Label,
        "review_when": lambda label: label.sure < Decimal("0.5"),
        "allow_modifications": True,
    }
    return labelling(**given | arguments)


@pytest.fixture
def lite(new_db, storage):
    return notes(new_db("sqlite"), ["a", "?b", "?é", "d", "?e"])


def table(db):
    return db("SELECT name, row_error FROM labels ORDER BY id")


DECISION = edit({"id=1": {"name": "B"}}, reject_rows=[4], reason="Nonsense.")
DECIDED = [("a", None), ("B", None), ("?é", None), ("d", None), (None, "Rejected by the scripted reviewer: Nonsense.")]


@pytest.mark.parametrize("options", [{}, {"batch": True}, {"reuse": True}, {"agent_params": {"end_strategy": "early"}}])
def test_the_sure_rows_are_written_first_and_the_others_as_a_person_decides(lite, options):
    def decide(question):
        assert table(lite) == [("a", None), ("d", None)]
        assert [(row["row"], row["prompt"]) for row in question.content] == [
            ("id=1", "?b"),
            ("id=2", "?é"),
            ("id=4", "?e"),
        ]
        return DECISION

    run = run_task(task(**options), scripted := model(), answers=[decide])
    assert (table(lite), run.output["rows"], run.output["errors"], len(scripted.requests)) == (DECIDED, 5, 1, 5)


@pytest.mark.heavy
def test_a_question_lists_200_rows_and_a_rejection_covers_them_all(lite):
    notes(lite, [f"?{n}" for n in range(450)])
    run = run_task(task(), model(), answers=[approve(), reject(), approve()])
    assert [len(question.content) for question in run.questions] == [200, 200, 50]
    assert (lite("SELECT count(name), count(row_error) FROM labels"), run.output["rows"]) == ([(250, 200)], 450)


@pytest.mark.parametrize(
    ("bad", "options", "reason"),
    [
        (edit({"id=1": {"sure": "very"}}), {}, "in row id=1, the edit is not valid: sure"),
        (edit({"id=0": {"name": "x"}}), {}, "no row 'id=0'"),
        (approve(reject_rows=["id=9"]), {}, "no row 'id=9'"),
        (edit({"id=1": {"name": "x"}}), {"allow_modifications": False}, "allow_modifications"),
    ],
)
def test_an_answer_with_a_fault_is_not_applied_in_part(lite, bad, options, reason):
    run = run_task(task(**options), model(), answers=[bad, approve()])
    assert (reason in run.questions[1].notice, [name for name, _ in table(lite)]) == (
        True,
        ["a", "?b", "?é", "d", "?e"],
    )


def test_an_answer_holds_when_the_source_has_changed_its_order_and_its_rows(lite):
    orders = itertools.cycle(["ASC", "DESC"])
    instance = Instance(
        task(sql="SELECT * FROM notes ORDER BY id {{ order() }}"), model(), context={"order": orders.__next__}
    )
    with pytest.raises(TaskAwaitingInput):
        instance.attempt()
    lite("INSERT INTO notes VALUES (9, '?new')")
    instance.answer(DECISION)
    assert (instance.attempt(resumed=True).output["rows"], table(lite)) == (5, DECIDED)


def test_a_decision_is_for_the_row_as_it_was_read(lite):
    def change(question):
        lite("UPDATE notes SET body = '?other' WHERE id = 1", "DELETE FROM notes WHERE id > 1")
        return DECISION

    run = run_task(task(), scripted := model(), answers=[change])
    assert (table(lite), run.output["rows"], len(scripted.requests)) == (DECIDED, 5, 5)


def test_rows_are_written_again_into_a_table_that_was_dropped_during_the_wait(lite):
    notes(lite, ["a", *(f"?{n}" for n in range(250))])
    answers = [edit({"id=1": {"name": "B"}}, reject_rows=[2]), lambda _: lite("DROP TABLE labels") or approve()]
    run = run_task(task(), scripted := model(), answers=answers)
    assert [name for name, _ in table(lite)] == ["a", "B", None, *(f"?{n}" for n in range(2, 250))]
    assert (run.output["rows"], run.output["errors"], len(scripted.requests)) == (251, 1, 251)


@pytest.mark.heavy
def test_a_question_in_the_middle_reads_no_more_of_a_larger_table(lite):
    def reads(count):
        notes(lite, [f"?{n}" for n in range(count)])
        waits(instance := Instance(task(), model()))
        instance.answer(edit({"id=1": {"name": "B"}}))
        with mock.patch.object(instance.store, "get", wraps=instance.store.get) as get:
            question = waits(instance, resumed=True)
        assert (question.content[0]["row"], table(lite)[1][0]) == ("id=200", "B")
        return sum("/step/" in call.args[0] for call in get.call_args_list)

    assert reads(1200) == reads(600)


def test_equal_rows_are_reviewed_once_and_the_question_says_how_many(lite):
    notes(lite, ["?b", "?b", "?c"])
    (question,) = run_task(task(reuse=True), model(), answers=[edit({0: {"name": "B"}})]).questions
    assert (question.subject, question.text.count("This decides 2 rows")) == ("Review 2 rows, which stand for 3", 1)
    assert [name for name, _ in table(lite)] == ["B", "B", "?c"]


@pytest.mark.parametrize("rule", [lambda label: True, lambda label: False, None], ids=["stricter", "laxer", "removed"])
def test_a_decision_holds_whatever_becomes_of_the_rule(lite, rule):
    notes(lite, ["?b", "?c"])
    run_task(task(reuse=True), model(), answers=[edit({0: {"name": "B"}})])
    lite("DELETE FROM labels")
    run = run_task(task(reuse=True, review_when=rule, allow_modifications=bool(rule)), scripted := model())
    assert (run.questions, scripted.requests, table(lite)) == ([], [], [("B", None), ("?c", None)])


def test_an_edit_outlasts_the_cached_reply_and_ends_with_the_models_answer(lite):
    notes(lite, ["?b"])
    run_task(task(reuse=True), model(), answers=[edit({0: {"name": "B"}})])
    run_task(task(reuse=True, system_prompt="Again."), model())
    assert table(lite) == [("B", None)]
    run_task(task(reuse=True, system_prompt="Be sure."), ScriptedModel(Label(name="new", sure=1)))
    assert table(lite) == [("new", None)]


def test_a_rejected_answer_is_never_written_unreviewed(lite, tmp_path):
    notes(lite, ["?b", "a"])
    run_task(task(reuse=True), model(), answers=[reject("Spam.")])
    to_file = {"output_table": None, "output_path": str(path := tmp_path / "a.jsonl"), "allow_modifications": False}
    run = run_task(task(reuse=True, review_when=None, **to_file), model())
    assert (run.output["errors"], "Spam." in json.loads(path.read_text().splitlines()[0])["row_error"]) == (1, True)
    (question,) = run_task(task(reuse=True, review_when=lambda label: False), model(), answers=[approve()]).questions
    assert ("Spam." in question.text, table(lite)[0]) == (True, ("?b", None))


@dataclass
class Rule:
    least: float

    def is_doubtful(self, label):
        return label.sure < self.least


def test_a_stricter_rule_applies_to_cached_replies(lite):
    notes(lite, ["a"])
    scripted = model()
    assert run_task(task(reuse=True, review_when=Rule(0.5).is_doubtful), scripted).questions == []
    run = run_task(task(reuse=True, review_when=Rule(0.95).is_doubtful), scripted, answers=[approve()])
    assert (len(run.questions), len(scripted.requests)) == (1, 1)


def test_a_rejection_holds_for_equal_prompts_in_that_run_only(lite):
    notes(lite, ["?b", "?b", "a"])
    run = run_task(task(reuse=True), scripted := model(), answers=[reject("Spam.")])
    rejected = (None, "Rejected by the scripted reviewer: Spam.")
    assert (table(lite), len(scripted.requests), run.output["errors"]) == ([rejected, rejected, ("a", None)], 2, 2)
    assert len(run_task(task(reuse=True), model(), answers=[approve()]).questions) == 1


TOO_EXACT = edit({"id=1": {"name": "B", "sure": "12345678901234567.891"}}, reject_rows=[4], reason="Nonsense.")
"""SQLite keeps such a number as a float."""


@pytest.mark.parametrize("options", [{}, {"on_row_error": "record"}, {"reuse": True}])
def test_an_edit_that_the_table_refuses_is_asked_again_and_is_not_lost(lite, options):
    answers = [TOO_EXACT, approve(), edit({"id=1": {"sure": "0.75"}})]
    run = run_task(task(**options), scripted := model(), answers=answers)
    for question in run.questions[1:]:
        ((row,), text) = question.content, question.text
        assert (row["output"]["name"], "The table refused this edit" in text, "sure" in row["refusal"]) == ("B", 1, 1)
    assert (table(lite), lite("SELECT sure FROM labels WHERE id = 1")) == (DECIDED, [(0.75,)])
    assert (len(run.questions), len(scripted.requests), run.tries, run.output["rows"]) == (3, 5, 1, 5)


def test_rows_with_an_equal_prompt_wait_for_a_refused_edit(lite):
    notes(lite, ["a", "?b", "?b", "d", "?e"])
    run_task(task(reuse=True), scripted := model(), answers=[TOO_EXACT, edit({"id=1": {"sure": 1}})])
    assert (table(lite)[1:3], len(scripted.requests)) == ([("B", None)] * 2, 4)


@pytest.mark.parametrize(("answer", "name"), [(approve(), "B"), (reject(), None)])
def test_a_refused_edit_waits_for_its_answer_even_once_the_table_would_take_it(lite, answer, name):
    def forbid(question):
        lite("CREATE TRIGGER no_b BEFORE INSERT ON labels WHEN NEW.name = 'B' BEGIN SELECT RAISE(ABORT, 'no B'); END")
        return DECISION

    def allow(question):
        assert "no B" in question.text
        lite("DROP TRIGGER no_b")
        return answer

    assert len(run_task(task(), model(), answers=[forbid, allow]).questions) == 2
    assert table(lite)[1][0] == name


def test_a_file_appears_only_once_every_row_is_decided(lite, tmp_path):
    def decide(question):
        assert not path.exists()
        return DECISION

    run_task(task(output_table=None, output_path=str(path := tmp_path / "a.jsonl")), model(), answers=[decide])
    assert [(row["name"], row["row_error"]) for row in map(json.loads, path.read_text().splitlines())] == DECIDED


@pytest.mark.slow
@pytest.mark.parametrize("answers", [[DECISION], [TOO_EXACT, edit({"id=1": {"sure": 1}})]])
def test_no_one_is_asked_twice_and_no_edit_is_lost_wherever_the_task_dies(lite, answers):
    for fatal in itertools.count(1):
        lite("DROP TABLE IF EXISTS labels")
        run = Instance(task(), model(), DyingStore(fatal, lands=bool(fatal % 2))).finish(answers)
        assert (table(lite), run.output["rows"], run.xcom["usage"]["requests"]) == (DECIDED, 5, 5)
        if run.tries == 1:
            break
    assert fatal > 10


@pytest.mark.parametrize("order", [1, -1], ids=["edit first", "approval first"])
@pytest.mark.parametrize(("decision", "name"), [(edit, "B"), (reject, None)])
def test_one_shards_approval_does_not_undo_what_anothers_reviewer_changed(lite, order, decision, name):
    def objection(question):
        return edit({question.content[0]["row"]: {"name": "B"}}) if decision is edit else reject()

    notes(lite, ["?b"] * 6)
    shards = [Instance(task(reuse=True, shard=(index, 2)), model()) for index in range(2)]
    for shard in shards:
        waits(shard)
    for shard, answer in list(zip(shards, [objection, approve()], strict=True))[::order]:
        shard.finish(answers=[answer])
    run_task(task(reuse=True, review_when=None, allow_modifications=False), model())
    assert [name for name, _ in table(lite)] == [name] * 6


class Wider(Label):
    note: str = "none"

    @computed_field
    def twice(self) -> str:
        return self.name * 2


class Short(Label):
    name: str = Field(max_length=2)


def answering():
    return ScriptedModel({"name": "?b", "sure": "0.1"})


def test_a_kept_edit_gets_the_fields_that_the_type_has_gained(lite):
    notes(lite, ["?b"])
    run_task(task(reuse=True), answering(), answers=[edit({0: {"name": "B"}})])
    run = run_task(task(reuse=True, output_type=Wider, output_table="wider"), answering())
    assert (run.questions, lite("SELECT name, note, twice FROM wider")) == ([], [("B", "none", "BB")])


def test_a_kept_edit_that_the_type_now_refuses_is_not_written(lite):
    notes(lite, ["?b"])
    run_task(task(reuse=True), answering(), answers=[edit({0: {"name": "Long"}})])
    lite("DELETE FROM labels")
    with pytest.raises(Exception, match=r"earlier run.*Long.*no longer fits.*at most 2"):
        run_task(task(reuse=True, output_type=Short, review_when=None, allow_modifications=False), answering())
    (question,) = run_task(task(reuse=True, output_type=Short), answering(), answers=[approve()]).questions
    assert ("no longer fits" in question.text, table(lite)) == (True, [("?b", None)])
    assert run_task(task(reuse=True, output_type=Short), answering()).questions == []


class Scaled(Label):
    @field_validator("sure")
    @classmethod
    def as_percent(cls, sure):
        assert sure <= 1
        return sure * 100


def test_a_kept_edit_is_converted_once_on_each_night(lite):
    notes(lite, ["?b"])
    scaled = task(reuse=True, output_type=Scaled, review_when=lambda label: True)
    run_task(scaled, answering(), answers=[edit({0: {"sure": "0.7"}}), approve()])
    assert (run_task(scaled, answering()).questions, lite("SELECT sure FROM labels")) == ([], [(70,)])


def test_rows_whose_keys_read_alike_are_decided_apart(lite):
    sql = "SELECT 'x, b=y' AS a, 'z' AS b, '?1' AS body UNION ALL SELECT 'x', 'y, b=z', '?2'"
    run_task(task(sql=sql, key=["a", "b"]), model(), answers=[lambda it: approve(reject_rows=[it.content[0]["row"]])])
    assert lite("SELECT a, name FROM labels ORDER BY a") == [("x", "?2"), ("x, b=y", None)]


@pytest.mark.parametrize("fatal", range(1, 7))
def test_a_rejected_prompt_is_bought_once_for_its_equal_rows_wherever_the_task_dies(lite, fatal):
    notes(lite, ["?b"])
    run_task(task(reuse=True), model(), answers=[reject()])
    notes(lite, ["a", "?b", "?b"])
    again = task(reuse=True, review_when=None, allow_modifications=False, durable=True, concurrency=1)
    instance = Instance(again, scripted := model())
    instance.store.crash_at = [fatal]
    instance.finish()
    assert [turn.prompt for turn in scripted.requests] == ["a", "?b"]
