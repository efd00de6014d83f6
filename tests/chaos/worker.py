"""The `airflow` command for a worker, with two changes.

It imports the large libraries once, so that each task that it forks need not. And a task's supervisor sends no
heartbeat while the file `deaf PID` exists, so Airflow begins a new try and nothing stops the old one.
"""

import os
import time
from pathlib import Path

import aiobotocore.session  # noqa: F401
import anthropic  # noqa: F401
import openai.resources  # noqa: F401
import pydantic_ai.models.anthropic
import pydantic_ai.models.google
import pydantic_ai.models.openai  # noqa: F401
import s3fs  # noqa: F401
import sqlglot.dialects.postgres  # noqa: F401
from airflow.__main__ import main
from airflow.providers.agents import AgentOperator, AgentTableOperator, SQLToolset  # noqa: F401
from airflow.sdk.execution_time.supervisor import ActivitySubprocess

send_heartbeat = ActivitySubprocess._send_heartbeat_if_needed


def unless_deaf(supervisor):
    if Path(os.environ["CHAOS_FOLDER"], f"deaf {supervisor.pid}").exists():
        supervisor._last_successful_heartbeat = time.monotonic()
    else:
        send_heartbeat(supervisor)


if __name__ == "__main__":
    ActivitySubprocess._send_heartbeat_if_needed = unless_deaf
    main()
