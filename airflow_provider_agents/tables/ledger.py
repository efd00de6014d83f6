"""Where each of a table's rows stands, and from that the counts, the progress, and whether the run stands."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal

from pydantic import BaseModel

from airflow_provider_agents.journal.entries import Usage
from airflow_provider_agents.tables.outcome import Outcome, State
from airflow_provider_agents.values.data import Mask

STREAK = 25
"""After this many failures in a row, rows from across the input are tried."""
MAX_ERROR_RATE = 0.5
"""The default. An outage can look like a bad value, as when a tool reads an error page as JSON."""


class TooManyErrors(RuntimeError):
    """The error of a run in which too many rows failed for their errors to be written."""


class Progress(BaseModel, defer_build=True):
    """How many of a table's rows have been written, and how many have an error."""

    rows: int = 0
    done: int = 0
    errors: int = 0
    answered: int = 0
    """Those that are yet to be written."""
    waiting: int = 0
    """For a person or a batch."""
    seconds_left: int | None = None
    reused: int = 0
    inferred: int = 0
    items: int = 0
    """The output rows, where a row has one for each item."""
    saved: Usage = Usage()
    """What the cached replies cost when they were bought."""

    @property
    def with_an_output(self) -> int:
        return self.done + self.answered

    def with_known_cost(self, spent: Usage) -> Usage:
        """A run that reused every row was free, though no model has told it a price."""
        return Usage(cost=Decimal(0)) if 0 < self.rows == self.reused + self.inferred and not spent.requests else spent


class Ledger:
    """The state of each row in this process, by its position. The next process has it from the journal's steps.

    :param before: The number of all rows, and the counts of those that this process will not meet.
    """

    def __init__(self, before: Progress, max_error_rate: float) -> None:
        self.failure: Exception | None = None
        """The first error that fails the try. No row is begun after it."""
        self.replayed = 0
        self._progress = before.model_copy()
        self._max_error_rate = max_error_rate
        self._states = bytearray(before.rows)
        self._counts = Counter({State.PLANNED: before.rows - before.done, State.WRITTEN: before.done})
        self._last_error = ""
        self._streak = 0
        self._patience = STREAK
        self._began = time.monotonic()

    def state(self, position: int) -> State:
        return State(self._states[position])

    def count(self, *states: State) -> int:
        return sum(self._counts[state] for state in states)

    def progress(self) -> Progress:
        errors = self._progress.errors + self.count(State.FAILED, State.FAILED_AGAIN, State.REJECTED)
        done, answered = self._counts[State.WRITTEN], self._counts[State.ANSWERED]
        held_elsewhere = self._progress.waiting and self._counts[State.PLANNED] - self._progress.errors
        waiting = self.count(State.HELD, State.QUEUED) + held_elsewhere
        counts = {"done": done, "errors": errors, "answered": answered, "waiting": waiting}
        return self._progress.model_copy(update=counts | {"seconds_left": self._seconds_left(sum(counts.values()))})

    def _seconds_left(self, ended: int) -> int | None:
        """Go by the rows that this process has paid for."""
        asked = ended - self.replayed - self._progress.reused - self._progress.inferred
        if asked <= 0 or not self._counts[State.ASKED]:
            return None
        return round((time.monotonic() - self._began) / asked * (self._progress.rows - ended))

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """Keep an error as the try's, so that what is under way can end first."""
        try:
            yield
        except Exception as error:
            self.failure = self.failure or error

    def move(self, position: int, state: State) -> None:
        self._counts[self.state(position)] -= 1
        self._counts[state] += 1
        self._states[position] = state

    def note_items(self, count: int) -> None:
        self._progress.items += count

    def move_all(self, positions: Iterable[int], state: State) -> None:
        for position in positions:
            self.move(position, state)

    def note(self, outcome: Outcome, mask: Mask) -> None:
        """Until a row is written an answer ends no streak, as the sink may refuse every one."""
        has_passes = self._counts[State.WRITTEN] > 0
        self.move(outcome.row.position, outcome.state)
        match outcome.state:
            case State.FAILED:
                self._streak += 1
                self._last_error = f"The last was row {mask(outcome.row.label)}: {outcome.error}"
            case State.HELD:
                self._streak = 0
            case State.ANSWERED if has_passes and not (outcome.is_replayed or outcome.is_reused):
                self._streak = 0
            case State.WRITTEN:
                self._streak *= has_passes
                self.replayed += outcome.is_replayed
                self._progress.reused += outcome.is_reused
                self._progress.inferred += outcome.is_inferred
                if outcome.saved:
                    self._progress.saved += outcome.saved

    @property
    def is_over_the_rate(self) -> bool:
        """Whether so many rows have failed that no number of passes could save the run."""
        failed = self._counts[State.FAILED]
        return failed > 0 and failed / (self._progress.rows - self._counts[State.FAILED_AGAIN]) > self._max_error_rate

    @property
    def is_on_a_streak(self) -> bool:
        return self._streak >= self._patience

    def be_more_patient(self) -> None:
        self._streak = 0
        self._patience *= 2

    def require_a_pass(self) -> None:
        failed = self._counts[State.FAILED]
        if failed and not self.count(State.WRITTEN, State.HELD, State.REJECTED):
            raise self._too_many(f"The tried rows all failed, {failed} of {failed}, so the fault may be the task's.")

    def require_rate(self) -> None:
        """Raise if too many rows have failed. No row may be under way, or the count would be short."""
        if self.is_over_the_rate:
            not_tried = self._counts[State.PLANNED]
            stopped = f" The task stopped there, with {not_tried} not tried." if not_tried else ""
            raise self._too_many(
                f"{self._counts[State.FAILED]} of {self._progress.rows - self._counts[State.FAILED_AGAIN]} rows "
                f"failed, which is over max_error_rate={self._max_error_rate:g}.{stopped}"
            )

    def _too_many(self, text: str) -> TooManyErrors:
        count = self._counts[State.FAILED_AGAIN]
        again = f" Another {count} failed that had an error before, and are not counted." if count else ""
        return TooManyErrors(f"{text}{again} No error was written. {self._last_error}")
