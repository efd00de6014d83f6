"""Accuracy and SpotCheck, and the labels that reviews give."""

import csv
import dataclasses
import enum
import json
import random
import re
import uuid
from collections import Counter
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from airflow.providers.agents import (
    Accuracy,
    AgentConfigError,
    AgentTableOperator,
    Cascade,
    EachFile,
    SpotCheck,
    unsafe_to_repeat,
)
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException, TaskAwaitingInput
from pydantic import AfterValidator, BaseModel, Field, SecretStr
from pydantic_ai import FunctionToolset, Tool
from typing_extensions import TypedDict

from airflow_provider_agents.history.labels import LabelsFile, decided_rows
from airflow_provider_agents.testing import ScriptedModel, approve, call, edit, reject, replay, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import clear, reader_of
from tests.support.packs import prompts_sent
from tests.support.tables import labelling, notes, refused, with_bodies
from tests.support.topics import TOPICS, texts_by_topic

TEAMS = "billing", "Größe", "other"
KNOWN = "SELECT * FROM known"


@pytest.fixture
def lite(new_db, storage):
    db = notes(new_db("sqlite"), [f"note {n}" for n in range(40)])
    rows = ", ".join(f"({n}, 'known {n}', 'KNOWN {n}')" for n in range(10))
    db("CREATE TABLE known (id INTEGER, body TEXT, Expected_Result TEXT)", f"INSERT INTO known VALUES {rows}")
    return db


def shouting(*wrong):
    return ScriptedModel(lambda turn: "no" if turn.prompt in wrong else turn.prompt.upper())


def checking(at_least=0.9, **arguments):
    return labelling(checks=[Accuracy(sql=KNOWN, at_least=at_least)], **arguments)


def written(db):
    return db("SELECT count(*) FROM labels")[0][0]


def saved(path, *rows):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows(rows)
    return path


def test_the_figures_are_scikit_learns_and_scipys(lite, tmp_path):
    from scipy.stats import binomtest
    from sklearn.metrics import accuracy_score, confusion_matrix

    draw = random.Random(0)
    right = draw.choices(TEAMS, k=300)
    said = [team if draw.random() < 0.8 else draw.choice(TEAMS) for team in right]
    file = saved(tmp_path / "k.csv", ["id", "body", "expected_result"], *((n, n, it) for n, it in enumerate(right)))
    task = labelling(checks=[Accuracy(source=file, at_least=0.5)], output_type=Literal[TEAMS])
    (found,) = run_task(task, ScriptedModel(lambda turn: said[int(turn.prompt.split()[-1])])).output["checks"]
    matrix, column = confusion_matrix(right, said, labels=TEAMS), found["columns"]["result"]
    assert found["accuracy"] == column["accuracy"] == accuracy_score(right, said)
    assert column["interval"] == pytest.approx(
        binomtest(int(matrix.trace()), 300).proportion_ci(0.95, "wilson"), abs=1e-4
    )
    assert {(it["expected"], it["got"]): it["rows"] for it in column["confusions"]} == {
        (a, b): matrix[i, j] for i, a in enumerate(TEAMS) for j, b in enumerate(TEAMS) if i != j
    }


OPTIONS = [{}, {"batch": True}, {"reuse": True}, {"rows_per_request": 4}, {"sample": 3}, {"shard": (1, 2)}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_check_that_fails_stops_the_task_for_good_after_its_own_rows(lite, options):
    lite("CREATE TABLE labels (id INTEGER, result TEXT)")
    with pytest.raises(AirflowFailException, match=r"(?s)8 of 10 rows, 80%.*id=3: result is 'no', not 'KNOWN 3'"):
        run_task(checking(retries=2, **options), model := shouting("known 3", "known 7"))
    assert (written(lite), sorted(prompts_sent(model))) == (0, [f"known {n}" for n in range(10)])
    assert len(model.requests) == (3 if "rows_per_request" in options else 10)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_check_that_passes_is_paid_for_once_whatever_crashes(lite, options):
    task = checking(durable=True, concurrency=1, **options)
    run = run_task(task, model := shouting("known 3"), crash_at=[2, 13])
    assert [(it["passed"], it["accuracy"], it["rows"]) for it in run.output["checks"]] == [(True, 0.9, 10)]
    assert (max(Counter(prompts_sent(model)).values()), run.xcom["usage"]["requests"]) == (1, len(model.requests))
    if "sample" not in options:
        assert written(lite) == run.output["rows"]
        replay(task, run.recording)


def test_with_reuse_an_unchanged_nights_check_is_free_and_a_changed_agent_is_checked(lite):
    run_task(checking(reuse=True), model := shouting())
    assert (run_task(checking(reuse=True), model).output["checks"][0]["accuracy"], len(model.requests)) == (1, 50)
    with pytest.raises(AirflowFailException, match="failed"):
        run_task(checking(reuse=True, system_prompt="Worse."), ScriptedModel("no"))
    assert lite("SELECT result FROM labels WHERE id = 0") == [("NOTE 0",)]


def test_a_clear_reads_mended_labels_and_buys_nothing_again(lite):
    instance = Instance(checking(1, durable=True), model := shouting("known 3"))
    with pytest.raises(AirflowFailException):
        instance.attempt()
    lite("UPDATE known SET expected_result = 'no' WHERE id = 3")
    assert (clear(instance).attempt().output["rows"], len(model.requests)) == (40, 50)


def test_a_row_that_fails_is_wrong_and_an_outage_is_no_verdict(lite):
    with pytest.raises(AirflowFailException, match=r"(?s)0 of 10 rows.*count as wrong: 10.*content_policy"):
        run_task(checking(), ScriptedModel(refused()))
    with pytest.raises(ConnectionError):
        run_task(checking(), ScriptedModel(ConnectionError()))


def test_the_expected_columns_reach_no_prompt(lite):
    seen = []
    run_task(checking(row_prompt=lambda row: seen.append(list(row)) or row["body"]), shouting())
    assert {tuple(columns) for columns in seen} == {("id", "body")}
    with pytest.raises(AirflowFailException, match=r"in the check Accuracy.*expected_result"):
        run_task(checking(sql=KNOWN, row_prompt="{body} {expected_result}"), shouting())


def test_a_persons_kept_edit_does_not_pass_for_the_models_answer(lite):
    rules = {"sql": KNOWN, "reuse": True, "review_when": "no".__eq__, "allow_modifications": True}
    run_task(labelling(**rules), model := shouting("known 3"), answers=[edit({3: "KNOWN 3"})])
    assert run_task(checking(**rules), model).output["checks"][0]["accuracy"] == 0.9


class Size(enum.Enum):
    SMALL = "S"
    LARGE = "L"


class Part(BaseModel):
    name: str = Field(alias="Name")
    token: uuid.UUID = Field(default_factory=uuid.uuid4)


@dataclasses.dataclass
class Plain:
    result: Annotated[int, Field(le=5)]


class Keyed(TypedDict):
    result: bool


def accuracy_of(tmp_path, kind, output, cells):
    file = saved(tmp_path / "k.csv", ["id", "body", "Expected Result"], *((n, "x", it) for n, it in enumerate(cells)))
    task = labelling(checks=[Accuracy(source=file, at_least=1e-9)], output_type=kind, sample=1)
    return run_task(task, ScriptedModel(output)).output["checks"][0]


@pytest.mark.parametrize(
    ("kind", "output", "same", "other"),
    [
        (bool, True, ["TRUE", "1", " true ", "Yes"], "FALSE"),
        (int, 7, ["7", "7.0", "07"], "70"),
        (Literal[1, 2], 2, ["2", " 2"], "1"),
        (Decimal, "1.50", ["1.5", "1.500"], "1.51"),
        (str, "Größe é", ["Größe e\u0301 "], "größe é"),
        (Literal[TEAMS], "billing", ["Billing", "BILLING "], "GRÖSSE"),
        (Size, "L", ["l"], "S"),
        (date, date(2026, 1, 31), ["2026-01-31", "2026-01-31 00:00:00"], "2026-01-30"),
        (datetime, datetime(2026, 1, 31, 9, tzinfo=UTC), ["2026-01-31 10:00+01:00"], "2026-01-31 09:00+01:00"),
        (set[str], {"a", "b"}, ['["b", "a"]'], '["a"]'),
        (list[Part], [{"Name": "a"}], ['[{"name": "a"}]', '[{"Name": "a"}]'], "[]"),
        (SecretStr, "1111", ["1111"], "9999"),
        (list[Literal[TEAMS]], ["billing"], ['["Billing"]'], '["OTHER"]'),
        (Plain, {"result": 5}, ["5"], "4"),
        (Keyed, {"result": False}, ["no"], "1"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_values_are_compared_in_the_outputs_type_and_an_empty_one_is_not(lite, tmp_path, kind, output, same, other):
    column = accuracy_of(tmp_path, kind, output, [*same, "", " ", other])["columns"]["result"]
    assert (column["right"], column["rows"]) == (len(same), len(same) + 1)


@pytest.mark.parametrize(
    ("kind", "cell"),
    [
        (bool, "WAHR"),
        (int, "1,5"),
        (int, "1.000"),
        (Plain, "6"),
        (Literal[TEAMS], "biling"),
        (datetime, "46053"),
        (list[Part], '[{"name": "a", "tokn": 1}]'),
    ],
)
def test_an_expected_value_that_the_type_refuses_is_an_error_with_its_row(lite, tmp_path, kind, cell):
    with pytest.raises(AirflowFailException, match=f"row id=1 of .*k.csv has '{re.escape(cell)}' for expected_result"):
        accuracy_of(tmp_path, kind, ConnectionError(), ["", cell])


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        (f"{KNOWN} WHERE 0", "no row with an expected value"),
        ("SELECT id, body, NULL AS expected_result FROM known", "no row with an expected value"),
        ("SELECT id, body FROM known", "no column of right answers. Add one of: expected_result"),
        ("SELECT *, 1 AS expected_reslut FROM known", "has expected_reslut, and the output has no such column"),
        (f"{KNOWN} UNION ALL {KNOWN}", "repeats the key id=0"),
        ("SELECT id, expected_result FROM known", "body"),
        ("SELECT id, ' ' AS body, expected_result FROM known", "row id=0 of the query gives no prompt"),
    ],
)
def test_labels_that_could_check_nothing_are_an_error_before_any_request(lite, sql, said):
    with pytest.raises(AirflowFailException, match=said):
        run_task(labelling(checks=[Accuracy(sql=sql, at_least=0.1)]), ScriptedModel(ConnectionError()))


def test_the_error_shows_the_values_as_the_table_would_have_them(lite, tmp_path):
    with pytest.raises(AirflowFailException, match="result is '500', not '5'"):
        accuracy_of(tmp_path, Annotated[int, AfterValidator(lambda it: it * 100)], 5, ["5.0"])


def test_each_column_must_reach_the_share(lite):
    class Two(BaseModel):
        result: str
        is_long: bool

    sql = "SELECT *, CASE WHEN id < 2 THEN id END AS expected_is_long FROM known"
    model = ScriptedModel(lambda turn: Two(result=turn.prompt.upper(), is_long=True))
    with pytest.raises(AirflowFailException, match=r"(?s)result is right in 10 of 10.*is_long is right in 1 of 2 "):
        run_task(labelling(checks=[Accuracy(sql=sql, at_least=0.6)], output_type=Two), model)


def test_a_long_text_is_checked_in_parts_and_its_items_together(lite):
    words = [f"w{n}" for n in range(200)]
    with_bodies(lite, [" ".join(words)])
    check = Accuracy(sql=f"SELECT *, '{json.dumps(words)}' AS expected_result FROM notes", at_least=1)
    task = labelling(checks=[check], split="body", max_prompt_tokens=60, output_type=list[str], explode=True)
    run = run_task(task, model := ScriptedModel(lambda turn: turn.prompt.split()))
    assert (run.output["checks"][0]["passed"], max(len(it.prompt) for it in model.requests) <= 180) == (True, True)


def test_a_group_is_checked_by_the_value_on_any_member(lite):
    query = "SELECT id, body, id % 2 AS odd{} FROM known"
    check = Accuracy(sql=query.format(", CASE WHEN id > 6 THEN 5 END AS expected_result"), at_least=1)
    task = labelling(sql=query.format(""), group_by="odd", output_type=int, checks=[check])
    assert run_task(task, ScriptedModel(lambda turn: turn.prompt.count("known"))).output["checks"][0]["rows"] == 2


def test_a_labelled_file_is_attached_as_the_sources_are(lite, tmp_path):
    for name in ("in/a.txt", "known/b.txt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    file = saved(tmp_path / "k.csv", ["path", "expected_result"], [tmp_path / "known/b.txt", "ok"])
    check = Accuracy(source="{{ params.file }}", at_least=1)
    task = labelling(sql=None, source=EachFile(tmp_path / "in/*"), key="name", row_prompt="Read.", checks=[check])
    run_task(task, model := ScriptedModel("ok"), context={"params": {"file": str(file)}})
    assert ["known/b.txt" in repr(it.messages) for it in model.requests] == [True, False]


def spotting(rows=10, **arguments):
    return labelling(checks=[SpotCheck(rows=rows, at_least=0.8)], **arguments)


def finding(edits, rejections):
    def decide(question):
        labels = [row["row"] for row in question.content]
        rejected = labels[edits : edits + rejections]
        return edit(dict.fromkeys(labels[:edits], "mended"), reject_rows=rejected, reason="Spam.")

    return decide


@pytest.mark.parametrize("options", [{}, {"batch": True}, {"reuse": True}, {"rows_per_request": 4}], ids=str)
@pytest.mark.parametrize("crash_at", [(), 2, 11, 14])
def test_a_person_sees_some_rows_before_the_rest_are_asked_and_none_is_bought_again(lite, options, crash_at):
    def decide(question):
        assert (written(lite), len(prompts_sent(model))) == (0, 10)
        return finding(1, 1)(question)

    task, model = spotting(concurrency=1, **options), shouting()
    run = run_task(task, model, answers=[decide], crash_at=crash_at)
    (found,) = run.output["checks"]
    assert (found["accuracy"], found["edited"], found["rejected"], run.output["errors"]) == (0.8, 1, 1, 1)
    assert sorted(prompts_sent(model)) == sorted(f"note {n}" for n in range(40))
    assert Counter(text and text[:4] for (text,) in lite("SELECT result FROM labels")) == {
        "NOTE": 38,
        "mend": 1,
        None: 1,
    }
    replay(task, run.recording)


@pytest.mark.parametrize("answer", [finding(2, 1), reject("No.")], ids=["some", "all"])
def test_a_spot_check_that_fails_writes_nothing_and_asks_anew_once_the_agent_is_edited(lite, answer):
    instance = Instance(spotting(), model := shouting())
    with pytest.raises(AirflowFailException, match=r"(?s)SpotCheck\(at_least=0.8\) failed.* of 10 rows.*Rejected by"):
        instance.finish([answer])
    with pytest.raises(AirflowFailException, match="failed"):
        clear(instance).attempt()
    assert (written(lite), len(model.requests)) == (0, 10)
    instance.task = spotting(system_prompt="Better.")
    assert clear(instance).finish([approve()]).output["errors"] == 0


def test_with_reuse_a_failure_stands_until_more_rows_are_seen(lite):
    with pytest.raises(AirflowFailException, match="7 of 10"):
        run_task(spotting(reuse=True), shouting(), answers=[finding(3, 0)])
    with pytest.raises(AirflowFailException, match="7 of 10"):
        run_task(spotting(reuse=True), ScriptedModel(ConnectionError()))
    assert run_task(spotting(40, reuse=True), shouting(), answers=[approve()]).output["checks"][0]["edited"] == 3


def test_with_reuse_what_a_person_decided_in_a_sample_holds_for_the_whole_run(lite):
    run_task(spotting(reuse=True, sample=1), shouting(), answers=[finding(1, 0)])
    assert run_task(spotting(reuse=True), shouting()).output["checks"][0]["edited"] == 1
    assert lite("SELECT count(*) FROM labels WHERE result = 'mended'") == [(1,)]


def test_an_edit_that_changes_nothing_is_an_approval(lite):
    answer = lambda question: edit({row["row"]: row["output"] for row in question.content})  # noqa: E731
    assert run_task(spotting(), shouting(), answers=[answer]).output["checks"][0]["accuracy"] == 1


@pytest.mark.heavy
def test_a_cascade_goes_on_from_the_rows_that_a_person_saw(lite):
    with_bodies(lite, list(topics := texts_by_topic(400, vague=0)))
    task = spotting(cascade=Cascade(agreement=0.8), reuse=True, output_type=Literal[TOPICS], provenance=True)
    run = run_task(task, ScriptedModel(lambda turn: topics[turn.prompt]), answers=[approve()])
    assert lite("SELECT row_model, count(*) FROM labels WHERE row_reviewer NOTNULL GROUP BY 1") == [("scripted", 10)]
    assert run.output["inferred"] > 0


def test_the_rows_are_drawn_anew_in_each_run(lite):
    drawn = [run_task(spotting(), shouting(), answers=[approve()]).questions[0].content for _ in range(2)]
    assert [row["row"] for row in drawn[0]] != [row["row"] for row in drawn[1]]


def test_with_reuse_a_person_is_asked_again_only_when_the_agent_has_changed(lite):
    first = run_task(spotting(reuse=True), model := shouting(), answers=[finding(1, 0)])
    lite("INSERT INTO notes VALUES (99, 'new')")
    second = run_task(spotting(reuse=True), model)
    assert (second.output["checks"], len(model.requests)) == (first.output["checks"], 41)
    assert lite("SELECT count(*) FROM labels WHERE result = 'mended'") == [(1,)]
    for change in ({"system_prompt": "New."}, {"row_prompt": "{body}!"}):
        with pytest.raises(TaskAwaitingInput):
            Instance(spotting(reuse=True, **change), ScriptedModel("other")).attempt()


def test_a_spot_check_is_followed_by_the_review_of_the_other_doubtful_rows(lite):
    run = run_task(spotting(review_when=bool), shouting(), answers=[finding(1, 0), approve()])
    assert ([len(it.content) for it in run.questions], [bool(it.form) for it in run.questions]) == (
        [10, 30],
        [True, False],
    )


def test_a_sample_with_a_spot_check_asks_a_person_and_writes_nothing(lite):
    run = run_task(spotting(sample=1), shouting(), answers=[finding(0, 1)])
    assert (run.output["checks"][0]["rejected"], lite("SELECT * FROM sqlite_master WHERE name = 'labels'")) == (1, [])


def test_decisions_become_the_labels_of_the_next_nights_check(lite, tmp_path):
    instance = Instance(spotting(), shouting())
    instance.store.crash_at = [11]
    with pytest.raises(AirflowFailException):
        instance.finish([finding(2, 1)])
    file = LabelsFile(b"", list(decided_rows(reader_of(instance))))
    (path := tmp_path / "labels.jsonl").write_bytes(file.content())
    (found,) = run_task(labelling(checks=[Accuracy(source=path, at_least=0.7)]), shouting()).output["checks"]
    assert (file.labelled, file.unlabelled, found["rows"], found["accuracy"]) == (9, 1, 9, 7 / 9)


def test_a_value_that_a_person_cleared_is_checked_too(lite, tmp_path):
    class Note(BaseModel):
        text: str | None

    model = ScriptedModel(lambda turn: Note(text="null" if turn.prompt == "note 0" else "invented"))
    task = labelling(output_type=Note, review_when=bool, allow_modifications=True, sql="SELECT * FROM notes LIMIT 3")
    (instance := Instance(task, model)).finish([edit({1: {"text": None}})])
    (path := tmp_path / "labels.jsonl").write_bytes(LabelsFile(b"", list(decided_rows(reader_of(instance)))).content())
    run = run_task(labelling(output_type=Note, checks=[Accuracy(source=path, at_least=0.1)]), model)
    assert run.output["checks"][0]["columns"]["text"]["confusions"] == [
        {"expected": "null", "got": "invented", "rows": 1}
    ]


def test_labels_grow_and_a_line_that_was_mended_stays_until_its_row_is_decided_again(lite):
    def decided(answer):
        rules = {"review_when": "NOTE 1".__eq__, "allow_modifications": True}
        (instance := Instance(labelling(**rules), shouting())).finish([answer])
        return list(decided_rows(reader_of(instance)))

    old = b'{"ID": "7", "body": "older", "expected_result": 1.10}\n'
    first = decided(approve())
    mended = LabelsFile(old, first).content().replace(b'"NOTE 1"', b'"mended"')
    assert (mended.startswith(old), LabelsFile(mended, first).content()) == (True, mended)
    assert LabelsFile(mended, decided(reject())).content() == mended
    assert b'"expected_result": "new"' in LabelsFile(mended, decided(edit({1: "new"}))).content()


refund = Tool(lambda: "done", name="refund", metadata=unsafe_to_repeat())


def test_a_tool_that_writes_never_runs_for_a_labelled_row(lite):
    with pytest.raises(AgentConfigError, match="Accuracy cannot be used with a tool that writes"):
        checking(toolsets=[FunctionToolset([refund])])
    with pytest.raises(AirflowFailException, match="Accuracy cannot be used with a tool that writes"):
        run_task(checking(toolsets=[lambda ctx: FunctionToolset([refund])]), ScriptedModel(call("refund"), "ok"))


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: Accuracy(at_least=0.9), "needs sql, or else a source"),
        (lambda: Accuracy(sql="x", at_least=90), "a share above 0 and up to 1"),
        (lambda: SpotCheck(rows=0), "from 1 to 1,000"),
        (lambda: labelling(checks=SpotCheck()), "must be a list"),
        (lambda: labelling(checks=[SpotCheck(), SpotCheck()]), "only one"),
        (lambda: spotting(shard=(0, 2)), "once for each"),
        (lambda: checking(conn_id=None, sql=None, source="a.csv", output_table=None, output_path="b.jsonl"), "conn_id"),
    ],
)
def test_what_cannot_work_is_refused_when_the_dag_is_parsed(make, said):
    with pytest.raises(AgentConfigError, match=said):
        make()


def test_so_is_a_spot_check_on_a_task_that_is_mapped_over_shards():
    table = {"conn_id": "db", "sql": "x", "key": "id", "row_prompt": "{body}", "output_table": "t"}
    with DAG("d"), pytest.raises(AgentConfigError, match="once for each"):
        AgentTableOperator.partial(task_id="t", checks=[SpotCheck()], **table).expand(shard=[(0, 2), (1, 2)])
