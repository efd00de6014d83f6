"""How a database spells the statements that write a batch of rows. The defaults are standard SQL."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any, ClassVar, TypeAlias
from uuid import UUID

from airflow_provider_agents.databases.schema import Naive, TableColumn, TableName, parts_of

Query: TypeAlias = tuple[str, list[Any]]
"""SQL with `PARAMETER` for each of its parameters, and those."""

PARAMETER = "\0"
"""No name can hold it, as one can hold `?` or `%s`."""
STAGE = "agents_stage"
"""The rows on their way into a table: `n` numbers them, and `c0`, `c1` and so on have the table's types."""

_KINDS: dict[str, type] = {
    r".*\[\d*]|(array|struct|map|row)\b.*": list,
    r"jsonb?": dict,
    r"bool(ean)?": bool,
    r"u?(tiny|small|medium|big|huge)?int(eger|\d*)\b.*": int,
    r"(big)?(numeric|decimal)\b.*|number\b.*": Decimal,
    r"(real|double|float\d*)\b.*": float,
    r"timestamp.*\bwith time zone|timestamp_?l?tz.*|datetimeoffset.*": datetime,
    r"timestamp.*|(small)?datetime.*": Naive,
    r"date": date,
    r"uuid|uniqueidentifier": UUID,
    r"bytea|\w*blob|(var)?binary.*|bytes.*": bytes,
    r"\w*char(acter)?\b.*|\w*text|string.*|clob": str,
}


class Syntax:
    """The SQL of one database."""

    placeholder: ClassVar[str] = "%s"
    quotes: ClassVar[str] = '""'
    types: ClassVar[Mapping[type, str]] = {
        int: "BIGINT",
        float: "DOUBLE PRECISION",
        Decimal: "DECIMAL(38, 18)",
        bool: "BOOLEAN",
        str: "VARCHAR",
        date: "DATE",
        datetime: "TIMESTAMP WITH TIME ZONE",
        Naive: "TIMESTAMP",
        UUID: "UUID",
        bytes: "VARBINARY",
        dict: "JSON",
    }
    """The type of a new column, for each kind of value."""
    key_types: ClassVar[Mapping[type, str]] = {}
    """Where a key needs another."""
    array_type: ClassVar[str | None] = None
    """For a vector. With none it is JSON."""
    kinds: ClassVar[Mapping[str, type]] = {}
    """Patterns of the types that hold something else here than their names suggest."""
    kept_as_text: ClassVar[tuple[type, ...]] = ()
    """The kinds of column that keep a value as it was spelled."""
    has_primary_keys: ClassVar[bool] = True
    cast_function: ClassVar[str] = "CAST"
    """One that gives NULL for a bad value, where there is one: an error would not say which row it was."""
    union: ClassVar[str] = "UNION"
    most_bytes: ClassVar[int] = 2**21
    """Of values in one statement."""
    most_parameters: ClassVar[int | None] = 30_000
    """SQLite and Redshift take 32,766. None where all of a statement's rows are one parameter."""
    stages_in_a_table: ClassVar[bool] = False
    """Otherwise the rows are a subquery of each statement, which needs no further right and leaves nothing behind."""
    counts_unchanged_rows: ClassVar[bool] = True
    inexact_keys: ClassVar[str | None] = None
    """How the types begin that cannot be a key."""

    def quote(self, name: str) -> str:
        opening, closing = tuple(self.quotes)
        return opening + name.replace(closing, closing * 2) + closing

    def fold(self, name: str) -> str:
        """Return the name that the database takes an unquoted one for."""
        return name

    def new_column_name(self, name: str) -> str:
        return name

    def parse_name(self, text: str) -> TableName:
        return tuple(part if is_quoted else self.fold(part) for part, is_quoted in parts_of(text))

    def table(self, name: TableName) -> str:
        return ".".join(map(self.quote, name))

    def kind_of(self, sql_type: str) -> type | None:
        patterns = (*self.kinds.items(), *_KINDS.items())
        return next((kind for pattern, kind in patterns if re.fullmatch(pattern, sql_type, re.I | re.S)), None)

    def column(self, name: str, sql_type: str, nullable: Any = True, has_default: Any = False) -> TableColumn:
        return TableColumn(name, sql_type, self.kind_of(sql_type), bool(nullable), bool(has_default))

    def for_driver(self, sql: str) -> str:
        """Return a statement that has parameters, with the driver's placeholders."""
        return (sql.replace("%", "%%") if self.placeholder == "%s" else sql).replace(PARAMETER, self.placeholder)

    def parameter(self, value: Any, text: str, column: TableColumn) -> Any:
        """Return what is sent for a value. As text, it reaches any database with every digit."""
        return text

    def cast(self, text: str, column: TableColumn) -> str:
        """Return an expression of the column's type, from one of text."""
        return f"{self.cast_function}({text} AS {column.type})"

    def read(self, expression: str, column: TableColumn) -> str:
        """Return an expression in which a stored value reaches Python unchanged. JSON comes as text."""
        return expression

    def rows(self, rows: Sequence[Sequence[Any]]) -> tuple[Query, list[str]]:
        """Return what to select from for these rows, and the expressions for a row's number and each of its cells."""
        width = len(rows[0])
        names = ["n", *(f"v{index}" for index in range(width))]
        values = ", ".join(f"({number}{f', {PARAMETER}' * width})" for number in range(len(rows)))
        return (f"(VALUES {values}) AS v ({', '.join(names)})", [cell for row in rows for cell in row]), names

    def create_table(self, table: TableName, kinds: Mapping[str, type], keys: Sequence[str], vector: str) -> str:
        """:param vector: The type of a column of vectors."""
        names = {name: self.quote(self.new_column_name(name)) for name in kinds}
        types = {name: self.types.get(kind, vector) for name, kind in kinds.items()}
        types |= {name: self.key_types.get(kinds[name], types[name]) for name in keys}
        parts = [f"{names[name]} {types[name]}" for name in kinds]
        if self.has_primary_keys:
            parts.append(f"PRIMARY KEY ({', '.join(names[name] for name in keys)})")
        return f"CREATE TABLE {self.table(table)} ({', '.join(parts)})"

    def create_stage(self, name: str, select: str, keys: Sequence[TableColumn]) -> list[str]:
        return [f"CREATE TEMPORARY TABLE {name} AS {select}"]

    def update(self, table: str, stage: str, condition: str, assignments: Mapping[str, str]) -> str:
        """`condition` and `assignments` call the table `d`."""
        changes = ", ".join(f"{column} = {value}" for column, value in assignments.items())
        return f"UPDATE {table} AS d SET {changes} FROM {stage} WHERE {condition}"

    def delete(self, table: TableName, stage: str, condition: Callable[[str], str]) -> str:
        """:param condition: Is given what the table is called. Not every DELETE takes an alias."""
        matches = condition(self.quote(table[-1]))
        return f"DELETE FROM {self.table(table)} WHERE EXISTS (SELECT 1 FROM {stage} WHERE {matches})"


class MergeSyntax(Syntax):
    """The SQL of a database whose UPDATE cannot read another table."""

    def update(self, table: str, stage: str, condition: str, assignments: Mapping[str, str]) -> str:
        changes = ", ".join(f"{column} = {value}" for column, value in assignments.items())
        return f"MERGE INTO {table} AS d USING {stage} ON {condition} WHEN MATCHED THEN UPDATE SET {changes}"
