"""One run: a job and its journal go in, and `Done` comes out or a `Pause` is raised."""

from __future__ import annotations

import contextvars
import itertools
from contextlib import suppress
from typing import Any

from pydantic_ai import Agent, AgentRunResult, RunUsage, UnexpectedModelBehavior
from pydantic_ai.durable_exec import replay_scope
from pydantic_core import to_jsonable_python

from airflow_provider_agents import assembly
from airflow_provider_agents.engine import Engine
from airflow_provider_agents.errors import Pause, Rewound
from airflow_provider_agents.human.desk import Desk, close_if_answered
from airflow_provider_agents.job import Done, Job
from airflow_provider_agents.journal import chain
from airflow_provider_agents.journal.budget import Budget, read_limits
from airflow_provider_agents.journal.journal import Journal
from airflow_provider_agents.journal.report import Report
from airflow_provider_agents.journal.scope import AlreadyFinished, Scope
from airflow_provider_agents.journal.values import digest, masked
from airflow_provider_agents.sandbox.checkpoints.objects import Objects
from airflow_provider_agents.sandbox.ledger import Ledger
from airflow_provider_agents.sandbox.pool import Pool
from airflow_provider_agents.sandbox.toolset import SandboxToolset, declare, recipe_of
from airflow_provider_agents.subagents.member import Crew, Member, running_member
from airflow_provider_agents.validation import rules
from airflow_provider_agents.validation.guard import Guard
from airflow_provider_agents.validation.walk import walk

_REWINDS = 10


async def run(job: Job, journal: Journal, report: Report) -> Done:
    nodes = walk({**job.live, "capabilities": job.capabilities, "agent_params": job.agent_params})
    sandboxes = [(node, place) for node, place in nodes if isinstance(node, SandboxToolset)]
    ledger = Ledger(journal.store, report.log)
    await ledger.destroy_orphans([recipe_of(toolset).backend for toolset, _ in sandboxes])
    await close_if_answered(journal)

    async def once() -> Done:
        if stranded := await chain.repair(journal):
            labels = "; ".join(entry.label for entry in stranded)
            report.log.warning("These steps used files that an edit has taken back, so they run again: %s.", labels)
        with replay_scope():
            this = Run(job, journal, report, ledger, Budget(journal, job.limits))
            async with this.pool:
                for toolset, place in sandboxes:
                    declare(toolset, place, this.pool)
                return await this.finish()

    for _ in range(_REWINDS):
        with suppress(Rewound):
            return await once()
        journal.forgive()
    return await once()


class Run:
    def __init__(
        self, job: Job, journal: Journal, report: Report, ledger: Ledger, budget: Budget, path: str = ""
    ) -> None:
        self.job, self.journal = job, journal
        self.scope = Scope(journal, report, budget, job.on_divergence, path)
        flags = {"durable": journal.attempt.durable, "enable_hitl_review": job.review_rounds}
        guard = self.guard = Guard(journal, report.log, rules.flagged(flags))
        objects = Objects(job.identity, journal.head.id, durable=journal.attempt.durable)
        self.pool = Pool(journal, ledger, objects, guard.admit)
        self.desk = Desk(journal, job.reply, job.answer_within, lambda: guard.refuse([rules.APPROVAL]), self.pool.files)
        identity = digest(job.identity, journal.head.generation)
        self.crew = Crew(job.live, identity, contextvars.copy_context(), self._child, lambda: not guard.fleeting)
        self.root = Member(self.crew, job.plan, self.scope)

    async def finish(self) -> Done:
        job, journal, scope = self.job, self.journal, self.scope
        if (recorded := scope.find("result")) and not self._terms().items() <= recorded.fingerprint.items():
            await journal.withdraw([recorded], "a change of the task's arguments")
        running_member.set(self.root)
        try:
            result = await self._converse()
        except AlreadyFinished as finished:
            scope.report.skipped(finished.result)
            await self._replayed(done := Done.model_validate(finished.result.data))
            return done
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
            history=None if job.history is None else journal.mask(result.all_messages_json().decode()),
            exports=await self.pool.export(),
            answers=[{**entry.data, "content": None} for entry in journal.standing() if entry.kind == "answer"],
        )
        await self._record(done)
        return done

    async def _converse(self) -> AgentRunResult[Any]:
        async def require_exports(output: Any) -> Any:
            await self.pool.require_exports(self.scope)
            return output

        async with self.root.resources:
            agent = assembly.root_agent(self.job, self.root, self._engine(self.scope), await self.root.toolsets())
            agent.output_validator(require_exports)
            return await self._rounds(agent)

    async def _rounds(self, agent: Agent[Any, Any]) -> AgentRunResult[Any]:
        """Run the root, and again with each request for changes, until an output stands."""
        job = self.job
        prompt, history = job.prompt, job.history
        options: dict[str, Any] = {
            "usage": RunUsage(),
            "usage_limits": job.limits,
            "deps": job.agent_params.get("deps"),
        }
        for number in itertools.count(1):
            result = await agent.run(prompt, message_history=history, run_id=f"{self.pool.run_id}-{number}", **options)
            if not job.review_rounds:
                break
            job.encode(result.output)  # An output that cannot be returned is not worth a person's time.
            shown = to_jsonable_python(result.output, bytes_mode="base64", inf_nan_mode="strings")
            if (changes := await self.desk.review(self.scope, shown, number, job.review_rounds)) is None:
                await self.pool.require_unchanged(self.scope, f"review:{number}")
                break
            prompt, history = f"A reviewer asks for changes to your answer:\n\n{changes}", result.all_messages()
        return result

    async def _child(self, child: Member, toolsets: list[Any], prompt: str, session_id: str) -> Any:
        result = await assembly.child_agent(self.job, child, self._engine(child.scope), toolsets).run(
            prompt,
            deps=self.job.agent_params.get("deps"),
            usage_limits=read_limits(child.plan.usage_limits),
            run_id=f"{self.pool.run_id}-{digest(child.scope.path)}",
            conversation_id=session_id,
        )
        return result.output

    def _engine(self, scope: Scope) -> Engine:
        return Engine(scope, self.pool, self.guard, self.desk)

    def _terms(self) -> dict[str, str]:
        """What a result depends on besides the first request."""
        job = self.job
        team = job.plan.model_dump(include={"subagents"}, exclude_defaults=True)
        return {"terms": digest(bool(job.review_rounds), job.history is not None, team)}

    async def _replayed(self, done: Done) -> None:
        """For a subclass to act on a result that an earlier try recorded."""

    async def _record(self, done: Done) -> None:
        first = self.scope.find("model:1")
        fingerprint = {**(first.fingerprint if first else {}), **self._terms()}
        entry = self.scope.entry("result", "result", "the run", fingerprint=fingerprint, data=done.model_dump())
        await self.journal.conclude(entry, keep_steps=self.job.keep_transcript)
