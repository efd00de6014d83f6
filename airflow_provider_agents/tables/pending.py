"""The rows that have not been begun."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.tables.spool import Spool


class Pending:
    """Some of a spool's rows, by position, to be taken in order or from across them."""

    def __init__(self, spool: Spool, positions: Sequence[int]) -> None:
        self._spool = spool
        self._positions = positions
        self._next = 0
        self._taken: set[int] = set()
        """Those after the next that were begun out of turn."""

    def __len__(self) -> int:
        return len(self._positions) - self._next - len(self._taken)

    def next(self) -> Row:
        index = next(index for index in itertools.count(self._next) if index not in self._taken)
        self._taken.difference_update(range(self._next, index))
        self._next = index + 1
        return self._spool[self._positions[index]]

    def across(self, count: int) -> list[Row]:
        """Take about this many, evenly spaced and with the last among them."""
        left = len(self._positions) - self._next
        indices = {len(self._positions) - 1 - step * left // count for step in range(count)} - self._taken
        self._taken |= indices
        return [self._spool[self._positions[index]] for index in sorted(indices)]
