"""Any database that has no module here, such as Oracle, or one behind ODBC or JDBC."""

from __future__ import annotations

from typing import Any

from airflow_provider_agents.databases.base import Database
from airflow_provider_agents.databases.schema import TableColumn, TableName

_DIALECTS = {"postgresql": "postgres", "mssql": "tsql", "mariadb": "mysql"}
_READ_ONLY = {
    **dict.fromkeys(("postgres", "redshift", "oracle"), "SET TRANSACTION READ ONLY"),
    "mysql": "START TRANSACTION READ ONLY",
    "sqlite": "PRAGMA query_only = ON",
}


class OtherDatabase(Database):
    """A connection of which only the DB-API and the hook's word are known."""

    def __init__(self, conn_id: str, hook: Any) -> None:
        super().__init__(conn_id, hook)
        name = hook.dialect_name if hook.dialect_name != "default" else hook.connection.conn_type
        self.dialect = _DIALECTS.get(name, name)
        self.read_only = _READ_ONLY.get(self.dialect)

    def describe(self, table: TableName) -> list[TableColumn]:
        """This needs SQLAlchemy to know the database."""
        columns = self.hook.get_table_schema(table[-1], ".".join(table[:-1]) or None)
        return [self.syntax.column(column["name"], column["type"]) for column in columns]
