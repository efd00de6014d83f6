"""SQLite."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any, ClassVar
from uuid import UUID

from airflow_provider_agents.databases.base import Database
from airflow_provider_agents.databases.schema import Naive, TableColumn, TableName
from airflow_provider_agents.databases.syntax import Syntax

_COLUMNS = """
    SELECT name, type, NOT "notnull", dflt_value IS NOT NULL OR hidden OR (pk AND upper(type) = 'INTEGER')
    FROM pragma_table_xinfo(?, ?)
"""


class _Syntax(Syntax):
    placeholder = "?"
    types: ClassVar[Mapping[type, str]] = {
        **Syntax.types,
        float: "DOUBLE",
        Decimal: "NUMERIC",
        str: "TEXT",
        datetime: "DATETIME",
        Naive: "DATETIME",
        UUID: "CHAR(36)",
        bytes: "BLOB",
    }
    kept_as_text = (date, datetime, Naive, UUID)
    stages_in_a_table = True  # CAST does not convert as a column does.

    def parameter(self, value: Any, text: str, column: TableColumn) -> Any:
        if column.kind is str and isinstance(value, UUID) and re.fullmatch(r"char\(32\)", column.type, re.I):
            return value.hex  # As SQLAlchemy keeps one.
        if column.kind in (datetime, Naive):
            return str(value)  # A time is text here, so it can keep its zone and its spelling.
        is_number = isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63)
        return value if is_number and column.kind not in (str, dict) else text

    def cast(self, text: str, column: TableColumn) -> str:
        return text

    def delete(self, table: TableName, stage: str, condition: Callable[[str], str]) -> str:
        """By itself EXISTS would go through the whole table."""
        keys = re.findall(r'd\.("(?:[^"]|"")*") = (s\.c\d+)', condition("d"))
        ours, staged = (", ".join(names) for names in zip(*keys, strict=True))
        return f"{super().delete(table, stage, condition)} AND ({ours}) IN (SELECT {staged} FROM {stage})"

    def create_stage(self, name: str, select: str, keys: Sequence[TableColumn]) -> list[str]:
        index = ", ".join(f"c{number}" for number in range(len(keys)))
        return [*super().create_stage(name, select, keys), f"CREATE INDEX {name}_keys ON {name} ({index})"]


class SQLite(Database):
    """A connection through Python's `sqlite3`."""

    dialect = "sqlite"
    syntax = _Syntax()
    read_only = "PRAGMA query_only = ON"

    def begin(self) -> None:
        self.run("BEGIN IMMEDIATE")  # One that first reads fails at once, if another has written since.

    def _interrupt(self) -> None:
        self._connection.interrupt()

    def describe(self, table: TableName) -> list[TableColumn]:
        schema = table[-2] if len(table) > 1 else None
        return [self.syntax.column(*row) for row in self.fetch(_COLUMNS, [table[-1], schema])]

    def conflict_clause(self, table: TableName) -> str:
        """Only for a table that would delete the other row, since the clause overrules those of triggers too."""
        catalog = self.syntax.table((*table[:-1], "sqlite_master"))
        found = self.fetch(f"SELECT sql FROM {catalog} WHERE type = 'table' AND name = ? COLLATE NOCASE", [table[-1]])
        return " OR ABORT" if found and re.search(r"\bCONFLICT\s+REPLACE\b", found[0][0], re.I) else ""

    @property
    def is_in_memory(self) -> bool:
        return not self.fetch("PRAGMA database_list")[0][2]
