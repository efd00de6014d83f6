"""A source's rows as keys and prompts, in a temporary file."""

from __future__ import annotations

import hashlib
import os
import pickle
from array import array
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import IO, Any

from airflow_provider_agents.databases.schema import Naive
from airflow_provider_agents.errors import AgentConfigError, describe_error
from airflow_provider_agents.journal.values import Mask
from airflow_provider_agents.runtime.attachments import reference
from airflow_provider_agents.runtime.inputs import read_prompt
from airflow_provider_agents.tables.prompts import RowPrompt, column_named
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.tables.sources import Rows


class _Values(dict[str, Any]):
    """A row as a `row_prompt` function gets it. Some databases return every name in capitals."""

    def __missing__(self, name: str) -> Any:
        if (column := self._spelled(name)) is None:
            raise KeyError(name)
        return self[column]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._spelled(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name if super().__contains__(name) else self._spelled(name) or name, default)

    def _spelled(self, name: object) -> str | None:
        return next((column for column in self if column.lower() == str(name).lower()), None)


class RowFile:
    """A list of rows that is kept in a file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets = array("Q")

    @property
    def count(self) -> int:
        return len(self._offsets)

    def append(self, row: Row) -> None:
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        pickle.dump(row, self._file)

    def __getitem__(self, index: int) -> Row:
        self._file.seek(self._offsets[index])
        row: Row = pickle.load(self._file)
        return row

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(self.count))


class Spool(RowFile):
    """All the rows of a table task.

    Reading them all first frees the source, gives their number, and finds a bad key before any model is paid.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.key_types: dict[str, type] = {}
        self.digest = ""
        """A hash of the keys and prompts, in any order."""

    def fill(self, rows: Rows, key: Sequence[str], prompt: RowPrompt, mask: Mask, *, errors_as: Mask | None) -> None:
        """Read every row.

        :param errors_as: Makes the text of a row's error from why its prompt failed. Without it that is raised.
        """
        if twice := [name for name in rows.columns if rows.columns.count(name) > 1]:
            raise AgentConfigError(f"{rows.origin} has two columns named {twice[0]!r}. Rename one, as with AS in SQL.")
        key_columns = {name: column_named(name, rows, "key") for name in key}
        self.key_types = {name: rows.types.get(column, str) for name, column in key_columns.items()}
        seen: set[bytes] = set()
        total = 0
        for number, cells in enumerate(rows.values, start=1):
            if len(cells) != len(rows.columns):
                raise AgentConfigError(
                    f"row {number} of {rows.origin} has {len(cells)} values for {len(rows.columns)} columns. Mend it."
                )
            values = _Values(zip(rows.columns, cells, strict=True))
            row = Row({name: values[column] for name, column in key_columns.items()}, position=number - 1)
            key_hash = _hash(map(str, row.key.values()))
            if None in row.key.values() or key_hash in seen:
                raise AgentConfigError(
                    f"the key {row.label} is NULL or repeated, in row {number}. Each row needs one of its own."
                )
            self._learn_key_types(row, is_first=not seen)
            seen.add(key_hash)
            try:
                row.prompt = read_prompt(prompt(values), mask)
                if rows.file_of:
                    parts = [row.prompt] if isinstance(row.prompt, str) else row.prompt
                    row.prompt = [*parts, reference(rows.file_of(values))]
            except Exception as error:
                if errors_as is None and isinstance(error, AgentConfigError):
                    raise AgentConfigError(f"in row {row.label}, {error}") from error
                if errors_as is None:
                    error.add_note(f"This was the prompt of row {row.label}.")
                    raise
                row.error = read_prompt(describe_error(error), errors_as)
            self.append(row)
            total ^= int.from_bytes(_hash([row.label, repr(row.prompt)]))
        self.digest = f"{total:x}"

    def without_prompts(self) -> Iterator[Row]:
        return (Row(row.key, position=row.position) for row in self)

    def _learn_key_types(self, row: Row, *, is_first: bool) -> None:
        """Go by the values. A column of SQLite's can hold several types, and is then kept as text."""
        for name, value in row.key.items():
            if getattr(value, "nanosecond", 0):
                raise AgentConfigError(f"the key {row.label} has nanoseconds, which would be lost. Use another key.")
            kind = (datetime if value.tzinfo else Naive) if isinstance(value, datetime) else type(value)
            self.key_types[name] = kind if is_first or kind is self.key_types[name] else str


def _hash(texts: Iterable[str]) -> bytes:
    return hashlib.blake2b(repr(list(texts)).encode(), digest_size=12).digest()
