"""A PostgreSQL server of the tests' own, on loopback."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.airflow import free_port


def programs():
    found = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
    return found and Path(found).resolve().parent


@contextmanager
def serving():
    """Yield the port. The user `postgres` needs no password."""
    with tempfile.TemporaryDirectory(prefix="agents-postgres-") as folder:
        user = {"user": "nobody"} if os.geteuid() == 0 else {}  # The server refuses to run as root.
        if user:
            shutil.chown(folder, "nobody")

        def run(program, *args):
            argv = [programs() / program, "-D", f"{folder}/data", *args]
            subprocess.run(argv, cwd=folder, check=True, stdout=subprocess.DEVNULL, **user)

        run("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        options = f"-h 127.0.0.1 -p {(port := free_port())} -k {folder} -c fsync=off -c max_connections=300"
        run("pg_ctl", "start", "--wait", "-l", f"{folder}/log", "-o", options)
        try:
            yield port
        finally:
            run("pg_ctl", "stop", "--mode=immediate")
