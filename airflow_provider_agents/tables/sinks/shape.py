"""The columns that an output table must have."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from typing import Any, NoReturn
from uuid import UUID

from airflow_provider_agents.databases.cells import Cell, cell_of
from airflow_provider_agents.databases.schema import Naive, TableColumn
from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.tables.row import OutputRow, Row
from airflow_provider_agents.values.columns import ERROR, ITEM, MODEL, PROVENANCE, Column, Layout
from airflow_provider_agents.values.vectors import Vector

# For each kind of value: what an error calls it, and the kinds of column that may hold it.
_KINDS: dict[type, tuple[str, tuple[type, ...]]] = {
    int: ("a whole number", (int, float, Decimal)),
    float: ("a fraction", (float, Decimal)),
    Decimal: ("a decimal", (float, Decimal)),
    bool: ("true or false", (bool, int)),
    str: ("text", (str, UUID)),
    date: ("a date", (date, str)),
    datetime: ("a time", (datetime, Naive, str)),
    Naive: ("a time", (datetime, Naive, str)),
    UUID: ("a UUID", (UUID, str)),
    bytes: ("bytes", (bytes,)),
    dict: ("JSON", (dict, str)),
    Vector: ("a vector", (Vector, dict, list, str)),
}
_ERROR_BYTES = 2000
_NO_ORIGIN = dict.fromkeys(PROVENANCE)


class UnknownDimensions(Exception):
    """A signal that the table cannot be made until the length of its vectors is known."""


class Shape:
    """The keys, perhaps `item`, the output's columns and perhaps those of provenance and `row_error`, in that order.

    :param origin: The columns of provenance that it needs.
    """

    def __init__(
        self, key_types: Mapping[str, type], layout: Layout, record_errors: bool, *, origin: Collection[str] = ()
    ) -> None:
        self.layout = layout
        self.key_types = key_types
        self._error_bytes = _ERROR_BYTES
        self.dimensions: int | None = None
        """Of the vectors, once one has been seen. It is 0 if there will be none."""
        self.keys = list(key_types)
        self.record_errors = record_errors
        self.columns = {name: Column(kind if kind in _KINDS else str) for name, kind in key_types.items()}
        self.columns |= {ITEM: Column(int)} if layout.has_items else {}
        self.primary_key = list(self.columns)
        self.columns |= {name: replace(c, nullable=c.nullable or record_errors) for name, c in layout.columns.items()}
        self.columns |= {name: Column(kind, True) for name, kind in PROVENANCE.items() if name in origin}
        self.columns |= {ERROR: Column(str, True)} if record_errors else {}
        written = dict.fromkeys((*PROVENANCE, ERROR), Column(str)) | self.columns
        self._json = {name for name, it in written.items() if it.kind is dict}
        self._text = {name for name, it in written.items() if it.kind is str and it.declared in (None, str)}

    @property
    def kinds(self) -> dict[str, type]:
        return {name: column.kind for name, column in self.columns.items()}

    def cell(self, name: str, value: Any, column: TableColumn) -> Cell | None:
        """Spell a value of a record for the table's column, or raise `ValueError`."""
        may_be_a_number = name in self.key_types and column.kind in (int, float, Decimal)  # A CSV has only text.
        return cell_of(value, column, is_json=name in self._json, is_text=name in self._text and not may_be_a_number)

    def records(self, it: OutputRow) -> list[dict[str, Any]]:
        """Return what stands in the destination for a row, by column. An error is one record, with no output."""
        layout = self.layout
        outputs = [dict.fromkeys(layout.columns)]
        if it.error is None:
            outputs = list(map(layout.values, it.output if layout.has_items else [it.output]))
        return [
            {**_NO_ORIGIN, MODEL: it.model, **it.origin, ITEM: number, **it.row.key, **values, ERROR: it.error}
            for number, values in enumerate(outputs)
        ]

    def table_records(self, it: OutputRow) -> list[dict[str, Any]]:
        """Return the same for a table, or raise `ValueError`."""
        records = self.records(it)
        for record in records:
            self.layout.require_own_kinds(record)
            record[ERROR] = it.error and self._clipped(it.error)
        return records

    def _clipped(self, error: str) -> str:
        return error.replace("\0", "").encode(errors="replace")[: self._error_bytes].decode(errors="ignore")

    def match(self, table: str, existing: Sequence[TableColumn]) -> dict[str, TableColumn]:
        """Return the table's column for each name, or refuse the table.

        A `row_model` or `row_error` in it is used. So are the other columns of provenance if it has them all, since
        they would otherwise tell of a row's earlier result.
        """
        spelled = {column.name.lower(): column for column in existing} | {column.name: column for column in existing}
        origin = PROVENANCE if PROVENANCE.keys() <= spelled.keys() else [MODEL]
        names = *self.columns, *(name for name in origin if name not in map(str.lower, self.columns)), ERROR
        found = {name: it for name in names if (it := spelled.get(name) or spelled.get(name.lower()))}
        if MODEL not in self.columns and MODEL in found and found[MODEL].kind is not str:
            del found[MODEL]
        problems = []
        for name, wanted in self.columns.items():
            what, holders = _KINDS[wanted.kind]
            holders += _KINDS[wanted.declared][1] if wanted.declared else ()
            if (column := found.get(name)) is None:
                problems += [] if wanted.is_computed else [f"it has no column {name}"]
            elif column.kind not in (None, *holders) and not self._is_lax_key(name, column):
                problems.append(f"{name} is {column.shown_type}, which cannot hold {what}")
            elif wanted.nullable and not column.nullable:
                problems.append(f"{name} must allow NULL")
        if problems:
            refuse(table, "; ".join(problems))
        if ERROR in found and (size := re.search(r"\((\d+)\)", found[ERROR].type)):
            self._error_bytes = min(int(size[1]), _ERROR_BYTES)
        return found

    def _is_lax_key(self, name: str, column: TableColumn) -> bool:
        """Any key can be kept as text. One that was read as text may be anything but JSON, which would quote it.

        A float may be a whole number. Each key is tried in its column later.
        """
        own = self.columns[name].kind
        may_fit = (own in (str, Decimal) and column.kind is not dict) or (own is float and column.kind is int)
        return name in self.keys and (column.kind is str or may_fit)


def unfilled_column(existing: Sequence[TableColumn], written: Mapping[str, TableColumn]) -> TableColumn | None:
    """Return a required column that the task does not write. It stands in the way only of a row that is inserted."""
    return next((c for c in existing if not (c.nullable or c.has_default or c in written.values())), None)


def refuse_rounded_key(table: str, row: Row, columns: Mapping[str, TableColumn]) -> None:
    """From 2**53 on, one float stands for several whole numbers, so there is no telling which row is meant."""
    for name, value in row.key.items():
        if isinstance(value, float) and abs(value) >= 2**53 and columns[name].kind is not float:
            raise AgentConfigError(
                f"the key {value!r} is a float, which has lost any digits past its 15th, and the table {table} keeps "
                f"every digit in {columns[name].name}. Have the source give its keys as whole numbers or as text."
            )


def refuse_new_row(table: str, row: Row, unfilled: TableColumn) -> NoReturn:
    refuse(table, f"it has no row {row.label}, and nothing would fill its column {unfilled.name} in a new one")


def refuse_repeated_key(table: str, row: Row) -> NoReturn:
    raise AgentConfigError(
        f"the table {table} has several rows with the key {row.label}, and one result would overwrite them all. Add "
        "the columns that tell them apart to key and to the source, or name another table."
    )


def refuse(table: str, problem: str) -> NoReturn:
    raise AgentConfigError(f"the table {table} does not fit: {problem}. Alter it, or name another.")
