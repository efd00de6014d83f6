"""Keys that look new to a table, which has the same number in another form: 7 as `'007'`, or `'1'` as 1."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import MAX_PREC, Context, Decimal
from typing import Any

from airflow_provider_agents.databases.schema import TableColumn
from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.storage.spool import Spool
from airflow_provider_agents.tables.row import Key, Row

_EXACT = Context(prec=MAX_PREC)


class Twins:
    """The search for them. It reads the table's keys only if a new key could be one."""

    def __init__(self, table: str, columns: Sequence[TableColumn]) -> None:
        self._table = table
        self._kinds = [column.kind for column in columns]
        self._new: Spool[Key] = Spool()

    def could_be_one(self, row: Row) -> bool:
        """Whether it has a number for a column of text, or any number for one that may convert nothing."""
        return any(
            _is_number(part) if kind is str else kind in (None, bytes) and _number_in(part) is not None
            for part, kind in zip(row.key.values(), self._kinds, strict=True)
        )

    def note_new(self, row: Row) -> None:
        self._new.append(tuple(row.key.values()))

    def refuse(self, stored: Callable[[], Iterable[Key]], rows: Iterable[Row], others: Iterable[Key]) -> None:
        """A stored key that another of the source's rows has is that row's, and no twin."""
        if not (wanted := {hash(_as_numbers(key)) for key in self._new}):
            return
        alike: defaultdict[Key, list[Key]] = defaultdict(list)
        for old in stored():
            if hash(numbers := _as_numbers(old)) in wanted:
                alike[numbers].append(old)
        pairs = {
            _spelled(old): (key, old)
            for key in self._new
            for old in alike.get(_as_numbers(key), ())
            if all(_is_number(a) or _is_number(b) or str(a) == str(b) for a, b in zip(key, old, strict=True))
        }
        for spelling in map(_spelled, itertools.chain((row.key.values() for row in rows), others) if pairs else ()):
            if spelling in pairs and spelling != _spelled(pairs[spelling][0]):
                del pairs[spelling]
        for key, old in pairs.values():
            raise AgentConfigError(
                f"the source has the key {_shown(key)}, and the table {self._table} has it as {_shown(old)}, so that "
                "row would get a twin. Give the source's keys in the table's form, or convert the table's."
            )


def _is_number(part: Any) -> bool:
    return isinstance(part, int | float | Decimal)


def _number_in(part: Any) -> Decimal | None:
    with suppress(ArithmeticError):
        return Decimal(str(part)).normalize(_EXACT)
    return None


def _as_numbers(key: Key) -> Key:
    return _spelled(part if (number := _number_in(part)) is None else number for part in key)


def _spelled(key: Iterable[Any]) -> Key:
    return tuple(map(str, key))


def _shown(key: Key) -> str:
    return ", ".join(repr(part) if isinstance(part, str) else str(part) for part in key)
