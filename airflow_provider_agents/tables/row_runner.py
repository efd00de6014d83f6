"""From one row to its outcome: the one that the journal has, one from the cache, or that of a run of the agent."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from opentelemetry.trace import NoOpTracer
from pydantic_ai import Agent, ModelAPIError, UsageLimitExceeded, UsageLimits
from pydantic_ai.models import Model
from pydantic_ai.toolsets import AbstractToolset

from airflow_provider_agents.errors import InputError, Queued, UnrecordableStep
from airflow_provider_agents.journal import recovery
from airflow_provider_agents.journal.entries import FAILURE, FORMAT, Entry, Usage
from airflow_provider_agents.journal.fingerprint import DECLARATION, differences, drifted, prompt_digest
from airflow_provider_agents.journal.requests import Request
from airflow_provider_agents.journal.scope import Scope, Work
from airflow_provider_agents.journal.world import world
from airflow_provider_agents.migrations import journal_2
from airflow_provider_agents.models.cached import ReplyCache
from airflow_provider_agents.models.causes import is_about_the_input
from airflow_provider_agents.models.request_keys import RequestKeys, hash_of_definition
from airflow_provider_agents.models.stack import cached
from airflow_provider_agents.runtime.attachments import attach, has_references, is_reference
from airflow_provider_agents.runtime.hashing import hash_of
from airflow_provider_agents.runtime.runner import AgentRunner, TaskServices, root_scope
from airflow_provider_agents.runtime.spec import RunSpec
from airflow_provider_agents.runtime.step_logger import StepLogger
from airflow_provider_agents.subagents.plan_schema import Live
from airflow_provider_agents.tables.direct import DirectRunner, FirstRequest, UnusualReply, is_plain
from airflow_provider_agents.tables.journal import TableJournal, is_inferred
from airflow_provider_agents.tables.outcome import Outcome, State
from airflow_provider_agents.tables.progress import RowWarnings
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.tables.row_cache import RowCache
from airflow_provider_agents.tables.row_index import REJECTED
from airflow_provider_agents.tables.row_log import RowLog
from airflow_provider_agents.validation import rules
from airflow_provider_agents.values.data import digest
from airflow_provider_agents.values.quotes import Quotable, quoting

_REQUESTS_PER_ROW = 50
_MOST_PROBES = 100
_FACTS = ("output", "model", "is_reused", "asked_at", "reviewer", "is_edited")
_ENDINGS = {FAILURE: State.FAILED, REJECTED: State.REJECTED}


class RowTooLong(InputError):
    """The error of a row that has used up its own requests. Its cause is pydantic-ai's."""


class RowRunner:
    """What runs each row. The rows share one agent, since building it costs as much as running it."""

    def __init__(
        self, spec: RunSpec, journal: TableJournal, logger: StepLogger, services: TaskServices, cache: ReplyCache | None
    ) -> None:
        self.model = spec.models[None, None]
        self.cache: RowCache | None = None
        self.spec = replace(spec, limits=replace(spec.limits or UsageLimits(), request_limit=_REQUESTS_PER_ROW))
        self._journal = journal
        self._logger = logger
        self._warnings = RowWarnings(logger)
        self._services = services
        self._replies = cache
        self._keys = RequestKeys(getattr(self.model, "models", [self.model])[0])
        self._whole = AgentRunner(spec, journal, logger, services)
        """Never run. It holds what the rows share: the root's resources, and the refusal of sandboxes."""
        self._whole.sandboxes.admit = self._whole.guard.refuse_in_table
        self._system_parts = hash_of(services.terms.of_the_own_agent or spec.agent_params.get("system_prompt"))
        self._agent: Agent[Any, Any] | None = None
        self.first: FirstRequest | None = None
        self._direct: DirectRunner | None = None

    @asynccontextmanager
    async def opened(self, rows: Iterable[Row], *, may_skip_the_agent: bool, needs_first: bool) -> AsyncIterator[None]:
        """Hold the resources and toolsets open, which would otherwise connect anew for each row."""
        spec = self.spec
        async with self._whole.sandboxes, self._whole.root.resources, AsyncExitStack() as toolsets:
            for toolset in (spec.live[item.live] for item in spec.plan.toolsets if isinstance(item, Live)):
                if isinstance(toolset, AbstractToolset):
                    await world().act_async(partial(toolsets.enter_async_context, toolset))
            await self._prepare(rows, may_skip_the_agent=may_skip_the_agent, needs_first=needs_first)
            if self.cache:
                await self.cache.find_old_results(self._journal.head)
            yield

    async def with_cheaper_model(self, model: Model, rows: Iterable[Row]) -> RowRunner:
        """Return a runner of the same agent on another model, for as long as this one is open."""
        cache = self._replies and ReplyCache(self._replies.store, "cheaper-")
        spec = replace(self.spec, models={**self.spec.models, (None, None): cached(model, cache) if cache else model})
        other = RowRunner(spec, self._journal, self._logger, self._services, cache)
        other._whole = self._whole
        await other._prepare(rows, may_skip_the_agent=True, needs_first=True)
        return other

    async def _prepare(self, rows: Iterable[Row], *, may_skip_the_agent: bool, needs_first: bool) -> None:
        spec = self.spec
        is_direct = may_skip_the_agent and is_plain(spec)
        if is_direct or needs_first or self._replies or self._journal.inherited:
            self.first = await self._learn_first_request(rows)
        if self.first and is_direct and not self.first.is_traced:
            self._direct = DirectRunner(spec, self.first)
        if self.first and self._replies:
            self.cache = RowCache(self._replies, spec, self._keys, self.first, self._direct, self._attached)

    async def known_outcome(self, row: Row, shared_error: str | None) -> Outcome | None:
        """Return a row's outcome, if that needs no run.

        :param shared_error: That of another row with this prompt. A row that has begun goes on by itself.
        """
        recorded = self._recorded(row)
        if shared_error and not (recorded or self._journal.rows.has_begun(row)):
            return Outcome(row, State.FAILED, error=shared_error)
        return recorded or await self._cached(row)

    def has_finished(self, row: Row) -> bool:
        last = next(self._journal.rows.newest_first(row), None)
        return last is not None and self._still_holds(last, row)

    def row_version(self, of_the_prompts: str | None) -> str:
        """Return a hash of the agent's definition, without its model."""
        spec = self.spec
        root = hash_of_definition(self.model, self.first.with_prompt("")) if self.first else spec.system_prompt
        team = spec.plan.model_dump(include={"subagents"}, exclude_defaults=True)
        return digest(root, team, of_the_prompts, length=12)

    async def would_be_bought(self, row: Row) -> bool:
        """Whether the cache lacks even a row's first reply."""
        return not (self.cache and await self.cache.has(row))

    @cached_property
    def version(self) -> str:
        """A hash of all that a row's first request has, but for its prompt."""
        return digest(self.first and self._keys.of(self.first.with_prompt("")))

    def fingerprint_of(self, first: Request) -> dict[str, str]:
        """Return the fingerprint of a row's first request."""
        assert self.first
        terms = self._services.terms
        return (
            self.first.fingerprint
            | {"prompt": prompt_digest(first.messages), DECLARATION: terms.declaration}
            | terms.of_run
        )

    def is_current(self, first_reply: Entry, row: Row) -> bool:
        """Whether a recorded reply is to the request that the row would make today."""
        assert self.first
        return not differences(first_reply.fingerprint, self.fingerprint_of(self.first.with_prompt(row.prompt)))

    async def ask(self, row: Row, log: RowLog, fingerprint: dict[str, str], request: Work) -> None:
        """Make one request, as the first step of a row."""
        logger = StepLogger(self._warnings.of_row(row.label), self._logger.redact)
        await root_scope(self.spec, log, logger, self._services, row.path).model_request(fingerprint, request)
        self._logger.live_steps += 1

    async def run(
        self, row: Row, log: RowLog | None = None, *, may_ask: bool = True, texts: Quotable | None = None
    ) -> Outcome:
        """Run the agent, which replays the row's steps.

        :param may_ask: If false, the row has its first reply, and it is the row's error if that is not enough.
        :param texts: What it may quote, if that is more than its own text.
        """
        log = log or RowLog(self._journal, row)
        logger = StepLogger(self._warnings.of_row(row.label), self._logger.redact)
        outcome = Outcome(row)
        set_aside = len(log.steps.invalidated)
        try:
            with quoting(texts or Quotable(lambda: row.texts)):
                await asyncio.create_task(self._run(outcome, log, logger, may_ask))
        except Queued:
            outcome.state = State.QUEUED
            outcome.has_steps = bool(log.steps.entries) and log.steps.entries[-1].step != FAILURE
            if not log.can_be_replayed:
                outcome.raised = UnrecordableStep(
                    "The row must wait for a batch, and could not go on afterwards: a tool's result cannot be written "
                    "as JSON. Return text, bytes, JSON data or a pydantic model."
                )
        except Exception as error:
            outcome.raised, outcome.failed_step = error, logger.failure(error)
        self._logger.live_steps += logger.live_steps
        outcome.is_replayed = all(step.index < log.inherited for step in log.steps.entries)
        self._logger.replayed_steps += logger.replayed_steps if may_ask or outcome.is_replayed else 0
        if self._replies and not self._replies.store.read_only:
            await self._update_cache(self._replies, outcome, log, log.steps.invalidated[set_aside:])
        return outcome

    def terms_of(self, row: Row) -> dict[str, str]:
        """Return the fingerprint of a row's result."""
        return (self.first.terms if self.first else {}) | self._terms(row)

    def _terms(self, row: Row) -> dict[str, str]:
        """Return what a result depends on that stands in its first request's messages."""
        return {"row": row.prompt_hash[:8], "system parts": self._system_parts}

    def _recorded(self, row: Row) -> Outcome | None:
        """Return a result that fits today's agent, or how the row ended before this try waited."""
        journal, attempt = self._journal, self._journal.attempt
        last = next(journal.rows.newest_first(row), None)
        if last and last["step"] in _ENDINGS and attempt.resumed and last["try_number"] == attempt.try_number:
            facts = last.get("data") or {}
            return Outcome(row, _ENDINGS[last["step"]], error=last["shown"]["Error"], is_recorded=True, **facts)
        if row.error is not None:
            return Outcome(row, State.FAILED, error=row.error)
        if not (last and self._still_holds(last, row)):
            return None
        journal.note_drift(drifted(last["fingerprint"], self.terms_of(row)), self._logger.warning)
        journal.note_replayed_row(row)
        self._logger.replayed_steps += 1
        facts = {name: value for name, value in (last.get("data") or {}).items() if name in _FACTS}
        saved = last.get("reused") and Usage(**last["reused"])
        return Outcome(row, saved=saved, is_replayed=True, is_recorded=True, **facts)

    def _still_holds(self, step: dict[str, Any], row: Row) -> bool:
        """Whether a step is a row's result, and one that today's agent may keep."""
        is_result = step["kind"] == "result" and "reference" not in step and not is_inferred(step)
        may_keep = is_result and self._journal.attempt.durable and self.first is not None
        return may_keep and not differences(step["fingerprint"], self.terms_of(row))

    async def _cached(self, row: Row) -> Outcome | None:
        """Return the output of a cached reply. That leaves no step, so no recording has the row."""
        if self.cache is None or row.needs_review or row.parts or next(self._journal.rows.newest_first(row), None):
            return None
        if outcome := await self.cache.outcome_of(row):
            outcome.fingerprint = self.terms_of(row)
            outcome.is_reused, outcome.is_recorded, outcome.has_steps = True, True, False
        return outcome

    async def _run(self, outcome: Outcome, log: RowLog, logger: StepLogger, may_ask: bool) -> None:
        row = outcome.row
        is_begun = log.find("result", row.path) or (may_ask and log.find("model:1", row.path))
        if self._direct and isinstance(row.prompt, str) and not is_begun:
            scope = root_scope(self.spec, log, logger, self._services, row.path)
            with suppress(UnusualReply):
                return self._answer(outcome, await self._direct.run(row.prompt, scope), scope)
        runner = self._runner(row, log, logger)
        if not may_ask:
            runner.spec = replace(self.spec, limits=UsageLimits(request_limit=1))
        outcome.output = await self._run_agent(runner, row.prompt)
        outcome.is_recorded = runner.was_finished
        return None if runner.was_finished else self._answer(outcome, runner.output, runner.scope)

    def _answer(self, outcome: Outcome, value: Any, scope: Scope) -> None:
        self._journal.raise_fault()
        outcome.turns = scope.turn
        outcome.value, outcome.output = value, self.spec.encode(value)
        outcome.fingerprint = scope.result_terms | self._terms(outcome.row)
        outcome.replies = [step for step in scope.own_steps() if step.kind == "model"]
        last = outcome.replies[-1].reply if outcome.replies else {}
        outcome.model, outcome.asked_at = last.get("model_name", ""), last.get("timestamp")
        outcome.last_replies = [(step.scope, step.step) for step in recovery.last_replies(scope)]

    async def _update_cache(self, cache: ReplyCache, outcome: Outcome, log: RowLog, set_aside: list[Entry]) -> None:
        """Keep a row's replies, unless they may have led to its error."""
        steps = log.active()
        outcome.requests = [step.request for step in (*steps, *set_aside) if step.request]
        if outcome.raised is None or isinstance(outcome.raised, ModelAPIError | UsageLimitExceeded):
            await cache.keep(steps, inherited=log.inherited)
        else:
            await cache.withdraw(step.request for step in set_aside if step.request)
        cache.stop_sharing(step.request for step in log.steps.entries if step.request)
        if saved := [step.reused for step in steps if step.reused]:
            outcome.saved = sum(saved, Usage())
            outcome.is_reused = not any(step.usage and step.usage.requests for step in steps)

    def _runner(self, row: Row, log: RowLog, logger: StepLogger) -> AgentRunner:
        runner = AgentRunner(self.spec, log, logger, self._services, row.path)
        if self._replies and log.head.table_format < FORMAT:
            runner.scope.on_reply = journal_2.name_request
        runner.guard.process_bound.append(rules.TABLE)
        runner.team.may_tell_caller = is_about_the_input  # Or the model would write an outage into each row's result.
        runner.root.resources = self._whole.root.resources
        return runner

    async def _attached(self, prompt: Any) -> Any:
        if not has_references(prompt):
            return prompt
        return await asyncio.to_thread(attach, prompt, self._journal.context.objects(self._journal.head.id))

    async def _run_agent(self, runner: AgentRunner, prompt: Any) -> Any:
        await runner.journal.load_references()
        self._agent = self._agent or await runner.build_agent()
        try:
            return (await runner.run(self._agent, await self._attached(prompt))).output
        except UsageLimitExceeded as error:
            if runner.spec.limits and runner.scope.turn == runner.spec.limits.request_limit:
                raise RowTooLong from error
            raise

    async def _learn_first_request(self, rows: Iterable[Row]) -> FirstRequest | None:
        for row in itertools.islice((row for row in rows if row.error is None), _MOST_PROBES):
            try:
                return await self._probe(row)
            except Exception as error:  # The row will meet it again when it runs.
                if not is_about_the_input(error):
                    raise
        return None

    async def _probe(self, row: Row) -> FirstRequest | None:
        """Run a copy of the row that seems to have a result already, which ends it at its first request."""
        copy = Row({"the first request of": row.label, "": ""})
        log = RowLog(self._journal, copy)
        log.steps.add(Entry(kind="result", step="result", label="", scope=copy.path, data={}))
        runner = self._runner(copy, log, StepLogger(self._logger.quiet(), self._logger.redact))
        seen: list[Any] = []
        runner.scope.on_first_request = lambda *request: seen.extend(request)
        without_files = [part for part in row.prompt if not is_reference(part)] if has_references(row.prompt) else None
        await self._run_agent(runner, row.prompt if without_files is None else without_files or "A file.")
        if not seen:  # A capability answered in the model's place.
            return None
        fingerprint, messages, settings, parameters, ctx = seen
        terms = {name: value for name, value in runner.scope.result_terms.items() if name != "prompt"}
        is_traced = not isinstance(ctx.tracer, NoOpTracer)
        return FirstRequest(terms, fingerprint, list(messages), settings, parameters, is_traced)
