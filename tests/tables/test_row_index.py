import pytest

from airflow_provider_agents.journal.entries import Head, seal
from airflow_provider_agents.tables.row_index import RowIndex, RowIndexBuilder, key_text
from airflow_provider_agents.testing.task import MemoryStore


def stored(batches, head):
    """:param batches: By index, the numbers of the rows that have a step there."""
    builder, state = RowIndexBuilder(), MemoryStore()
    for index, rows in batches.items():
        builder.add(index, [{"row": f"Id={row}é", "kind": "model", "step": "model:1"} for row in rows])
    for key, record in builder.records(head):
        state.set(f"agents/{key}", seal(record))
    head.index_records = builder.record_count
    assert len(state.values) == builder.record_count
    return state


@pytest.mark.parametrize(("rows", "parts"), [(2048, 1), (2049, 2)])
def test_a_row_is_found_in_each_of_its_batches_by_reading_one_part(rows, parts):
    state = stored({0: range(rows), 5: range(0, rows, 2), 9: range(1, rows, 2)}, head := Head(end=10))
    index = RowIndex(state, head)
    assert (index.directory.parts, index.batches_of([]), index.batches_of(["none"])) == (parts, set(), set())
    assert [index.batches_of([key_text(f"{row}É")]) for row in range(4)] == [{0, 5}, {0, 9}] * 2


@pytest.mark.parametrize(
    ("batches", "pages"),
    [
        ({n: range(15 * n, 15 * n + 15) for n in range(5)}, [(0, 2), (2, 4), (4, 5)]),
        ({0: range(30), 1: range(30, 59), 2: [59], 3: [60]}, [(0, 1), (1, 3), (3, 4)]),
        ({0: range(29), 1: range(29), 2: [29], 3: range(30)}, [(0, 3)]),
        ({1: [1], 50: [2], 51: [3]}, [(1, 51), (51, 52)]),
    ],
)
def test_a_page_ends_after_thirty_new_rows_or_fifty_batches(batches, pages):
    assert RowIndex(stored(batches, head := Head(end=60)), head).directory.pages == pages


def test_only_a_failure_that_a_person_would_look_for_marks_its_batch():
    builder = RowIndexBuilder()
    steps = [("tool", "a"), ("operation", "failure"), ("operation", "rejected"), ("operation", "unanswered:pack")]
    for index, (kind, name) in enumerate(steps):
        builder.add(index, [{"kind": kind, "step": name, "ok": False}])
    builder.add(9, [{"kind": "tool", "step": "a"}])
    assert [*builder.records(Head())][-1][1].failed == [0, 1, 2]


def test_an_index_that_cannot_be_trusted_covers_nothing_or_names_every_batch():
    state = stored({3: [1]}, head := Head(first=2, end=5))
    for other in head.model_copy(update={"id": "another"}), head.model_copy(update={"index_records": 0}):
        assert (RowIndex(state, other).directory.end, RowIndex(state, other).batches_of(["1é"])) == (2, set())
    for part in stored({3: [1]}, head.model_copy(update={"end": 6})).values["agents/row-index/1"], "null":
        state.values["agents/row-index/1"] = part
        assert RowIndex(state, head).batches_of(["1é"]) == {2, 3, 4}
