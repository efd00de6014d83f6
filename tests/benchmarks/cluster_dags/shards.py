"""A table in eight shards. Each try notes its process's id."""

import os
from pathlib import Path
from typing import Literal

from airflow.providers.agents import AgentTableOperator
from airflow.sdk import DAG

with DAG("shards"):
    AgentTableOperator.partial(
        task_id="label",
        conn_id="warehouse",
        sql="SELECT * FROM notes",
        key="id",
        row_prompt="{body}",
        system_prompt="Label this.",
        output_type=Literal[tuple(f"label_{n}" for n in range(20))],
        output_table="labels",
        rows_per_request=50,
        concurrency=4,
        reuse=True,
        durable=True,
        retries=1,
        retry_delay=0,
        on_execute_callback=lambda _: Path(os.environ["CHAOS_FOLDER"], f"task {os.getpid()}").touch(),
    ).expand(shard=[(index, 8) for index in range(8)])
