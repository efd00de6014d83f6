"""Three hundred steps with 1 KB results, in turn on bare pydantic-ai and as a durable task. Each notes its CPU time."""

import os
import time
from contextlib import contextmanager

from airflow.providers.agents import AgentOperator
from airflow.sdk import DAG, chain, task
from pydantic_ai import Agent, FunctionToolset, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from airflow_provider_agents.garbage import rarer_collections
from airflow_provider_agents.testing import ScriptedModel, call
from tests.support.facts import note

STEPS, ROUNDS = 300, int(os.environ.get("ROUNDS", 5))
LIMITS = UsageLimits(request_limit=None)


def lookup(key: int) -> str:
    return f"row {key:03} " * 128


def scripted():
    return ScriptedModel(*(call("lookup", key=n) for n in range(STEPS)), "hello")


def openai():
    return OpenAIChatModel(f"steps-{STEPS}", provider=OpenAIProvider(base_url=os.environ["MODEL_URL"], api_key="none"))


MODELS = {"scripted": scripted, "openai": openai}


@contextmanager
def measured(name):
    started = time.process_time()
    yield
    note(name, time.process_time() - started)


class Measured(AgentOperator):
    def execute(self, context):
        with measured(f"{self.dag_id} ours"):
            assert super().execute(context) == "hello"


@task
def bare(name):
    with measured(f"{name} bare"):
        assert Agent(MODELS[name](), tools=[lookup]).run_sync("Go.", usage_limits=LIMITS).output == "hello"


@task
def writes(name, task_state_store):
    """What Airflow spends on storing a reply and a result for each step, whoever stores them."""
    with measured(f"{name} writes"), rarer_collections():
        for n in range(2 * STEPS):
            task_state_store.set(f"step/{n}", "x" * 700)


scripted().serve("scripted")
for name in MODELS:
    with DAG(name):
        ours = {"llm_conn_id": name, "toolsets": [FunctionToolset([lookup])], "usage_limits": LIMITS, "durable": True}
        order = []
        for n in range(ROUNDS):
            order += [bare.override(task_id=f"bare{n}")(name), Measured(task_id=f"ours{n}", prompt="Go.", **ours)]
            order.append(writes.override(task_id=f"writes{n}")(name))
        chain(*order)
