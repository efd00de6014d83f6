"""A value on its way into a column, and whether the column kept it."""

from __future__ import annotations

import json
import re
import struct
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from airflow_provider_agents.databases.schema import Naive, TableColumn
from airflow_provider_agents.values.vectors import Vector

_MOST_DIGITS_OF_AN_EXPONENT = 3


@dataclass(frozen=True, slots=True)
class Cell:
    """A value that is not NULL, for one column."""

    value: Any
    text: Any
    """What the database is to cast to the column's type. Bytes stay bytes."""
    is_text: bool = False
    """Whether its spelling counts, so that 02134 is not 2134."""


def cell_of(value: Any, column: TableColumn, *, is_json: bool, is_text: bool = False) -> Cell | None:
    """Spell a value for a column, or raise `ValueError`.

    :param is_json: Whether the value's type is any JSON data, so that even a string or a number is written as JSON.
    :param is_text: Whether its type is text. A decimal or a date comes as a string too.
    """
    if value is None:
        return None
    if isinstance(value, Vector):
        return Cell(value, value.as_json())
    if is_json or column.kind is dict or isinstance(value, dict | list):
        return Cell(value, json.dumps(value, ensure_ascii=False, allow_nan=False, default=str))
    if isinstance(value, bytes | bytearray | memoryview):
        return Cell(bytes(value), bytes(value))
    if column.kind in (datetime, Naive):
        moment = value if isinstance(value, datetime) else datetime.fromisoformat(str(value))
        return Cell(value, str(in_utc(moment).replace(tzinfo=UTC if column.kind is datetime else None)))
    if isinstance(value, bool):
        return Cell(value, str(value).lower() if column.kind is bool else str(value if column.kind is str else +value))
    if column.kind in (int, Decimal) and isinstance(value, float | Decimal | str):
        with suppress(ArithmeticError, ValueError):
            if abs((number := Decimal(str(value))).adjusted()) < 100:
                number = Decimal(int(number)) if column.kind is int and number == int(number) else number
                return Cell(value, f"{number:f}")  # Not every database reads an exponent there, or 1.0 as a whole.
    return Cell(value, str(value), is_text)


def is_kept(cell: Cell | None, stored: Any, column: TableColumn) -> bool:
    """Whether what the database gave back is the value that it was given."""
    if cell is None or stored is None:
        return cell is stored
    try:
        return _equals(cell, stored, column)
    except (ValueError, ArithmeticError, TypeError):
        return False


def as_hex(text: str | bytes) -> str:
    return (text.encode() if isinstance(text, str) else text).hex()


def load_json(text: str | bytes) -> Any:
    """Read JSON. A number with more digits than a float holds is a `Decimal`.

    :raises OverflowError: For an exponent that would make a huge text of a short one.
    """

    def number(digits: str) -> float | Decimal:
        exponent = digits.lower().partition("e")[2].lstrip("+-0")
        if len(exponent) > _MOST_DIGITS_OF_AN_EXPONENT:
            raise OverflowError(f"{digits:.30} has an exponent of over {_MOST_DIGITS_OF_AN_EXPONENT} digits")
        return float(digits) if Decimal(repr(float(digits))) == Decimal(digits) else Decimal(digits)

    return json.loads(text, parse_float=number)


def _equals(cell: Cell, stored: Any, column: TableColumn) -> bool:
    if isinstance(stored, str) and stored == cell.text:
        return True
    if isinstance(cell.value, Vector):  # A column of vectors rounds their numbers, as it is meant to.
        is_whole = isinstance(stored, str) and stored.rstrip().endswith("]") and stored.count("[") == 1
        return len(cell.value) == (stored.count(",") + 1 if is_whole else len(stored))
    if column.kind is dict:
        return bool((json.loads(stored) if isinstance(stored, str | bytes) else stored) == json.loads(cell.text))
    if isinstance(cell.text, bytes) or isinstance(stored, bytes | bytearray | memoryview):
        return bytes(stored) == (cell.text if isinstance(cell.text, bytes) else cell.text.encode())
    if isinstance(stored, bool) or (isinstance(cell.value, int) and isinstance(stored, int | float | Decimal)):
        return bool(stored == cell.value)
    if isinstance(stored, int | float | Decimal):
        return str(stored) == cell.text if cell.is_text else _is_same_number(Decimal(cell.text), stored, column)
    if isinstance(stored, datetime) or column.kind in (datetime, Naive):
        moments = (datetime.fromisoformat(str(moment)) for moment in (cell.value, stored))
        return len(set(map(in_utc, moments))) == 1
    if isinstance(stored, date):
        return stored == date.fromisoformat(cell.text)
    if isinstance(stored, UUID) or isinstance(cell.value, UUID):
        return UUID(str(stored)) == UUID(cell.text)
    is_padded = re.match(r"(n?char|character|bpchar) ?\(", column.type, re.I)
    return bool(str(stored).rstrip(" ") == cell.text.rstrip(" ") if is_padded else str(stored) == cell.text)


def _is_same_number(given: Decimal, stored: int | float | Decimal, column: TableColumn) -> bool:
    kept = Decimal(str(stored))
    if given.is_nan() or kept.is_nan():
        return given.is_nan() and kept.is_nan()
    if kept == given or column.kind is not float:
        return kept == given
    # Some drivers show the 0.1 of a four-byte column as 0.10000000149.
    return struct.unpack("f", struct.pack("f", stored))[0] == stored and Decimal(f"{stored:.6g}") == given


def in_utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
