"""Fixtures that put an empty database behind the connection `db`."""

import json
import sqlite3
import uuid
from contextlib import closing
from dataclasses import dataclass

import psycopg
import pytest

from tests.selection import skip_if_local
from tests.support import postgres


@dataclass
class Db:
    kind: str
    connect: object
    settings: dict

    def __call__(self, *statements):
        with closing(self.connect()) as connection:
            for statement in statements:
                cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None


@pytest.fixture(scope="session")
def postgres_port(request):
    skip_if_local(request)
    if not postgres.programs():
        pytest.skip("Needs PostgreSQL. Run: scripts/need postgresql")
    with postgres.server() as server:
        yield server.port


@pytest.fixture
def new_db(request, tmp_path, monkeypatch):
    def make(kind, conn_id="db", **extra):
        if kind == "sqlite":
            path = str(tmp_path / f"{conn_id}.db")
            db = Db(kind, lambda: sqlite3.connect(path, isolation_level=None), {"host": path})
        else:
            port, name = request.getfixturevalue("postgres_port"), f"db_{uuid.uuid4().hex}"
            url = f"postgresql://postgres@127.0.0.1:{port}"
            with psycopg.connect(url, autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {name}")
            settings = {"host": "127.0.0.1", "port": port, "login": "postgres", "schema": name, "extra": extra}
            db = Db(kind, lambda: psycopg.connect(f"{url}/{name}", autocommit=True), settings)
        monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps({"conn_type": kind, **db.settings}))
        return db

    return make


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, new_db):
    return new_db(request.param)
