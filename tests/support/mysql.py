"""A MariaDB server of the tests' own, on loopback. With AGENTS_TEST_MYSQL=/path/to/bin/mysqld it is MySQL."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager

from tests.support.airflow import free_port


@contextmanager
def serving():
    """Yield the port. The user `root` needs no password."""
    with tempfile.TemporaryDirectory(prefix="agents-mysql-") as folder, open(f"{folder}/log", "w") as log:
        common = ["--no-defaults", f"--datadir={folder}/data", *["--user=root"] * (os.geteuid() == 0)]
        common.append(f"--tmpdir={folder}")  # A server that starts deletes the temporary tables that it finds there.
        if server := os.environ.get("AGENTS_TEST_MYSQL"):
            setup, own = [server, *common, "--initialize-insecure"], ["--mysqlx=OFF", "--skip-log-bin"]
        else:
            server = shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin")
            setup, own = ["mariadb-install-db", *common, "--auth-root-authentication-method=normal"], []
        subprocess.run(setup, check=True, stdout=log, stderr=log)
        options = [f"--port={(port := free_port())}", "--bind-address=127.0.0.1", f"--socket={folder}/socket"]
        options += [
            "--innodb-flush-log-at-trx-commit=0",
            "--default-time-zone=+05:45",
            "--character-set-server=utf8mb4",
        ]
        with subprocess.Popen([server, *common, *own, *options], stdout=log, stderr=log) as process:
            try:
                while not _answers(port):
                    assert process.poll() is None, "The server ended."
                    time.sleep(0.1)
                yield port
            finally:
                process.kill()


def _answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0 and probe.recv(1)
