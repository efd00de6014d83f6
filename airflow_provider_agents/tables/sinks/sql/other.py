"""An output table in a database that has no module here, written a row at a time through SQLAlchemy."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.exc import DataError, IntegrityError, NoSuchTableError

from airflow_provider_agents.databases.cells import is_kept
from airflow_provider_agents.databases.schema import Naive, TableColumn, parts_of
from airflow_provider_agents.tables.row import Key, OutputRow, Row
from airflow_provider_agents.tables.sinks import Outside, TableSink
from airflow_provider_agents.tables.sinks.shape import (
    Shape,
    refuse,
    refuse_new_row,
    refuse_repeated_key,
    refuse_rounded_key,
    unfilled_column,
)
from airflow_provider_agents.tables.sinks.sql.collation import refuse_merged_keys
from airflow_provider_agents.tables.sinks.sql.twins import Twins
from airflow_provider_agents.values.columns import EMBEDDING, ERROR, ITEM, MODEL
from airflow_provider_agents.values.vectors import Vector

_TYPES: dict[type, Any] = {
    int: sa.BigInteger(),
    float: sa.Double(),
    Decimal: sa.Numeric(38, 18).with_variant(sa.Numeric(), "postgresql"),
    bool: sa.Boolean(),
    str: sa.Text(),
    date: sa.Date(),
    datetime: sa.DateTime(timezone=True),
    Naive: sa.DateTime(),
    UUID: sa.Uuid(),
    bytes: sa.LargeBinary(),
    dict: sa.JSON(none_as_null=True),
    Vector: sa.JSON(none_as_null=True),
}


class SQLAlchemySink(TableSink):
    """An output table whose database converts each value as it sees fit, so each row is read back."""

    def __init__(self, hook: Any, name: str, rows: Iterable[Row], others: Iterable[Key], shape: Shape) -> None:
        self._engine = hook.get_sqlalchemy_engine({"pool_pre_ping": True, "hide_parameters": True})
        self._shape = shape
        self._with_errors: set[Key] = set()
        try:
            self._table = self._reflect_or_create(name)
            existing = [self._described(column) for column in self._table.columns]
            self._columns = shape.match(name, existing)
            self._keys = [self._table.c[self._columns[key].name] for key in shape.keys]
            with self._engine.connect() as connection:
                self._check_keys(connection, name, rows, others, unfilled_column(existing, self._columns))
        except BaseException:
            self.close()
            raise

    def had_error(self, row: Row) -> bool:
        return tuple(self._bound(row.key).values()) in self._with_errors

    def close(self) -> None:
        self._engine.dispose()

    def write(self, rows: list[OutputRow], before_commit: Callable[[], None]) -> None:
        try:
            with self._engine.begin() as connection:
                for row in rows:
                    records = self._shape.table_records(row)
                    for record in records:
                        self._merge(connection, record)
                    if self._shape.layout.has_items:
                        is_past_the_end = self._table.c[self._columns[ITEM].name] >= len(records)
                        connection.execute(self._table.delete().where(*self._where(row.row.key), is_past_the_end))
                before_commit()
        except (DataError, IntegrityError, OverflowError, ValueError) as error:
            if len(rows) == 1:
                rows[0].refuse(str(getattr(error, "orig", error)))
                return
            for row in rows:
                self.write([row], before_commit)

    def rows_outside(self, keys: Iterable[Key], *, not_of_model: str | None = None) -> Outside:
        query = sa.select(*self._keys, sa.func.count()).group_by(*self._keys)
        if not_of_model:
            model, vector = (self._table.c[self._columns[name].name] for name in (MODEL, EMBEDDING))
            query = query.where(sa.func.coalesce(model, "") != not_of_model, vector.is_not(None))
        with self._engine.connect() as connection:

            def matched() -> Iterator[Key]:
                for key in keys:
                    with suppress(ValueError, ArithmeticError):  # The table could not hold it.
                        yield from map(tuple, connection.execute(sa.select(*self._keys).where(*self._has(key))))

            return Outside.of(((tuple(key), count) for *key, count in connection.execute(query)), matched)

    def delete(self, keys: Iterable[Key], before_commit: Callable[[], None]) -> int:
        with self._engine.begin() as connection:
            count = sum(connection.execute(self._table.delete().where(*self._has(key))).rowcount for key in keys)
            before_commit()
        return count

    def _merge(self, connection: sa.Connection, meant: dict[str, Any]) -> None:
        """Write a record. Raise `ValueError`, which takes that back, unless the table then holds its values."""
        meant = {name: it.numbers.tolist() if isinstance(it, Vector) else it for name, it in meant.items()}
        key = {name: meant.pop(name) for name in self._shape.primary_key}
        written = self._bound(meant)
        if not connection.execute(self._table.update().where(*self._where(key)), written).rowcount:
            connection.execute(self._table.insert(), self._bound(key) | written)
        query = sa.select(*(self._table.c[name] for name in written)).where(*self._where(key))
        if (stored := connection.execute(query).mappings().first()) is None:
            raise ValueError("it took no such row, and gave no error. A trigger or a policy may be the cause")
        for name, column in self._columns.items():
            if name in key or name == ERROR or name not in self._shape.columns:
                continue
            kept = stored[column.name]
            if column.kind is dict:  # SQLAlchemy has read it, where a driver gives JSON as text.
                is_same = kept == meant[name]
            else:
                is_same = is_kept(self._shape.cell(name, meant[name], column), kept, column)
            if not is_same:
                raise ValueError(
                    f"{column.name} is {column.shown_type}, which would change {meant[name]!s:.60} to {kept!s:.60}"
                )

    def _reflect_or_create(self, text: str) -> sa.Table:
        dialect = self._engine.dialect
        folds = dialect.name in ("postgresql", "redshift") or dialect.requires_name_normalize
        *above, name = (  # To SQLAlchemy, capitals mean that a name was quoted.
            sa.quoted_name(part, True) if is_quoted else part.lower() if folds else part
            for part, is_quoted in parts_of(text)
        )
        schema = (above[0] if len(above) == 1 else ".".join(above)) or None
        with suppress(NoSuchTableError):
            return sa.Table(name, sa.MetaData(schema), autoload_with=self._engine, resolve_fks=False)
        table = sa.Table(name, sa.MetaData(schema), *map(self._new_column, self._shape.columns))
        try:
            table.create(self._engine)
        except sa.exc.DBAPIError:
            if not sa.inspect(self._engine).has_table(name, schema):  # Or else a task beside this one made it.
                raise
        return table

    def _new_column(self, name: str) -> sa.Column[Any]:
        kind = self._shape.columns[name].kind
        is_key = name in self._shape.primary_key
        made = _TYPES[kind]
        if is_key and kind is str:
            made = made.with_variant(sa.String(255), "mysql", "mssql", "oracle")
        return sa.Column(name, made, primary_key=is_key, autoincrement=False)

    def _described(self, column: sa.Column[Any]) -> TableColumn:
        kind = None
        with suppress(NotImplementedError):
            kind = dict if isinstance(column.type, sa.JSON | sa.ARRAY) else column.type.python_type
        has_default = bool(column.server_default) or column is self._table.autoincrement_column
        length = getattr(column.type, "length", None)
        spelled = type(column.type).__name__ + (f"({length})" if length else "")
        return TableColumn(column.name, spelled, None if kind is object else kind, bool(column.nullable), has_default)

    def _check_keys(
        self,
        connection: sa.Connection,
        name: str,
        rows: Iterable[Row],
        others: Iterable[Key],
        unfilled: TableColumn | None,
    ) -> None:
        repeated = sa.select(*self._keys).group_by(*self._keys).having(sa.func.count() > 1)
        has_repeated_keys = connection.execute(repeated.limit(1)).first() is not None
        twins = Twins(name, [self._columns[key] for key in self._shape.keys])
        for row in rows:
            refuse_rounded_key(name, row, self._columns)
            for key, value in row.key.items():
                if not self._keeps(key, value):
                    refuse(name, f"{key} is {self._columns[key].type}, which would change the key {value!r}")
            if (is_doubtful := twins.could_be_one(row)) or unfilled or has_repeated_keys:
                matches = (
                    connection.scalar(sa.select(sa.func.count()).select_from(self._table).where(*self._where(row.key)))
                    or 0
                )
                if matches > 1 and not self._shape.layout.has_items:
                    refuse_repeated_key(name, row)
                if unfilled and (not matches or self._shape.layout.has_items):
                    refuse_new_row(name, row, unfilled)
                if is_doubtful and not matches:
                    twins.note_new(row)
        twins.refuse(lambda: map(tuple, connection.execute(sa.select(*self._keys))), rows, others)

        def are_distinct(keys: list[Key]) -> bool:
            bound = (self._bound(dict(zip(self._shape.keys, key, strict=True))).values() for key in keys)
            values = (sa.select(*map(sa.literal, key, (column.type for column in self._keys))) for key in bound)
            union = sa.union(sa.select(*self._keys).where(sa.false()), *values).subquery()
            return connection.scalar(sa.select(sa.func.count()).select_from(union)) == len(keys)

        refuse_merged_keys(name, rows, others, [self._columns[key].kind for key in self._shape.keys], are_distinct)
        if self._shape.record_errors:
            query = sa.select(*self._keys).where(self._table.c[self._columns[ERROR].name].is_not(None))
            self._with_errors = set(map(tuple, connection.execute(query)))

    def _keeps(self, key: str, value: Any) -> bool:
        with suppress(ValueError, ArithmeticError):
            (bound,) = self._bound({key: value}).values()
            return bool(bound == value or str(bound) == str(value))
        return False

    def _has(self, key: Key) -> list[sa.ColumnElement[bool]]:
        return self._where(dict(zip(self._shape.keys, key, strict=True)))

    def _where(self, key: Mapping[str, Any]) -> list[sa.ColumnElement[bool]]:
        return [self._table.c[name] == value for name, value in self._bound(key).items()]

    def _bound(self, values: Mapping[str, Any]) -> dict[str, Any]:
        bound = {}
        for name in filter(self._columns.__contains__, values):
            value = values[name]
            holds: Any = self._columns[name].kind
            if value is None:
                pass
            elif (
                holds in (str, None)
                and name in self._shape.columns
                and self._shape.columns[name].kind in (dict, Vector)
            ):
                value = json.dumps(value, ensure_ascii=False)
            elif holds in (str, int, Decimal, UUID) and not isinstance(value, holds):
                value = holds(value if holds is int else str(value))
            elif holds in (date, datetime) and isinstance(value, str):
                value = holds.fromisoformat(value)
            bound[self._columns[name].name] = value
        return bound
