"""A run that uses every stored format. `python -m tests.formats.paused` saves it, paused, as the current format."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from airflow.providers.agents import AgentDefinition, AgentPlan, AgentTableOperator, ResourceDescriptor
from airflow.sdk.exceptions import TaskAwaitingInput

from airflow_provider_agents.journal.entries import FORMAT, seal
from airflow_provider_agents.sandbox.registry import Sandboxes, SandboxRecord
from airflow_provider_agents.testing import ScriptedModel, approve, call
from airflow_provider_agents.testing.task import Instance
from tests.formats.files import encoded
from tests.support.agents import agent, sandbox
from tests.support.teams import Echo, Till

TEAM = AgentDefinition(
    resources={"till": ResourceDescriptor(Till)},
    subagents={"kid": AgentDefinition(llm_conn_id="kid", toolsets=["till"]), "echo": ResourceDescriptor(Echo)},
)


def instance(plan, bank):
    root = ScriptedModel(
        call("run_command", command="echo 42 >a.txt; ln -s a.txt link; seq 9000"),
        [call("subagent_kid", input="Count."), call("subagent_echo", input="Hello.")],
        call("pay", to="alice"),
        call("pay", to="bob"),
        call("read_file", path="link"),
        lambda turn: [str(result) for result in turn.results[1:]],
    )
    toolsets = [sandbox(checkpoint=True, max_output_bytes=50_000), bank.tools(requires_approval=True)]
    own = {"llm_conn_id": "root", "toolsets": toolsets, "output_type": list[str], "on_divergence": "fail"}
    models = {"root": root, "kid": ScriptedModel(call("total"), lambda turn: turn.results[0])}
    return Instance(agent(durable=True, **plan.arguments | own), models, run_id="paused")


def table(folder, bank):
    os.environ["AIRFLOW_CONN_FORMATS"] = json.dumps({"conn_type": "sqlite", "host": f"{folder}/db"})
    query = {"conn_id": "formats", "sql": "SELECT 1 AS id UNION SELECT 2", "key": "id", "row_prompt": "{id}"}
    own = {"toolsets": [bank.tools()], "concurrency": 1, "durable": True, "on_divergence": "fail"}
    model = ScriptedModel(lambda turn: call("pay", to=turn.prompt), lambda turn: turn.results[0])
    return Instance(AgentTableOperator(task_id="table", output_table="out", **query, **own), model)


if __name__ == "__main__":
    from tests.support.agents import Bank

    with tempfile.TemporaryDirectory() as folder:
        os.environ["AIRFLOW__AGENTS__CHECKPOINT_PATH"] = folder
        paused = instance(plan := AgentPlan.compile(TEAM), Bank())
        with suppress(TaskAwaitingInput):
            paused.attempt()
        paused.answer(approve())
        with suppress(TaskAwaitingInput):
            paused.attempt(resumed=True)
        files = encoded(Path(folder))
        (killed := table(folder, Bank())).store.crash_at = [5]
        with suppress(Exception):
            killed.attempt()
    orphan = SandboxRecord.of(sandbox()._config.backend, "airflow-agent-orphan")
    orphan = orphan.model_copy(update={"host": None, "locator": {}})
    saved = {
        "plan": plan.model_dump(mode="json"),
        "state": paused.store.values | {"agents/sandboxes": json.dumps(seal(Sandboxes(records=[orphan])))},
        "table": killed.store.values,
        "checkpoints": files,
    }
    Path(__file__).with_name(f"{FORMAT}.json").write_text(json.dumps(saved, indent=1) + "\n")
