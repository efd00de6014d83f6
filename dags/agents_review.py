"""An agent that needs approval for each payment, and a review of its summary.

Run `airflow dags test agents_review`, and answer from a second terminal with the commands that it prints.
The payments are log lines. The model is a script, not an LLM, unless AIRFLOW_CONN_REVIEW_LLM holds a connection.
"""

import os
from datetime import timedelta

from airflow.providers.agents import idempotency_key
from airflow.sdk import dag, task
from pydantic_ai import FunctionToolset

from airflow_provider_agents.testing import ScriptedModel, call

payments = FunctionToolset()


@payments.tool_plain(requires_approval=True)
def pay(invoice: str, amount: int) -> str:
    """Pay an invoice."""
    print(f"Paying {amount} for {invoice} with key {idempotency_key()}")
    return f"Paid {invoice}."


def revise(turn):
    return [*turn.results, f"Note: {turn.prompt.splitlines()[-1]}"]


if "AIRFLOW_CONN_REVIEW_LLM" not in os.environ:
    ScriptedModel(
        [call("pay", invoice="INV-1", amount=120), call("pay", invoice="INV-2", amount=9000)],
        lambda turn: turn.results,
        revise,
        revise,
    ).serve("review_llm")


@dag
def agents_review():
    @task.agent(
        llm_conn_id="review_llm",
        toolsets=[payments],
        output_type=list[str],
        durable=True,
        enable_hitl_review=True,
        max_hitl_iterations=3,
        hitl_timeout=timedelta(days=1),
        retries=2,
    )
    def settle():
        return "Pay 120 for INV-1 and 9000 for INV-2, and list what happened to each."

    @task
    def announce(lines: list[str]):
        print(*lines, sep="\n")

    announce(settle())


agents_review()
