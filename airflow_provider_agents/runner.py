"""One agent run: a job and its journal go in, and `Done` comes out or `Waiting` is raised."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from pydantic import BaseModel
from pydantic_ai import Agent, AgentRunResult, ModelMessage, UnexpectedModelBehavior, UsageLimits
from pydantic_ai.durable_exec import replay_scope
from pydantic_ai.models import Model
from pydantic_core import to_jsonable_python

from airflow_provider_agents.engine import Engine
from airflow_provider_agents.errors import UnrecordableStep
from airflow_provider_agents.human.desk import Desk
from airflow_provider_agents.human.questions import Reply
from airflow_provider_agents.journal.journal import Journal
from airflow_provider_agents.journal.report import Report
from airflow_provider_agents.journal.scope import AlreadyFinished, OnDivergence, Scope
from airflow_provider_agents.journal.values import masked
from airflow_provider_agents.sandbox.ledger import Ledger
from airflow_provider_agents.sandbox.pool import Pool
from airflow_provider_agents.sandbox.toolset import SandboxToolset, recipe_of
from airflow_provider_agents.validation import rules
from airflow_provider_agents.validation.guard import Guard
from airflow_provider_agents.validation.walk import walk

_RETRIES = 3


@dataclass(frozen=True, kw_only=True)
class Job:
    name: str
    model: Model
    prompt: Any
    system_prompt: str = ""
    output_type: Any = str
    toolsets: Sequence[Any] = ()
    capabilities: Sequence[Any] = ()
    agent_params: Mapping[str, Any] = field(default_factory=dict)
    limits: UsageLimits | None = None
    history: Sequence[ModelMessage] | None = None
    on_divergence: OnDivergence = "rerun"
    keep_transcript: bool = True
    review_rounds: int = 0
    answer_within: timedelta | None = None
    reply: Callable[[], Reply | None] = lambda: None
    encode: Callable[[Any], Any] = to_jsonable_python
    """Turns the output into the JSON data that is kept as the result."""


class Done(BaseModel):
    output: Any = None
    history: Any = None
    exports: dict[str, str] = {}
    answers: list[dict[str, Any]] = []
    """Who decided what, which is kept even when the transcript is not."""


async def run(job: Job, journal: Journal, report: Report) -> Done:
    spent = journal.unreplayable_usage()
    # Without limits of the author's, pydantic-ai's default still stops a loop, but each try gets all of it.
    limits = job.limits or replace(
        default := UsageLimits(), request_limit=(default.request_limit or 0) + spent.requests
    )
    scope = Scope(journal, report, spent.as_run_usage(), limits, job.on_divergence)
    guard = Guard(journal, rules.flagged({"durable": journal.attempt.durable, "enable_hitl_review": job.review_rounds}))
    desk = Desk(scope, job.reply, job.answer_within, lambda: guard.refuse([rules.APPROVAL]))
    ledger = Ledger(journal.store, report.log)
    declared = walk({"toolsets": job.toolsets, "capabilities": job.capabilities, "agent_params": job.agent_params})
    await ledger.destroy_orphans([recipe_of(node).backend for node, _ in declared if isinstance(node, SandboxToolset)])
    await _drop_unfit_result(job, scope)

    async with Pool(journal.head.id, ledger, guard.admit) as pool:
        agent = _agent(job, [Engine(scope, pool, guard, desk)])
        agent.output_validator(pool.require_exports)
        try:
            with replay_scope():
                result = await _converse(job, agent, scope, desk)
        except AlreadyFinished as finished:
            report.skipped(finished.result)
            return Done.model_validate(finished.result.data)
        except Exception as error:
            journal.check()
            if isinstance(error, UnexpectedModelBehavior):
                await scope.withdraw_failing_tail(error)
            raise
        journal.check()
        done = Done(
            output=masked(job.encode(result.output), journal.mask),
            history=None if job.history is None else journal.mask(result.all_messages_json().decode()),
            exports=await pool.export(),
            answers=[{**entry.data, "content": None} for entry in journal.standing() if entry.kind == "answer"],
        )
        await _record(done, job, scope)
        return done


def _agent(job: Job, own_capabilities: Sequence[Any]) -> Agent[Any, Any]:
    params = {"name": job.name, "retries": _RETRIES, **job.agent_params}
    params.pop("deps", None)
    extra = params.get("instructions") or []
    settings = params.get("model_settings") or {}
    params.update(
        instructions=list(filter(None, [job.system_prompt, *(extra if isinstance(extra, list | tuple) else [extra])])),
        toolsets=[*job.toolsets, *(params.get("toolsets") or ())],
        capabilities=[*job.capabilities, *(params.get("capabilities") or ()), *own_capabilities],
        model_settings=settings if callable(settings) else {"cache": True, **settings},
    )
    return Agent(job.model, output_type=job.output_type, **params)


async def _converse(job: Job, agent: Agent[Any, Any], scope: Scope, desk: Desk) -> AgentRunResult[Any]:
    """Run the agent, and again with each request for changes, until an output stands."""
    prompt, history = job.prompt, job.history
    for number in itertools.count(1):
        result = await agent.run(
            prompt,
            message_history=history,
            deps=job.agent_params.get("deps"),
            usage=scope.usage,
            usage_limits=scope.limits,
            run_id=f"{scope.journal.head.id}-{number}",
        )
        if not job.review_rounds:
            break
        job.encode(result.output)  # An output that cannot be returned is not worth a person's time.
        shown = to_jsonable_python(result.output, bytes_mode="base64", inf_nan_mode="strings")
        if (changes := await desk.review(shown, number, job.review_rounds)) is None:
            break
        prompt, history = f"A reviewer asks for changes to your answer:\n\n{changes}", result.all_messages()
    return result


def _terms(job: Job) -> dict[str, str]:
    """What a result depends on besides the model's input."""
    return {"terms": f"reviewed={bool(job.review_rounds)} history={job.history is not None}"}


async def _drop_unfit_result(job: Job, scope: Scope) -> None:
    if (result := scope.find("result")) and not _terms(job).items() <= result.fingerprint.items():
        await scope.journal.withdraw([result], "a change of the task's arguments")


async def _record(done: Done, job: Job, scope: Scope) -> None:
    first = scope.find("model:1")
    fingerprint = {**(first.fingerprint if first else {}), **_terms(job)}
    entry = scope.entry("result", "result", "the run", fingerprint=fingerprint, data=done.model_dump())
    try:
        await scope.journal.append(entry, verify=not job.keep_transcript)
    except UnrecordableStep:
        if not job.keep_transcript:
            raise
        return  # The steps give the same result again.
    if not job.keep_transcript:
        await scope.journal.erase_before(entry)
