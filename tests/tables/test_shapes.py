"""Lists, long texts, groups and deletions."""

import json
import os
import random
import re
import uuid
from collections import Counter
from typing import Annotated

import pyarrow.parquet
import pytest
from airflow.providers.agents import AgentConfigError, AgentTableOperator, Cascade, EachFile
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException, TaskAwaitingInput
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from airflow_provider_agents.tables.shapes.prompts import parts_of_text
from airflow_provider_agents.testing import ScriptedModel, approve, edit, replay, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import clear
from tests.support.tables import labelling, notes, recipe, refused, with_bodies


@pytest.fixture
def lite(new_db, storage):
    return new_db("sqlite")


def contract(paragraphs, seed=0):
    """Its sentences each name a fee, and many name the same."""
    draw = random.Random(seed)
    return "\n\n".join(
        " ".join(f"Clause {n}é{m} has the fee F{draw.randrange(6)}." for m in range(draw.randint(1, 6)))
        for n in range(paragraphs)
    )


def fees_in(text):
    return re.findall(r"F\d+(?=\.)", text)


def fee_finder():
    return ScriptedModel(lambda turn: fees_in(turn.prompt))


def splitting(**arguments):
    given = {"split": "body", "max_prompt_tokens": 400, "output_type": list[str], "row_prompt": "Find fees: {body}"}
    return labelling(**given | arguments)


def counter():
    """Counts the rows or the clauses of a prompt, and adds up counts."""

    def count(turn):
        if turn.prompt.startswith("Add"):
            return sum(map(int, turn.prompt.split("\n\n")[1].split()))
        return len(re.findall("^review", turn.prompt, re.MULTILINE))

    return ScriptedModel(count)


class Line(BaseModel):
    what: str
    count: int


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_file_has_a_row_for_each_item(lite, tmp_path, suffix):
    notes(lite, ["a é", "-", "c"])
    model = ScriptedModel(lambda turn: [Line(what=it, count=1) for it in turn.prompt.strip("-").split()])
    path = tmp_path / f"out.{suffix}"
    run = run_task(labelling(output_type=list[Line], explode=True, output_table=None, output_path=path), model)
    is_json = suffix == "jsonl"
    rows = (
        list(map(json.loads, path.read_text().splitlines()))
        if is_json
        else pyarrow.parquet.read_table(path).to_pylist()
    )
    assert [list(row.items())[:3] for row in rows] == [
        [("id", key), ("item", item), ("what", what)] for key, item, what in [(0, 0, "a"), (0, 1, "é"), (2, 0, "c")]
    ]
    assert (run.output["rows"], run.output["items"]) == (3, 3)


def test_a_reviewer_edits_a_rows_items_together(lite):
    notes(lite, ["a b c", "d"])
    rules = {"review_when": lambda items: len(items) > 1, "allow_modifications": True, "reuse": True}
    task, model = (
        labelling(output_type=list[str], explode=True, **rules),
        ScriptedModel(lambda turn: turn.prompt.split()),
    )
    run = run_task(task, model, answers=[edit({"id=0": ["b", "é"]})])
    assert [row["output"] for row in run.questions[0].content] == [["a", "b", "c"]]
    for output in (run.output, run_task(task, model).output):
        assert lite("SELECT id, item, result FROM labels ORDER BY 1, 2") == [(0, 0, "b"), (0, 1, "é"), (1, 0, "d")]
        assert output["items"] == 3
    replay(task, run.recording)


PIECES = st.sampled_from(["word ", "Größe. ", "漢字。", "\n", "\n\n", "\r\n", "x" * 300, "😀", "  "])


@given(st.lists(PIECES, min_size=60, max_size=400).map("".join).filter(str.strip), st.integers(40, 200), st.booleans())
def test_the_parts_fit_and_have_all_of_the_text_in_order(text, most_tokens, is_escaped):
    def prompt_for(part):
        return "Read: " + (json.dumps(part) if is_escaped and most_tokens > 100 else part)

    parts, texts = parts_of_text(text, prompt_for, most_tokens)
    assert max(len(part.prompt.encode()) for part in parts) <= 3 * most_tokens
    if not (is_escaped and most_tokens > 100):
        own = (
            it.removeprefix((part.overlap or "").removeprefix("Read: ")) for part, it in zip(parts, texts, strict=True)
        )
        assert "".join("".join(own).split()) == "".join(text.split())


@pytest.mark.parametrize("text", ["Hi.\n\n" + "word " * 900, "料金は五月ですa" * 400, "😀abc " * 900], ids=len)
def test_every_part_repeats_some_of_the_one_before(text):
    parts, texts = parts_of_text(text, str, 200)
    for before, part in zip(texts, parts[1:], strict=False):
        assert before.endswith(part.overlap)
        assert len(part.overlap.encode()) >= min(len(before), 15)


def test_an_id_that_a_factory_makes_does_not_double_an_item_of_an_overlap(lite):
    class Fee(BaseModel):
        name: str
        token: uuid.UUID = Field(default_factory=uuid.uuid4)

    with_bodies(lite, [body := contract(40)])
    model = ScriptedModel(lambda turn: [{"name": name} for name in fees_in(turn.prompt)])
    run_task(splitting(output_type=list[Fee], explode=True), model)
    assert [name for (name,) in lite("SELECT name FROM labels ORDER BY item")] == fees_in(body)


def test_a_joined_list_must_be_within_its_types_limits(lite):
    with_bodies(lite, [contract(60), "F1."])
    run_task(splitting(output_type=Annotated[list[str], Field(max_length=60)], on_row_error="record"), fee_finder())
    assert "at most 60 items" in lite("SELECT row_error FROM labels WHERE id = 0")[0][0]


def test_a_long_text_of_only_spaces_is_asked_as_an_empty_one(lite):
    with_bodies(lite, [" \n" * 2000])
    run_task(splitting(), model := fee_finder())
    assert [turn.prompt for turn in model.requests] == ["Find fees: "]


def test_combine_prompt_cannot_have_the_text_that_is_cut(lite):
    with_bodies(lite, ["a"])
    with pytest.raises(AirflowFailException, match=r"combine_prompt has \{body\}"):
        run_task(splitting(combine_prompt="Join for {body}"), fee_finder())


def test_a_blank_member_is_left_out_of_its_group(lite):
    with_bodies(lite, ["a", " ", "b", ""])
    task = labelling(sql="SELECT *, id = 3 AS last FROM notes", group_by="last", on_row_error="record")
    run_task(task, ScriptedModel(lambda turn: turn.prompt))
    assert lite("SELECT result, row_error LIKE '%is empty%' FROM labels ORDER BY last") == [("a\n\nb", None), (None, 1)]


@pytest.mark.parametrize(
    ("shops", "groups"),
    [("1 1.0 1.5", ["0 1", "2"]), ("1.0 1.5 1 1.0", ["0 2 3", "1"]), ('1.0 "1.0"', ["0 1"]), ('"1.0" 1.0', ["0 1"])],
)
def test_one_and_one_point_zero_are_one_group(lite, tmp_path, shops, groups):
    lines = (f'{{"id": {n}, "shop": {shop}}}\n' for n, shop in enumerate(shops.split()))
    (source := tmp_path / "in.jsonl").write_text("".join(lines))
    task = labelling(sql=None, source=source, row_prompt="{id}", group_by="shop")
    run = run_task(task, ScriptedModel(lambda turn: " ".join(turn.prompt.split())))
    assert (lite("SELECT result FROM labels ORDER BY 1"), run.output["rows"]) == ([(it,) for it in groups], len(groups))


def test_a_view_of_only_the_new_rows_deletes_none_of_the_old(lite):
    notes(lite, "a")
    run_task(labelling(), ScriptedModel("ok"))
    notes(lite, "abcd")("CREATE VIEW new AS SELECT * FROM notes WHERE id NOT IN (SELECT id FROM labels)")
    with pytest.raises(AirflowFailException, match="has deleted nothing: 3 of the 3"):
        run_task(deleting(sql="SELECT * FROM new", delete_missing=1.0), ScriptedModel("ok"))
    assert ids(lite) == [0, 1, 2, 3]


def test_a_text_is_cut_at_paragraphs_or_else_at_sentences():
    text = contract(200)
    _, by_paragraph = parts_of_text(text, str, 400)
    _, by_sentence = parts_of_text(text.replace("\n\n", " "), str, 400)
    assert all(part.endswith("\n\n") for part in by_paragraph[:-1])
    assert all(re.fullmatch(r"Clause .*\. ?", part) for part in by_sentence)
    assert len(text.encode()) / len(by_paragraph) > 600


@pytest.mark.parametrize("options", [{}, {"batch": True}, {"reuse": True}, {"rows_per_request": 5}], ids=str)
def test_each_item_appears_as_often_as_the_text_has_it(lite, options):
    with_bodies(lite, bodies := [contract(60), "One fee, F1.", contract(40, 1).replace("\n\n", " "), "F2. F2."])
    run = run_task(
        task := splitting(explode=True, durable=True, concurrency=1, **options), model := fee_finder(), crash_at=3
    )
    assert lite("SELECT id, result FROM labels ORDER BY id, item") == [
        (key, fee) for key, body in enumerate(bodies) for fee in fees_in(body)
    ]
    assert max(len(turn.prompt.encode()) for turn in model.requests) <= 1200
    assert len(model.requests) == run.xcom["usage"]["requests"]
    replay(task, run.recording)


def test_no_overlap_is_asked_about_where_neighbours_share_no_item(lite):
    with_bodies(lite, [contract(60) + " F77."])
    run_task(splitting(), model := ScriptedModel(lambda turn: re.findall("F77", turn.prompt)))
    assert min(len(turn.prompt) for turn in model.requests) > 200


@pytest.mark.parametrize("new", ["Clause new has the fee F9. " * 3 + "\n\n", ""], ids=["added", "deleted"])
@pytest.mark.parametrize("place", [0, 150, 298])
def test_an_edit_of_one_paragraph_asks_only_about_the_parts_near_it(lite, place, new):
    paragraphs = [f"Clause {n:03} has the fee F{n:03}. It is due in May.\n\n" for n in range(300)]
    task, model = splitting(reuse=True, max_prompt_tokens=200), fee_finder()
    with_bodies(lite, ["".join(paragraphs)])
    run_task(task, model)
    paragraphs[place : place + (not new)] = [new]
    with_bodies(lite, ["".join(paragraphs)])
    first, _ = len(model.requests), run_task(task, model)
    assert json.loads(lite("SELECT result FROM labels")[0][0]) == fees_in("".join(paragraphs))
    assert (first > 50, len(model.requests) - first <= 8) == (True, True)
    assert run_task(task, model).output["reused"] == 1


def test_a_secret_is_hidden_wherever_the_cuts_fall(lite):
    from airflow.sdk.log import mask_secret

    mask_secret(secret := "hunter two. Canary five. Lantern nine")
    with_bodies(lite, [f"{secret}. And so on. " * 200])
    run_task(splitting(max_prompt_tokens=60), model := fee_finder())
    assert [turn.prompt for turn in model.requests if "Canary" in turn.prompt] == []


def test_one_part_that_fails_is_its_rows_error_and_the_others_are_not_bought_again(lite):
    with_bodies(lite, [contract(60) + " Bad.", "F1."])
    task = splitting(on_row_error="record", reuse=True)
    run = run_task(task, bad := ScriptedModel(lambda turn: refused() if "Bad" in turn.prompt else fees_in(turn.prompt)))
    assert (run.output["errors"], lite("SELECT result FROM labels WHERE id = 0")) == (1, [(None,)])
    run_task(task, good := fee_finder())
    assert [turn.prompt[-4:] for turn in good.requests if turn.prompt in {it.prompt for it in bad.requests}] == ["Bad."]


def test_a_prompt_with_no_room_for_the_text_says_so(lite):
    with_bodies(lite, [contract(60)])
    with pytest.raises(AirflowFailException, match=r"in row id=0, .* without the split column.*max_prompt_tokens=400"):
        run_task(splitting(row_prompt="x" * 1200 + "{body}"), fee_finder())
    with pytest.raises(AirflowFailException, match="row_prompt does not use"):
        run_task(splitting(row_prompt="{id}"), fee_finder())


def test_other_outputs_are_combined_in_a_tree_with_the_rows_own_values(lite):
    def longest(turn):
        if turn.prompt.startswith("The longest of row 0"):
            return max(map(json.loads, turn.prompt.splitlines()[2:]), key=len)
        return max(turn.prompt.split(), key=len).rjust(40, "_")

    with_bodies(lite, [f"{contract(90)} {'é' * 50} {contract(90)}", "shortest"])
    task = splitting(output_type=str, max_prompt_tokens=100, combine_prompt="The longest of row {id}?")
    run = run_task(task, model := ScriptedModel(longest))
    assert lite("SELECT result FROM labels ORDER BY id") == [("é" * 50,), ("shortest".rjust(40, "_"),)]
    assert max(len(turn.prompt.encode()) for turn in model.requests) <= 300
    replay(task, run.recording)


def test_outputs_that_are_too_long_to_combine_are_their_rows_error(lite):
    with_bodies(lite, [contract(60)])
    with pytest.raises(Exception, match="No two of its parts' outputs fit"):
        run_task(splitting(output_type=str, combine_prompt="Join."), ScriptedModel(lambda turn: turn.prompt))


def test_a_decision_on_a_joined_list_ends_when_any_part_answers_otherwise(lite):
    with_bodies(lite, ["F77. " + contract(60)])
    task = splitting(reuse=True, review_when=lambda fees: "F77" in fees)
    run = run_task(task, fee_finder(), answers=[approve(reject_rows=[0])])
    assert run.questions[0].content[0]["output"] == fees_in("F77. " + contract(60))
    assert run.questions[0].content[0]["prompt"].startswith("(The first of ")
    other = ScriptedModel(lambda turn: fees_in(turn.prompt.replace("F77", "F78")))
    assert (run_task(task, other).questions, lite("SELECT row_error FROM labels")) == ([], [(None,)])


def test_a_list_that_the_table_refuses_is_asked_anew_by_the_retry(lite):
    with_bodies(lite, [contract(60)])("CREATE TABLE labels (id INTEGER, result TEXT CHECK (result NOT LIKE '%bad%'))")
    model = ScriptedModel(lambda turn: ["bad"] if len(model.requests) == 2 else [])
    assert run_task(splitting(durable=True, retries=1), model).tries == 2


def reviews(db, counts):
    rows = [(product, n) for product, count in counts.items() for n in range(count)]
    random.Random(0).shuffle(rows)
    values = ", ".join(f"('{product}-{n}', '{product}', {n})" for product, n in rows)
    db(
        "DROP TABLE IF EXISTS reviews",
        "CREATE TABLE reviews (id TEXT, Product TEXT, n INTEGER)",
        f"INSERT INTO reviews VALUES {values}",
    )
    return db


def grouping(**arguments):
    given = {
        "sql": "SELECT * FROM reviews",
        "group_by": "product",
        "row_prompt": "review {n} of {product}",
        "output_type": int,
    }
    return labelling(**given | arguments)


IN_PARTS = {"max_prompt_tokens": 40, "combine_prompt": "Add up those of {product}."}


@pytest.mark.parametrize("suffix", [None, "csv"])
def test_a_group_is_one_prompt_with_its_members_in_the_order_of_their_keys(lite, tmp_path, suffix):
    (tmp_path / "in.csv").write_text("n,product\n10,Lämp\n3,fan\n9,Lämp\n")
    lite(
        "CREATE TABLE reviews (n INTEGER, product TEXT)",
        "INSERT INTO reviews VALUES (10, 'Lämp'), (3, 'fan'), (9, 'Lämp')",
    )
    source = {"sql": None, "source": tmp_path / "in.csv"} if suffix else {}
    run = run_task(task := grouping(key="n", output_type=str, **source), ScriptedModel(lambda turn: turn.prompt))
    assert lite("SELECT * FROM labels ORDER BY 1") == [
        ("Lämp", "review 9 of Lämp\n\nreview 10 of Lämp"),
        ("fan", "review 3 of fan"),
    ]
    assert run.output["rows"] == 2
    replay(task, run.recording)


@pytest.mark.parametrize("options", [{}, {"batch": True}, {"reuse": True}], ids=str)
@pytest.mark.heavy
def test_each_member_of_a_large_group_counts_once(lite, options):
    reviews(lite, counts := {"kettle": 400, "lamp": 1, "fan": 7})
    run = run_task(task := grouping(durable=True, **IN_PARTS, **options), model := counter(), crash_at=20)
    assert dict(lite("SELECT * FROM labels")) == counts
    assert max(len(turn.prompt.encode()) for turn in model.requests) <= 120
    replay(task, run.recording)


@pytest.mark.heavy
def test_one_new_row_in_a_large_group_costs_a_few_requests(lite):
    reviews(lite, {"kettle": 2000})
    task, model = grouping(reuse=True, **IN_PARTS), counter()
    run_task(task, model)
    first, _ = len(model.requests), lite("INSERT INTO reviews VALUES ('kettle-1000a', 'kettle', -1)")
    run_task(task, model)
    assert (lite("SELECT * FROM labels"), first > 400, len(model.requests) - first <= 10) == (
        [("kettle", 2001)],
        True,
        True,
    )


def test_a_group_lies_in_one_shard(lite):
    reviews(lite, counts := {f"p{n}": n + 1 for n in range(12)})
    outputs = [run_task(grouping(shard=(index, 3)), counter()).output for index in range(3)]
    assert (dict(lite("SELECT * FROM labels")), sum(it["rows"] for it in outputs)) == (counts, 12)


def test_a_clear_keeps_a_finished_group_and_reads_the_others_anew(lite):
    reviews(lite, {"a": 2, "b": 2})
    failing = ScriptedModel(lambda turn: OSError() if "of b" in turn.prompt else 2)
    instance = Instance(grouping(durable=True, sql="SELECT * FROM reviews ORDER BY id", concurrency=1), failing)
    with pytest.raises(OSError):  # noqa: PT011
        instance.attempt()
    reviews(lite, {"a": 3, "b": 3})
    instance.model = counter()
    clear(instance).attempt()
    assert dict(lite("SELECT * FROM labels")) == {"a": 2, "b": 3}


@pytest.mark.parametrize(
    ("change", "said"),
    [("product = NULL", "id=a-0 has NULL in group_by"), ("n = printf('%.200c', 'x')", "its member id=a-0 has about")],
)
def test_a_member_that_cannot_be_in_a_group_is_named(lite, change, said):
    reviews(lite, {"a": 2})(f"UPDATE reviews SET {change} WHERE id = 'a-0'")
    with pytest.raises(AirflowFailException, match=said):
        run_task(grouping(**IN_PARTS), counter())


def test_a_sample_forecasts_the_requests_of_the_parts(lite):
    reviews(lite, {"kettle": 100, "lamp": 1})
    forecast = run_task(grouping(sample=2, **IN_PARTS), counter()).output["forecast"]
    assert forecast["requests"] == run_task(grouping(**IN_PARTS), counter()).xcom["usage"]["requests"] > 20


def test_a_budget_stops_in_the_middle_of_a_group_and_a_clear_goes_on(lite):
    reviews(lite, {"kettle": 100})
    instance = Instance(grouping(durable=True, usage_limits={"request_limit": 10}, **IN_PARTS), model := counter())
    with pytest.raises(AirflowFailException, match="request_limit"):
        instance.attempt()
    instance.task = grouping(durable=True, **IN_PARTS)
    clear(instance).attempt()
    assert (lite("SELECT * FROM labels"), max(Counter(it.prompt for it in model.requests).values())) == (
        [("kettle", 100)],
        1,
    )


def ids(db):
    return [key for (key,) in db("SELECT id FROM labels ORDER BY id")]


def deleting(**arguments):
    return labelling(**{"delete_missing": True, **arguments})


@pytest.mark.parametrize("change", ["DELETE FROM notes", "UPDATE notes SET id = id + 100"])
def test_a_source_that_is_empty_or_all_new_fails_before_it_pays(lite, change):
    notes(lite, "abcd")
    run_task(deleting(), ScriptedModel("ok"))
    lite(change)
    with pytest.raises(AirflowFailException, match=r"4 of the 4 rows.*delete_missing=1\.0"):
        run_task(deleting(retries=1), model := ScriptedModel("ok"))
    assert (ids(lite), model.requests) == ([0, 1, 2, 3], [])
    assert run_task(deleting(delete_missing=1.0), model).output["deleted"] == 4


def test_a_run_that_fails_deletes_nothing(lite):
    notes(lite, "abcd")
    run_task(deleting(on_row_error="record"), ScriptedModel("ok"))
    lite("DELETE FROM notes WHERE id = 0")
    with pytest.raises(Exception, match="all failed"):
        run_task(deleting(on_row_error="record"), ScriptedModel(refused()))
    assert ids(lite) == [0, 1, 2, 3]


def test_a_run_that_waited_spares_the_rows_of_a_newer_one(lite):
    notes(lite, "abcd")
    run_task(deleting(on_row_error="record"), ScriptedModel("ok"))
    lite("DELETE FROM notes WHERE id = 0")
    waiting = Instance(deleting(review_when=lambda _: True), ScriptedModel("ok"))
    with pytest.raises(TaskAwaitingInput):
        waiting.attempt()
    lite("INSERT INTO notes VALUES (9, 'new')", "DELETE FROM notes WHERE id = 1")
    run_task(labelling(), ScriptedModel("ok"))
    waiting.answer(approve())
    assert (waiting.attempt(resumed=True).output["deleted"], ids(lite)) == (1, [1, 2, 3, 9])


def test_shards_delete_no_row_of_each_others_even_after_a_crash(lite):
    notes(lite, [f"n{n}" for n in range(30)])
    run_task(labelling(), ScriptedModel("ok"))
    lite("DELETE FROM notes WHERE id % 3 = 0")
    runs = [run_task(deleting(shard=(index, 3), durable=True), ScriptedModel("ok"), crash_at=1) for index in range(3)]
    assert (sum(run.output["deleted"] for run in runs), ids(lite)) == (10, [n for n in range(30) if n % 3])


def test_a_files_keys_are_compared_as_the_table_compares_them(lite, tmp_path):
    lite("CREATE TABLE labels (id INTEGER, name TEXT COLLATE NOCASE, result TEXT)")
    lite("INSERT INTO labels VALUES (1, 'AB', ''), (2, 'c', ''), (3, 'd', ''), (NULL, 'mine', '')")
    (tmp_path / "in.csv").write_text("id,name,body\n1,ab,x\n2,c,y\n")
    run = run_task(deleting(sql=None, source=tmp_path / "in.csv", key=["id", "name"]), ScriptedModel("ok"))
    assert (run.output["deleted"], ids(lite)) == (1, [None, 1, 2])


def test_a_query_that_reads_the_output_table_only_once_rendered_is_refused_then(lite):
    with pytest.raises(AirflowFailException, match="reads the output table"):
        run_task(deleting(sql="SELECT * FROM {{ 'labels' }}"), ScriptedModel("ok"))


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT labels FROM notes -- FROM labels",
        "SELECT 'from labels' AS body FROM notes ORDER BY id, labels",
        "SELECT * FROM raw.labels",
        "SELECT * FROM labels_raw",
    ],
)
def test_a_query_may_have_the_output_tables_name_otherwise(sql):
    assert deleting(sql=sql, output_table="clean.labels").delete_missing


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"explode": True}, "needs a list"),
        ({"explode": True, "output_type": list[str], "key": "Item"}, "column 'item'"),
        ({"split": "body"}, "needs max_prompt_tokens"),
        ({"split": "body", "max_prompt_tokens": 100}, "needs combine_prompt"),
        ({"group_by": "a", "max_prompt_tokens": 100}, "needs combine_prompt"),
        ({"split": "body", "group_by": "a"}, "cannot be used with group_by"),
        ({"split": ["a", "b"]}, "one column"),
        ({"max_prompt_tokens": 100}, "needs split"),
        ({"group_by": "a", "combine_prompt": "Add."}, "needs max_prompt_tokens"),
        ({"group_by": "a", "cascade": Cascade(), "output_type": bool}, "cascade cannot"),
        ({"group_by": "a", "sql": None, "source": EachFile("*.pdf")}, "EachFile"),
        ({"group_by": "what", "output_type": Line}, "overwrite the column 'what'"),
        ({"delete_missing": 50}, "a share"),
        ({"delete_missing": True, "output_table": None, "output_path": "a.jsonl"}, "replaced whole"),
        ({"delete_missing": True, "sql": 'SELECT * FROM notes n, main."Labels" AS l'}, "reads the output table"),
        ({"delete_missing": True, "sql": "SELECT * FROM notes WHERE id NOT IN (SELECT id\nFROM labels)"}, "reads the"),
    ],
)
def test_what_cannot_work_is_refused_when_the_dag_is_parsed(arguments, said):
    with pytest.raises(AgentConfigError, match=said):
        labelling(**arguments)


def test_a_mapped_task_may_give_each_instance_its_own_shape():
    rows = {"conn_id": "db", "sql": "SELECT 1", "key": "id", "row_prompt": "{body}", "output_table": "t"}
    with DAG("mapped"):
        AgentTableOperator.partial(task_id="a", split="body", combine_prompt="Add.", **rows).expand(
            max_prompt_tokens=[100]
        )
        with pytest.raises(AgentConfigError, match="needs max_prompt_tokens"):
            AgentTableOperator.partial(task_id="b", split="body", **rows).expand(shard=[(0, 1)])


@pytest.fixture
def warehouse(lite, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", os.environ["AIRFLOW_CONN_DB"])
    return lite


def test_the_recipe_for_only_the_new_rows_works_on_the_first_night(warehouse):
    tasks, model = recipe("Only the new rows"), ScriptedModel(3)
    warehouse("CREATE TABLE reviews (id INTEGER, review TEXT)")
    for night in range(2):
        warehouse(f"INSERT INTO reviews VALUES ({night}, 'night {night}')", tasks["make_table"].sql)
        run_task(tasks["rate"], model)
    assert (len(model.requests), warehouse("SELECT id, result FROM ratings")) == (2, [(0, 3), (1, 3)])


def test_the_recipe_for_matching_two_tables(warehouse):
    warehouse(
        "CREATE TABLE customers (id INTEGER, name TEXT, zip TEXT)",
        "CREATE TABLE leads (id INTEGER, name TEXT, zip TEXT)",
    )
    warehouse("INSERT INTO customers VALUES (1, 'Größe GmbH', '01'), (2, 'Acme', '01'), (3, 'Acme', '99')")
    warehouse("INSERT INTO leads VALUES (7, 'GRÖSSE Gmbh', '01'), (8, 'Other', '02')")
    model = ScriptedModel(lambda turn: turn.prompt.casefold().count("grösse") == 2)
    run_task(recipe("Matching two tables")["match"], model)
    assert (warehouse("SELECT * FROM matches ORDER BY 1"), len(model.requests)) == ([(1, 7, 1), (2, 7, 0)], 1)
