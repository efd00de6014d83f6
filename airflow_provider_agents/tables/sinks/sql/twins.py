"""Keys that look new to a table, which has the same number, time or UUID in another form: 7 as `'007'`, say."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import MAX_PREC, Context, Decimal
from typing import Any
from uuid import UUID

from airflow_provider_agents.databases.cells import in_utc
from airflow_provider_agents.databases.schema import TableColumn
from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.storage.spool import Spool
from airflow_provider_agents.tables.row import Key, Row

_EXACT = Context(prec=MAX_PREC)
_READERS: tuple[Callable[[str], object], ...] = (
    lambda text: Decimal(text).normalize(_EXACT),
    lambda text: in_utc(datetime.fromisoformat(text)),
    UUID,
)


class Twins:
    """The search for them. It reads the table's keys only if a new key could be one.

    :param kept_as_text: The kinds of column that the database does not convert, whatever their names say.
    """

    def __init__(self, table: str, columns: Sequence[TableColumn], kept_as_text: Collection[type] = ()) -> None:
        self._table = table
        self._kinds = [column.kind for column in columns]
        self._kept_as_text = kept_as_text
        self._new: Spool[Key] = Spool()

    def could_be_one(self, row: Row) -> bool:
        """Whether it has such a value for a column of text, or even its text for one that may convert nothing."""
        return any(
            (not isinstance(part, str) if kind is str else kind in (None, bytes, *self._kept_as_text))
            and _value_in(part) is not None
            for part, kind in zip(row.key.values(), self._kinds, strict=True)
        )

    def note_new(self, row: Row) -> None:
        self._new.append(tuple(row.key.values()))

    def refuse(self, stored: Callable[[], Iterable[Key]], rows: Iterable[Row], others: Iterable[Key]) -> None:
        """A stored key that another of the source's rows has is that row's, and no twin."""
        if not (wanted := {hash(_by_value(key)) for key in self._new}):
            return
        alike: defaultdict[Key, list[Key]] = defaultdict(list)
        for old in stored():
            if hash(values := _by_value(old)) in wanted:
                alike[values].append(old)
        pairs = {
            _spelled(old): (key, old)
            for key in self._new
            for old in alike.get(_by_value(key), ())
            if all(map(self._is_same, key, old, self._kinds))
        }
        for spelling in map(_spelled, itertools.chain((row.key.values() for row in rows), others) if pairs else ()):
            if spelling in pairs and spelling != _spelled(pairs[spelling][0]):
                del pairs[spelling]
        for key, old in pairs.values():
            raise AgentConfigError(
                f"the source has the key {_shown(key)}, and the table {self._table} has it as {_shown(old)}, so that "
                "row would get a twin. Give the source's keys in the table's form, or convert the table's."
            )

    def _is_same(self, part: Any, old: Any, kind: type | None) -> bool:
        """Two texts for one value are two keys, as the versions 1.1 and 1.10 are, but in a column of such values."""
        return part == old or kind in self._kept_as_text or not (isinstance(part, str) and isinstance(old, str))


def _value_in(part: Any) -> object:
    for read in _READERS:
        with suppress(ValueError, ArithmeticError):
            return read(str(part))
    return None


def _by_value(key: Key) -> Key:
    return _spelled(part if (value := _value_in(part)) is None else value for part in key)


def _spelled(key: Iterable[Any]) -> Key:
    return tuple(map(str, key))


def _shown(key: Key) -> str:
    return ", ".join(repr(part) if isinstance(part, str) else str(part) for part in key)
