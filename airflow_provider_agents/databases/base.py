"""A connection to a SQL database. A subclass says how one database, and its driver, depart from the DB-API."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from airflow_provider_agents.databases.schema import TableColumn, TableName
from airflow_provider_agents.databases.syntax import Syntax

# Bad data, a broken constraint, a trigger's change or refusal, a view's check, and a value too large to index.
_STATES_OF_A_ROW = ("22", "23", "27", "44", "45", "54", "P0")
_STATE_IN_TEXT = re.compile(r"(?:SQLSTATE: |'C': ')(\w{5})")


class Database:
    """One DB-API connection. Its methods block, and some drivers require them on the thread that made it."""

    dialect: str
    """As sqlglot calls it."""
    syntax: ClassVar[Syntax] = Syntax()
    read_only: str | None = None
    """A statement after which the database refuses to write."""
    refusals: ClassVar[str | None] = None
    """A pattern for the errors that a row's values cause, where neither their class nor their SQLSTATE tells."""
    has_transactions: ClassVar[bool] = True
    is_warehouse: ClassVar[bool] = False
    """Whether each write is slow or billed, whatever its size: for the table that it scans, or for waking a cluster."""

    def __init__(self, conn_id: str, hook: Any) -> None:
        self.conn_id = conn_id
        self.hook = hook
        self._connection = self._connect()
        self._open_cursor: Any = None

    def _connect(self) -> Any:
        return self.hook.get_conn()

    def _cursor(self, *, streams: bool) -> Any:
        return self._connection.cursor()

    def _execute(self, sql: str, parameters: Any, *, streams: bool = False) -> Any:
        cursor = self._open_cursor = self._cursor(streams=streams)
        cursor.execute(sql, *([parameters] if parameters else []))
        return cursor

    def close(self) -> None:
        with suppress(Exception):
            self._connection.close()

    def select(self, sql: str, parameters: Any = None, *, batch: int) -> tuple[list[Any], Iterator[list[Any]]]:
        """Return the columns' descriptions, and each row's values in that order as they arrive."""
        cursor = self._execute(sql, parameters, streams=True)
        first = cursor.fetchmany(batch)
        columns = list(cursor.description or ())

        def rows(chunk: Any) -> Iterator[list[Any]]:
            while chunk:
                is_named = isinstance(chunk[0], Mapping)
                yield from ([row[c[0]] for c in columns] for row in chunk) if is_named else map(list, chunk)
                chunk = cursor.fetchmany(batch)

        return columns, rows(first)

    def fetch(self, sql: str, parameters: Any = None) -> list[Sequence[Any]]:
        """Return the whole of a small result."""
        return list(self._execute(sql, parameters).fetchall())

    def run(self, sql: str, parameters: Any = None) -> int:
        """Run a statement, and return how many rows it changed, or -1 if the driver does not say."""
        count = self._execute(sql, parameters).rowcount
        return -1 if count is None else int(count)

    def write(self, sql: str) -> int:
        count = self.run(sql)
        self.commit()
        return count

    def begin(self) -> None:
        """Most drivers begin a transaction by themselves."""

    def lock(self, table: TableName) -> None:
        """Keep other table tasks from writing to a table until this transaction, or this connection, ends."""

    def commit(self) -> None:
        self._connection.commit()

    def rollback(self) -> None:
        with suppress(Exception):
            self._connection.rollback()

    def forbid_writes(self) -> None:
        if self.read_only:
            self.run(self.read_only)

    def limit_time(self, seconds: float) -> None:
        """Have the database stop each later statement after this long, which holds even if the worker dies."""

    def interrupt(self) -> None:
        """Stop the running statement, from any thread, if the driver can."""
        with suppress(Exception):
            self._interrupt()

    def _interrupt(self) -> None:
        (self._connection if hasattr(self._connection, "cancel") else self._open_cursor).cancel()

    def is_alive(self) -> bool:
        """Tell a refused statement from a lost connection, which drivers' error classes do not."""
        self.rollback()
        try:
            self.fetch("SELECT 1 FROM dual" if self.dialect == "oracle" else "SELECT 1")
        except Exception:
            return False
        return True

    def is_refusal(self, error: Exception) -> bool:
        """Whether a write failed because of a row's values, so that other rows may pass."""
        if isinstance(error, ValueError | OverflowError):  # The driver could not even send it.
            return True
        if {"DataError", "IntegrityError"} & {kind.__name__ for kind in type(error).__mro__}:
            return True
        state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        states = [str(state)] if state else _STATE_IN_TEXT.findall(str(error))[:1]
        is_known = bool(self.refusals and re.search(self.refusals, str(error)))
        return is_known or any(state.startswith(_STATES_OF_A_ROW) for state in states)

    def reason_of(self, error: Exception) -> str:
        """Return an error's first line. Later ones may quote the statement, or the row's other columns."""
        return ", where ".join([str(error).strip().partition("\n")[0], *getattr(error, "__notes__", ())])

    def has_values(self, table: TableName, column: TableColumn) -> bool:
        return bool(self.fetch(f"SELECT COUNT({self.syntax.quote(column.name)}) FROM {self.syntax.table(table)}")[0][0])

    def conflict_clause(self, table: TableName) -> str:
        """Return what follows INSERT or UPDATE, so that a write that breaks a constraint fails."""
        return ""

    def describe(self, table: TableName) -> list[TableColumn]:
        """Return a table's columns. For a missing table this returns none, or raises the database's error."""
        raise NotImplementedError

    def sized_vector_type(self) -> str | None:
        """Return the name of a type that takes the length of its vectors, if this database has one."""
        return None

    def kind_of_result(self, column: Sequence[Any]) -> type | None:
        """Return the Python type of a result's column, from its description."""
        return self.syntax.kind_of(str(column[1]))

    @property
    def is_in_memory(self) -> bool:
        """Whether what is written is gone when the connection closes."""
        return False
