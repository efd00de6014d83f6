"""AgentTableOperator."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Unpack

from airflow.sdk import Context, ObjectStoragePath
from airflow.sdk.exceptions import AirflowFailException, AirflowTaskTimeout
from pydantic_ai import UsageLimits
from pydantic_ai.models import Model

from airflow_provider_agents.compat.parsing import unwrap
from airflow_provider_agents.errors import AgentConfigError, JournalError
from airflow_provider_agents.hitl.questions import Reply
from airflow_provider_agents.hooks.llm import AgentsLLMHook
from airflow_provider_agents.journal.budget import may_be_unset
from airflow_provider_agents.journal.world import world
from airflow_provider_agents.operators import lineage
from airflow_provider_agents.operators.arguments import AgentArguments
from airflow_provider_agents.operators.base import BaseAgentOperator
from airflow_provider_agents.operators.rendering import render_copy
from airflow_provider_agents.operators.spec import build_spec
from airflow_provider_agents.operators.table_arguments import check_table, column_names, must_be_durable, output_key
from airflow_provider_agents.runtime.inputs import PinnedInputs, names_the_try, template_key
from airflow_provider_agents.runtime.sources import source_hash
from airflow_provider_agents.runtime.spec import RunResult
from airflow_provider_agents.runtime.step_logger import StepLogger
from airflow_provider_agents.storage.paths import Location
from airflow_provider_agents.tables.cascade.options import Cascade, has_a_model, require_the_extra
from airflow_provider_agents.tables.checks.options import Accuracy, Checks, SpotCheck, of_kind
from airflow_provider_agents.tables.journal import TableJournal
from airflow_provider_agents.tables.ledger import MAX_ERROR_RATE
from airflow_provider_agents.tables.shapes.options import Shaping, check_deleting
from airflow_provider_agents.tables.shards import Shard
from airflow_provider_agents.tables.sinks.file import refuse_output_in_source
from airflow_provider_agents.tables.sources import RowSource
from airflow_provider_agents.tables.sources.files import EachFile, FileList, FileRows
from airflow_provider_agents.tables.sources.formats import ReadOptions
from airflow_provider_agents.tables.sources.sql import SQLSource
from airflow_provider_agents.values import xcom
from airflow_provider_agents.values.columns import Layout, layout_for, layout_of_items
from airflow_provider_agents.values.quotes import has_quotes

if TYPE_CHECKING:
    from airflow_provider_agents.tables.spec import TableSpec

MOST_TO_DELETE = 0.5


class AgentTableOperator(BaseAgentOperator):
    """A task that runs an agent on each row of a query or of files, and writes typed results to a table or a file.

    It takes the arguments of `AgentOperator`, except `prompt` and `enable_hitl_review`.
    With a pydantic model as `output_type`, each field gets a column, with nested values as JSON. Any other type gets
    the column `result`. The task returns `table` or `path`, `rows`, `errors`, and with `reuse` how many were `reused`.
    With `review_when`, which makes the task durable, people review the doubtful rows.

    :param conn_id: The connection of the database to read (templated).
    :param sql: The query, or the name of a `.sql` file (templated).
    :param key: The column that tells rows apart, or a list of them. Each row needs a key of its own, not NULL.
    :param row_prompt: Text with `{column}` or `{column:format}` in it (templated), or a function of the row as a
        dict. A row's values are never rendered as templates.
    :param output_table: `name` or `schema.name`, as in SQL (templated).
    :param parameters: The query's parameters, in the driver's style (templated).
    :param output_conn_id: The connection of the output table (templated). The default is `conn_id`.
    :param concurrency: The most model requests at once. Up to half as many more rows may be in their tools.
    :param on_row_error: `"fail"` fails the try. `"record"` writes the error to the column `row_error`, and goes on.
    :param max_error_rate: With `"record"`, the largest share of the rows that may fail, from 0 to 1. Above it the
        try fails, and writes no error. The default is 0.5.
    :param source: In place of `conn_id` and `sql`: a path or a glob of CSV, TSV, JSON Lines, Parquet or Excel
        files (templated), or `EachFile(glob)`. A file that ends in `.gz` is unpacked.
    :param output_path: In place of `output_table`: a `.parquet` or `.jsonl` file, which is replaced (templated).
    :param storage_conn_id: The connection for a `source` or `output_path` whose URL names none (templated).
    :param reuse: Send each distinct model request once, within a run and across this task's runs. A `timedelta` says
        for how long a reply may be reused.
    :param batch: Send the requests through the provider's batch API, and free the worker meanwhile. It makes the
        task durable.
    :param sample: Run only this many rows, write nothing, and return a `forecast` for the whole input.
    :param shard: `(index, count)`, to take one of `count` shares of the rows, the rates and the limits (templated).
    :param requests_per_minute: The most model requests in a minute, spread evenly.
    :param tokens_per_minute: The same for their tokens, in and out.
    :param encoding: That of a `source` of text files, such as `cp1252` or `utf-16`.
    :param sheet: The name of the sheet to read from a workbook (templated). The default is the one that has the `key`.
    :param rows_per_request: The most rows in one request, up to 1,000, so that the instructions and the schema are sent
        once for them all. The rows of a request can influence each other's answers.
    :param cascade: A `Cascade`, to ask the model about only some rows and infer the others. It makes the task durable,
        and adds the column `row_model`. The task also returns `asked`, `inferred` and the `agreement` that it showed.
    :param explode: With a list as `output_type`, write a row for each item, numbered from 0 in the column `item`. The
        task also returns the number of `items`.
    :param split: The column to cut into parts, in a row whose prompt is over `max_prompt_tokens`.
    :param group_by: The column, or a list of them, whose rows are asked about together and get one output row.
    :param max_prompt_tokens: With `split` or `group_by`, the largest prompt, at three bytes to a token.
    :param combine_prompt: What asks the model to make one output of those of a row's parts (templated, and it may have
        `{column}`). Without one, lists are joined.
    :param delete_missing: Delete the output rows whose keys the source no longer has, if they are at most half of all,
        or the share that is given in place of True. The task also returns how many were `deleted`.
    :param checks: `Accuracy` and `SpotCheck` checks, which run first. If one fails, so does the task, having written
        nothing. The task also returns their figures as `checks`.
    :param provenance: Add the columns `row_model`, `row_version`, `row_run_id`, `row_asked_at` and `row_reviewer`. The
        task also returns today's `version`.
    """

    template_fields: Sequence[str] = (
        "conn_id",
        "sql",
        "parameters",
        "output_table",
        "output_conn_id",
        "output_path",
        "storage_conn_id",
        "shard",
        "sheet",
        *BaseAgentOperator.template_fields,
    )
    shallow_copy_attrs: Sequence[str] = (*BaseAgentOperator.shallow_copy_attrs, "source", "checks")
    template_fields_renderers: ClassVar[dict[str, str]] = {"sql": "sql", "system_prompt": "md"}
    template_ext: Sequence[str] = (".sql",)
    _journal_class = TableJournal

    def __init__(
        self,
        *,
        conn_id: str | None = None,
        sql: str | None = None,
        key: str | Sequence[str],
        row_prompt: str | Callable[[dict[str, Any]], Any],
        output_table: str | None = None,
        parameters: Any = None,
        output_conn_id: str | None = None,
        concurrency: int = 8,
        on_row_error: Literal["fail", "record"] = "fail",
        max_error_rate: float | None = None,
        source: Location | EachFile | RowSource | None = None,
        output_path: Location | None = None,
        storage_conn_id: str | None = None,
        reuse: bool | timedelta = False,
        batch: bool = False,
        sample: int | None = None,
        shard: Sequence[int] | None = None,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        encoding: str = "utf-8",
        sheet: str | None = None,
        rows_per_request: int = 1,
        cascade: Cascade | None = None,
        explode: bool = False,
        split: str | None = None,
        group_by: str | Sequence[str] | None = None,
        max_prompt_tokens: int | None = None,
        combine_prompt: str | None = None,
        delete_missing: bool | float = False,
        checks: Sequence[Accuracy | SpotCheck] | None = None,
        provenance: bool = False,
        **kwargs: Unpack[AgentArguments],
    ) -> None:
        if "prompt" in kwargs:
            raise AgentConfigError("AgentTableOperator takes row_prompt and system_prompt, and no prompt.")
        if (source is None) == (sql is None) or (sql is not None and conn_id is None):
            raise AgentConfigError("AgentTableOperator needs conn_id and sql, or else a source.")
        if (output_table is None) == (output_path is None):
            raise AgentConfigError("AgentTableOperator needs an output_table, or else an output_path.")
        if output_table is not None and output_conn_id is None and conn_id is None:
            raise AgentConfigError("AgentTableOperator needs output_conn_id, to say where output_table is.")
        # The base checks these, so they are set first.
        self.conn_id = conn_id
        self.sql = sql
        self.parameters = parameters
        self.source = source  # Not a template field: Airflow would render it in place, for every task that has it.
        self.key = key
        self.row_prompt = unwrap(row_prompt)  # Not a template field, since Airflow would call a function there.
        self.output_table = output_table
        self.output_conn_id = output_conn_id
        self.output_path = output_path
        self.storage_conn_id = storage_conn_id
        self.concurrency = concurrency
        self.on_row_error = on_row_error
        self.max_error_rate = max_error_rate
        self.reuse = reuse
        self.batch = batch
        self.sample = sample
        self.shard = shard
        self.requests_per_minute = requests_per_minute
        self.tokens_per_minute = tokens_per_minute
        self.encoding = encoding
        self.sheet = sheet
        self.rows_per_request = rows_per_request
        self.cascade = cascade
        self.explode = explode
        self.split = split
        self.group_by = group_by
        self.max_prompt_tokens = max_prompt_tokens
        self.combine_prompt = combine_prompt
        self.delete_missing = delete_missing
        self.checks = unwrap(checks)
        self.provenance = provenance
        self._table: TableSpec | None = None
        self._returned: dict[str, Any] = {}
        if must_be_durable({**vars(self), **kwargs}):
            kwargs["durable"] = True
        super().__init__(**kwargs)
        self._templates["rows"] = conn_id, sql, parameters, source, key, shard, encoding, sheet
        self._templates["checks"] = [replace(check, at_least=1) for check in self.checks or ()]

    def execute(self, context: Context) -> Any:
        with self._cancelling_batches(context):
            return super().execute(context)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        with self._cancelling_batches(context):  # A deferral that timed out fails here, and calls no method of ours.
            return super().resume_execution(next_method, next_kwargs, context)

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        """Return the task's source and its output, besides what its data toolsets used."""
        found = super().get_openlineage_facets_on_complete(task_instance)
        return lineage.with_table(found, self._table, self._returned) if self._table else found

    def _report(self, output: Any, journal: Any, context: Context) -> None:
        self._returned = output | {"columns": journal.output_columns}
        lineage.annotate_outlets(self, context, journal.progress().with_known_cost(journal.spent), output)

    @contextmanager
    def _cancelling_batches(self, context: Context) -> Iterator[None]:
        """Cancel the open batches if the task fails for good. A journal's error may mean that a newer try has them."""
        try:
            yield
        except (Exception, AirflowFailException, AirflowTaskTimeout) as error:
            ti = context["ti"]
            is_last_try = ti.try_number > max(ti.max_tries, self.retries or 0) and not isinstance(error, JournalError)
            if self.batch and (isinstance(error, AirflowFailException) or is_last_try):
                from airflow_provider_agents.tables.batches.records import release_batches

                with suppress(Exception):
                    for report in asyncio.run(release_batches(context["task_state_store"], keep_results=True)):
                        self.log.warning("%s", report)
            raise

    @classmethod
    def _check(cls, task: Any, arguments: Mapping[str, Any]) -> list[tuple[Any, str]]:
        return check_table(task, arguments, cls.agent_arguments(), cls._layout)

    def _prepare_run(
        self, context: Context, pinned: PinnedInputs, reply: Reply | None, journal: Any, logger: StepLogger
    ) -> Coroutine[Any, Any, RunResult]:
        from airflow_provider_agents.tables.task import run_table  # A parse has no use for it.

        cheaper_model = self._cheaper_model()  # Its connection's secrets must be known before any text is masked.
        # pydantic-ai's default limit of 50 requests is meant for one run, and not for all rows together.
        spec = build_spec(self, context, pinned, reply, journal.mask, default_requests=None)
        if may_be_unset(self.usage_limits):
            logger.warning(
                "usage_limits has request_limit=50, which is taken for pydantic-ai's default and limits each row. To "
                "limit the whole task to 50 requests, give the limits as a dict."
            )
        if self.sample:
            self.outlets = []  # Nothing is written, so no asset is updated.
        asyncio.run(pinned.save_for_retries())
        spec = replace(spec, encode=functools.partial(xcom.as_json, by_alias=False), review_rounds=0)
        model = spec.models[None, None]
        is_own = self.cascade and self.cascade.llm_conn_id in (None, self.llm_conn_id) and model.base_url
        if is_own and cheaper_model and cheaper_model.model_id == model.model_id:
            raise AgentConfigError(
                f"the cascade's cheaper model is the task's own, {model.model_id}. Name another, or none."
            )
        table = replace(self._table_spec(context, spec.limits), cheaper_model=cheaper_model)
        return run_table(spec, world().prepare(table), journal, logger)

    @classmethod
    def _layout(cls, arguments: Mapping[str, Any]) -> Layout:
        make = layout_of_items if arguments.get("explode") else layout_for
        return make(arguments.get("output_type", str), output_key(arguments))

    def _shaping(self) -> Shaping:
        members = column_names(self.key) if self.group_by else ()
        return Shaping(self.split, members, self.max_prompt_tokens, self.combine_prompt, has_quotes(self.output_type))

    def _table_spec(self, context: Context, limits: UsageLimits | None) -> TableSpec:
        from airflow_provider_agents.tables.spec import TableSpec

        check_deleting(vars(self))
        shard = Shard() if self.shard is None else Shard.of(self.shard)
        render = functools.partial(self.render_template, context=context)
        to_file = self.output_path is not None
        path = self.output_path if self.output_path is None or self.shard is None else shard.part_of(self.output_path)
        source = self._source(render, path)
        self._table = TableSpec(
            source=source,
            key=output_key(vars(self)),
            shaping=self._shaping(),
            row_prompt=self.row_prompt,
            render=render,
            declaration=self._declaration(context["ti"].try_number),
            output_conn_id=self.storage_conn_id if to_file else self.output_conn_id or self.conn_id,
            output_table=self.output_table,
            output_path=path,
            layout=self._layout(vars(self)),
            output_type=self.output_type,
            checks=self._checks(render),
            provenance=bool(self.provenance),
            run_id=context["ti"].run_id,
            most_to_delete=MOST_TO_DELETE if self.delete_missing is True else float(self.delete_missing or 0),
            concurrency=self.concurrency,
            record_errors=self.on_row_error == "record",
            max_error_rate=MAX_ERROR_RATE if self.max_error_rate is None else self.max_error_rate,
            reuse=self.reuse,
            batch=(self.llm_conn_id, self.model_id) if self.batch else None,
            sample=self.sample,
            rows_per_request=self.rows_per_request or 1,
            cascade=self.cascade,
            cheaper_model=None,
            shard=shard,
            requests_per_minute=shard.rate(self.requests_per_minute),
            tokens_per_minute=shard.rate(self.tokens_per_minute),
            limits=shard.limits(limits),
            may_overwrite_source=not (to_file or self.sample or isinstance(source, FileRows | FileList)),
        )
        return self._table

    def _checks(self, render: Callable[[Any], Any]) -> Checks:
        def rows_of(check: Accuracy) -> RowSource:
            if check.source is None:
                return SQLSource(str(check.conn_id or self.conn_id or self.output_conn_id), str(check.sql))
            if isinstance(check.source, RowSource):
                return check.source
            key = ["path"] if isinstance(self.source, EachFile) else column_names(self.key)
            options = ReadOptions(key, check.encoding, check.sheet)
            return FileRows(check.source, check.conn_id or self.storage_conn_id, options)

        accuracies = [render_copy(check, render) for check in of_kind(self.checks, Accuracy)]
        spot = next(iter(of_kind(self.checks, SpotCheck)), None)
        return Checks([(check.at_least, rows_of(check)) for check in accuracies], spot)

    def _cheaper_model(self) -> Model | None:
        if self.cascade is None:
            return None
        require_the_extra()
        if not has_a_model(self.cascade):
            return None
        conn_id, model_id = self.cascade.llm_conn_id or self.llm_conn_id, self.cascade.model_id
        return world().model(AgentsLLMHook(conn_id, model_id).get_conn, conn_id, model_id, is_root=False)

    def _declaration(self, try_number: int) -> str:
        """Hash what decides the rows and their prompts. While it is the same, a retry has the first try's rows."""
        prompt = self.row_prompt if isinstance(self.row_prompt, str) else source_hash([self.row_prompt], 0)
        declared = self._templates["rows"], prompt, bool(self.reuse), self.batch, self.on_row_error
        if shaping := self._shaping():
            declared += (repr(shaping), self.group_by)  # type: ignore[assignment]
        if checks := self._templates["checks"]:
            declared += (checks, repr(self._layout(vars(self)).schema))  # type: ignore[assignment]
        return template_key([declared, try_number if prompt is None or names_the_try(declared) else None])

    def _source(self, render: Callable[[Any], Any], output: Location | None) -> RowSource:
        if self.source is None:
            return SQLSource(str(self.conn_id), str(self.sql), self.parameters)
        source = render_copy(self.source, render)
        if isinstance(source, RowSource):
            return source
        pattern = source.glob if isinstance(source, EachFile) else source
        if not (pattern and isinstance(pattern, str | os.PathLike | ObjectStoragePath)):
            raise AgentConfigError(f"source must be one path or glob, and it is {pattern!r}.")
        if output is not None:
            refuse_output_in_source(pattern, output, self.storage_conn_id)
        if isinstance(source, EachFile):
            return FileList(pattern, self.storage_conn_id)
        return FileRows(pattern, self.storage_conn_id, ReadOptions(column_names(self.key), self.encoding, self.sheet))
