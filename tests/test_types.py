"""What an editor and mypy see in a user's Dag."""

import inspect
import re
import subprocess
import sys

import pytest
from airflow.providers import agents
from airflow.sdk import BaseOperator

from airflow_provider_agents.operators import arguments
from tests.support.airflow import ROOT

CALLS = [
    'AgentOperator(task_id="a", prompt="p"',
    'LLMOperator(task_id="a", prompt="p"',
    'AgentBranchOperator(task_id="a", prompt="p"',
    'AgentTableOperator(task_id="a", sql="s", key="k", row_prompt="p"',
    'EmbedTableOperator(task_id="a", sql="s", key="k", row_prompt="p"',
    "agent_task(task_id='a'",
    "llm_task(task_id='a'",
]


def named(function):
    parameters = inspect.signature(function).parameters.values()
    return {it.name for it in parameters if it.kind is not it.VAR_KEYWORD and it.name != "self"}


def test_the_typed_arguments_are_those_that_the_operators_take():
    typed = arguments.PromptedArguments.__annotations__.keys()
    assert named(agents.AgentOperator.__init__) - typed == set()
    assert typed - named(agents.AgentOperator.__init__) - named(BaseOperator.__init__) == set()


@pytest.mark.lint
def test_mypy_finds_each_misspelt_argument_and_nothing_else(tmp_path):
    lines = ["from airflow.providers.agents import *", "from airflow.providers.agents.testing import ScriptedModel"]
    lines += [f"{call}, durable=True, retries=2)" for call in CALLS]
    wrong = [f"{call}, {mistake})" for call in CALLS for mistake in ("durabel=True", "retries='2'")]
    wrong += ["ScriptedModel(input_token=1)"]
    (tmp_path / "dag.py").write_text("\n".join(lines + wrong))
    argv = [sys.executable, "-m", "mypy", tmp_path / "dag.py"]  # With no other options, it shares mypy's cache.
    found = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    flagged = {int(number) for number in re.findall(r"dag\.py:(\d+): error", found)}
    assert flagged == set(range(len(lines) + 1, len(lines + wrong) + 1)), found
