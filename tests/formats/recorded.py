"""A team's run and a table's, as recordings and as bills. Run this file to save those of a new format."""

import json
import os
import tempfile
from pathlib import Path

from airflow.providers.agents import AgentDefinition, AgentTableOperator

from airflow_provider_agents.recordings.recording import FORMAT
from airflow_provider_agents.testing import ScriptedModel, call, edit
from airflow_provider_agents.testing.context import Upstream
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import Bank, agent, last_result

HERE = Path(__file__).parent


def team():
    kid = AgentDefinition(llm_conn_id="kid", toolsets=[Bank().tools(requires_approval=True)])
    options = {"enable_hitl_review": True, "allow_modifications": True, "durable": True, "llm_conn_id": "root"}
    return agent(prompt="Pay {{ ti.xcom_pull('load') }} on {{ ds }}.", subagents={"kid": kid}, **options)


def table():
    return AgentTableOperator(task_id="t", source="in.jsonl", key="id", row_prompt="{body}", output_path="out.jsonl")


if __name__ == "__main__":
    models = {
        "root": ScriptedModel(call("subagent_kid", input="Pay."), "Done."),
        "kid": ScriptedModel(call("pay", to="Zoe"), last_result),
    }
    one = Instance(team(), models, context={"ds": "2026-01-31"}, upstream=Upstream.of({"load": ("Zoë", 1)}))
    one.store.crash_at = [1]
    one.finish([edit({"to": "Zoë"}), edit("Paid.")]).recording.save(HERE / f"recording-{FORMAT}.json")
    (HERE / "bill-2.json").write_text(json.dumps({"agents/journal": one.store.values["agents/journal"]}) + "\n")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("in.jsonl").write_text('{"id": 1, "body": "größe"}')
        (rows := Instance(table(), ScriptedModel("GRÖSSE")).finish().recording).output = None  # It has a path.
        rows.save(HERE / f"recording-{FORMAT}-table.json")
