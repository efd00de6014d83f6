"""A table's counts, the log of its progress, and when it stops early."""

import asyncio
from decimal import Decimal
from types import SimpleNamespace

import pytest

from airflow_provider_agents.journal.entries import Usage
from airflow_provider_agents.tables import ledger as ledger_module
from airflow_provider_agents.tables import progress
from airflow_provider_agents.tables.ledger import Ledger, Progress, TooManyErrors
from airflow_provider_agents.tables.outcome import Outcome, State
from airflow_provider_agents.tables.progress import ProgressLogger, RowWarnings, recording_progress
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.tables.scheduler import Scheduler
from tests.support.agents import Log
from tests.support.clock import Clock


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch, ledger_module, progress)


def note(ledger, count, state, **facts):
    """Enter the next rows that have no state yet."""
    planned = [at for at in range(ledger.progress().rows) if ledger.state(at) is State.PLANNED]
    for position in planned[:count]:
        ledger.note(Outcome(Row({"id": position}, position), state, **facts), str.upper)
    return ledger


def busy(clock):
    """Of 100 rows, 40 have ended in a minute, and 30 of those were paid for."""
    ledger = Ledger(Progress(rows=100), 0.5)
    note(ledger, 2, State.WRITTEN, is_replayed=True)
    note(ledger, 3, State.WRITTEN, is_reused=True, saved=Usage(requests=1))
    note(ledger, 5, State.WRITTEN, model="cascade:classifier")
    for count, state in enumerate([State.FAILED, State.FAILED_AGAIN, State.REJECTED, State.HELD, State.QUEUED], 1):
        note(ledger, count, state)
    clock.now += 60
    return note(note(ledger, 15, State.ANSWERED), 1, State.ASKED)


def test_the_time_left_goes_by_the_rows_that_were_paid_for(clock):
    counts = {"done": 10, "errors": 6, "answered": 15, "waiting": 9, "reused": 3, "inferred": 5}
    ledger = busy(clock)
    assert ledger.progress() == Progress(rows=100, seconds_left=120, saved=Usage(requests=3), **counts)
    ledger.move(40, State.PLANNED)
    assert ledger.progress().seconds_left is None
    starting = note(Ledger(Progress(rows=3), 1), 1, State.ASKED)
    assert (starting.progress().seconds_left, note(starting, 1, State.WRITTEN).progress().seconds_left) == (None, 0)


def test_a_process_that_meets_only_some_held_rows_keeps_the_counts_of_the_others():
    ledger = Ledger(Progress(rows=20, done=9, errors=3, waiting=8), 0.5)
    note(note(note(ledger, 2, State.WRITTEN), 1, State.REJECTED), 1, State.HELD)
    assert ledger.progress() == Progress(rows=20, done=11, errors=4, waiting=5)


def test_progress_is_logged_every_fifteen_seconds(clock):
    journal = SimpleNamespace(spent=Usage(requests=1, cost=Decimal("1.5")))
    logger = ProgressLogger(log := Log(), busy(clock), journal, "checked")
    for seconds, lines in (15, 0), (15, 1), (15, 1), (0.5, 2):
        clock.now += seconds
        logger.log_if_due()
        assert len(log) == lines
    ProgressLogger(
        log,
        note(Ledger(Progress(rows=1), 1), 1, State.WRITTEN, is_reused=True),
        SimpleNamespace(spent=Usage()),
        "written",
    ).log()
    assert log[::2] == [
        "10 of 100 rows checked, 2 replayed, 6 with errors. Cost so far: $1.50. Answered and yet to be checked: 15. "
        "Time left: about 0:03:00.",
        "1 of 1 rows written, 0 replayed, 0 with errors. Cost so far: $0.0000.",
    ]


def test_progress_is_recorded_by_itself_only_when_counts_move_and_no_step_says_so(clock):
    journal, recorded = SimpleNamespace(recorded_progress=Progress(), now=Progress()), []
    journal.progress = lambda: journal.now

    async def record():
        journal.recorded_progress = journal.now
        recorded.append(journal.now.done)

    async def work():
        async with recording_progress(journal):
            await asyncio.sleep(0.1)
            for done, seconds_left, has_a_step in (1, 9, False), (1, 8, False), (2, 7, True), (3, 6, False):
                journal.now = Progress(done=done, seconds_left=seconds_left)
                if has_a_step:
                    journal.recorded_progress = Progress(done=1)
                await asyncio.sleep(1.5)
            journal.now = Progress(done=4)

    journal.record_progress = record
    assert (clock.run(work()), recorded) == (6.1, [1, 3])


def test_each_kind_of_warning_is_passed_on_for_a_hundred_rows():
    warnings = RowWarnings(log := Log())
    for number in range(102):
        warnings.of_row(f"id={number}").warning("It has %d%%.", number)
    warnings.of_row("id=0").warning("Another.")
    assert log[99:] == ["Row id=99: It has 99%.", "Row id=0: Another."]


@pytest.mark.parametrize(
    ("written_before", "state", "facts", "ends_it"),
    [
        (0, State.HELD, {}, True),
        (0, State.WRITTEN, {}, True),
        (0, State.ANSWERED, {}, False),
        (1, State.ANSWERED, {}, True),
        (1, State.ANSWERED, {"is_reused": True}, False),
        (1, State.ANSWERED, {"is_replayed": True}, False),
        (1, State.WRITTEN, {}, False),
        (1, State.FAILED_AGAIN, {}, False),
    ],
)
def test_only_a_new_answer_that_the_table_is_likely_to_take_ends_a_streak_of_failures(
    written_before, state, facts, ends_it
):
    ledger = note(note(Ledger(Progress(rows=99), 1), written_before, State.WRITTEN), 20, State.FAILED)
    note(ledger, 1, state, **facts)
    note(ledger, 24 if ends_it else 4, State.FAILED)
    assert (ledger.is_on_a_streak, note(ledger, 1, State.FAILED).is_on_a_streak) == (False, True)


def test_too_many_errors_are_told_with_their_counts_and_the_last():
    ledger = note(note(Ledger(Progress(rows=12), 0.25), 4, State.FAILED_AGAIN), 2, State.FAILED, error="No.")
    ledger.require_rate()
    ending = " Another 4 failed that had an error before, and are not counted. No error was written. The last was row "
    with pytest.raises(TooManyErrors) as raised:
        ledger.require_a_pass()
    assert str(raised.value) == f"The tried rows all failed, 2 of 2, so the fault may be the task's.{ending}ID=5: No."
    with pytest.raises(TooManyErrors) as raised:
        note(ledger, 1, State.FAILED, error="Nor.").require_rate()
    rate = "3 of 8 rows failed, which is over max_error_rate=0.25. The task stopped there, with 5 not tried."
    assert str(raised.value) == f"{rate}{ending}ID=6: Nor."


@pytest.mark.parametrize("state", [State.WRITTEN, State.HELD, State.REJECTED])
def test_one_row_with_an_answer_is_a_pass(state):
    ledger = note(note(Ledger(Progress(rows=2), 0), 1, State.FAILED, error="No."), 1, state)
    ledger.require_a_pass()
    with pytest.raises(TooManyErrors, match=r"max_error_rate=0\. No error was written"):
        ledger.require_rate()


class Rows:
    """An executor whose rows each take a second."""

    def __init__(self, clock, count, fails, rate=1, concurrency=1, watches_streaks=True, enough=None):
        self.ledger, self.fails, self.order = Ledger(Progress(rows=count), rate), fails, []
        has_enough = lambda: len(self.order) == enough  # noqa: E731
        scheduler = Scheduler(
            self.ledger, lambda at: Row({}, at), self, self.flush, concurrency, watches_streaks, has_enough
        )
        self.run = lambda: clock.run(scheduler.run(range(count)))

    async def add(self, row):
        self.order.append(row.position)
        await asyncio.sleep(1)
        for state in [State.FAILED] if self.fails(row.position) else [State.ANSWERED, State.WRITTEN]:
            self.ledger.note(Outcome(row, state), str)

    async def flush(self):
        pass


@pytest.mark.parametrize(("concurrency", "seconds"), [(1, 42), (3, 14), (4, 7), (5, 6)])
def test_from_four_requests_at_once_half_as_many_more_rows_are_under_way(clock, concurrency, seconds):
    assert Rows(clock, 42, lambda at: False, concurrency=concurrency).run() == seconds


def test_after_25_failures_rows_from_all_over_are_tried_and_the_next_streak_must_be_twice_as_long(clock):
    (rows := Rows(clock, 275, lambda at: at < 100)).run()
    assert rows.order[:50] == [*range(25), *range(34, 275, 10)]
    assert (rows.order[50:100], sorted(rows.order)) == ([at for at in range(25, 80) if at % 10 != 4], list(range(275)))
    assert rows.order[100] > 80


@pytest.mark.parametrize(
    ("options", "tried"), [({}, 50), ({"watches_streaks": False, "rate": 0.4}, 111), ({"rate": 0.02}, 6)]
)
def test_a_task_whose_rows_all_fail_stops_early(clock, options, tried):
    rows = Rows(clock, 275, lambda at: True, **options)
    with pytest.raises(TooManyErrors):
        rows.run()
    assert len(rows.order) == tried


def test_no_row_is_begun_once_a_round_of_batches_has_enough(clock):
    (rows := Rows(clock, 9, lambda at: False, enough=4)).run()
    assert rows.order == [0, 1, 2, 3]
