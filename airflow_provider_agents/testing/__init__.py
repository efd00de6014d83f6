"""Test agent tasks with no model, no database and no scheduler. See docs/testing.md."""

from airflow_provider_agents.testing.model import ScriptedModel, Turn, call
from airflow_provider_agents.testing.task import TaskRun, approve, reject, request_changes, run_task

__all__ = ["ScriptedModel", "TaskRun", "Turn", "approve", "call", "reject", "request_changes", "run_task"]
