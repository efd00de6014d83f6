"""An embedding task from end to end: Source, Snapshot, Plan, Execute, Sink."""

from __future__ import annotations

import asyncio
import itertools
from contextlib import AsyncExitStack, closing

from pydantic_ai.models import Model

from airflow_provider_agents.address import TaskIdentity
from airflow_provider_agents.compat.batch_files import unwrapped
from airflow_provider_agents.errors import RunStopped
from airflow_provider_agents.garbage import rarer_collections
from airflow_provider_agents.journal.entries import Entry
from airflow_provider_agents.models.budget import TableBudget
from airflow_provider_agents.models.embedding import EmbeddingAdapter
from airflow_provider_agents.models.pace import Pace
from airflow_provider_agents.models.stack import metered
from airflow_provider_agents.runtime.spec import RunResult
from airflow_provider_agents.runtime.step_logger import StepLogger
from airflow_provider_agents.tables.destination import Deleter, open_sink, result_of
from airflow_provider_agents.tables.embedding.executor import EmbeddingExecutor
from airflow_provider_agents.tables.embedding.store import VectorStore
from airflow_provider_agents.tables.journal import TableJournal
from airflow_provider_agents.tables.ledger import Ledger, Progress
from airflow_provider_agents.tables.plan import plan
from airflow_provider_agents.tables.progress import recording_progress
from airflow_provider_agents.tables.scheduler import Scheduler
from airflow_provider_agents.tables.sheet.builder import SheetBuilder
from airflow_provider_agents.tables.sinks import RowSink, TableSink
from airflow_provider_agents.tables.sinks.shape import Shape, UnknownDimensions
from airflow_provider_agents.tables.snapshot import Snapshot
from airflow_provider_agents.tables.spec import TableSpec
from airflow_provider_agents.tables.writer import WriteBuffer
from airflow_provider_agents.values.columns import MODEL
from airflow_provider_agents.values.data import digest

_MOST_PROBES = 25


async def embed_table(
    model: Model,
    dimensions: int | None,
    table: TableSpec,
    identity: TaskIdentity,
    journal: TableJournal,
    logger: StepLogger,
) -> RunResult:
    adapter = unwrapped(model)
    assert isinstance(adapter, EmbeddingAdapter)
    journal.model = model.model_name
    journal.share_limits(table.shard.count)
    name = model.model_name + (f"/{dimensions}" if dimensions else "")
    budget = TableBudget(journal, table.limits, table.concurrency)
    model = metered(model, budget, Pace(table.requests_per_minute, table.tokens_per_minute))
    snapshot = await Snapshot.take(table, journal, logger, reviews=False)
    ledger = Ledger(Progress(rows=len(snapshot)), table.max_error_rate)
    journal.progress = ledger.progress
    store = await VectorStore.open(digest(model.model_id, model.base_url, dimensions), table, identity, journal, logger)
    longest = await adapter.embedder.max_input_tokens()
    executor = EmbeddingExecutor(table, model, name, dimensions, longest, store, journal)
    try:
        shape = Shape(snapshot.record.key_types, table.layout, table.record_errors, origin=[MODEL])
        shape.dimensions, journal.output_columns = dimensions, shape.kinds
        sink = await _open(table, identity, snapshot, executor, shape)
        sheet = SheetBuilder(table.layout, journal, is_wanted=True)
        writer = WriteBuffer(table, sink, ledger, journal, None, logger, lambda *_: False, sheet)
        async with sheet.saving(snapshot), recording_progress(journal), AsyncExitStack() as stack:
            stack.enter_context(rarer_collections())
            stack.enter_context(closing(writer))
            deleter = Deleter(table, sink, snapshot, journal, logger)
            await asyncio.to_thread(deleter.check)
            await asyncio.to_thread(_require_one_model, table, sink, snapshot, name)
            if journal.attempt.durable:
                await snapshot.store()
            executor.deliver = writer.add
            scheduler = Scheduler(ledger, snapshot.__getitem__, executor, writer.flush, table.concurrency, True)
            for wave in plan(
                range(len(snapshot)), snapshot.__getitem__, ledger, reuse=bool(store), is_begun=lambda _: False
            ):
                await scheduler.run(wave)
            await writer.finish()
            deleted = await asyncio.to_thread(deleter.delete)
    finally:
        journal.limit_is_spent = budget.is_spent()
    await journal.record_progress()
    result = RunResult(output=result_of(table, ledger.progress(), deleted))
    await journal.conclude(
        Entry(kind="result", step="result", label="the run", data=result.model_dump()), keep_steps=True
    )
    return result


async def _open(
    table: TableSpec, identity: TaskIdentity, snapshot: Snapshot, executor: EmbeddingExecutor, shape: Shape
) -> RowSink:
    """A new column of pgvector's needs the length of its vectors, so one text is embedded first."""
    arguments = table, identity, shape, snapshot, snapshot.other_keys
    try:
        return await asyncio.to_thread(open_sink, *arguments)
    except UnknownDimensions:
        for row in itertools.islice((row for row in snapshot if isinstance(row.prompt, str)), _MOST_PROBES):
            if executor.dimensions is None:
                await executor.learn_dimensions(row)
        shape.dimensions = executor.dimensions or 0
        return await asyncio.to_thread(open_sink, *arguments)


def _require_one_model(table: TableSpec, sink: RowSink, snapshot: Snapshot, name: str) -> None:
    """Refuse a table that would keep another model's vectors. A shard's retry no longer knows the others' keys."""
    if not isinstance(sink, TableSink) or table.most_to_delete or not (snapshot.is_new or table.shard.count == 1):
        return
    if others := sink.rows_outside(snapshot.all_keys(), not_of_model=name).rows:
        raise RunStopped(
            f"{others:,} rows of {table.output_table} have vectors whose row_model is not {name!r}, and this run would "
            "not replace them. Vectors of two models do not compare. Select all rows to embed them anew, delete those, "
            "or name another table."
        )
