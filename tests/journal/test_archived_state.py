"""The archive by itself, held against a plain dict."""

import json
import random

import pytest

from airflow_provider_agents.errors import JournalError
from airflow_provider_agents.journal import archive
from airflow_provider_agents.journal.archive import ArchivedState
from airflow_provider_agents.journal.entries import Head
from tests.support.journals import Objects, RefusingStore


@pytest.fixture(autouse=True)
def limits(monkeypatch):
    for name, limit in {
        "FIRST_BYTES": 100,
        "AID_BYTES": 40,
        "TAIL_BYTES": 200,
        "TAIL_KEYS": 4,
        "_LARGE_BYTES": 50,
    }.items():
        monkeypatch.setattr(archive, name, limit)


class Table:
    def __init__(self):
        self.state, self.objects, self.head, self.written = RefusingStore(), Objects(), Head(), {}
        self.view = self.new_process()

    def new_process(self):
        return ArchivedState(self.state, lambda journal: self.objects, lambda: self.head)

    def put(self, key, size):
        self.written[f"agents/{key}"] = value = {"json": f"{len(self.written)}".ljust(size, "x")[:size]}
        self.view.set(f"agents/{key}", value)

    def add(self, *sizes):
        for size in sizes:
            self.head.end += 1
            self.put(f"step/{self.head.end - 1}", size)
        return self

    @property
    def keys(self):
        return " ".join(sorted(key.removeprefix("agents/").removeprefix("step/") for key in self.state.values))

    @property
    def bundles(self):
        return [len(data) for data in map(json.loads, self.objects.values()) if isinstance(data, list)]

    def require_whole(self):
        past_the_end = f"agents/step/{self.head.end}"
        for view in self.view, self.new_process():
            assert {key: view.get(key) for key in self.written} == self.written
            assert list(view.many([*self.written, past_the_end])) == [*self.written.values(), None]


@pytest.mark.parametrize("anew", [False, True])
@pytest.mark.parametrize(
    ("sizes", "keys", "bundles"),
    [
        ([50, 50], "0 1", []),
        ([50, 50, 1], "0 1 archive tail/0", []),
        ([101, 9, 9, 9], "archive tail/0 tail/1 tail/2 tail/3", []),
        ([101, 9, 9, 9, 9], "archive tail/0 tail/1 tail/2 tail/3", [4]),
        ([100, 150, 50, 1], "0 archive tail/0 tail/1 tail/2", []),
        ([100, 150, 50, 1, 1], "0 archive tail/0 tail/1 tail/2", [3]),
        ([150, 51, 200, 1, 1], "archive tail/0 tail/1", [2, 2]),
        ([150, 51, 1], "archive tail/0", [2]),
    ],
)
def test_entries_go_to_keys_then_to_the_tail_and_then_to_bundles_in_any_process(anew, sizes, keys, bundles):
    table = Table()
    for size in sizes:
        table.view = table.new_process() if anew else table.view
        table.add(size)
    assert (table.keys, table.bundles) == (keys, bundles)
    table.require_whole()


def test_a_process_reads_nothing_back_that_it_has_written_and_each_bundle_once():
    table = Table().add(101)
    table.state.calls.clear()
    table.add(*[9] * 11)
    assert [call for call in table.state.calls if not call.startswith("set")] == []
    reads, get = [], table.objects.get
    table.objects.get = lambda name: reads.append(name) or get(name)
    table.require_whole()
    assert reads == ["0", "1"] * 2


@pytest.mark.parametrize("seed", range(10))
def test_any_entry_can_be_written_again_wherever_it_lies(seed):
    table, draw = Table(), random.Random(seed)
    for _ in range(40):
        table.add(draw.choice([5, 20, 90]))
        if draw.random() < 0.3:
            table.put(f"step/{draw.randrange(table.head.end)}", draw.choice([5, 90]))
        if draw.random() < 0.2:
            table.view = table.new_process()
    table.require_whole()


@pytest.mark.parametrize(("shards", "sizes"), [(1, [40, 1]), (4, [10, 1]), (99, [2, 1])])
def test_the_pages_records_go_to_objects_past_a_shards_share_and_are_removed_with_them(shards, sizes):
    table = Table()
    table.view.share_limits(shards)
    table.put("sheet", sizes[0])
    assert table.objects == {}
    table.put("row-index/0", sizes[1])
    assert len(table.objects) == 1
    table.require_whole()
    table.head = Head(generation=1)
    assert table.new_process().get("agents/row-index/0") is None
    table.view.discard_if_erased()
    assert (table.keys, table.objects) == ("row-index/0", {})


@pytest.mark.parametrize(
    ("first", "keys", "erased"), [(5, "0 6 7 archive tail/0 tail/1 tail/2 tail/3", 0), (6, "6 7", 6), (7, "6 7", 6)]
)
def test_an_archive_is_removed_once_all_its_entries_are_erased_and_later_ones_stay(first, keys, erased):
    table = Table().add(100, *[9] * 5)
    table.view.stop()
    table.add(999, 999).head.first = first
    table.view.discard_if_erased()
    assert (table.keys, table.head.erased, bool(table.objects)) == (keys, erased, not erased)
    assert table.view.get("agents/step/7") == table.written["agents/step/7"]


def test_storage_that_cannot_be_written_is_named():
    table = Table().add(999)
    table.objects.put = lambda data: 1 / 0
    with pytest.raises(JournalError, match=r"journal under \[agents\] checkpoint_path: division by zero"):
        table.add(1)
