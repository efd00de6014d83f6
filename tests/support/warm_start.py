"""A program that imports Airflow once, and forks an `airflow` command for each request on the socket that it is given.

A request is a line of JSON. The reply is a line with the command's process id, and later one with its exit code.
"""

import gc
import importlib
import json
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

# None of this provider's, so that each command must import what it needs of that.
MODULES = (
    "airflow.__main__",
    "airflow.cli.commands.dag_command",
    "airflow.api_fastapi.execution_api.routes",
    "airflow.sdk.execution_time.task_runner",
    "alembic.config",
    "anyio._backends._asyncio",
    "genai_prices.data",
    "openai.resources.chat",
    "pydantic_ai.models.openai",
)


def drop_old_api_versions():
    """Airflow spends seconds on building its execution API for each older Task SDK, and there is none here."""
    from airflow.api_fastapi.execution_api import routes, versions
    from cadwyn import HeadVersion, Version, VersionBundle

    whole = versions.bundle
    newest = Version(whole.versions[0].value)
    versions.bundle = VersionBundle(HeadVersion(), newest, api_version_var=whole.api_version_var)
    router = routes.execution_api_router
    router.routes[:] = [route for route in router.routes if "_CADWYN_DELETED_ROUTE" not in route.tags]


def prepare_for_tasks():
    """Do once what takes longer than most tasks do: import what Dag files name, and build pydantic-ai's schemas."""
    from pydantic_ai import ModelResponse, TextPart
    from pydantic_ai.durable_exec import JSON_CODEC
    from pydantic_ai.durable_exec._capability_operation import capability_operation_result_type

    importlib.import_module("airflow.providers.agents")
    JSON_CODEC.dump(ModelResponse, ModelResponse([TextPart("")]))
    with suppress(ValueError):
        JSON_CODEC.load(capability_operation_result_type(dict[str, Any]), None)


def next_request(listener):
    """Return only in a new process. Its parent stays to report how it ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile("rw") as stream:
            request = json.loads(stream.readline())
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if not (pid := os.fork()):
                os.setsid()
                print(os.getpid(), file=stream, flush=True)
                return request
            try:
                print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=stream, flush=True)
            finally:
                os._exit(0)


def main():
    listener = socket.socket(fileno=int(sys.argv.pop()))
    gc.disable()
    for name in MODULES:
        importlib.import_module(name)
    drop_old_api_versions()
    sys.modules["airflow.models"].import_all_models()
    sys.modules["sqlalchemy.orm"].configure_mappers()
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    gc.enable()
    sys.stdout.flush()

    request = next_request(listener)
    for descriptor, path in enumerate(request["outputs"], 1):
        with open(path, "a") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    if sys.argv[1] == "scheduler":
        prepare_for_tasks()
    sys.modules["airflow.__main__"].main()


if __name__ == "__main__":
    main()
