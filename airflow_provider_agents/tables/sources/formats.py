"""The rows of one CSV, JSON Lines or Parquet file."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, TypeAlias

from airflow_provider_agents.databases.cells import load_json
from airflow_provider_agents.errors import AgentConfigError

Table: TypeAlias = tuple[list[str], Iterator[Sequence[Any]]]
"""A file's columns, and its rows."""

_SEPARATORS = ",;\t|"
_LINES_ABOVE_THE_HEADER = 100
_LONGEST_LINE = 2**24


class BadFile(ValueError):
    """The error of a file that cannot be read. Its message follows the file's name."""


def reader_for(name: str) -> Callable[[IO[bytes], Sequence[str]], Table]:
    """Return a function that takes the open file and the names of the key's columns."""
    readers = {"csv": _csv, "tsv": _csv, "jsonl": _jsonl, "ndjson": _jsonl, "parquet": _parquet}
    if (reader := readers.get(name.rpartition(".")[2].lower())) is None:
        raise AgentConfigError(
            f"{name} is no .csv, .jsonl or .parquet file. Narrow the pattern, or to make a row of each file, write "
            "source=EachFile(...)."
        )
    return reader


def pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise AgentConfigError("Parquet files need airflow-provider-agents[files].") from error
    return pyarrow


def _csv(file: IO[bytes], key: Sequence[str]) -> Table:
    """The header is the first line that names the key. That also tells the separator, so nothing is guessed."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_LINE))
    lines = _lines(file)
    for number, line in enumerate(itertools.islice(lines, _LINES_ABOVE_THE_HEADER), start=1):
        headers = {separator: next(csv.reader([line], delimiter=separator), []) for separator in _SEPARATORS}
        fitting = [separator for separator, header in headers.items() if _has_all(header, key)]
        if fitting:
            separator = max(fitting, key=lambda separator: len(headers[separator]))
            is_spaced = f"{separator} " in line  # Then the space after a separator is no part of a value.
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
            header = [name.strip() for name in headers[separator]]
            return [name for name in header if name], _csv_rows(reader, header, number)
    raise BadFile(
        f"has no header with {', '.join(map(repr, key))} in its first {_LINES_ABOVE_THE_HEADER} lines. Add a header, "
        "or name one of its columns as key."
    )


def _has_all(header: list[str], key: Sequence[str]) -> bool:
    return {name.lower() for name in key} <= {name.strip().lower() for name in header}


def _csv_rows(reader: Any, header: list[str], above: int) -> Iterator[list[str | None]]:
    width = max(index for index, name in enumerate(header) if name) + 1  # A spreadsheet may pad its rows.
    start = above + 1
    try:
        for cells in reader:
            if "".join(cells).strip() and [cell.strip() for cell in cells] != header:
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise BadFile(
                        f"has {len(cells)} values on line {start}, and {width} columns. Put quotes around a value "
                        f"that holds {reader.dialect.delimiter!r} or a line break, and leave no value out."
                    )
                yield [cell or None for name, cell in zip(header, cells, strict=False) if name]
            start = above + reader.line_num + 1
    except csv.Error as error:
        raise BadFile(f"has a quote that is not closed or not doubled, from line {start} on: {error}.") from None


def _jsonl(file: IO[bytes], key: Sequence[str]) -> Table:
    """The columns are the names on any line, so the file is read twice."""
    columns = list(dict.fromkeys(name for record in _records(file) for name in record)) or list(key)
    file.seek(0)
    return columns, ([record.get(name) for name in columns] for record in _records(file))


def _records(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(_lines(file), start=1):
        if not line.strip():
            continue
        try:
            record = load_json(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise BadFile(f"has no JSON on line {number}: {cause}. Write one object on each line.") from None
        if not isinstance(record, dict):
            raise BadFile(f"has JSON that is no object on line {number}. Write one object on each line.")
        yield record


def _lines(file: IO[bytes]) -> Iterator[str]:
    text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")
    try:
        for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), start=1):
            if len(line) == _LONGEST_LINE:
                raise BadFile(f"has over {_LONGEST_LINE:,} characters on line {number}. Split it.")
            try:
                line.encode()
            except UnicodeEncodeError:
                raise BadFile(f"is not UTF-8 on line {number}. Save it as UTF-8.") from None
            yield line
    finally:
        if not file.closed:
            text.detach()  # Or it would close the file.


def _parquet(file: IO[bytes], key: Sequence[str]) -> Table:
    arrow = pyarrow()

    def rows() -> Iterator[Sequence[Any]]:
        try:
            for batch in parquet.iter_batches(batch_size=256, use_threads=False):
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
        except (ValueError, arrow.ArrowException) as error:
            raise BadFile(f"cannot be read: {error}") from None

    try:
        parquet = arrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except arrow.ArrowInvalid as error:
        raise BadFile(f"is not Parquet: {error}") from None
    return parquet.schema_arrow.names, rows()
