"""A real Airflow in a folder of its own, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import NamedTemporaryFile

import httpx
from packaging.version import Version

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(probe, what, seconds=200):
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.5)
    return found


def stop(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Airflow:
    def __init__(self, home, dags, prefix=""):
        self.home = Path(home)
        (self.home / "tmp").mkdir(parents=True, exist_ok=True)
        self.port, self.users, self.programs = free_port(), {}, BIN
        self.url = f"http://127.0.0.1:{self.port}{prefix}"
        settings = {
            "CORE__DAGS_FOLDER": dags,
            "CORE__LOAD_EXAMPLES": False,
            "CORE__DAGS_ARE_PAUSED_AT_CREATION": False,
            "CORE__PARALLELISM": 3,
            "CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": True,
            "CORE__EXECUTION_API_SERVER_URL": f"{self.url}/execution/",
            "CORE__FERNET_KEY": "x" * 43 + "=",  # Or each forked command would make one of its own.
            "API__BASE_URL": self.url,
            "API_AUTH__JWT_SECRET": "x" * 64,
            "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": 3600,
            "DAG_PROCESSOR__PARSING_PROCESSES": 1,
        }
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
        self.env |= {f"AIRFLOW__{name}": str(value) for name, value in settings.items()}
        self.env |= {"AIRFLOW_HOME": str(home), "TMPDIR": f"{home}/tmp", "PYTHONPATH": str(ROOT)}
        self.env["PATH"] = f"{BIN}:{self.env['PATH']}"

    def spawn(self, args, env, stdout, stderr):
        argv = [self.programs / "airflow", *args]
        return subprocess.Popen(argv, env=env, stdout=stdout, stderr=stderr, start_new_session=True)

    def run(self, *args, check=True, **env):
        with NamedTemporaryFile("r+") as stdout, NamedTemporaryFile("r+") as stderr:
            process = self.spawn(args, self.env | env, stdout, stderr)
            try:
                process.wait(280)
            finally:
                if process.poll() is None:
                    stop(process)
            done = subprocess.CompletedProcess(
                args, process.returncode, *(Path(f.name).read_text() for f in (stdout, stderr))
            )
        assert not (check and done.returncode), (done.stdout + done.stderr)[-8000:]
        return done

    @contextmanager
    def started(self, *args):
        log = self.home / f"{args[0]}.log"
        with log.open("w") as file:
            process = self.spawn(args, self.env, file, file)
        process.log = log
        try:
            yield process
        finally:
            stop(process)

    @contextmanager
    def serving(self):
        """Run an API server, a Dag processor and a scheduler."""
        with (
            self.started("api-server", "--host", "127.0.0.1", "--port", str(self.port), "--workers", "1"),
            self.started("dag-processor"),
            self.started("scheduler", "--skip-serve-logs"),
            httpx.Client(base_url=self.url, timeout=60, trust_env=False) as client,
        ):

            def token():
                with suppress(httpx.TransportError):
                    return self.token("admin")

            client.headers["Authorization"] = f"Bearer {until(token, 'the API server')}"
            self.client = client
            yield self

    def require_login(self, users):
        """Each user, given with a role, has the password `<name>-password`."""
        self.users = users
        passwords = self.home / "simple_auth_manager_passwords.json.generated"
        passwords.write_text(json.dumps({name: f"{name}-password" for name in users}))
        self.env["AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS"] = "False"
        self.env["AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS"] = ",".join(map(":".join, users.items()))
        self.env["AIRFLOW__CORE__AUTH_MANAGER"] = "tests.support.auth.OneDagManager"

    def token(self, user):
        login = {"json": {"username": user, "password": f"{user}-password"}} if self.users else {}
        method, url = "POST" if self.users else "GET", f"{self.url}/auth/token"
        return httpx.request(method, url, timeout=60, trust_env=False, **login).json()["access_token"]

    def api(self, method, path, **body):
        # Before it acts, Airflow writes its audit log on the event loop. On SQLite that fails after 5 seconds if a
        # running task's request holds the lock, since that one needs the loop to commit.
        def replies():
            response = self.client.request(method, f"/api/v2{path}", json=body or None)
            return [response] if response.is_success or "Database error" not in response.text else []

        (response,) = until(replies, f"Airflow's database to take {method} {path}", seconds=100)
        assert response.is_success, response.text
        return response.json()

    def trigger(self, dag_id):
        until(lambda: self.client.get(f"/api/v2/dags/{dag_id}").is_success, f"the Dag {dag_id}")
        self.api("POST", f"/dags/{dag_id}/dagRuns", dag_run_id="run", logical_date=None)
        return DagRun(self, dag_id)

    def facts(self, name):
        """What tests.support.facts.note wrote in this Airflow's tasks."""
        path = self.home / "facts" / name
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def sandboxes(self):
        return sorted(path.name for path in (self.home / "tmp").glob("airflow-agent-*"))


class DagRun:
    def __init__(self, airflow, dag_id):
        self.airflow, self.dag_id = airflow, dag_id

    def api(self, method, task_id, path="", **body):
        return self.airflow.api(method, f"/dags/{self.dag_id}/dagRuns/run/taskInstances/{task_id}{path}", **body)

    def reaches(self, task_id, state):
        def settled():
            ti = self.api("GET", task_id)
            return ti["state"] in (state, "success", "failed", "upstream_failed") and ti

        ti = until(settled, f"{task_id} to be {state}")
        assert ti["state"] == state, self.log(task_id)[-8000:]
        return ti

    def log(self, task_id):
        folder = self.airflow.home / f"logs/dag_id={self.dag_id}/run_id=run/task_id={task_id}"
        return "".join(path.read_text() for path in sorted(folder.rglob("*.log")))

    def is_at_rest(self):
        """Whether the run has ended, or cannot end since it waits for a person."""
        path = f"/dags/{self.dag_id}/dagRuns/run"
        states = [ti["state"] for ti in self.airflow.api("GET", f"{path}/taskInstances")["task_instances"]]
        return "awaiting_input" in states or self.airflow.api("GET", path)["state"] in ("success", "failed")

    def clear(self, task_id):
        # If the scheduler ends the run at the moment of a clear, the cleared task is never started.
        until(self.is_at_rest, f"the run of {self.dag_id} to come to rest")
        path = f"/dags/{self.dag_id}/clearTaskInstances"
        keep = {"keep_task_state": True} if Version(version("apache-airflow")).release >= (3, 4) else {}
        self.airflow.api("POST", path, dag_run_id="run", task_ids=[task_id], only_failed=False, dry_run=False, **keep)
