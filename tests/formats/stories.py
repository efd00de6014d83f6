"""Short lives of tasks. Each function yields a task instance, and a name, wherever its stored state is worth a look."""

from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from typing import Literal

from airflow.sdk.exceptions import AirflowFailException, TaskAwaitingInput, TaskDeferred
from pydantic import BaseModel, Field, field_validator
from pydantic_ai import Agent, BinaryContent, FunctionToolset, ModelRetry, RunContext, Tool, ToolReturn

from airflow_provider_agents import (
    Accuracy,
    AgentDefinition,
    AskHumanToolset,
    InternalSubagent,
    Quote,
    SpotCheck,
    idempotency_key,
    unsafe_to_repeat,
)
from airflow_provider_agents.journal.journal import mark_reset
from airflow_provider_agents.testing import (
    ScriptedEmbedder,
    ScriptedModel,
    answer,
    approve,
    call,
    edit,
    reject,
    request_changes,
)
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import agent, clear, retry
from tests.support.tables import embedding, labelling, notes, refused


class Label(BaseModel):
    """What a note is about."""

    team: Literal["billing", "Größe"] = Field(alias="Team")
    amount: Decimal
    note: str | None = None

    @field_validator("note")
    @classmethod
    def trimmed(cls, note):
        return note and note.strip()


def label_of(turn):
    if "bad" in turn.prompt:
        return refused()
    return {"Team": "Größe" if "é" in turn.prompt else "billing", "amount": "0.10" if "?" in turn.prompt else "19.90"}


async def rate(ctx: RunContext, currency: str) -> ToolReturn:
    """Look up a rate of exchange."""
    if currency == "XXX":
        raise ModelRetry("There is no such currency.")
    return ToolReturn({"$": Decimal("1.10"), "raw": b"\xff", "limit": float("inf")}, metadata=ctx.deps)


async def pay(to: str, amount: Decimal = Decimal(1)) -> str:
    """Pay someone."""
    return f"{amount} to {to} as {idempotency_key()}"


def started(task, model, run_id="monday"):
    return Instance(task, model, run_id=run_id, context={"ds": "2026-01-31"})


def tried(instance, *, resumed=False):
    with suppress(TaskAwaitingInput, TaskDeferred, AirflowFailException, ConnectionError):
        instance.attempt(resumed=resumed)
    return instance


def answered(instance, reply):
    instance.answer(reply)
    return tried(instance, resumed=True)


def team(db):
    outage = [ConnectionError("down")]
    model = ScriptedModel(
        call("rate", currency="XXX"),
        call("rate", currency="€"),
        call("pay", to="Åsa"),
        call("pay", to="Åsa"),
        call("subagent_checker", input="Is é right?"),
        lambda turn: outage.pop() if outage else {"Team": "Größe", "amount": "19.90"},
    )
    task = agent(
        durable=True,
        prompt=["Settle {{ ds }}.", BinaryContent(b"\x89PNG", media_type="image/png")],
        system_prompt="Be brief.",
        output_type=Label,
        serialize_output=True,
        toolsets=[FunctionToolset([rate, Tool(pay, metadata=unsafe_to_repeat())])],
        subagents={"checker": InternalSubagent(AgentDefinition(llm_conn_id="child", system_prompt="Check."))},
        agent_params={"deps": {"region": "west"}, "model_settings": {"temperature": 0.5, "timeout": 9}},
    )
    instance = started(task, {task.llm_conn_id: model, "child": ScriptedModel("Yes.")})
    yield "an outage", tried(instance)
    yield "the retry", tried(retry(instance))


def people(db):
    model = ScriptedModel(
        call("ask_human", question="Whom?", choices=["Åsa", "Bo"]),
        call("pay", to="Åsa"),
        call("pay", to="Bo"),
        {"Team": "billing", "amount": "1"},
        {"Team": "Größe", "amount": "2"},
    )
    task = agent(
        durable=True,
        toolsets=[AskHumanToolset(), FunctionToolset([Tool(pay, requires_approval=True)])],
        output_type=Label,
        serialize_output=True,
        enable_hitl_review=True,
        allow_modifications=True,
        max_hitl_iterations=2,
        hitl_timeout=timedelta(days=1),
    )
    yield "a question", tried(instance := started(task, model))
    yield "an answer that is no choice", answered(instance, answer("Cy"))
    yield "a choice", answered(instance, answer("åsa\nAnd soon."))
    yield "an invalid edit", answered(instance, edit({"amount": "much"}, reason="Typo."))
    yield "an edited call", answered(instance, edit({"amount": "2.50"}))
    yield "a rejected call", answered(instance, reject("Not Bo."))
    yield "changes", answered(instance, request_changes("More."))
    yield "an edit that validation changes", answered(instance, edit({"note": " é "}))
    yield "a rejection", answered(instance, reject("No."))
    yield "a clear", tried(clear(instance))
    mark_reset(instance.store)
    yield "a new start", tried(clear(instance))


def no_transcript(db):
    own = Agent(instructions="Be brief.", system_prompt="You pay.", model_settings={"max_tokens": 99}, tools=[pay])
    task = agent(
        agent=own, llm_conn_id="llm", durable=True, keep_transcript=False, require_approval=True, prompt="{{ ds }}"
    )
    yield "a review", tried(instance := started(task, ScriptedModel(call("pay", to="Bo"), "Done.")))
    yield "the end", answered(instance, approve())


def table(run_id="monday", model=None, **arguments):
    given = {"output_type": Label, "concurrency": 1, "durable": True, "on_row_error": "record", **arguments}
    return started(labelling(**given), model or ScriptedModel(label_of), run_id)


def reuse(db):
    notes(db, ["a", "é", "bad", "a", ""])
    arguments = {"reuse": True, "provenance": True, "delete_missing": True, "system_prompt": "Label it."}
    yield "the first night", tried(table(**arguments))
    notes(db, ["a", "é", "new"])
    yield "the second", tried(table("tuesday", **arguments))


def rows_with_tools(db):
    notes(db, ["a", "é"])
    outage = [ConnectionError("down")]
    model = ScriptedModel(
        lambda turn: call("pay", to=turn.prompt),
        lambda turn: outage.pop() if outage and turn.prompt == "é" else label_of(turn),
    )
    instance = table(model=model, toolsets=[FunctionToolset([Tool(pay, metadata=unsafe_to_repeat())])])
    yield "an outage", tried(instance)
    yield "the retry", tried(retry(instance))


def erased_rows(db):
    notes(db, ["a", "é"])
    yield "the end", tried(table(keep_transcript=False, provenance=True, shard=(0, 1)))


def reviewed_rows(db):
    notes(db, ["a", "?b", "?é", "?b", "?e"])
    arguments = {"reuse": True, "allow_modifications": True, "review_when": lambda label: label.amount < 1}
    yield "a question", tried(instance := table(**arguments))
    yield "an invalid edit", answered(instance, edit({"id=1": {"amount": "much"}}, reject_rows={4: "Odd."}))
    yield "edits", answered(instance, edit({"1": {"amount": "5"}, "2": {"note": " é "}}, reject_rows={4: "Odd."}))
    yield "the edit that validation changed", answered(instance, approve())
    yield "the next night", tried(instance := table("tuesday", **arguments))
    yield "the rejected answer again", answered(instance, approve())


def packs(db):
    notes(db, ["a", "é", "c"])
    yield "the end", tried(table(rows_per_request=3, reuse=True))


def batches(db):
    notes(db, ["a", "é"])
    yield "sent", tried(instance := table(batch=True, rows_per_request=2))
    yield "collected", tried(instance, resumed=True)


def parts(db):
    notes(db, ["First one. " * 5 + "\n\n" + "Then é. " * 6])
    model = ScriptedModel(lambda turn: [turn.prompt.split()[-1]])
    arguments = {"split": "body", "max_prompt_tokens": 30, "output_type": list[Quote], "explode": True, "reuse": True}
    yield "joined", tried(table(model=model, **arguments))


def groups(db):
    notes(db, ["a" * 50, "é" * 25])
    arguments = {"sql": "SELECT *, 7 AS batch FROM notes", "group_by": "batch", "combine_prompt": "Sum {batch}."}
    model = ScriptedModel(lambda turn: len(turn.prompt))
    yield "combined", tried(table(model=model, output_type=int, max_prompt_tokens=25, **arguments))


def checks(db):
    notes(db, ["a", "é", "c"])
    known = "SELECT id + 10 AS id, body, 'billing' AS expected_team FROM notes WHERE id < 2"
    arguments = {"checks": [Accuracy(sql=known, at_least=0.5), SpotCheck(rows=2, at_least=0.5)], "reuse": True}
    yield "a spot check", tried(instance := table(**arguments))
    row = instance.run.questions[-1].content[0]["row"]
    yield "one row edited", answered(instance, edit({row: {"amount": "3"}}))


def vectors(db):
    notes(db, ["a b", "é", "a b"])
    task = embedding(reuse=True, concurrency=1, dimensions=2)
    yield "the end", tried(started(task, ScriptedEmbedder(lambda text: [len(text), 0.5])))


STORIES = [
    *(team, people, no_transcript, reuse, rows_with_tools, erased_rows, reviewed_rows),
    *(packs, batches, parts, groups, checks, vectors),
]
