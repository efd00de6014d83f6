"""Where the CPU of rows and of steps goes, by the innermost package on the stack, through OpenAI's SDK."""

import asyncio
import signal
import time
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from airflow.providers.agents import AgentOperator
from pydantic_ai import FunctionToolset

from airflow_provider_agents.testing.task import Instance
from tests.benchmarks.table import row
from tests.benchmarks.table_costs import lookup, model_server, prepare, task

OURS, AGENT, CLIENT, REST = "this provider", "pydantic-ai", "the SDK and HTTP", "the event loop and the rest"
PACKAGES = {"airflow_provider_agents": OURS}
PACKAGES |= dict.fromkeys(("pydantic_ai", "pydantic_graph", "genai_prices"), AGENT)
PACKAGES |= dict.fromkeys(("openai", "httpx2", "httpcore2"), CLIENT)


def owner(frame):
    while frame:
        if frame.f_code is asyncio.BaseEventLoop._run_once.__code__:
            break
        if found := PACKAGES.get(frame.f_globals.get("__name__", "").partition(".")[0]):
            return found
        frame = frame.f_back
    return REST


def shares(job):
    """Signals reach only the main thread, so the agent runs there. All other threads count as this provider's."""
    seconds, clock = Counter(), SimpleNamespace(last=time.thread_time())

    def sample(_, frame):
        seconds[owner(frame)] += time.thread_time() - clock.last
        clock.last = time.thread_time()

    in_place = SimpleNamespace(Thread=lambda target, args, **_: SimpleNamespace(start=lambda: target(*args)))
    others = time.process_time() - time.thread_time()
    signal.signal(signal.SIGPROF, sample)
    signal.setitimer(signal.ITIMER_PROF, 0.002, 0.002)
    try:
        with mock.patch("airflow_provider_agents.runtime.thread.threading", in_place):
            Instance(job).attempt()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    seconds[OURS] += time.process_time() - time.thread_time() - others
    return {name: 100 * seconds[name] / seconds.total() for name in (OURS, AGENT, CLIENT, REST)}


def steps(count):
    def lookup(key: int) -> str:
        return f"row {key:03} " * 128

    tools = {"toolsets": [FunctionToolset([lookup])], "usage_limits": {"request_limit": None}, "durable": True}
    return AgentOperator(task_id="a", prompt="Go.", llm_conn_id="llm", model_id=f"openai-chat:steps-{count}", **tools)


def measure(folder):
    with model_server() as connection:
        prepare(folder / "rows", connection, 2000)
        Instance(task(sql="SELECT * FROM notes LIMIT 50", output_table="warm")).attempt()
        Instance(steps(2)).attempt()
        jobs = {
            "a row with `reuse`": task(reuse=True),
            "a row with a tool": task(toolsets=[FunctionToolset([lookup])]),
            "300 durable steps": steps(300),
        }
        for name, job in jobs.items():
            found = shares(job)
            others = ", ".join(f"{part} {found[part]:.0f}%" for part in (AGENT, CLIENT, REST))
            yield row(f"Share of the CPU of {name}", found[OURS], "%", detail=others)
