"""AgentTableOperator."""

from __future__ import annotations

import asyncio
import functools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, ClassVar, Literal

from airflow.sdk import Context
from pydantic_core import to_jsonable_python

from airflow_provider_agents.compat.parsing import plain
from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.job import Done, Job
from airflow_provider_agents.journal.entries import Entry
from airflow_provider_agents.journal.report import Report
from airflow_provider_agents.journal.rows import TableJournal
from airflow_provider_agents.journal.values import digest
from airflow_provider_agents.operators import inputs
from airflow_provider_agents.operators.agent import AgentOperator
from airflow_provider_agents.tables.columns import layout_of
from airflow_provider_agents.tables.feedback import feedback

_OWN_TEMPLATES = ("conn_id", "sql", "parameters", "output_table", "output_conn_id")


class AgentTableOperator(AgentOperator):
    """Runs an agent on each row of a query, and writes typed results to a table. docs/data.md has the arguments."""

    template_fields: Sequence[str] = (*_OWN_TEMPLATES, *(f for f in AgentOperator.template_fields if f != "prompt"))
    template_fields_renderers: ClassVar[dict[str, str]] = {"sql": "sql", "system_prompt": "md"}
    template_ext: Sequence[str] = (".sql",)
    _journal_class = TableJournal
    _implied: ClassVar[Mapping[str, Any]] = {"table": True, "serialize_output": True}

    def __init__(
        self,
        *,
        conn_id: str,
        sql: str,
        key: str | Sequence[str],
        row_prompt: str | Callable[[dict[str, Any]], Any],
        output_table: str,
        parameters: Any = None,
        output_conn_id: str | None = None,
        concurrency: int = 8,
        on_row_error: Literal["fail", "record"] = "fail",
        **kwargs: Any,
    ) -> None:
        if "prompt" in kwargs:
            raise AgentConfigError("AgentTableOperator takes row_prompt and system_prompt, and no prompt.")
        self.conn_id, self.sql, self.parameters, self.key = conn_id, sql, parameters, key
        self.row_prompt = plain(row_prompt)  # Not a template field, since Airflow would call a function there.
        self.output_table, self.output_conn_id = output_table, output_conn_id
        self.concurrency, self.on_row_error = concurrency, on_row_error
        super().__init__(prompt="Each row has its own.", **kwargs)

    @classmethod
    def _check_own(cls, task: Any, arguments: Mapping[str, Any]) -> None:
        layout = layout_of(arguments.get("output_type", str), _names(arguments.get("key", ())))
        if arguments.get("durable") and (fault := feedback(arguments, layout.columns)):
            raise AgentConfigError(f"durable=True cannot be used here: {fault}")

    def _job(self, job: Job) -> Job:
        limits = job.limits
        if limits and "request_limit" not in repr(self.usage_limits):
            limits = replace(limits, request_limit=None)  # pydantic-ai's default of 50 is meant for one run.
        plain_data = functools.partial(to_jsonable_python, by_alias=False, bytes_mode="base64")
        return replace(job, limits=limits, encode=plain_data)

    async def _run(self, job: Job, journal: Any, report: Report, context: Context) -> Done:
        # SQLAlchemy and the rest are of no use to a parse.
        from airflow_provider_agents.tables.run import TableRun
        from airflow_provider_agents.tables.sink import Sink
        from airflow_provider_agents.tables.source import Source

        key, record_errors = _names(self.key), self.on_row_error == "record"
        render = functools.partial(self.render_template, context=context)
        where, layout = (self.output_conn_id or self.conn_id, self.output_table), layout_of(self.output_type, key)
        self._check_own(self, vars(self))  # Now that the templates are rendered.
        if fault := feedback(vars(self), layout.columns):
            report.log.warning("This task is not safe to run twice: %s", fault)
        with tempfile.TemporaryFile() as spool:
            source, read = Source(spool), functools.partial(inputs.read_prompt, mask=journal.mask)
            fill = functools.partial(source.fill, render=render, read_prompt=read, record_errors=record_errors)
            await asyncio.to_thread(fill, self.conn_id, (self.sql, self.parameters), key, self.row_prompt)
            terms = {"terms": digest(source.digest, where, job.system_prompt, job.models[None, None].model_id)}
            if (result := journal.find("result")) and (result.index, result.fingerprint) == (journal.head.first, terms):
                return Done.model_validate(result.data)  # The rows' own records have been erased.
            with closing(await asyncio.to_thread(Sink, *where, source, layout, record_errors)) as sink:
                journal.progress.rows = source.count
                await TableRun(job, journal, report, sink.write, self.concurrency, record_errors).run(source)
        done = Done(output={"table": self.output_table, "rows": source.count, "errors": journal.progress.errors})
        entry = Entry(kind="result", step="result", label="the run", fingerprint=terms, data=done.model_dump())
        await journal.conclude(entry, keep_steps=self.keep_transcript)
        return done


def _names(key: Any) -> list[str]:
    return [key] if isinstance(key, str) else list(key)
