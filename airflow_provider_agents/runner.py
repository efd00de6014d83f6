"""One run: a job and its journal go in, and `Done` comes out or a `Pause` is raised."""

from __future__ import annotations

import contextvars
import itertools
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import Agent, AgentRunResult, RunUsage, UnexpectedModelBehavior
from pydantic_ai.durable_exec import replay_scope
from pydantic_core import to_jsonable_python

from airflow_provider_agents.engine import Engine
from airflow_provider_agents.errors import Pause, Rewound, UnrecordableStep
from airflow_provider_agents.human.desk import Desk
from airflow_provider_agents.job import Done, Job
from airflow_provider_agents.journal import chain
from airflow_provider_agents.journal.budget import Budget
from airflow_provider_agents.journal.journal import Journal
from airflow_provider_agents.journal.report import Report
from airflow_provider_agents.journal.scope import AlreadyFinished, Scope
from airflow_provider_agents.journal.values import digest, masked
from airflow_provider_agents.sandbox.checkpoints.objects import Objects
from airflow_provider_agents.sandbox.ledger import Ledger
from airflow_provider_agents.sandbox.pool import Pool
from airflow_provider_agents.sandbox.toolset import SandboxToolset, declare, recipe_of
from airflow_provider_agents.subagents.compiler import LIMITS
from airflow_provider_agents.subagents.delegation import Delegation
from airflow_provider_agents.subagents.member import Crew, Member, running_member
from airflow_provider_agents.subagents.resources import Resources
from airflow_provider_agents.validation import rules
from airflow_provider_agents.validation.guard import Guard
from airflow_provider_agents.validation.walk import walk

_RETRIES = 3
_REWINDS = 10


async def run(job: Job, journal: Journal, report: Report) -> Done:
    nodes = walk({**job.live, "capabilities": job.capabilities, "agent_params": job.agent_params})
    sandboxes = [(node, place) for node, place in nodes if isinstance(node, SandboxToolset)]
    ledger = Ledger(journal.store, report.log)
    await ledger.destroy_orphans([recipe_of(toolset).backend for toolset, _ in sandboxes])

    async def once() -> Done:
        if stranded := await chain.repair(journal):
            labels = "; ".join(entry.label for entry in stranded)
            report.log.warning("These steps used files that an edit has taken back, so they run again: %s.", labels)
        with replay_scope():
            this = Run(job, journal, report, ledger)
            async with this.pool:
                for toolset, place in sandboxes:
                    declare(toolset, place, this.pool)
                return await this.finish()

    for _ in range(_REWINDS):
        with suppress(Rewound):
            return await once()
        journal.forgive()
    return await once()


@dataclass(frozen=True)
class Shared:
    """What the run of one row has from its table."""

    budget: Budget
    resources: Resources
    path: str = ""
    deliver: Callable[[Any], Awaitable[None]] | None = None
    """Takes the output before it is recorded as final, and may refuse it."""
    agents: list[Agent[Any, Any]] = field(default_factory=list)
    """Holds the one agent that serves every row, since building it costs as much as running it."""


_row_run: contextvars.ContextVar[Run] = contextvars.ContextVar("row_run")


@dataclass(frozen=True)
class _OfRunningRow:
    """Stands for a part of whichever row's run is calling."""

    part: str

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(_row_run.get(), self.part), name)


class Run:
    def __init__(self, job: Job, journal: Journal, report: Report, ledger: Ledger, row: Shared | None = None) -> None:
        self.job, self.journal, self.row = job, journal, row
        budget, path = (row.budget, row.path) if row else (Budget(journal, job.limits), "")
        self.scope = Scope(journal, report, budget, job.on_divergence, path)
        flags = {"durable": journal.attempt.durable, "enable_hitl_review": job.review_rounds}
        guard = self.guard = Guard(journal, rules.flagged(flags), [rules.TABLE] if row else [])
        objects = Objects(job.identity, journal.head.id, durable=journal.attempt.durable)
        self.pool = Pool(journal, ledger, objects, guard.admit)
        self.desk = Desk(journal, job.reply, job.answer_within, lambda: guard.refuse([rules.APPROVAL]), self.pool.files)
        identity = digest(job.identity, journal.head.generation)
        self.crew = Crew(job.live, identity, contextvars.copy_context(), self._child, lambda: not guard.fleeting)
        self.root = Member(self.crew, job.plan, self.scope)
        if row:
            self.root.resources = row.resources

    async def finish(self) -> Done:
        job, journal, scope = self.job, self.journal, self.scope
        if (recorded := scope.find("result")) and not self._terms().items() <= recorded.fingerprint.items():
            await journal.withdraw([recorded], "a change of the task's arguments")
        try:
            result = await self._converse()
        except AlreadyFinished as finished:
            scope.report.skipped(finished.result)
            return await self._delivered(Done.model_validate(finished.result.data))
        except Pause as pause:
            journal.check()
            question = await self.desk.next_question(self.crew.gave_up)
            self.guard.refuse([rules.APPROVAL if question else rules.LONG_JOB])
            raise question or pause from None
        except Exception as error:
            journal.check()
            if isinstance(error, UnexpectedModelBehavior):
                await scope.withdraw_failing_tail(error)
            raise
        journal.check()
        done = Done(
            output=masked(job.encode(result.output), journal.mask),
            history=None if job.history is None or self.row else journal.mask(result.all_messages_json().decode()),
            exports=await self.pool.export(),
            answers=[{**entry.data, "content": None} for entry in journal.standing() if entry.kind == "answer"],
        )
        try:
            await self._delivered(done)
        except UnexpectedModelBehavior as refusal:
            await scope.withdraw_failing_tail(refusal)
            raise
        await self._record(done)
        return done

    async def _delivered(self, done: Done) -> Done:
        if self.row and self.row.deliver:
            await self.row.deliver(done.output)
        return done

    async def _converse(self) -> AgentRunResult[Any]:
        """Run the root, and again with each request for changes, until an output stands."""
        job, root = self.job, self.root
        running_member.set(root)
        async with nullcontext() if self.row else root.resources:
            agent, deps = await self._root_agent(), job.agent_params.get("deps")
            prompt, history, usage = job.prompt, job.history, RunUsage()
            for number in itertools.count(1):
                options: dict[str, Any] = {"usage": usage, "usage_limits": job.limits, "deps": deps}
                result = await agent.run(
                    prompt, message_history=history, run_id=f"{self.pool.run_id}-{number}", **options
                )
                if not job.review_rounds:
                    break
                job.encode(result.output)  # An output that cannot be returned is not worth a person's time.
                shown = to_jsonable_python(result.output, bytes_mode="base64", inf_nan_mode="strings")
                if (changes := await self.desk.review(self.scope, shown, number, job.review_rounds)) is None:
                    await self.pool.require_unchanged(self.scope, f"review:{number}")
                    break
                prompt, history = f"A reviewer asks for changes to your answer:\n\n{changes}", result.all_messages()
            return result

    async def _root_agent(self) -> Agent[Any, Any]:
        async def require_exports(output: Any) -> Any:
            await self.pool.require_exports(self.scope)
            return output

        job, toolsets = self.job, await self.root.toolsets()
        params = {name: value for name, value in job.agent_params.items() if name != "deps"}
        params["capabilities"] = [*job.capabilities, *(params.get("capabilities") or ())]
        if self.row is None:
            agent = self._agent(self.root, toolsets, job.system_prompt, job.output_type, params)
            agent.output_validator(require_exports)
            return agent
        _row_run.set(self)
        if not self.row.agents:
            root: Any = _OfRunningRow("root")
            self.row.agents.append(self._agent(root, toolsets, job.system_prompt, job.output_type, params))
        return self.row.agents[0]

    async def _child(self, child: Member, toolsets: list[Any], prompt: str, session_id: str) -> Any:
        plan, output_type = child.plan, self.job.live[f"{child.at}output_type"]
        agent = self._agent(child, toolsets, self.journal.mask(plan.system_prompt), output_type, {})
        result = await agent.run(
            prompt,
            deps=self.job.agent_params.get("deps"),
            usage_limits=None if plan.usage_limits is None else LIMITS.validate_python(plan.usage_limits),
            run_id=f"{self.pool.run_id}-{digest(child.scope.path)}",
            conversation_id=session_id,
        )
        return result.output

    def _agent(
        self, member: Member, toolsets: list[Any], system_prompt: str, output_type: Any, given: dict[str, Any]
    ) -> Agent[Any, Any]:
        name = member.scope.agent if member.at else self.job.identity["task_id"]
        params = {"name": name, "retries": _RETRIES, **given}
        extra = params.get("instructions") or []
        settings = params.get("model_settings") or {}
        parts: Any = member.scope, self.pool, self.guard, self.desk
        if isinstance(member, _OfRunningRow):
            parts = map(_OfRunningRow, ("scope", "pool", "guard", "desk"))
        params.update(
            instructions=list(filter(None, [system_prompt, *(extra if isinstance(extra, list | tuple) else [extra])])),
            toolsets=[
                *toolsets,
                *(params.get("toolsets") or ()),
                *([Delegation(member)] if member.plan.subagents else ()),
            ],
            capabilities=[*self.job.instrumentation, *(params.get("capabilities") or ()), Engine(*parts)],
            model_settings=settings if callable(settings) else {"cache": True, **settings},
        )
        return Agent(self.job.models[member.plan.llm_conn_id, member.plan.model_id], output_type=output_type, **params)

    def _terms(self) -> dict[str, str]:
        """What a result depends on besides the first request."""
        job = self.job
        team = job.plan.model_dump(include={"subagents"}, exclude_defaults=True)
        return {"terms": digest(bool(job.review_rounds), job.history is not None, team)}

    async def _record(self, done: Done) -> None:
        first, keep = self.scope.find("model:1"), self.job.keep_transcript
        fingerprint = {**(first.fingerprint if first else {}), **self._terms()}
        entry = self.scope.entry("result", "result", "the run", fingerprint=fingerprint, data=done.model_dump())
        try:
            await self.journal.append(entry, verify=not keep)
        except UnrecordableStep:
            if not keep:
                raise
            return  # The steps give the same result again.
        if not keep:
            await self.journal.erase_before(entry)
