"""Runs one agent in a process of its own, and prints what it measured. It also runs in the peer's environment.

Arguments: `bare`, `ours` or `peer`; the URL of a model server; the number of steps; and how many rounds to time.
"""

import json
import os
import statistics
import sys
import time
import uuid
from types import SimpleNamespace

from airflow.sdk import DAG
from airflow.sdk.execution_time.context import set_current_context


class Store:
    def __init__(self):
        self.values, self.calls, self.written = {}, 0, 0

    def get(self, key, default=None):
        self.calls += 1
        return json.loads(self.values[key]) if key in self.values else default

    def set(self, key, value, **_):
        self.calls += 1
        self.values[key] = json.dumps(value)
        self.written += len(self.values[key])

    def delete(self, key):
        self.calls += 1
        self.values.pop(key, None)


def lookup(key: int) -> str:
    return f"row {key} " * 20


def operator(who):
    if who == "ours":
        from airflow.providers.agents import AgentOperator
    else:
        from airflow.providers.common.ai.operators.agent import AgentOperator
    return AgentOperator


def attempt(who, store, number=1, die_at=None):
    from pydantic_ai import Agent, FunctionToolset, UsageLimits
    from pydantic_ai.capabilities import Hooks

    async def die(ctx, request):
        if ctx.run_step == die_at:
            raise ConnectionError
        return request

    tools, limits = [FunctionToolset([lookup], id="tools")], UsageLimits(request_limit=None)
    if who == "bare":
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        model = OpenAIChatModel(f"steps-{STEPS}", provider=OpenAIProvider(base_url=URL, api_key="none"))
        return Agent(model, toolsets=tools).run_sync("Go.", usage_limits=limits).output
    arguments = {"toolsets": tools, "capabilities": [Hooks(before_model_request=die)] if die_at is not None else []}
    task = operator(who)(task_id="t", prompt="Go.", llm_conn_id="llm", durable=True, usage_limits=limits, **arguments)
    names = {"id": uuid.uuid4(), "dag_id": "d", "run_id": "r", "task_id": "t", "map_index": -1, "try_number": number}
    ti = SimpleNamespace(**names, max_tries=1, xcom_push=lambda *args, **kwargs: None, task=task)
    with set_current_context(context := {"ti": ti, "task_instance": ti, "task_state_store": store, "task": task}):
        return task.execute(context)


def run(who, rounds):
    figures, cpu = {"began": time.time()}, []
    for _ in range(rounds + (STEPS < 500)):  # A shorter run gets one round more, to warm up.
        store, started = Store(), time.process_time()
        assert attempt(who, store) == "hello"
        cpu.append(time.process_time() - started)
    figures |= {"cpu": statistics.median(cpu[-rounds:]), "calls": store.calls, "bytes": store.written}
    if who != "bare" and STEPS == 100:
        try:
            attempt(who, store := Store(), die_at=STEPS + 1)
        except ConnectionError:
            started = time.perf_counter()
            attempt(who, store, number=2, die_at=-1)
            figures["replay"] = time.perf_counter() - started
    return figures


def parse(who):
    started = time.perf_counter()
    if who == "bare":
        import pydantic_ai  # noqa: F401
    else:
        with DAG("d"):
            for n in range(200):
                operator(who)(task_id=f"t{n}", prompt="Go.", llm_conn_id="llm")
    return {"seconds": time.perf_counter() - started}


if __name__ == "__main__":
    who, URL, STEPS, rounds = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    connection = {"host": URL, "password": "none", "extra": {"model": f"openai-chat:steps-{STEPS}"}}
    os.environ["AIRFLOW_CONN_LLM"] = json.dumps({"conn_type": "pydanticai", **connection})
    print("\n" + json.dumps(run(who, rounds) if rounds else parse(who)))
