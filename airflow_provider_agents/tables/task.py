"""A table task from end to end: read the source, open the sink, run the rows, and record the result."""

from __future__ import annotations

import asyncio
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from airflow_provider_agents.journal.entries import Entry
from airflow_provider_agents.journal.fingerprint import differences
from airflow_provider_agents.journal.values import Mask, digest
from airflow_provider_agents.runtime.runner import task_services
from airflow_provider_agents.runtime.spec import RunResult, RunSpec
from airflow_provider_agents.runtime.step_logger import StepLogger
from airflow_provider_agents.runtime.terms import Terms, hash_of
from airflow_provider_agents.storage import Location
from airflow_provider_agents.tables.columns import Layout
from airflow_provider_agents.tables.journal import TableJournal
from airflow_provider_agents.tables.progress import ProgressLogger
from airflow_provider_agents.tables.prompts import RowPrompt, prompt_of_template
from airflow_provider_agents.tables.row_runner import RowRunner
from airflow_provider_agents.tables.runner import TableRunner
from airflow_provider_agents.tables.sinks import RowSink
from airflow_provider_agents.tables.sinks.file import FileSink
from airflow_provider_agents.tables.sources import RowSource
from airflow_provider_agents.tables.spool import RowFile, Spool
from airflow_provider_agents.tables.tally import Tally
from airflow_provider_agents.tables.writer import RowWriter


@dataclass(frozen=True, kw_only=True)
class TableSpec:
    """The arguments of a table task that are about its rows, and not about its agent."""

    source: RowSource
    key: Sequence[str]
    row_prompt: str | RowPrompt
    render: Callable[[str], Any]
    """Renders a Jinja template with the task's context."""
    output_conn_id: str | None
    """That of the database, or of the storage."""
    output_table: str | None
    output_path: Location | None
    layout: Layout
    concurrency: int
    record_errors: bool
    max_error_rate: float | None


async def run_table(spec: RunSpec, table: TableSpec, journal: TableJournal, logger: StepLogger) -> RunResult:
    with tempfile.TemporaryFile() as file, task_services(spec, journal, logger, table.concurrency) as services:
        spool = Spool(file)
        await asyncio.to_thread(_read_source, table, spool, journal.mask, logger.redact)
        terms = _terms(spec, table, services.terms, spool)
        recorded = journal.result_of_erased_steps()
        if recorded and not differences(recorded.fingerprint, terms):
            return RunResult.model_validate(recorded.data)
        journal.progress.rows = spool.count
        with closing(await asyncio.to_thread(_open_sink, table, spool)) as sink, tempfile.TemporaryFile() as errors:
            progress = ProgressLogger(logger, journal)
            runner = TableRunner(
                RowRunner(spec, journal, logger, services),
                RowWriter(sink, journal, RowFile(errors), logger.redact),
                journal,
                progress,
                logger,
                concurrency=table.concurrency,
                tally=Tally(spool.count, table.max_error_rate),
                record_errors=table.record_errors,
            )
            await runner.run(spool)
    where = {"table": table.output_table} if table.output_table else {"path": str(table.output_path)}
    result = RunResult(output={**where, "rows": spool.count, "errors": journal.progress.errors})
    entry = Entry(kind="result", step="result", label="the run", fingerprint=terms, data=result.model_dump())
    await journal.conclude(entry, keep_steps=spec.keep_transcript)
    return result


def _terms(spec: RunSpec, table: TableSpec, shared: Terms, spool: Spool) -> dict[str, str]:
    """Return all that the task's result depends on. Once the steps are erased, no row can be checked by itself."""
    destination = table.output_conn_id, table.output_table or str(table.output_path)
    params = {name: spec.agent_params.get(name) for name in ("model_settings", "instructions", "system_prompt")}
    return {
        **shared.of_run,
        **shared.of_result,
        "terms": digest(spool.digest, destination, spec.system_prompt, spec.models[None, None].model_id),
        "agent": digest(shared.declaration, table.layout.schema, hash_of(params), len(spec.history or ())),
    }


def _read_source(table: TableSpec, spool: Spool, mask: Mask, redact: Mask) -> None:
    with table.source.read() as rows:
        prompt = table.row_prompt
        if isinstance(prompt, str):
            prompt = prompt_of_template(prompt, rows, table.render)
        spool.fill(rows, table.key, prompt, mask, errors_as=redact if table.record_errors else None)


def _open_sink(table: TableSpec, spool: Spool) -> RowSink:
    if table.output_path is not None:
        return FileSink(table.output_path, table.output_conn_id, spool, table.layout, table.record_errors)
    from airflow_provider_agents.tables.sinks.sql import open_table  # A parse has no use for it.

    return open_table(str(table.output_conn_id), str(table.output_table), spool, table.layout, table.record_errors)
