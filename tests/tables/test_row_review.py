import itertools
import json
import sys
from decimal import Decimal
from operator import attrgetter

import pytest
from airflow.sdk.exceptions import TaskAwaitingInput
from pydantic import BaseModel

from airflow_provider_agents.testing import ScriptedModel, approve, edit, reject, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import DyingStore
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


def test_a_row_that_changed_during_the_wait_does_not_take_the_old_approval(lite):
    def change(question):
        lite("UPDATE notes SET body = '?other' WHERE id = 1")
        return approve()

    run = run_task(task(), model(), answers=[change, reject()])
    assert ([row["prompt"] for row in run.questions[1].content], table(lite)[1][0]) == (["?other"], None)


def test_equal_prompts_are_reviewed_once_and_the_decision_is_reused(lite):
    notes(lite, ["?b", "?b"])
    assert len(run_task(task(reuse=True), model(), answers=[edit({0: {"name": "B"}})]).questions[0].content) == 1
    lite("DELETE FROM labels")
    assert (run_task(task(reuse=True), model()).questions, table(lite)) == ([], [("B", None)] * 2)
    stricter = task(reuse=True, review_when=lambda label: True)
    assert len(run_task(stricter, model(), answers=[approve()]).questions) == 1


RULE = "class Rule:\n def __init__(self): self.least = ?\n def __call__(self, it): return it.sure < self.least\n"
MODULE = "from types import ModuleType\nconfig = ModuleType('config')\n"


@pytest.mark.parametrize(
    "source",
    [
        "LEAST = ?\nwhen = lambda it: it.sure < LEAST",
        "LEAST = {'a': ?}\nwhen = lambda it: it.sure < LEAST['a']",
        "LEAST = ?\nwhen = lambda it: any(sure < LEAST for sure in [it.sure])",
        "def is_low(sure): return sure < ?\nwhen = lambda it: is_low(it.sure)",
        "from functools import partial\nwhen = partial(lambda least, it: it.sure < least, ?)",
        "class Settings: least = ?\nwhen = lambda it: it.sure < Settings.least",
        "from types import SimpleNamespace\nS = SimpleNamespace(least=?)\nwhen = lambda it: it.sure < S.least",
        f"{RULE}rule = Rule()\nwhen = lambda it: it.sure < rule.least",
        f"{MODULE}config.LEAST = ?\nwhen = lambda it: it.sure < config.LEAST",
        f"{MODULE}{RULE}config.rule = Rule()\nconfig.config = config\nwhen = lambda it: it.sure < config.rule.least",
        "import attrs\n@attrs.define\nclass S: least: float\ns = S(?)\nwhen = lambda it: it.sure < s.least",
        "import dataclasses\n@dataclasses.dataclass\nclass S: least = ?\nwhen = lambda it: it.sure < S.least",
        f"{RULE}when = Rule()",
        f"{RULE}when = Rule().__call__",
    ],
)
def test_a_result_that_passed_unreviewed_is_not_reused_under_a_stricter_condition(lite, source):
    def questions(least):
        exec(source.replace("?", least), names := {"__name__": "a_dag"})
        return len(
            run_task(
                task(reuse=True, review_when=names["when"]), model(), answers=[approve()] * (least > "0.9")
            ).questions
        )

    notes(lite, ["a"])
    assert [questions("0.5"), questions("0.95")] == [0, 1]


def test_a_condition_that_gets_another_field_reviews_again(lite):
    notes(lite, ["a"])
    assert run_task(task(reuse=True, review_when=attrgetter("sure.imag")), model()).questions == []
    assert len(run_task(task(reuse=True, review_when=attrgetter("sure")), model(), answers=[approve()]).questions) == 1


def test_what_python_says_of_the_process_is_no_constant(lite, monkeypatch):
    notes(lite, ["a"])
    same = task(reuse=True, review_when=lambda label: not sys.argv)
    run_task(same, model())
    monkeypatch.setattr(sys, "argv", ["another", "run"])
    assert run_task(same, model()).output["reused"] == 1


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
