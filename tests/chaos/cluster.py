"""A distributed Airflow on loopback: PostgreSQL, Redis, an S3 server, and two Celery workers with separate homes."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import boto3
import httpx
import psutil
import psycopg2

from tests.chaos import model
from tests.support import postgres
from tests.support.airflow import BIN, ROOT, Airflow, free_port, until

WORKERS = ("worker1", "worker2")
SLOTS = 6


class Cluster(Airflow):
    def __init__(self, folder, dags=ROOT / "tests/chaos/dags", env=None):
        """`env` goes over the cluster's own settings and connections."""
        super().__init__(folder / "server", dags)
        self.own_env = {"CHAOS_FOLDER": str(folder), **(env or {})}
        self.folder, self.processes, self.turn = folder, {}, threading.RLock()
        self.s3_url = f"http://127.0.0.1:{free_port()}"
        keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
        self.s3 = boto3.client("s3", "us-east-1", endpoint_url=self.s3_url, **keys)
        self.commands = {
            "s3": [sys.executable, "-m", "tests.chaos.s3", self.s3_url.rpartition(":")[2]],
            "api-server": [BIN / "airflow", "api-server", "--host", "127.0.0.1", "--port", str(self.port)],
            "dag-processor": [BIN / "airflow", "dag-processor"],
            "scheduler": [BIN / "airflow", "scheduler", "--skip-serve-logs"],
            "triggerer": [BIN / "airflow", "triggerer", "--skip-serve-logs"],
        }
        self.database_restarted_at, self.old_tries = 0, []

    @contextmanager
    def running(self):
        with ExitStack() as stack:
            self.database, self.llm = stack.enter_context(postgres.server()), stack.enter_context(model.serving(self))
            stack.callback(lambda: [self.kill(name) for name in list(self.processes)])
            redis = str(free_port())
            self.commands["redis"] = ["redis-server", "--bind", "127.0.0.1", "--port", redis, "--save", ""]
            self.configure(f"postgres@127.0.0.1:{self.database.port}/postgres", redis)
            self.start("redis", "s3")
            self.sql("CREATE DATABASE warehouse", database="postgres")
            self.run("db", "migrate")
            httpx.put(f"{self.s3_url}/chaos", timeout=60, trust_env=False).raise_for_status()
            self.start("api-server", "dag-processor", "scheduler", "triggerer", *WORKERS)
            self.client = stack.enter_context(httpx.Client(base_url=self.url, timeout=60, trust_env=False))
            self.client.headers["Authorization"] = f"Bearer {until(self.answers, 'the API server')}"
            yield self

    def configure(self, database, redis):
        settings = {
            "DATABASE__SQL_ALCHEMY_CONN": f"postgresql+psycopg2://{database}",
            "CORE__EXECUTOR": "CeleryExecutor",
            "CORE__PARALLELISM": SLOTS,
            "CORE__DAGBAG_IMPORT_TIMEOUT": 120,
            "CELERY__BROKER_URL": f"redis://127.0.0.1:{redis}/0",
            "CELERY__RESULT_BACKEND": f"db+postgresql+psycopg2://{database}",
            "CELERY__SYNC_PARALLELISM": 1,
            "CELERY__OPERATION_TIMEOUT": 30,
            "SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": 20,
            "SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT_DETECTION_INTERVAL": 3,
            "SCHEDULER__TASK_QUEUED_TIMEOUT": 60,
            "SCHEDULER__TASK_QUEUED_TIMEOUT_CHECK_INTERVAL": 15,
            "TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": 15,
            "API__SECRET_KEY": "y" * 32,
            "CORE__FERNET_KEY": "",
            "AGENTS__CHECKPOINT_PATH": "s3://s3@chaos/checkpoints",
        }
        s3 = {"endpoint_url": self.s3_url, "region_name": "us-east-1"}
        warehouse = {"host": "127.0.0.1", "port": self.database.port, "login": "postgres", "schema": "warehouse"}
        connections = {
            "S3": {"conn_type": "aws", "login": "test", "password": "not-a-secret", "extra": s3},
            "AGENTS_LLM_DEFAULT": {
                "conn_type": "agents_llm",
                "host": self.llm.url,
                "extra": {"model": "openai-chat:m"},
            },
            "WAREHOUSE": {"conn_type": "postgres", **warehouse},
        }
        self.env = {name: value for name, value in self.env.items() if not name.startswith("AWS_")}
        self.env |= {f"AIRFLOW__{name}": str(value) for name, value in settings.items()}
        self.env |= {f"AIRFLOW_CONN_{name}": json.dumps(value) for name, value in connections.items()}
        self.env |= {"AWS_ENDPOINT_URL": self.s3_url, "AWS_EC2_METADATA_DISABLED": "true", "C_FORCE_ROOT": "1"}
        self.env |= {"CHAOS_URL": self.llm.url, "PYTHONPATH": f"{ROOT}:{ROOT}/tests/chaos/faster"}
        self.env |= self.own_env

    @contextmanager
    def cursor(self, database="warehouse"):
        login = {"host": "127.0.0.1", "port": self.database.port, "user": "postgres", "dbname": database}
        with closing(psycopg2.connect(**login)) as connection:
            connection.autocommit = True
            yield connection.cursor()

    def sql(self, statement, *parameters, database="warehouse"):
        with self.cursor(database) as cursor:
            cursor.execute(statement, parameters or None)
            return cursor.description and cursor.fetchall()

    def answers(self):
        with suppress(httpx.TransportError, ValueError):
            return self.token("admin")

    def start(self, *names):
        for name in names:
            argv, env = self._worker(name) if name in WORKERS else (self.commands[name], {})
            with (self.folder / f"{name}.log").open("a") as log:
                options = {"env": self.env | env, "cwd": self.folder, "stdout": log, "stderr": log}
                self.processes[name] = psutil.Popen(argv, stdin=subprocess.DEVNULL, start_new_session=True, **options)

    def _worker(self, name):
        (home := self.folder / name).joinpath("tmp").mkdir(parents=True, exist_ok=True)
        (pid_file := home / "pid").unlink(missing_ok=True)
        options = ["--skip-serve-logs", "-c", str(SLOTS), "--pid", pid_file, "-H", f"{name}-{free_port()}@local"]
        argv = [sys.executable, "-m", "tests.chaos.worker", "celery", "worker", *options]
        return argv, {"AIRFLOW_HOME": str(home), "TMPDIR": f"{home}/tmp"}

    def kill(self, name):
        process = self.processes.pop(name)
        for member in [process, *(process.children(recursive=True) if process.poll() is None else ())]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()

    def restart(self, name):
        with self.turn:
            self.kill(name)
            self.start(name)

    def check(self):
        """Do as a process supervisor would for Airflow's services, some of which end when their database goes."""
        with self.turn:
            for name in [name for name, process in self.processes.items() if process.poll() is not None]:
                assert time.time() < self.database_restarted_at + 120, f"{name} ended by itself. See its log."
                self.restart(name)

    def strike(self, board, victim, action, pid):
        """Bring about a fault, while the task's process waits."""
        match action:
            case "SIGKILL" | "SIGTERM":
                with suppress(ProcessLookupError):
                    os.kill(pid, getattr(signal, action))
                time.sleep(1)
            case "old try":
                self._hold_until_replaced(board, victim, pid)
            case "killed worker":
                with self.turn, suppress(psutil.NoSuchProcess):
                    above = [parent.pid for parent in psutil.Process(pid).parents()]
                    self.restart(WORKERS[self.processes[WORKERS[1]].pid in above])
            case "restarted API server":
                self.restart("api-server")
            case "restarted triggerer":
                threading.Timer(5, self.restart, ["triggerer"]).start()  # By then the task is deferred.
            case "restarted database":
                with self.turn:
                    self.database_restarted_at = time.time()
                    self.database.crash_and_restart()
            case "changed source":
                changes = "UPDATE {0} SET body = 'changed'; DELETE FROM {0} WHERE mod(id, 2) = 1; "
                with self.turn:
                    self.sql(
                        (changes + "INSERT INTO {0} SELECT max(id) + 1000, 'new' FROM {0}").format(board.source(victim))
                    )
            case "full storage":
                (self.folder / "full").touch()
            case _:
                raise ValueError(action)

    def _hold_until_replaced(self, board, victim, pid):
        """Of every two old tries, one goes on as the new one works, and the other when that has ended."""
        (self.folder / f"deaf {pid}").touch()
        self.old_tries.append(pid)
        waits_for_the_end = len(self.old_tries) % 2
        until(lambda: board.pid(victim) != pid or not psutil.pid_exists(pid), "a new try", seconds=600)
        if (new := board.pid(victim)) != pid and waits_for_the_end:
            until(lambda: not psutil.pid_exists(new) or new in self.old_tries, "the new try's end", seconds=600)
        time.sleep(1)

    def objects(self):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket="chaos")
        return [it["Key"] for page in pages for it in page.get("Contents", ())]

    def read(self, key):
        with suppress(self.s3.exceptions.NoSuchKey):
            return self.s3.get_object(Bucket="chaos", Key=key)["Body"].read()
