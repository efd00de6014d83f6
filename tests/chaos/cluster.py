"""A distributed Airflow on loopback: PostgreSQL, Redis, an S3 server, and two Celery workers with separate homes."""

import json
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil

from tests.chaos import model
from tests.support import postgres
from tests.support.airflow import BIN, ROOT, Airflow, free_port, until
from tests.support.backends import bubblewraps


class Cluster(Airflow):
    def __init__(self, folder):
        super().__init__(folder / "server", ROOT / "tests/chaos/dags")
        self.folder, self.processes, self.turn = folder, {}, threading.Lock()
        self.s3 = f"http://127.0.0.1:{free_port()}"

    @contextmanager
    def running(self):
        with ExitStack() as stack:
            database, llm = stack.enter_context(postgres.serving()), stack.enter_context(model.serving())
            stack.callback(lambda: [self.kill(name) for name in list(self.processes)])
            llm.cluster, redis = self, str(free_port())
            self.configure(f"postgres@127.0.0.1:{database}/postgres", redis, llm.url)
            self.start("redis", "redis-server", "--bind", "127.0.0.1", "--port", redis, "--save", "")
            self.start("s3", BIN / "moto_server", "--host", "127.0.0.1", "--port", self.s3.rpartition(":")[2])
            self.run("db", "migrate")
            httpx.put(f"{self.s3}/chaos", timeout=60, trust_env=False).raise_for_status()
            self.start_api_server()
            self.start("dag-processor", BIN / "airflow", "dag-processor")
            self.start("scheduler", BIN / "airflow", "scheduler", "--skip-serve-logs")
            for name in ("worker1", "worker2"):
                self.start_worker(name)
            self.client = stack.enter_context(httpx.Client(base_url=self.url, timeout=60, trust_env=False))
            self.client.headers["Authorization"] = f"Bearer {self.token('admin')}"
            yield self

    def configure(self, database, redis, llm):
        settings = {
            "DATABASE__SQL_ALCHEMY_CONN": f"postgresql+psycopg2://{database}",
            "CORE__EXECUTOR": "CeleryExecutor",
            "CORE__PARALLELISM": 4,
            "CELERY__BROKER_URL": f"redis://127.0.0.1:{redis}/0",
            "CELERY__RESULT_BACKEND": f"db+postgresql+psycopg2://{database}",
            "CELERY__SYNC_PARALLELISM": 1,
            "CELERY__OPERATION_TIMEOUT": 30,
            "SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": 60,
            "SCHEDULER__TASK_QUEUED_TIMEOUT": 60,
            "SCHEDULER__TASK_QUEUED_TIMEOUT_CHECK_INTERVAL": 15,
            "API__SECRET_KEY": "y" * 32,
            "CORE__FERNET_KEY": "",
            "AGENTS__CHECKPOINT_PATH": "s3://s3@chaos/checkpoints",
        }
        s3 = {
            "login": "test",
            "password": "not-a-secret",
            "extra": {"endpoint_url": self.s3, "region_name": "us-east-1"},
        }
        llm = {"conn_type": "agents_llm", "host": llm, "extra": {"model": "openai-chat:scripted"}}
        self.env = {name: value for name, value in self.env.items() if not name.startswith("AWS_")}
        self.env |= {f"AIRFLOW__{name}": str(value) for name, value in settings.items()}
        self.env |= {"AIRFLOW_CONN_S3": json.dumps({"conn_type": "aws", **s3}), "C_FORCE_ROOT": "1"}
        self.env |= {"AIRFLOW_CONN_AGENTS_LLM_DEFAULT": json.dumps(llm)}
        self.env |= {"AWS_ENDPOINT_URL": self.s3, "AWS_EC2_METADATA_DISABLED": "true"}

    def start(self, name, *argv, **env):
        with (self.folder / f"{name}.log").open("a") as log:
            options = {"env": self.env | env, "cwd": self.folder, "stdout": log, "stderr": log}
            self.processes[name] = psutil.Popen(argv, stdin=subprocess.DEVNULL, start_new_session=True, **options)

    def kill(self, name):
        process = self.processes.pop(name)
        for member in [process, *(process.children(recursive=True) if process.poll() is None else ())]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()

    def start_api_server(self):
        def answers():
            with suppress(httpx.TransportError):
                return self.token("admin")

        self.start("api-server", BIN / "airflow", "api-server", "--host", "127.0.0.1", "--port", str(self.port))
        until(answers, "the API server")

    def start_worker(self, name):
        (home := self.folder / name).joinpath("tmp").mkdir(parents=True, exist_ok=True)
        (pid_file := home / "pid").unlink(missing_ok=True)
        options = ["--skip-serve-logs", "--concurrency", "2", "--pid", pid_file, "-H", f"{name}-{free_port()}@local"]
        self.start(name, BIN / "airflow", "celery", "worker", *options, AIRFLOW_HOME=str(home), TMPDIR=f"{home}/tmp")

    def restart_api_server(self):
        """Return while the server is down, so that the task runs into that."""

        def restart():
            with self.turn:
                self.kill("api-server")
                down.set()
                self.start_api_server()

        down = threading.Event()
        threading.Thread(target=restart, daemon=True).start()
        down.wait()

    def kill_worker_of(self, pid):
        with self.turn:
            above = psutil.Process(pid).parents() if psutil.pid_exists(pid) else []
            name = "worker2" if self.processes["worker2"].pid in [parent.pid for parent in above] else "worker1"
            self.kill(name)
            self.start_worker(name)

    def check(self):
        with self.turn:
            dead = [name for name, process in self.processes.items() if process.poll() is not None]
        assert not dead, f"These ended by themselves: {dead}. See their logs."

    def sandboxes(self):
        return [*self.folder.glob("worker*/tmp/airflow-agent-*"), *bubblewraps(self.folder)]
