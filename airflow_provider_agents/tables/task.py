"""A table task from end to end: Source, Snapshot, Plan, Execute, Review, Sink, with one ledger beside them."""

from __future__ import annotations

import asyncio
import functools
import math
from array import array
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow_provider_agents.errors import Suspend
from airflow_provider_agents.garbage import rarer_collections
from airflow_provider_agents.hitl.coordinator import HITLCoordinator
from airflow_provider_agents.journal.entries import Entry
from airflow_provider_agents.journal.fingerprint import differences
from airflow_provider_agents.migrations import journal_2
from airflow_provider_agents.models.batched import BatchedModel, require_batch_api
from airflow_provider_agents.models.budget import TableBudget
from airflow_provider_agents.models.cached import ReplyCache
from airflow_provider_agents.models.causes import is_about_the_input
from airflow_provider_agents.models.estimates import RequestSize
from airflow_provider_agents.models.pace import Pace
from airflow_provider_agents.models.stack import cached, metered
from airflow_provider_agents.runtime.hashing import hash_of
from airflow_provider_agents.runtime.runner import TaskServices, root_scope, task_services, who_answered
from airflow_provider_agents.runtime.spec import RunResult, RunSpec
from airflow_provider_agents.runtime.step_logger import StepLogger
from airflow_provider_agents.storage.cache import DECISIONS, TaskCache
from airflow_provider_agents.subagents import own
from airflow_provider_agents.tables.batches.rounds import BatchRounds
from airflow_provider_agents.tables.checks.labels import LabelLog
from airflow_provider_agents.tables.checks.stage import CheckStage
from airflow_provider_agents.tables.destination import Deleter, open_sink, result_of
from airflow_provider_agents.tables.execute import Executor
from airflow_provider_agents.tables.held import HeldRows
from airflow_provider_agents.tables.journal import TableJournal
from airflow_provider_agents.tables.ledger import Ledger, Progress
from airflow_provider_agents.tables.outcome import Outcome, State
from airflow_provider_agents.tables.plan import plan
from airflow_provider_agents.tables.progress import recording_progress
from airflow_provider_agents.tables.review import RowReview
from airflow_provider_agents.tables.row import Key, Row
from airflow_provider_agents.tables.row_runner import RowRunner
from airflow_provider_agents.tables.sample import Sampler
from airflow_provider_agents.tables.scheduler import Scheduler
from airflow_provider_agents.tables.sheet.builder import SheetBuilder
from airflow_provider_agents.tables.sinks.shape import Shape
from airflow_provider_agents.tables.snapshot import Snapshot, SnapshotRecord
from airflow_provider_agents.tables.spec import TableSpec
from airflow_provider_agents.tables.writer import WriteBuffer
from airflow_provider_agents.values.columns import MODEL, PROVENANCE
from airflow_provider_agents.values.data import digest

if TYPE_CHECKING:
    from airflow_provider_agents.tables.cascade.stage import CascadeStage


async def run_table(spec: RunSpec, table: TableSpec, journal: TableJournal, logger: StepLogger) -> RunResult:
    async with replace(spec, limits=table.limits).with_deps() as ready:
        return await _run_table(ready, table, journal, logger)


async def _run_table(spec: RunSpec, table: TableSpec, journal: TableJournal, logger: StepLogger) -> RunResult:
    budget = TableBudget(journal, spec.limits, table.concurrency)
    with task_services(spec, journal, logger, budget) as services:
        task = _TableTask(spec, table, journal, logger, services, budget)
        terms = task.result_terms()
        recorded = journal.result_of_erased_steps()
        if recorded and not differences(recorded.fingerprint, terms):
            return RunResult.model_validate(recorded.data)
        result = RunResult(output=await (task.sample(table.sample) if table.sample else task.run()))
        result.answers = who_answered(journal)
        entry = Entry(kind="result", step="result", label="the run", fingerprint=terms, data=result.model_dump())
        await journal.conclude(entry, keep_steps=spec.keep_transcript)
        return result


class _TableTask:
    """One process's part of a table task. A method that has to wait, for a batch or a person, raises `Suspend`."""

    def __init__(
        self,
        spec: RunSpec,
        table: TableSpec,
        journal: TableJournal,
        logger: StepLogger,
        services: TaskServices,
        budget: TableBudget,
    ) -> None:
        self._table = table
        self._journal = journal
        self._logger = logger
        self._services = services
        self._pace = Pace(table.requests_per_minute, table.tokens_per_minute)
        self._rounds: BatchRounds | None = None
        self._batched: BatchedModel | None = None
        self._cache: ReplyCache | None = None
        self._reply = spec.reply
        self._sheet = SheetBuilder(table.layout, journal, is_wanted=spec.keep_transcript)
        journal.model = spec.models[None, None].model_name
        journal.refuses_writes = "sample" if table.sample else ""
        journal.keeps_times = table.provenance
        journal.share_limits(table.shard.count)
        if table.batch:
            require_batch_api(spec.models[None, None])
        models = {key: metered(model, budget, self._pace) for key, model in spec.models.items()}
        if table.batch and not table.sample:
            models[None, None] = batched = self._batched = BatchedModel(models[None, None])
            self._rounds = BatchRounds(batched, table.batch, journal, budget, logger)
        if table.reuse:
            self._cache = ReplyCache(TaskCache(spec.identity, table.reuse, logger, read_only=bool(table.sample)))
            logger.info("Replies are kept for reuse in %s", self._cache.store.path)
        if self._cache and not table.sample:
            models = {key: cached(model, self._cache) for key, model in models.items()}
        # Only a row's own next turn could read its conversation from a prompt cache, and a batch's comes too late.
        has_tools: Any = spec.plan.toolsets or spec.plan.subagents or {"tools", "toolsets"} & spec.agent_params.keys()
        has_tools = has_tools or own.has_tools(spec.live.get(own.AGENT))
        self._spec = replace(spec, models=models, caches_conversation=bool(has_tools) and not table.batch)
        self._cheaper_model = table.cheaper_model and metered(table.cheaper_model, budget, self._pace)

    async def run(self) -> dict[str, Any]:
        """Take every row through the pipeline. After a wait, what is finished comes from the journal."""
        table, journal = self._table, self._journal
        if self._rounds:
            await self._rounds.collect()
        if journal.head.held:
            await self._go_on_with_the_review()
        snapshot = await self._snapshot()
        before = snapshot.record.written_before
        ledger = self._ledger(before.model_copy(update={"rows": before.rows + len(snapshot)}))
        review = await self._review()
        async with self._sheet.saving(snapshot), recording_progress(journal), AsyncExitStack() as stack:
            if len(snapshot) and isinstance(snapshot[0].prompt, str):  # The garbage of files must not linger.
                stack.enter_context(rarer_collections())
            writer = stack.enter_context(
                await self._writer(snapshot.record, snapshot, ledger, review, snapshot.other_keys)
            )
            deleter = Deleter(table, writer.sink, snapshot, journal, self._logger)
            await asyncio.to_thread(deleter.check)
            agent = await stack.enter_async_context(self._agent(snapshot))
            review.old_results = agent.cache.old_results if agent.cache else None

            checked = await self._check(snapshot, agent, review, writer)
            cascade = await self._cascade(snapshot, agent, review)
            for outcome in checked:
                await writer.add(cascade.note(outcome) if cascade else outcome)

            async def deliver(outcome: Outcome) -> None:
                outcome = review.settle(outcome)
                await writer.add(cascade.note(outcome) if cascade else outcome)

            executor = Executor(table, agent, journal, ledger, self._logger, deliver)
            has_enough = self._rounds.has_enough if self._rounds else lambda: False
            scheduler = Scheduler(
                ledger, snapshot.__getitem__, executor, writer.flush, table.concurrency, not table.batch, has_enough
            )
            if cascade:
                await self._ask_some(cascade, scheduler, writer)
            else:
                await self._ask_all(snapshot, scheduler)
            if ledger.count(State.QUEUED, State.HELD):  # No batch is bought, and no one asked, for a run that fails.
                ledger.require_rate()
            if self._rounds:
                await self._rounds.settle()
                if ledger.count(State.QUEUED):
                    await journal.record_progress()
                    await self._rounds.send()
            await self._ask_people(review, writer)
            await writer.finish()
            deleted = await asyncio.to_thread(deleter.delete)
        return await self._report(ledger.progress(), deleted, cascade)

    async def sample(self, count: int) -> dict[str, Any]:
        snapshot = await self._snapshot()
        async with self._agent(snapshot) as agent:
            if self._table.checks:
                await self._check(snapshot, agent, await self._review(), None)
            result = await Sampler(self._table, agent, self._journal, self._logger, self._pace, self._sheet).run(
                snapshot, count
            )
        return result | self._about_the_agent()

    def result_terms(self) -> dict[str, str]:
        """Return all that the task's result depends on. Once the steps are erased, no row can be checked by itself."""
        spec, table, shared = self._spec, self._table, self._services.terms
        destination = table.output_conn_id, table.output_table or str(table.output_path)
        params = {name: spec.agent_params.get(name) for name in ("model_settings", "instructions", "system_prompt")}
        agent: tuple[Any, ...] = shared.declaration, table.layout.schema, hash_of(params), len(spec.history or ())
        agent += tuple(filter(None, [shared.of_the_own_agent]))
        checks = [share for share, _ in table.checks.accuracies], repr(table.checks.spot)
        agent += (*[checks] * bool(table.checks), *["provenance"] * table.provenance)
        return {
            **shared.of_run,
            **{name: value for name, value in shared.of_result.items() if name != "terms"},
            "rows": digest(table.declaration, destination, spec.system_prompt, spec.models[None, None].model_id),
            "agent": digest(
                *agent, *filter(None, [table.sample, table.cascade, table.layout.has_items, table.most_to_delete])
            ),
        }

    async def _check(
        self, snapshot: Snapshot, agent: RowRunner, review: RowReview, writer: WriteBuffer | None
    ) -> list[Outcome]:
        """Checks ask live, since a batch would put off the other rows by a day."""
        if not self._table.checks:
            self._journal.head.checks = {}
            return []
        with self._batched.live() if self._batched else nullcontext():
            stage = CheckStage(self._table, snapshot, agent, self._journal, self._cache, self._logger)
            return await stage.run(review, writer)

    def _about_the_agent(self) -> dict[str, Any]:
        head, table = self._journal.head, self._table
        checks = {"checks": list(head.checks.values())} if table.checks else {}
        return checks | ({"version": head.version} if table.provenance else {})

    async def _ask(self, positions: Sequence[int], scheduler: Scheduler) -> None:
        row_at, reuse = scheduler.row_at, bool(self._table.reuse)
        for wave in plan(positions, row_at, scheduler.ledger, reuse=reuse, is_begun=self._is_begun()):
            await scheduler.run(wave)

    async def _ask_all(self, snapshot: Snapshot, scheduler: Scheduler) -> None:
        ledger = scheduler.ledger
        written = self._written_in_earlier_rounds(snapshot)
        ledger.move_all(written, State.WRITTEN)
        await self._ask(range(len(snapshot)), scheduler)
        # The destination may have been replaced since, or the agent edited.
        if self._rounds and written and (self._rounds.has_unclaimed_results or not ledger.count(State.QUEUED)):
            ledger.move_all(written, State.PLANNED)
            await scheduler.run(written)

    async def _ask_some(self, cascade: CascadeStage, scheduler: Scheduler, writer: WriteBuffer) -> None:
        """Ask about the rows that a cascade chooses, and write what it infers for the others."""
        async for positions in cascade.waves():
            await self._ask(positions, scheduler)
            if scheduler.ledger.count(State.QUEUED):
                return
        scheduler.ledger.require_rate()
        for outcome in cascade.inferred():
            if scheduler.ledger.state(outcome.row.position) is State.PLANNED:
                await writer.add(outcome)
            if scheduler.ledger.failure:
                break
        await writer.flush()

    async def _cascade(self, snapshot: Snapshot, agent: RowRunner, review: RowReview) -> CascadeStage | None:
        if self._table.cascade is None:
            return None
        from airflow_provider_agents.tables.cascade.stage import CascadeStage  # It needs an extra.

        ask_cheaply = functools.partial(self._ask_cheaply, snapshot, agent)
        cascade = CascadeStage(self._table, snapshot, agent, review, self._journal, self._logger, ask_cheaply)
        if self._cache:
            await cascade.remember_in(self._cache.store)
        return cascade

    async def _ask_cheaply(
        self, snapshot: Snapshot, agent: RowRunner, positions: Sequence[int], note: Callable[[Outcome], None]
    ) -> None:
        """Have a cascade's cheaper model answer rows, live. One that it fails on is left to the task's model."""
        assert self._cheaper_model
        table, ledger = replace(self._table, batch=None), Ledger(Progress(rows=len(snapshot)), max_error_rate=1)

        async def deliver(outcome: Outcome) -> None:
            if outcome.raised and not is_about_the_input(outcome.raised):
                raise outcome.raised
            if outcome.raised is None:
                note(outcome)

        async def flush() -> None:
            if self._cache:
                await self._cache.store.save()
            if ledger.failure:
                raise ledger.failure

        def row_at(position: int) -> Row:
            return snapshot[position].asked_by("the cheaper model")

        agent = await agent.with_cheaper_model(self._cheaper_model, snapshot)
        executor = Executor(table, agent, self._journal, ledger, self._logger, deliver)
        await self._ask(positions, Scheduler(ledger, row_at, executor, flush, table.concurrency, False))

    async def _go_on_with_the_review(self) -> None:
        """Write the rows that have been decided, and ask about the next, with no look at any other row."""
        record = await SnapshotRecord.stored(self._journal)
        assert record
        ledger = self._ledger(self._journal.progress())
        review = await self._review()
        await review.held.next_ids()
        with await self._writer(record, review.held.rows(), ledger, review) as writer:
            async with self._sheet.saving(None):
                await self._ask_people(review, writer)

    async def _ask_people(self, review: RowReview, writer: WriteBuffer) -> None:
        try:
            await review.labels.record()
            while review.held:
                for outcome in await review.ask():
                    await writer.add(outcome)
                await review.labels.record()
                await writer.flush()
        except Suspend as suspend:
            await review.held.store([row["id"] for row in suspend.questions[0].question.content])
            await self._journal.record_progress()
            raise

    async def _snapshot(self) -> Snapshot:
        await self._journal.load_rows()
        reviews = bool(self._spec.review_when or self._table.checks.spot)
        return await Snapshot.take(self._table, self._journal, self._logger, reviews=reviews)

    def _ledger(self, before: Progress) -> Ledger:
        ledger = Ledger(before, self._table.max_error_rate)
        self._journal.progress = ledger.progress
        return ledger

    def _written_in_earlier_rounds(self, snapshot: Snapshot) -> Sequence[int]:
        """Return the rows that only the last of many rounds has to write again."""
        if not (self._rounds and self._rounds.is_held_back):
            return ()
        return array("Q", (row.position for row in snapshot if self._journal.rows.has_result(row)))

    def _is_begun(self) -> Callable[[Row], bool]:
        was_queued = journal_2.queued_rows(self._journal)
        return lambda row: bool(self._journal.inherited) and (self._journal.rows.has_begun(row) or was_queued(row.path))

    async def _review(self) -> RowReview:
        spec, journal, mailbox = self._spec, self._journal, self._services.mailbox

        async def no_files(*_: Any) -> None:
            pass

        await mailbox.close_if_answered(journal)
        hitl = HITLCoordinator(
            journal, mailbox, self._reply, spec.answer_within, spec.allows_edits, lambda _: None, no_files
        )
        self._reply = None  # It is for the first question that this process meets.
        scope = root_scope(spec, journal, self._logger, self._services, "")
        table = self._table
        may_have_asked = spec.review_when or journal.head.held or table.checks.spot or table.reviewed_rows
        asked = await mailbox.question() if may_have_asked else None
        kept = await self._cache.store.folder(DECISIONS) if self._cache else None
        return RowReview(hitl, scope, spec, HeldRows(journal), asked, kept, LabelLog(table, journal))

    @asynccontextmanager
    async def _agent(self, snapshot: Snapshot) -> AsyncIterator[RowRunner]:
        """Open the agent, once the rows that it will be paid for can be found again."""
        if self._journal.attempt.durable or self._table.may_overwrite_source:
            await snapshot.store()
        agent = RowRunner(self._spec, self._journal, self._logger, self._services, self._cache)
        table = self._table
        needs_first = table.rows_per_request > 1 or any([table.cascade, table.shaping, table.checks, table.provenance])
        async with agent.opened(
            snapshot.with_labelled(), may_skip_the_agent=table.may_skip_the_agent, needs_first=needs_first
        ):
            if agent.first and table.rows_per_request > 1:
                empty = agent.first.with_prompt("")
                self._sheet.shared_tokens = RequestSize.of(empty.messages, None, empty.parameters).tokens
            if table.checks or table.provenance:
                self._journal.head.version = agent.row_version(snapshot.record.prompt_version)
            yield agent

    async def _writer(
        self, record: SnapshotRecord, rows: Iterable[Row], ledger: Ledger, review: RowReview, others: Iterable[Key] = ()
    ) -> closing[WriteBuffer]:
        table = self._table
        has_errors = table.record_errors or review.may_reject or bool(table.checks.spot)
        origin = PROVENANCE if table.provenance else [MODEL] if table.cascade else []
        shape = Shape(record.key_types, table.layout, has_errors, origin=origin)
        self._journal.output_columns = shape.kinds
        sink = await asyncio.to_thread(open_sink, self._table, self._spec.identity, shape, rows, others)
        return closing(
            WriteBuffer(
                self._table, sink, ledger, self._journal, self._cache, self._logger, review.hold_again, self._sheet
            )
        )

    async def _report(self, progress: Progress, deleted: int, cascade: CascadeStage | None) -> dict[str, Any]:
        table = self._table
        output = result_of(table, progress, deleted) | self._about_the_agent()
        await self._journal.record_progress()
        if table.reuse:
            saving = f", which saved {progress.saved}" if progress.saved.requests else ""
            self._logger.info("Reused %d of %d rows%s.", progress.reused, progress.rows, saving)
        if cascade:
            agreement = math.floor(round(cascade.agreement * 10_000, 6)) / 10_000
            output |= {
                "asked": progress.rows - progress.inferred,
                "inferred": progress.inferred,
                "agreement": agreement,
            }
        if cascade and progress.inferred:
            text = "Inferred %d of %d rows. At least %s of all rows have the model's answer."
            self._logger.info(text, progress.inferred, progress.rows, f"{agreement:.2%}")
        return output
