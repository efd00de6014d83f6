"""A batch of rows beside a table, in the table's own types, from where a few statements check and merge them all."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

from airflow_provider_agents.databases.base import Database
from airflow_provider_agents.databases.cells import Cell, is_kept
from airflow_provider_agents.databases.schema import TableColumn, TableName
from airflow_provider_agents.databases.syntax import PARAMETER, STAGE

Cells: TypeAlias = Sequence[Cell | None]
"""One row: its keys, and then its other values."""

_SHOWN_CHARS = 60
_PLAIN_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")


class Stage:
    """The staged rows of one connection. Each method's result calls a row by its place in what was last loaded."""

    def __init__(
        self,
        database: Database,
        table: TableName,
        keys: Sequence[TableColumn],
        values: Sequence[TableColumn] = (),
        name: str = STAGE,
    ) -> None:
        self._name = name
        self._table_name = table
        self._database = database
        self._syntax = syntax = database.syntax
        self._table = syntax.table(table)
        self._columns = [*keys, *values]
        self._key_count = len(keys)
        self._names = [syntax.quote(column.name) for column in self._columns]
        self._staged = [f"s.c{index}" for index in range(len(self._columns))]
        self._condition = self._same_keys("d")
        self._rows: Sequence[Cells] = ()
        self._source = f"{name} AS s"
        self._parameters: list[Any] = []
        if syntax.stages_in_a_table:
            columns = ", ".join(f"{it} AS c{index}" for index, it in enumerate(self._names))
            for sql in syntax.create_stage(name, f"SELECT 0 AS n, {columns} FROM {self._table} WHERE 1 = 0", keys):
                database.run(sql)
            database.commit()  # So that it outlasts a rollback.

    def load(self, rows: Sequence[Cells]) -> None:
        """Stage these rows in place of any others."""
        syntax = self._syntax
        sent = [
            [
                cell and syntax.parameter(cell.value, cell.text, column)
                for cell, column in zip(row, self._columns, strict=True)
            ]
            for row in rows
        ]
        if syntax.stages_in_a_table:
            if self._rows:
                self._database.run(f"DELETE FROM {self._name}")
            self._rows = rows
            casts = ", ".join(self._casts([PARAMETER] * len(self._columns)))
            values = ", ".join(f"({number}, {casts})" for number in range(len(rows)))
            cells = [cell for row in sent for cell in row]
            try:
                self._database.run(syntax.for_driver(f"INSERT INTO {self._name} VALUES {values}"), cells)
            except Exception as error:
                if named := re.search(r"column (?:`.*`\.)?[`']c(\d+)[`']", str(error)):
                    error.add_note(f"c{named[1]} is {self._columns[int(named[1])].name}")
                raise
        else:
            self._rows = rows
            (source, self._parameters), (number, *texts) = syntax.rows(sent)
            casts = ", ".join(f"{cast} AS c{index}" for index, cast in enumerate(self._casts(texts)))
            self._source = f"(SELECT {number} AS n, {casts} FROM {source}) AS s"

    def changed(self, *, spelling: bool = False) -> dict[int, str]:
        """Say of each row that the columns' types would change, how.

        :param spelling: Count it as a change if text would become a number that is spelled otherwise, as `007` would.
        """
        found = self._fetch(f"SELECT s.n, {self._reads(self._staged)} FROM {self._source}")
        if len(found) != len(self._rows):
            raise RuntimeError(f"{len(self._rows)} rows were staged, and the database has {len(found)}.")
        changes = {int(number): self._change(self._rows[int(number)], stored, spelling) for number, *stored in found}
        return {number: change for number, change in changes.items() if change}

    def matched(self, *, not_null: TableColumn | None = None) -> set[int]:
        """Return the rows whose keys the table has, with a value in the column `not_null` if one is given."""
        where = f" WHERE d.{self._syntax.quote(not_null.name)} IS NOT NULL" if not_null else ""
        return {int(number) for (number,) in self._fetch(f"SELECT s.n FROM {self._joined}{where}")}

    def matched_several(self) -> set[int]:
        """Return the rows whose keys are those of more than one of the table's rows."""
        return {
            int(number) for (number,) in self._fetch(f"SELECT s.n FROM {self._joined} GROUP BY s.n HAVING COUNT(*) > 1")
        }

    def stored_keys(self) -> list[tuple[Any, ...]]:
        """Return the keys that the table has of these rows, as it spells them."""
        reads = self._reads([f"d.{name}" for name in self._names])
        return list(map(tuple, self._fetch(f"SELECT {reads} FROM {self._joined}")))

    def delete(self) -> int:
        """Delete the table's rows that have these keys, and return their number.

        A staged value after the keys is the first item to delete.
        """

        def condition(table: str) -> str:
            first = self._key_count
            return self._same_keys(table) + "".join(f" AND {table}.{it} >= s.c{first}" for it in self._names[first:])

        def count() -> int:
            return int(
                self._fetch(f"SELECT COUNT(*) FROM {self._table} AS d JOIN {self._source} ON {condition('d')}")[0][0]
            )

        if found := count():
            self._run(self._syntax.delete(self._table_name, self._source, condition))
            if count():
                raise RuntimeError("it kept rows that were to be deleted. A trigger or a policy may be the cause")
        return found

    def count_distinct(self) -> int:
        """Count the keys as the table's collation does, which a union takes from the column in it."""
        keys = ", ".join(f"{name} AS c{index}" for index, name in enumerate(self._names))
        staged = f"SELECT {', '.join(self._staged)} FROM {self._source}"
        union = f"SELECT {keys} FROM {self._table} WHERE 1 = 0 {self._syntax.union} {staged}"
        return int(self._fetch(f"SELECT COUNT(*) FROM ({union}) AS u")[0][0])

    def merge(self, matched: Collection[int], conflict_clause: str) -> set[int]:
        """Update the matched rows and insert the others. Return those that the table passed over without an error."""
        is_short = False
        if matched:
            assignments = dict(zip(self._names[self._key_count :], self._staged[self._key_count :], strict=True))
            update = self._syntax.update(self._table, self._source, self._condition, assignments)
            count = self._run(re.sub("^UPDATE", f"UPDATE{conflict_clause}", update))
            is_short = self._syntax.counts_unchanged_rows and count < len(matched)
        if new := [str(number) for number in range(len(self._rows)) if number not in matched]:
            select = f"SELECT {', '.join(self._staged)} FROM {self._source}"
            where = f" WHERE s.n IN ({', '.join(new)})" if matched else ""
            insert = f"INSERT{conflict_clause} INTO {self._table} ({', '.join(self._names)})"
            is_short |= self._run(f"{insert} {select}{where}") < len(new)
        return self._missing() if is_short else set()

    def _same_keys(self, table: str) -> str:
        return " AND ".join(f"{table}.{self._names[index]} = s.c{index}" for index in range(self._key_count))

    def _missing(self) -> set[int]:
        """A trigger may have dropped a row, or only have written it by another way, so look."""
        found = self._fetch(f"SELECT s.n, {self._reads([f'd.{name}' for name in self._names])} FROM {self._joined}")
        start = self._key_count
        return set(range(len(self._rows))) - {
            int(number)
            for number, *stored in found
            if all(map(is_kept, self._rows[int(number)][start:], stored[start:], self._columns[start:]))
        }

    def _change(self, cells: Cells, row: Sequence[Any], spelling: bool) -> str | None:
        for cell, stored, column in zip(cells, row, self._columns, strict=True):
            value = cell and cell.value
            if (spelling and _is_respelled(value, stored)) or not is_kept(cell, stored, column):
                what = f"the key {value!r:.{_SHOWN_CHARS}}" if spelling else f"{value!s:.{_SHOWN_CHARS}}"
                result = "NULL" if stored is None else f"{stored!s:.{_SHOWN_CHARS}}"
                is_text = isinstance(value, str) if spelling else cell and cell.is_text
                fix = ", where TEXT would not" if is_text and isinstance(stored, int | float | Decimal) else ""
                return f"{column.name} is {column.shown_type}, which would change {what} to {result}{fix}"
        return None

    @property
    def _joined(self) -> str:
        return f"{self._table} AS d JOIN {self._source} ON {self._condition}"

    def _casts(self, texts: Sequence[str]) -> list[str]:
        return list(map(self._syntax.cast, texts, self._columns))

    def _reads(self, expressions: Sequence[str]) -> str:
        reads = map(self._syntax.read, expressions, self._columns)
        return ", ".join(f"{read} AS r{index}" for index, read in enumerate(reads))

    def _fetch(self, sql: str) -> list[Sequence[Any]]:
        return self._database.fetch(self._syntax.for_driver(sql) if self._parameters else sql, self._parameters)

    def _run(self, sql: str) -> int:
        return self._database.run(self._syntax.for_driver(sql) if self._parameters else sql, self._parameters)


def _is_respelled(value: Any, stored: Any) -> bool:
    """More or fewer zeros after the point do not count."""
    if not (isinstance(value, str) and isinstance(stored, int | float | Decimal)) or str(stored) == value:
        return False
    return not _PLAIN_DECIMAL.fullmatch(value)
