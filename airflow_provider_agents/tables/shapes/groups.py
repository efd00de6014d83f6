"""A source's rows, gathered by `group_by`."""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from airflow_provider_agents.storage.spool import Spool
from airflow_provider_agents.tables.row import Row


class Group(dict[str, Any]):
    """The values of a group's first member, which stand for the group's, and the way to all its members."""

    def __init__(self, spool: Spool[Any], indexes: Iterable[int]) -> None:
        self._spool = spool
        keys = {index: list(spool[index][0].values()) for index in indexes}
        self._indexes = array("Q", sorted(keys, key=lambda index: list(map(_in_order, keys[index]))))
        super().__init__(spool[self._indexes[0]][2])

    def members(self) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Yield them in the order of their keys."""
        for key, checksums, values in map(self._spool.__getitem__, self._indexes):
            yield Row(key, checksums=checksums), values

    def checksums(self) -> list[int]:
        """Return one for each column, of its values in all the members."""
        totals = [0] * len(self)
        for member, _ in self.members():
            totals = [zlib.crc32(it.to_bytes(4), total) for it, total in zip(member.checksums, totals, strict=True)]
        return totals


def groups_of(members: Iterable[tuple[Row, dict[str, Any]]], columns: Mapping[str, str]) -> Iterator[Group]:
    """Yield the groups in the order in which they first appear."""
    spool: Spool[Any] = Spool()
    indexes: dict[tuple[str, ...], array[int]] = {}
    for member, values in members:
        cells = [values[column] for column in columns.values()]
        name = _name(cells)
        if name not in indexes and any(map(_is_whole_float, cells)):  # 1.0 joins 1, and takes its text '1.0' along.
            indexes[name] = indexes.setdefault(
                _name(int(it) if _is_whole_float(it) else it for it in cells), array("Q")
            )
        values = {column: bytes(it) if isinstance(it, memoryview) else it for column, it in values.items()}
        indexes.setdefault(name, array("Q")).append(spool.append((member.key, member.checksums, values)))
    return (Group(spool, its) for its in {its[0]: its for its in indexes.values()}.values())


def _name(cells: Iterable[Any]) -> tuple[str, ...]:
    return tuple(repr(None) if it is None else f"={_spelled(it)}" for it in cells)


def _is_whole_float(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


def _spelled(value: Any) -> str:
    """SQL takes 1.50 and 1.5 for one."""
    if isinstance(value, Decimal) and value.is_finite():
        return f"{value:f}".rstrip("0").rstrip(".") if "." in f"{value:f}" else f"{value:f}"
    return str(bytes(value) if isinstance(value, memoryview) else value)


def _in_order(value: Any) -> tuple[str, Any]:
    """A file's numbers are text, and 10 is still to come after 9."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 100:
        return "", int(value)
    if isinstance(value, int | float | Decimal):
        return "", value
    return type(value).__name__ + str(getattr(value, "tzinfo", None) is None), value
