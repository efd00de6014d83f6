"""The output table."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.exc import DataError, IntegrityError, NoSuchTableError

from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.hooks.database import hook_of
from airflow_provider_agents.tables.columns import ERROR, Column, Layout
from airflow_provider_agents.tables.run import Row

# The type of a new column, and the Python types of the existing ones that can hold the value.
_TYPES: dict[type, tuple[Any, tuple[type, ...]]] = {
    int: (sa.BigInteger(), (int, float, Decimal)),
    float: (sa.Double(), (float, Decimal)),
    Decimal: (sa.Numeric(), (float, Decimal)),
    bool: (sa.Boolean(), (bool, int)),
    str: (sa.Text(), (str,)),
    date: (sa.Date(), (date, str)),
    datetime: (sa.DateTime(timezone=True), (datetime, str)),
    UUID: (sa.Uuid(), (UUID, str)),
    bytes: (sa.LargeBinary(), (bytes,)),
    dict: (sa.JSON(none_as_null=True), (dict, list, str)),
}


class Sink:
    """Makes the table if it is missing, and refuses one that does not fit. Its methods block."""

    def __init__(self, conn_id: str, name: str, keys: Mapping[str, type], layout: Layout, record_errors: bool) -> None:
        self._engine = hook_of(conn_id).get_sqlalchemy_engine({"pool_pre_ping": True, "hide_parameters": True})
        self._keys, self._layout, self._record_errors = list(keys), layout, record_errors
        self._wanted = {name: Column(kind if kind in _TYPES else str) for name, kind in keys.items()}
        self._wanted |= {name: Column(c.kind, c.nullable or record_errors) for name, c in layout.columns.items()}
        self._wanted |= {ERROR: Column(str, True)} if record_errors else {}
        schema, _, table = name.rpartition(".")
        try:
            self._table = sa.Table(table, sa.MetaData(schema or None), autoload_with=self._engine, resolve_fks=False)
        except NoSuchTableError:
            self._table = self._create(table, schema or None)
        self._columns = {column.name.lower(): column for column in self._table.columns}
        if problems := self._misfits():
            self.close()
            raise AgentConfigError(f"the table {name} does not fit: {'; '.join(problems)}. Alter it, or name another.")

    def close(self) -> None:
        self._engine.dispose()

    def write(self, rows: list[Row]) -> None:
        try:
            with self._engine.begin() as connection:
                for row in rows:
                    self._replace(connection, row)
        except (DataError, IntegrityError, OverflowError, ValueError) as error:
            if len(rows) > 1:
                self._write_singly(rows)
            elif self._record_errors and rows[0].error is None:
                rows[0].error = f"The table refused the result: {getattr(error, 'orig', error)}"
                self.write(rows)
            else:
                error.add_note(f"This was the result of row {rows[0].label}.")
                raise

    def _write_singly(self, rows: list[Row]) -> None:
        errors = []
        for row in rows:
            try:
                self.write([row])
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _replace(self, connection: sa.Connection, row: Row) -> None:
        """Update, so that a declared table's other columns keep their values."""
        values = self._layout.values(row.output) if row.error is None else dict.fromkeys(self._layout.columns)
        values |= {ERROR: row.error and row.error.replace("\0", "")[:2000]} if ERROR in self._columns else {}
        key, values = self._bound(row.key), self._bound(values)
        where = [self._table.c[name] == value for name, value in key.items()]
        if not connection.execute(self._table.update().where(*where), values).rowcount:
            connection.execute(self._table.insert(), key | values)

    def _bound(self, values: Mapping[str, Any]) -> dict[str, Any]:
        bound = {}
        for name, value in values.items():
            column, kind = self._columns[name.lower()], self._wanted.get(name, Column(str)).kind
            holds = _holds(column)
            if value is None:
                pass
            elif holds in (str, None) and kind is dict:
                value = json.dumps(value, ensure_ascii=False)
            elif holds in (str, int, Decimal, UUID) and not isinstance(value, holds):
                value = holds(value if holds is int else str(value))
            elif holds in (date, datetime) and isinstance(value, str):
                value = holds.fromisoformat(value)
            bound[column.name] = value
        return bound

    def _create(self, name: str, schema: str | None) -> sa.Table:
        def column(name: str, kind: type) -> sa.Column[Any]:
            key, made = name in self._keys, _TYPES[kind][0]
            made = made.with_variant(sa.String(255), "mysql", "mssql", "oracle") if key and kind is str else made
            return sa.Column(name, made, primary_key=key, autoincrement=False)

        table = sa.Table(name, sa.MetaData(schema), *(column(name, c.kind) for name, c in self._wanted.items()))
        try:
            table.create(self._engine)
        except sa.exc.DBAPIError:
            if not sa.inspect(self._engine).has_table(name, schema):  # Or else a task beside this one made it.
                raise
        return table

    def _misfits(self) -> list[str]:
        problems = []
        for name, wanted in self._wanted.items():
            if (column := self._columns.get(name.lower())) is None:
                problems.append(f"it has no column {name}")
            elif _holds(column) not in (None, *_TYPES[wanted.kind][1]) and not self._is_lax_key(name, column):
                problems.append(f"{name} is {column.type}, which cannot hold {_TYPES[wanted.kind][0]}")
            elif wanted.nullable and not column.nullable:
                problems.append(f"{name} must allow NULL")
        for name, column in self._columns.items():
            filled = column.nullable or column.server_default or column is self._table.autoincrement_column
            if not filled and name not in map(str.lower, self._wanted):
                problems.append(f"nothing would fill its column {name}")
        return problems

    def _is_lax_key(self, name: str, column: sa.Column[Any]) -> bool:
        """Any key can be kept as text, and one that was read as text may be anything."""
        return name in self._keys and (_holds(column) is str or self._wanted[name].kind in (str, Decimal))


def _holds(column: sa.Column[Any]) -> Any:
    with suppress(NotImplementedError):
        kind = dict if isinstance(column.type, sa.JSON) else column.type.python_type
        return None if kind is object else kind
    return None
