"""An output table that is written a batch at a time: stage the rows, check them there, and merge them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TypeAlias, TypeVar

from airflow_provider_agents.databases import connect, patiently
from airflow_provider_agents.databases.base import Database
from airflow_provider_agents.databases.schema import TableColumn, TableName
from airflow_provider_agents.databases.stage import Cells, Stage
from airflow_provider_agents.databases.syntax import PARAMETER, STAGE
from airflow_provider_agents.errors import AgentConfigError, SourceError
from airflow_provider_agents.tables.row import Key, OutputRow, Row
from airflow_provider_agents.tables.sinks import Outside, TableSink
from airflow_provider_agents.tables.sinks.shape import (
    Shape,
    UnknownDimensions,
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

_Batch: TypeAlias = list[tuple[OutputRow, list[Cells]]]
"""Rows, each with the cells of its records."""

T = TypeVar("T")

_PASSED_OVER = "it took no such row, and gave no error. A trigger or a policy may be the cause"
_MOST_ROWS = 5000
_MOST_ROWS_AS_ONE_PARAMETER = 50_000


class StagedSink(TableSink):
    """An output table in a database whose SQL is known here.

    Each write has a connection of its own. Hours may pass between two, and DuckDB's locks the whole file.
    """

    def __init__(self, database: Database, name: str, rows: Iterable[Row], others: Iterable[Key], shape: Shape) -> None:
        if database.is_in_memory:
            raise AgentConfigError(
                f"connection {database.conn_id!r} is to a database in memory, where {name} would be lost at once. "
                "Give the connection a file."
            )
        self._conn_id = database.conn_id
        self._most_bytes = database.syntax.most_bytes
        self._most_parameters = database.syntax.most_parameters
        self.is_warehouse = database.is_warehouse
        self._name = name
        self._table = database.syntax.parse_name(name)
        self._shape = shape
        existing = self._describe_or_create(database)
        self._columns = shape.match(name, existing)
        self._keys = [self._columns[key] for key in shape.keys]
        self._conflict_clause = database.conflict_clause(self._table)
        for key in self._keys:
            if (inexact := database.syntax.inexact_keys) and key.type.startswith(inexact):
                refuse(name, f"{key.name} is {key.shown_type}, which is too inexact for a key")
        self._with_errors: set[int] = set()
        """The positions of the rows that have one in the table."""
        stage = Stage(database, self._table, self._keys)
        twins = Twins(name, self._keys, database.syntax.kept_as_text)
        self._check_keys(database, stage, rows, unfilled_column(existing, self._columns), twins)
        twins.refuse(lambda: (key for key, _ in self._stored_keys(database)), rows, others)

        def are_distinct(keys: list[Key]) -> bool:
            stage.load([self._cells(dict(zip(shape.keys, key, strict=True))) for key in keys])
            return stage.count_distinct() == len(keys)

        refuse_merged_keys(name, rows, others, [key.kind for key in self._keys], are_distinct)

    def had_error(self, row: Row) -> bool:
        return row.position in self._with_errors

    def close(self) -> None:
        """No connection is open."""

    def write(self, rows: list[OutputRow], before_commit: Callable[[], None]) -> None:
        for batch in self._batches(rows, self._shape.table_records):
            patiently(functools.partial(self._write, batch, before_commit))

    def rows_outside(self, keys: Iterable[Key], *, not_of_model: str | None = None) -> Outside:
        with closing(connect(self._conn_id)) as database:
            return Outside.of(self._stored_keys(database, not_of_model), lambda: self._matched(database, keys))

    def delete(self, keys: Iterable[Key], before_commit: Callable[[], None]) -> int:
        def delete_some(batch: _Batch) -> int:
            with closing(connect(self._conn_id)) as database:
                stage = Stage(database, self._table, self._keys)
                with _transaction(database, self._table, before_commit) as before_writing:
                    stage.load(_cells_in(batch))
                    before_writing()
                    return stage.delete()

        return sum(patiently(functools.partial(delete_some, batch)) for batch in self._batches_of_keys(keys))

    def _stored_keys(self, database: Database, not_of_model: str | None = None) -> Iterator[tuple[Key, int]]:
        """Return each of the table's keys, with the number of its rows."""
        syntax = database.syntax
        names = [syntax.quote(key.name) for key in self._keys]
        reads = (f"{read} AS r{n}" for n, read in enumerate(map(syntax.read, names, self._keys)))
        sql, parameters = f"SELECT {', '.join(reads)}, COUNT(*) AS n FROM {syntax.table(self._table)}", None
        if not_of_model:
            model, vector = self._columns[MODEL], self._columns[EMBEDDING]
            has_a_vector = f"{syntax.read(syntax.quote(vector.name), vector)} IS NOT NULL"
            is_anothers = f"COALESCE({syntax.quote(model.name)}, '') <> {PARAMETER}"
            sql, parameters = f"{sql} WHERE {is_anothers} AND {has_a_vector}", [not_of_model]
        sql += f" GROUP BY {', '.join(names)}"
        _, stored = database.select(syntax.for_driver(sql) if parameters else sql, parameters, batch=2000)
        return ((tuple(key), count) for *key, count in stored)

    def _matched(self, database: Database, keys: Iterable[Key]) -> Iterator[Key]:
        """A key that the table could not hold matches none of its rows."""
        stage = Stage(database, self._table, self._keys)
        found: list[Key] = []

        def match(batch: _Batch) -> None:
            stage.load(_cells_in(batch))
            found.extend(stage.stored_keys())

        for batch in self._batches_of_keys(keys):
            _apart_from_refusals(database, batch, match)
            yield from found
            found.clear()

    def _batches_of_keys(self, keys: Iterable[Key]) -> Iterator[_Batch]:
        rows = (OutputRow(Row(dict(zip(self._shape.keys, key, strict=True)))) for key in keys)
        return self._batches(rows, lambda it: [it.row.key])

    def _write(self, batch: _Batch, before_commit: Callable[[], None]) -> None:
        with closing(connect(self._conn_id)) as database:
            columns, count = list(self._columns.values()), len(self._shape.primary_key)
            stage = Stage(database, self._table, columns[:count], columns[count:])
            tails = None
            if self._shape.layout.has_items:
                tails = Stage(database, self._table, self._keys, [self._columns[ITEM]], f"{STAGE}_tails")
            _apart_from_refusals(database, batch, lambda part: self._merge(database, stage, tails, part, before_commit))

    def _merge(
        self, database: Database, stage: Stage, tails: Stage | None, batch: _Batch, before_commit: Callable[[], None]
    ) -> None:
        """All of a row's records are checked before any is written. Its items past the last are deleted."""
        with _transaction(database, self._table, before_commit) as before_writing:
            loads = list(self._statements(batch))
            refusals: dict[int, str] = {}
            for load in loads:
                stage.load([cells for _, cells in load])
                refusals |= {load[number][0]: change for number, change in stage.changed().items()}
            good = [(it, records * (number not in refusals)) for number, (it, records) in enumerate(batch)]
            before_writing()
            for load in self._statements(good):
                if refusals or len(loads) > 1:
                    stage.load([cells for _, cells in load])
                passed_over = stage.merge(stage.matched(), self._conflict_clause)
                refusals |= {load[number][0]: _PASSED_OVER for number in passed_over}
            ends = [
                it.row.key | {ITEM: len(records)}
                for number, (it, records) in enumerate(batch)
                if number not in refusals
            ]
            if tails and ends:
                tails.load(list(map(self._cells, ends)))
                tails.delete()
        for number, refusal in refusals.items():
            batch[number][0].refuse(refusal)

    def _statements(self, batch: _Batch) -> Iterator[list[tuple[int, Cells]]]:
        """Yield what fits one statement: each record with the place of its row. Only one long row needs several."""
        records = ((number, cells) for number, (_, records) in enumerate(batch) for cells in records)
        return self._filled(records, lambda record: [record[1]])

    def _describe_or_create(self, database: Database) -> list[TableColumn]:
        """To fail to describe a table is taken for its absence, as each database words that in its own way."""
        if columns := _described(database, self._table):
            return columns
        kinds = self._shape.kinds
        vector = self._vector_type(database) if Vector in kinds.values() else ""
        try:
            database.write(database.syntax.create_table(self._table, kinds, self._shape.primary_key, vector))
        except Exception as error:
            database.rollback()
            if not _described(database, self._table):  # Or else a task beside this one made it.
                raise SourceError(f"Could neither read nor create the table {self._name}: {error}") from error
        return database.describe(self._table)

    def _vector_type(self, database: Database) -> str:
        if (sized := database.sized_vector_type()) is None:
            return database.syntax.array_type or database.syntax.types[dict]
        if self._shape.dimensions is None:
            raise UnknownDimensions
        return f"{sized}({self._shape.dimensions})" if self._shape.dimensions else sized

    def _check_keys(
        self, database: Database, stage: Stage, rows: Iterable[Row], unfilled: TableColumn | None, twins: Twins
    ) -> None:
        """Refuse a key that could land on another row: one that its column would change, or that several have."""
        error = self._columns[ERROR] if self._shape.record_errors else None
        has_rows = database.has_values(self._table, self._keys[0])
        has_items = self._shape.layout.has_items
        has_errors = error is not None and has_rows and database.has_values(self._table, error)

        def check(batch: _Batch) -> None:
            for it, _ in batch:
                refuse_rounded_key(self._name, it.row, self._columns)
            stage.load(_cells_in(batch))
            for change in stage.changed(spelling=True).values():
                refuse(self._name, change)
            for number in sorted(stage.matched_several() if has_rows and not has_items else ()):
                refuse_repeated_key(self._name, batch[number][0].row)
            if unfilled:
                for number in sorted(set(range(len(batch))) - (set() if has_items else stage.matched())):
                    refuse_new_row(self._name, batch[number][0].row, unfilled)
            if has_rows and (doubtful := {n for n, (it, _) in enumerate(batch) if twins.could_be_one(it.row)}):
                for number in sorted(doubtful - stage.matched()):
                    twins.note_new(batch[number][0].row)
            if has_errors:
                self._with_errors.update(batch[number][0].row.position for number in stage.matched(not_null=error))

        def refuse_key(it: OutputRow, reason: str) -> None:
            refuse(self._name, f"it cannot hold the key {it.row.label} ({reason})")

        for batch in self._batches(
            (OutputRow(Row(row.key, row.position)) for row in rows), lambda it: [it.row.key], refuse_key
        ):
            _apart_from_refusals(database, batch, check, refuse_key)

    def _cells(self, values: dict[str, object]) -> Cells:
        return [self._shape.cell(name, values[name], it) for name, it in self._columns.items() if name in values]

    def _batches(
        self,
        rows: Iterable[OutputRow],
        records_of: Callable[[OutputRow], list[dict[str, object]]],
        on_refusal: Callable[[OutputRow, str], None] = OutputRow.refuse,
    ) -> Iterator[_Batch]:
        def with_cells() -> Iterator[tuple[OutputRow, list[Cells]]]:
            for row in rows:
                try:
                    records = list(map(self._cells, records_of(row)))
                    _bytes_in(records)  # Text that is not Unicode fails here.
                except (ValueError, OverflowError) as error:
                    on_refusal(row, str(error))
                else:
                    yield row, records

        return self._filled(with_cells(), lambda it: it[1])

    def _filled(self, items: Iterable[T], records_in: Callable[[T], list[Cells]]) -> Iterator[list[T]]:
        """Split items into what fits one statement. One that does not fit by itself goes alone."""
        filling: list[T] = []
        count = size = 0
        for item in items:
            records = records_in(item)
            more, more_bytes = len(records) or 1, _bytes_in(records)
            most = self._most_rows(len(records[0] if records else self._columns))
            if filling and (count + more > most or size + more_bytes > self._most_bytes):
                yield filling
                filling, count, size = [], 0, 0
            filling.append(item)
            count, size = count + more, size + more_bytes
        if filling:
            yield filling

    def _most_rows(self, width: int) -> int:
        most = self._most_parameters
        return min(_MOST_ROWS, most // width) if most else _MOST_ROWS_AS_ONE_PARAMETER


def _described(database: Database, table: TableName) -> list[TableColumn]:
    try:
        return database.describe(table)
    except Exception:
        database.rollback()
        return []


def _cells_in(batch: _Batch) -> list[Cells]:
    return [cells for _, records in batch for cells in records]


def _bytes_in(records: list[Cells]) -> int:
    texts = (cell.text for cells in records for cell in cells if cell)
    return sum(len(text if isinstance(text, bytes) or text.isascii() else text.encode()) + 8 for text in texts)


@contextmanager
def _transaction(
    database: Database, table: TableName, before_commit: Callable[[], None]
) -> Iterator[Callable[[], None]]:
    """Give the function to call before the first write, which commits itself where there are no transactions."""
    database.begin()
    database.lock(table)
    yield (lambda: None) if database.has_transactions else before_commit
    if database.has_transactions:
        before_commit()  # With the rows locked, so that a newer try's write can only come after this one.
    database.commit()


def _apart_from_refusals(
    database: Database,
    batch: _Batch,
    work: Callable[[_Batch], None],
    on_refusal: Callable[[OutputRow, str], None] = OutputRow.refuse,
    *,
    is_last_try: bool = False,
) -> None:
    """Do the work for a batch. An error does not say which row caused it, so then do it for each half."""
    try:
        work(batch)
        return
    except AgentConfigError:
        raise
    except Exception as error:
        if not database.is_refusal(error):
            raise
        reason = database.reason_of(error)
    database.rollback()
    if len(batch) == 1:
        if is_last_try:
            on_refusal(batch[0][0], reason)
        else:  # Another run may just have inserted its key, where the database has no lock against that.
            _apart_from_refusals(database, batch, work, on_refusal, is_last_try=True)
        return
    for half in batch[: len(batch) // 2], batch[len(batch) // 2 :]:
        _apart_from_refusals(database, half, work, on_refusal, is_last_try=True)
