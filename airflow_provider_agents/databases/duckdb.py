"""DuckDB."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from airflow_provider_agents.databases.base import Database
from airflow_provider_agents.databases.schema import TableColumn, TableName
from airflow_provider_agents.databases.syntax import Syntax


class _Syntax(Syntax):
    placeholder = "?"
    kinds: ClassVar[Mapping[str, type]] = {r".*]|(struct|map)\(.*": dict, r"enum\(.*": str}
    cast_function = "TRY_CAST"

    def cast(self, text: str, column: TableColumn) -> str:
        return super().cast(f"TRY_CAST({text} AS JSON)" if column.kind is dict else text, column)

    def read(self, expression: str, column: TableColumn) -> str:
        return f"to_json({expression})" if column.kind is dict else expression


class DuckDB(Database):
    """A connection through `duckdb`."""

    dialect = "duckdb"
    syntax = _Syntax()
    read_only = "BEGIN TRANSACTION READ ONLY"
    refusals = "^Invalid Input Error"

    def _cursor(self, *, streams: bool) -> Any:
        return self._connection  # Its `cursor` is another connection, with transactions of its own.

    def run(self, sql: str, parameters: Any = None) -> int:
        rows = self.fetch(sql, parameters)  # Its `rowcount` is always -1.
        return int(rows[0][0]) if rows else -1

    def begin(self) -> None:
        self._connection.begin()

    def _interrupt(self) -> None:
        self._connection.interrupt()

    def describe(self, table: TableName) -> list[TableColumn]:
        rows = self.fetch(f"DESCRIBE {self.syntax.table(table)}")
        return [self.syntax.column(name, kind, null == "YES", default) for name, kind, null, _, default, *_ in rows]

    @property
    def is_in_memory(self) -> bool:
        return bool(self.hook.get_database().startswith(":memory:"))
