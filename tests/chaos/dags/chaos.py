"""The Dags of `make chaos`. `control` is broken on purpose, to show that each count can fail."""

import os
from datetime import timedelta

from airflow.providers.agents import (
    AgentDefinition,
    AgentOperator,
    AgentTableOperator,
    AskHumanToolset,
    LocalSandboxBackend,
    SandboxToolset,
    SQLToolset,
)
from airflow.sdk import DAG, task
from pydantic_ai import FunctionToolset, Tool

from tests.chaos import work
from tests.chaos.faults import Board
from tests.chaos.inside import Victim, Watched, changing_tools
from tests.chaos.work import Label, Report

VICTIM = "{{ params.board }} {{ ti.task_id }} {{ ti.map_index }}"
ROWS = {"conn_id": "warehouse", "key": "id", "row_prompt": "{body}", "reuse": True}


class Agent(Victim, AgentOperator):
    pass


class Table(Victim, AgentTableOperator):
    pass


@task
def arguments(name, params=None):
    board, night, count = params["board"], params["night"], params[name]
    if name == "agent":
        return [{"prompt": "Go."}] * count
    if name == "table":
        return [{"shard": (n, count), "output_table": f"{board}_table_{night}"} for n in range(count)]
    return [{"llm_conn_id": f"{board}_{n}", "output_table": f"{board}_batch_{n}_{night}"} for n in range(count)]


@task(trigger_rule="all_done")
def downstream(reports, params=None):
    for index, report in enumerate(reports or ()):
        Board(params["board"]).note(f"agent {index}", "output", report.spelled())


for dag_id in ("chaos", "control"):
    params = {"board": "", "night": 1, "agent": 0, "table": 0, "batch": 0}
    with DAG(dag_id, params=params, default_args={"retries": 60, "retry_delay": timedelta()}, max_active_tasks=99):
        backend = LocalSandboxBackend(root=f"{os.environ['CHAOS_FOLDER']}/control" if dag_id == "control" else None)
        exports = {"log": "s3://s3@chaos/exports/{{ params.board }}/{{ ti.map_index }}"}
        sandbox = SandboxToolset(backend, exports=exports, checkpoint=True)
        agents = Agent.partial(
            task_id="agent",
            system_prompt=VICTIM,
            toolsets=[
                Watched(sandbox),
                Watched(SQLToolset("warehouse", ["notes"], results_to=sandbox)),
                Watched(FunctionToolset([Tool(work.pay, requires_approval=True)])),
                AskHumanToolset(),
                changing_tools,
            ],
            subagents={
                "clerk": AgentDefinition(system_prompt=VICTIM, toolsets=[Watched(FunctionToolset([work.count]))])
            },
            output_type=Report,
            durable=dag_id == "chaos",
            enable_hitl_review=True,
            allow_modifications=True,
            usage_limits={"request_limit": None},
        ).expand_kwargs(arguments("agent"))
        downstream(agents.output)

        Table.partial(
            task_id="table",
            system_prompt=VICTIM,
            # A rejected row is rightly asked about again, so the second night leaves it out.
            sql=f"SELECT * FROM notes WHERE {{{{ params.night }}}} = 1 OR mod(id, 48) <> {work.REJECTED_ROW}",
            toolsets=[Watched(FunctionToolset([work.lookup])), changing_tools],
            output_type=Label,
            review_when=lambda label: label.is_doubtful,
            allow_modifications=True,
            concurrency=3,
            **ROWS,
        ).expand_kwargs(arguments("table"))

        Table.partial(
            task_id="batch",
            system_prompt=VICTIM,
            sql=f"SELECT * FROM notes WHERE mod(id, 48) < {work.BATCHED_ROWS}",
            toolsets=[Watched(FunctionToolset([work.lookup]))],
            batch=True,
            **ROWS,
        ).expand_kwargs(arguments("batch"))
