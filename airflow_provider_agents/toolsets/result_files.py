"""The whole result of a query as a CSV or Parquet file, in memory that does not grow with its rows."""

from __future__ import annotations

import csv
import io
import itertools
import json
import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import IO, Any, TypeAlias
from uuid import UUID

Batches: TypeAlias = Iterator[list[list[Any]]]

_NULL = type(None)
_PLAIN_TEXT = {_NULL, str, int, float, bool, Decimal, date, datetime, time, UUID}
_ARROW_KINDS = ({int, float}, {int, Decimal}, {str}, {bool}, {bytes}, {date}, {datetime}, {timedelta})
_ROW_GROUP_BYTES = 2**23


class CannotSave(Exception):
    """The reason, for the model, why a result cannot be saved."""


def writer_for(path: str) -> Callable[[Sequence[str], Batches, IO[bytes], int], None]:
    """Return a function that takes the columns, the rows, an open file and the most bytes that it may have."""
    if (writer := {"csv": _csv, "parquet": _parquet}.get(path.rpartition(".")[2].lower())) is None:
        raise CannotSave("save_as must end in .csv or .parquet.")
    return writer


def _csv(columns: Sequence[str], batches: Batches, file: IO[bytes], most_bytes: int) -> None:
    for batch in itertools.chain([[list(columns)]], batches):
        if not set(map(type, itertools.chain.from_iterable(batch))) <= _PLAIN_TEXT:
            batch = [[_text(cell) for cell in row] for row in batch]
        csv.writer(text := io.StringIO()).writerows(batch)
        file.write(text.getvalue().encode())
        _require_room(file, most_bytes)


def _parquet(columns: Sequence[str], batches: Batches, file: IO[bytes], most_bytes: int) -> None:
    """Drivers do not agree on how to name a column's type, so the values decide, and all are seen before writing."""
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise CannotSave("Parquet is not installed on the worker. Save as .csv.") from error
    kinds, count = [pyarrow.null()] * len(columns), 0
    with tempfile.TemporaryFile() as spool:
        for batch in batches:
            arrays = [_array(pyarrow, values) for values in zip(*batch, strict=True)]
            kinds = [_wider(pyarrow, kind, array.type) for kind, array in zip(kinds, arrays, strict=True)]
            pickle.dump(arrays, spool)
            count += 1
            _require_room(spool, most_bytes)
        kinds = [pyarrow.string() if kind == pyarrow.null() else kind for kind in kinds]
        schema = pyarrow.schema(zip(columns, kinds, strict=True))
        spool.seek(0)
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            group, start = [], 0
            for number in range(1, count + 1):
                arrays = [_cast(array, field) for array, field in zip(pickle.load(spool), schema, strict=True)]
                group.append(pyarrow.record_batch(arrays, schema=schema))
                if number == count or spool.tell() - start > _ROW_GROUP_BYTES:
                    writer.write_table(pyarrow.Table.from_batches(group))
                    group, start = [], spool.tell()


def _array(arrow: Any, values: Sequence[Any]) -> Any:
    """Return a column of one batch in its own type, or as text if no type of Arrow's holds it exactly."""
    kinds = set(map(type, values)) - {_NULL}
    if kinds and kinds <= {memoryview, bytearray}:
        return arrow.array([None if value is None else bytes(value) for value in values])
    if any(kinds <= known for known in _ARROW_KINDS):
        try:
            array = arrow.array(values)
        except (ValueError, TypeError, OverflowError):
            pass
        else:
            return array.cast(arrow.timestamp("us", "UTC")) if getattr(array.type, "tz", None) else array
    return arrow.array([_text(value) for value in values], arrow.string())


def _wider(arrow: Any, one: Any, other: Any) -> Any:
    if one == other:
        return one
    try:
        schemas = [arrow.schema([("value", kind)]) for kind in (one, other)]
        return arrow.unify_schemas(schemas, promote_options="permissive").types[0]
    except (ValueError, TypeError):
        return arrow.string()


def _cast(array: Any, field: Any) -> Any:
    try:
        return array.cast(field.type)
    except (ValueError, NotImplementedError) as error:
        raise CannotSave(f"No one type holds all of {field.name!r} ({error}). Cast it, or save as .csv.") from error


def _text(value: Any) -> str | None:
    if isinstance(value, bytes | bytearray | memoryview):
        return f"0x{value.hex()}"
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    return None if value is None else str(value)


def _require_room(file: IO[bytes], most_bytes: int) -> None:
    if file.tell() > most_bytes:
        raise CannotSave(f"The result is over {most_bytes} bytes, so nothing was saved. Select fewer rows or columns.")
