"""The result of a SQL query as a source of rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from airflow_provider_agents.databases import connect, patiently
from airflow_provider_agents.tables.sources import Rows, RowSource


@dataclass
class SQLSource(RowSource):
    """A query on a connection."""

    conn_id: str
    sql: str
    parameters: Any = None

    @contextmanager
    def read(self) -> Iterator[Rows]:
        with closing(patiently(lambda: connect(self.conn_id))) as database:
            description, values = database.select(self.sql.strip().rstrip(";"), self.parameters, batch=200)
            types = {column[0]: database.kind_of_result(column) or str for column in description}
            yield Rows([column[0] for column in description], values, "the query", types)
