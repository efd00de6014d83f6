"""When outcomes are written, and what is said of those that fail."""

from types import SimpleNamespace

import pytest
from pydantic_ai import ModelRetry, UnexpectedModelBehavior

from airflow_provider_agents.errors import SourceError
from airflow_provider_agents.runtime.step_logger import StepLogger
from airflow_provider_agents.tables import writer
from airflow_provider_agents.tables.journal import TableJournal
from airflow_provider_agents.tables.ledger import Ledger, Progress
from airflow_provider_agents.tables.outcome import Outcome, State
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.tables.sinks import RowSink
from airflow_provider_agents.tables.writer import WriteBuffer
from airflow_provider_agents.values.columns import layout_for
from tests.support.agents import Log
from tests.support.clock import Clock
from tests.support.journals import opened

pytestmark = pytest.mark.asyncio


class Table(RowSink):
    """It notes the size of each write, and stands in for the cache too."""

    def __init__(self, is_warehouse=False, refuses=lambda it: False):
        self.is_warehouse, self.refuses, self.writes, self.errors, self.saves = is_warehouse, refuses, [], [], 0
        self.store, self.log, self.count = self, Log(), 0

    async def open(self):
        table = SimpleNamespace(layout=layout_for(str, ["id"]), record_errors=True, provenance=False)
        self.journal, ledger = await opened(kind=TableJournal), Ledger(Progress(rows=9999), 1)
        self.logger = StepLogger(self.log, lambda text: text.replace("KEY", "***"))
        self.buffer = WriteBuffer(table, self, ledger, self.journal, self, self.logger, lambda *_: False)
        return self

    async def add(self, count=1, output="x", **facts):
        for _ in range(count):
            await self.buffer.add(
                Outcome(Row({"id": self.count}, self.count), output=output, is_recorded=True, **facts)
            )
            self.count += 1

    def write(self, rows, before_commit):
        before_commit()
        self.writes.append(len(rows))
        self.errors += [it.error for it in rows if it.error]
        for it in filter(self.refuses, rows):
            it.refuse("KEY is too long")

    def had_error(self, row):
        return False

    def close(self):
        pass

    async def save(self):
        self.saves += 1

    async def withdraw(self, keys):
        pass


@pytest.mark.parametrize(("is_warehouse", "writes"), [(False, [1, 2000, 1]), (True, [1, 2001])])
async def test_the_first_output_is_written_at_once_and_the_others_many_at_a_time(is_warehouse, writes, monkeypatch):
    Clock(monkeypatch, writer)
    await (table := await Table(is_warehouse).open()).add(2002)
    await table.buffer.flush()
    assert table.writes == writes


async def test_six_megabytes_are_a_write_too(monkeypatch):
    Clock(monkeypatch, writer)
    await (table := await Table().open()).add(1)
    await table.add(6, "é" * 2**20)
    await table.add(1, "é" * (3 * 2**20 - 1) + "x")
    assert table.writes == [1, 3, 3]


@pytest.mark.parametrize(("is_warehouse", "seconds"), [(False, 20), (True, 900)])
async def test_and_so_is_a_wait_that_is_longer_for_a_warehouse(is_warehouse, seconds, monkeypatch):
    clock = Clock(monkeypatch, writer)
    table = await Table(is_warehouse).open()
    for wait in 0, seconds - 1, 1, seconds - 1, 1:
        clock.now += wait
        await table.add()
    assert table.writes == [1, 2, 2]


async def test_replies_are_saved_for_reuse_more_often_than_a_warehouse_is_written(monkeypatch):
    clock, saves = Clock(monkeypatch, writer), []
    table = await Table(is_warehouse=True).open()
    for wait in 0, 19, 1, 19, 1:
        clock.now += wait
        await table.add()
        saves.append(table.saves)
    assert (saves, table.writes) == ([1, 1, 2, 2, 3], [1])


async def test_until_the_table_has_taken_a_row_each_is_tried_by_itself(monkeypatch):
    Clock(monkeypatch, writer)
    table = await Table(refuses=lambda it: it.row.position < 2 and not it.error).open()
    await table.add(1, None, state=State.REJECTED, error="Rejected.")
    await table.add(4)
    await table.buffer.flush()
    await table.buffer.finish()
    assert table.writes == [1, 1, 2, 2]
    assert table.errors == [
        "Rejected.",
        error := "UnexpectedModelBehavior: The table refused the result: *** is too long",
    ]
    assert table.log == [f"Row id=1: Its error is recorded: {error}"]


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("raised", "error"),
    [
        (
            caused(UnexpectedModelBehavior("Gave up"), ModelRetry("No KEY")),
            "UnexpectedModelBehavior: Gave up. The last fault: No ***",
        ),
        (caused(UnexpectedModelBehavior("Gave up"), KeyError()), "UnexpectedModelBehavior: Gave up"),
        (caused(ValueError("Bad"), ModelRetry("No")), "ValueError: Bad"),
        (ExceptionGroup("Both", [ValueError("One"), TypeError("Two")]), "ValueError: One; TypeError: Two"),
        (ValueError("x" * 600), "ValueError: " + "x" * 600),
    ],
    ids=range(5),
)
async def test_a_rows_error_is_written_last_and_says_what_the_model_kept_getting_wrong(raised, error):
    await (table := await Table().open()).add(raised=raised)
    await table.add()
    assert table.errors == []
    await table.buffer.finish()
    assert (table.errors, table.log[0].partition("…")[0]) == (
        [error],
        f"Row id=0: Its error is recorded: {error[:500]}",
    )


async def test_an_error_that_the_table_refuses_fails_the_try():
    await (table := await Table(refuses=lambda it: it.error).open()).add()
    await table.add(raised=ValueError())
    with pytest.raises(UnexpectedModelBehavior, match=r"^The table refused the error of row id=1: \*\*\* is too long$"):
        await table.buffer.finish()


async def test_a_table_that_is_down_is_no_rows_fault():
    with pytest.raises(SourceError, match=r"^Could not write to the output table: division by zero$"):
        await (await Table(refuses=lambda it: 1 / 0).open()).add()


async def test_the_first_outage_is_the_trys_error_with_its_row_and_what_was_paid_for_is_written():
    await (table := await Table().open()).add(2)
    await table.add(raised=(first := ConnectionError("First")))
    await table.add(raised=ConnectionError("Second"))
    with pytest.raises(ConnectionError, match="First"):
        await table.buffer.flush()
    assert (sum(table.writes), table.logger.failure(first).row) == (2, "id=2")
    assert table.log == ["Row id=2 failed, so no more are begun. Those under way will finish."]
