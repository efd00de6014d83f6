"""What the run page's grid has of each row."""

from datetime import datetime
from typing import Literal

import pytest
from pydantic import BaseModel

from airflow_provider_agents.history.sheet import RowSelection, SheetReader
from airflow_provider_agents.journal.reader import JournalReader
from airflow_provider_agents.tables.journal import TableJournal
from airflow_provider_agents.tables.outcome import Outcome, State
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.tables.sheet.builder import SheetBuilder, shared_beginning
from airflow_provider_agents.values.columns import layout_for, layout_of_items
from tests.support.journals import RefusingStore, opened

pytestmark = pytest.mark.asyncio


class Team(BaseModel):
    name: Literal["a", "b"]


async def save(journal, kind, facts, rows=None, *, only=None, is_wanted=True, make=layout_for):
    """:param only: The positions of the rows that a review has taken further."""
    rows = rows or [Row({"id": at}, at, "") for at in range(len(facts))]
    builder = SheetBuilder(make(kind, ["id"]), journal, is_wanted=is_wanted)
    for position, its in zip(only or range(len(facts)), facts, strict=True):
        builder.note(Outcome(Row({}, position), **{"state": State.WRITTEN, **its}))
    await builder.save(None if only else rows)
    return SheetReader.open(JournalReader.open(journal.state, journal.context.archives))


async def sheet(*arguments, **options):
    return await save(await opened(kind=TableJournal), *arguments, **options)


@pytest.mark.parametrize(
    ("kind", "ordered"),
    [
        (int | None, [-10, 9, 10, 2**53, 2**53 + 1, None]),
        (float | None, ["-Infinity", 9.5, 10.5, 1e20, "NaN", None]),
        (datetime, ["2026-01-31T12:00:00+05:30", "2026-01-31T07:00:00Z", "2026-01-31T03:00:00-05:00"]),
        (str | None, ["10", "9", "a", "B", "x" * 63 + "a", "x" * 63 + "b", None]),
    ],
)
async def test_a_column_is_sorted_by_its_type_with_empty_cells_last(kind, ordered):
    reader = await sheet(kind, [{"output": it} for it in reversed(ordered)])
    assert list(reader.choose(RowSelection(sort="0"))[1]) == list(reversed(range(len(ordered))))


async def test_keys_are_sorted_part_by_part_with_numbers_as_numbers():
    keys = [("b", 1), ("a", 10), ("a", 9), ("10", 0), ("9", 0)]
    rows = [Row({"shop": shop, "id": number}, at, "") for at, (shop, number) in enumerate(keys)]
    reader = await sheet(str, [{"output": ""}] * 5, rows)
    assert [row.label for row in reader.rows(reader.choose(RowSelection(sort="key"))[1])] == [
        f"shop={a}, id={b}" for a, b in keys[::-1]
    ]


async def test_each_row_has_one_state_and_only_a_standing_output_is_counted():
    facts = [
        {},
        {"is_reused": True},
        {"is_reused": True, "model": "cascade:m"},
        {"is_reused": True, "is_edited": True},
        {"state": State.HELD},
        {"state": State.REJECTED},
        {"state": State.STOPPED},
        {"state": State.ANSWERED},
        {"output": {"other": 1}},
    ]
    reader = await sheet(Team, [{"output": {"name": "a"}, **its} for its in facts])
    states = ["answered", "reused", "inferred", "edited", "waiting", "rejected", "failed", "not reached", "answered"]
    assert [(row.state, *row.cells) for row in reader.rows(range(9))] == list(
        zip(states, [*"aaaaaa", "", "", ""], strict=True)
    )
    assert reader.counts("0") == {"a": 5}


async def test_a_list_of_items_is_one_cell_of_text():
    reader = await sheet(list[Team], [{"output": [{"name": "b"}, {"name": "a"}]}], make=layout_of_items)
    assert (next(reader.rows([0])).cells, list(reader.sheet.facets)) == (['["b", "a"]'], ["state", "cause"])


async def test_errors_that_differ_only_in_particulars_have_one_cause():
    errors = ["KeyError: 'é' in line 1", 'KeyError: "b" in line 22', "x" * 600]
    errors += [
        f"status_code: {status}, id: req{n}a, body: '{why}'"
        for n, (status, why) in enumerate([(400, "long"), (400, "long"), (413, "big")])
    ]
    reader = await sheet(str, [{"state": State.FAILED, "error": it} for it in errors])
    assert reader.counts("cause") == {
        "KeyError: … in line …": 2,
        "status_code: 400, id: …, body: 'long'": 2,
        "x" * 200: 1,
        "status_code: 413, id: …, body: 'big'": 1,
    }
    assert next(reader.rows([2])).error == "x" * 500 + "… (100 more characters)"


async def test_a_prompt_is_shown_from_where_it_differs_and_long_texts_are_cut():
    template = "Say which team this note is for, and why:\n"
    prompts = [template + "né" + "x" * 300, [template + "no", {"a": "file"}, "too"], None]
    rows = [Row({"id": at}, at, prompt) for at, prompt in enumerate(prompts)]
    shown = list((await sheet(str, [{"output": "y" * 10_001}], rows)).rows(range(3)))
    assert [row.prompt for row in shown] == ["…né" + "x" * 298 + "… (2 more characters)", "…no too", ""]
    assert shown[0].cells == ["y" * 10_000 + "… (1 more characters)"]


@pytest.mark.parametrize(("length", "ends", "is_shared"), [(40, "ab", True), (39, "ab", False), (40, "aa", False)])
async def test_only_a_long_beginning_of_different_prompts_is_left_out(length, ends, is_shared):
    beginning = "x " + "y" * (length - 2) + " "
    assert shared_beginning(f"{beginning}z{end}" for end in ends) == beginning * is_shared


async def test_each_answer_of_a_review_patches_the_sheet_and_the_last_process_writes_it_anew():
    journal = await opened(state := RefusingStore(), TableJournal)
    await save(journal, Team, [{"state": State.HELD, "output": {"name": "a"}}] * 251)
    await save(journal, Team, [{"output": {"name": "b"}}], only=[250])
    reader = await save(journal, Team, [{"state": State.REJECTED}], only=[0])
    assert (reader.counts("state"), reader.counts("0")) == (
        {"waiting": 249, "answered": 1, "rejected": 1},
        {"a": 249, "b": 1},
    )
    await save(journal, str, [{"output": "x"}])
    kept = [key.removeprefix("agents/sheet") for key in sorted(state.values) if "sheet" in key]
    assert kept == ["", "/order/0", "/order/key", "/order/prompt", "/rows/0"]
    assert all("zlib" in state.values[f"agents/sheet{key}"] for key in kept)
    journal.head.id = "a new run"
    await save(journal, str, [{"output": "x"}], only=[0])
    assert not any("patch" in key for key in state.values)


async def test_no_sheet_is_stored_while_rows_wait_for_a_batch_and_none_is_needed():
    journal = await opened(state := RefusingStore(), TableJournal)
    assert await save(journal, str, [{"state": State.QUEUED}, {"output": "x"}]) is None
    state.refuses = lambda verb, key: verb == "set"
    assert await save(journal, str, [{"output": "x"}]) is None
