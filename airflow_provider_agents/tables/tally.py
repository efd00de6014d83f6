"""How a table's rows have ended so far, and whether the run stands."""

from __future__ import annotations

import itertools
from collections import deque

from airflow_provider_agents.tables.blame import Blame

STREAK = 25
"""After this many failures in a row, rows from across the input are tried."""
_SUSPICIOUS_REJECTIONS = 3


class TooManyErrors(RuntimeError):
    """The error of a run in which too many rows failed for their errors to be written."""


class Tally:
    """The counts of a table's rows. A row that fails as it did in an earlier run is in none of them.

    :param rows: How many there are.
    """

    def __init__(self, rows: int, max_error_rate: float | None, *, passed: int = 0) -> None:
        self.passed = passed
        self.failed = 0
        self._rows = rows
        self._max_error_rate = max_error_rate
        self._last_error = ""
        self._has_doubtful = False
        self._streak = 0
        self._patience = STREAK
        self._clock = itertools.count(1)
        self._answered_since = 0
        """When the latest row began that a model went on to answer."""
        self._rejections: deque[int] = deque(maxlen=_SUSPICIOUS_REJECTIONS)

    def now(self) -> int:
        """Return a moment, which is of use only to put events in order."""
        return next(self._clock)

    def note_pass(self) -> None:
        """The sink has taken a row's output."""
        if not self.passed:
            self._streak = 0
        self.passed += 1

    def note_answer(self, asked_at: int) -> None:
        """A model has answered. Until a row has passed that ends no streak, as the sink may refuse every answer."""
        if self.passed:
            self._streak = 0
        self._answered_since = max(self._answered_since, asked_at)

    def note_doubtful(self) -> None:
        """A row has an output, which waits for a person."""
        self._has_doubtful = True
        self._streak = 0

    def note_doubt(self) -> None:
        self._streak += 1

    def note_failure(self, blame: Blame, label: str, error: str) -> None:
        self.failed += 1
        self._streak += 1
        self._last_error = f"The last was row {label}: {error}"
        if blame is Blame.REJECTED:
            self._rejections.append(self.now())
        self._require_rate(among=self._rows)  # No number of passes could save the run now.

    def has_answered_since(self, moment: int) -> bool:
        return self._answered_since > moment

    @property
    def ends_in_rejections(self) -> bool:
        """Whether the model has refused several rows and answered none since, as if an account had run dry."""
        return len(self._rejections) == _SUSPICIOUS_REJECTIONS and not self.has_answered_since(self._rejections[0])

    @property
    def is_on_a_streak(self) -> bool:
        return self._streak >= self._patience

    def be_more_patient(self) -> None:
        self._streak = 0
        self._patience *= 2

    def require_a_pass(self) -> None:
        if self.failed and not (self.passed or self._has_doubtful):
            raise TooManyErrors(
                f"The {self.failed} rows all failed that were tried, from across the input, so the fault is not in "
                f"one row. No error was written. {self._last_error}"
            )

    def require_run_stands(self) -> None:
        self.require_a_pass()
        self._require_rate(among=self.passed + self.failed)

    def _require_rate(self, *, among: int) -> None:
        if self._max_error_rate is not None and self.failed and self.failed / among > self._max_error_rate:
            raise TooManyErrors(
                f"{self.failed} of {among} rows failed, which is over max_error_rate={self._max_error_rate:g}. No "
                f"error was written. {self._last_error}"
            )
