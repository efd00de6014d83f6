"""The query's rows as prompts, spooled to disk.

Reading them all first frees the database, gives their number, and finds a bad key before any model is paid.
"""

from __future__ import annotations

import hashlib
import pickle
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from typing import IO, Any
from uuid import UUID

from airflow_provider_agents.errors import AgentConfigError, described
from airflow_provider_agents.hooks.database import Database
from airflow_provider_agents.tables.columns import Naive
from airflow_provider_agents.tables.run import Row

_PLACEHOLDER = re.compile(r"\{\{.*?\}\}|\{([^{}:]+)(?::([^{}]*))?\}", re.DOTALL)  # The first form is Jinja's.
_POSTGRES_TYPES = {20: int, 21: int, 23: int, 1082: date, 1114: Naive, 1184: datetime, 1700: Decimal, 2950: UUID}


@dataclass
class Source:
    spool: IO[bytes]
    count: int = 0
    key_types: dict[str, type] = field(default_factory=dict)
    digest: str = ""
    """Of the keys and prompts, in any order."""

    def fill(
        self,
        conn_id: str,
        query: tuple[str, Any],
        key: Sequence[str],
        row_prompt: str | Callable[[dict[str, Any]], Any],
        *,
        render: Callable[[str], Any],
        read_prompt: Callable[[Any], Any],
        record_errors: bool,
    ) -> None:
        with closing(Database(conn_id)) as database:
            description, rows = database.select(query[0].strip().rstrip(";"), query[1], batch=200)
            columns = [column[0] for column in description]
            if twice := [name for name in columns if columns.count(name) > 1]:
                raise AgentConfigError(f"the query has two columns named {twice[0]!r}. Rename one with AS.")
            keys = {name: _column(name, columns, "key") for name in key}
            codes = {column[0]: column[1] for column in description} if database.dialect == "postgres" else {}
            self.key_types = {name: _POSTGRES_TYPES.get(codes.get(keys[name], 0), str) for name in keys}
            prompt = _formatter(row_prompt, columns, render) if isinstance(row_prompt, str) else row_prompt
            seen: set[bytes] = set()
            total = 0
            for values in (dict(zip(columns, row, strict=True)) for row in rows):
                row = Row({name: values[column] for name, column in keys.items()})
                if None in row.key.values() or (mark := _hash(map(str, row.key.values()))) in seen:
                    raise AgentConfigError(f"the key {row.label} is NULL or repeated. Each row needs one of its own.")
                for name, value in row.key.items():  # A column of SQLite's can hold values of several types.
                    kind = Naive if isinstance(value, datetime) and not value.tzinfo else type(value)
                    self.key_types[name] = str if seen and kind is not self.key_types[name] else kind
                seen.add(mark)
                try:
                    row.prompt = read_prompt(prompt(values))
                except Exception as error:
                    if not record_errors:
                        error.add_note(f"This was the prompt of row {row.label}.")
                        raise
                    row.error = read_prompt(described(error))
                pickle.dump(row, self.spool)
                total ^= int.from_bytes(_hash([row.label, repr(row.prompt)]))
        self.count, self.digest = len(seen), f"{total:x}"

    def __iter__(self) -> Iterator[Row]:
        self.spool.seek(0)
        return (pickle.load(self.spool) for _ in range(self.count))


def _hash(texts: Iterable[str]) -> bytes:
    return hashlib.blake2b(repr(list(texts)).encode(), digest_size=12).digest()


def _column(name: str, columns: list[str], argument: str) -> str:
    """Some databases return every name in capitals."""
    if name in columns:
        return name
    for column in columns:
        if column.lower() == name.lower():
            return column
    raise AgentConfigError(f"{argument} names {name!r}, and the query has only: {', '.join(columns)}.")


def _formatter(template: str, columns: list[str], render: Callable[[str], Any]) -> Callable[[dict[str, Any]], str]:
    """Find the placeholders before Jinja runs, so that braces in what it renders, or in a row, stay text."""
    fields, mark = [], uuid.uuid4().hex

    def marked(match: re.Match[str]) -> str:
        name = match[1] or ""
        if not (name.lower() in map(str.lower, columns) or re.fullmatch(r"\w[\w!-]*(:\S*)?", match[0][1:-1])):
            return match[0]
        fields.append((_column(name, columns, "row_prompt"), match[2] or ""))
        return f"{mark}{len(fields) - 1}."

    text = str(render(_PLACEHOLDER.sub(marked, template)))
    if not fields:
        raise AgentConfigError(f"row_prompt uses no column, so all rows would ask alike. Add {{{columns[-1]}}}, say.")

    def value(row: dict[str, Any], column: str, spec: str) -> str:
        return "" if row[column] is None else format(row[column], spec)

    return lambda row: re.sub(rf"{mark}(\d+)\.", lambda match: value(row, *fields[int(match[1])]), text)
