"""A durable task against the same agent in bare pydantic-ai. A step is a model reply and its tool call."""

import asyncio
import collections
import json
import multiprocessing
import os
import time

from pydantic_ai import Agent, FunctionToolset, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from airflow_provider_agents.testing import ScriptedModel, call
from airflow_provider_agents.testing.task import Instance, MemoryStore
from tests.benchmarks.table import against, medians, row
from tests.support import llm
from tests.support.agents import agent

LIMITS = UsageLimits(request_limit=None)


class CountingStore(MemoryStore):
    calls = 0

    def get(self, key):
        self.calls += 1
        return super().get(key)

    def set(self, key, value):
        self.calls += 1
        super().set(key, value)

    def delete(self, key):
        self.calls += 1
        super().delete(key)


def lookup(key: int) -> str:
    return f"row {key} " * 20


def run(steps):
    tools, stores = FunctionToolset([lookup]), []
    task = agent(durable=True, toolsets=[tools], usage_limits=LIMITS)

    def model():
        return ScriptedModel(*(call("lookup", key=n) for n in range(steps)), "done")

    def ours():
        stores.append(CountingStore())
        Instance(task, model(), stores[-1]).attempt()

    def bare():
        asyncio.run(Agent(model(), toolsets=[tools]).run("Go.", usage_limits=LIMITS))

    cpu = medians(ours, bare, rounds=max(3, 500 // steps), clock=time.process_time)
    return *cpu, stores[-1].calls, sum(map(len, stores[-1].values.values()))


def over_http(steps, url):
    """The same with the OpenAI client, whose server is in another process so that its CPU is not counted."""
    connection = {"conn_type": "agents_llm", "host": url, "extra": {"model": f"openai-chat:steps-{steps}"}}
    os.environ["AIRFLOW_CONN_BENCH"] = json.dumps(connection)
    tools = FunctionToolset([lookup])
    task = agent(durable=True, toolsets=[tools], usage_limits=LIMITS, llm_conn_id="bench")

    def bare():
        model = OpenAIChatModel(f"steps-{steps}", provider=OpenAIProvider(base_url=url, api_key="none"))
        assert asyncio.run(Agent(model, toolsets=[tools]).run("Go.", usage_limits=LIMITS)).usage.tool_calls == steps

    return medians(lambda: Instance(task).attempt(), bare, rounds=max(1, 300 // steps), clock=time.process_time)


def serve(pipe):
    with llm.serving() as server:
        server.requests = collections.deque(maxlen=0)
        pipe.send(server.url)
        pipe.recv()


def measure(folder):
    processes = multiprocessing.get_context("spawn")
    near, far = processes.Pipe()
    processes.Process(target=serve, args=(far,), daemon=True).start()
    url = near.recv()
    for steps in (10, 100, 500):
        ours, bare = over_http(steps, url)
        yield row(f"CPU at {steps} steps, OpenAI client", ours / bare, "x", most=1.5, detail=against(ours, bare))
    near.send("stop")

    added, calls, stored = {}, {}, {}
    for steps in (10, 100, 500):
        ours, bare, calls[steps], size = run(steps)
        added[steps], stored[steps] = (ours - bare) / steps, size / steps
        yield row(f"CPU at {steps} steps, model in the process", ours / bare, "x", most=1.5, detail=against(ours, bare))
    flat = against(added[500], added[10])
    yield row("CPU added per step at 500 steps, to 10", added[500] / added[10], "x", most=1.5, detail=flat)
    yield row("Store calls per further step", (calls[500] - calls[10]) / 490, "", most=3)
    sizes = f"{stored[500]:,.0f} bytes against {stored[10]:,.0f}"
    yield row("Storage per step at 500 steps, to 10", stored[500] / stored[10], "x", most=1.1, detail=sizes)
