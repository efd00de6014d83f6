"""EmbedTableOperator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, Unpack

from airflow.sdk import Context
from pydantic_ai import UsageLimits

from airflow_provider_agents.address import TaskIdentity
from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.hitl.questions import Reply
from airflow_provider_agents.hooks.llm import AgentsLLMHook
from airflow_provider_agents.journal.budget import read_limits
from airflow_provider_agents.journal.world import world
from airflow_provider_agents.operators.arguments import TaskArguments
from airflow_provider_agents.operators.base import BaseAgentOperator
from airflow_provider_agents.operators.table import AgentTableOperator
from airflow_provider_agents.operators.table_arguments import output_key
from airflow_provider_agents.runtime.inputs import PinnedInputs
from airflow_provider_agents.runtime.spec import RunResult
from airflow_provider_agents.runtime.step_logger import StepLogger
from airflow_provider_agents.storage.paths import Location
from airflow_provider_agents.tables.shapes.options import Shaping
from airflow_provider_agents.tables.sources.files import EachFile
from airflow_provider_agents.values.columns import EMBEDDING, ERROR, ITEM, MODEL, Column, Layout
from airflow_provider_agents.values.vectors import Vector


class EmbedTableOperator(AgentTableOperator):
    """A task that writes an embedding of each row of a query or of files, to a table or a file.

    It writes the columns `embedding` and `row_model`, and with `split` a row for each part, with `item` and its text.
    `AgentTableOperator` and `AgentOperator` describe the arguments, and it takes no others of theirs.

    :param model_id: An embedding model, such as `openai:text-embedding-3-small`, in place of the connection's model.
    :param dimensions: The length of the vectors, for a model that can shorten them.
    """

    def __init__(
        self,
        *,
        key: str | Sequence[str],
        row_prompt: str | Callable[[dict[str, Any]], str],
        conn_id: str | None = None,
        sql: str | None = None,
        parameters: Any = None,
        source: Location | None = None,
        encoding: str = "utf-8",
        sheet: str | None = None,
        output_table: str | None = None,
        output_conn_id: str | None = None,
        output_path: Location | None = None,
        storage_conn_id: str | None = None,
        llm_conn_id: str = AgentsLLMHook.default_conn_name,
        model_id: str | None = None,
        dimensions: int | None = None,
        split: str | None = None,
        max_prompt_tokens: int | None = None,
        reuse: bool | timedelta = False,
        durable: bool = False,
        delete_missing: bool | float = False,
        on_row_error: Literal["fail", "record"] = "fail",
        max_error_rate: float | None = None,
        concurrency: int = 8,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        usage_limits: UsageLimits | Mapping[str, Any] | None = None,
        shard: Sequence[int] | None = None,
        mask_secrets: bool = True,
        **kwargs: Unpack[TaskArguments],
    ) -> None:
        given = {name: value for name, value in locals().items() if name in _OWN - {"dimensions"}}
        _refuse_those_of_agents(kwargs, kwargs.get("default_args") or {})
        self.dimensions = dimensions
        super().__init__(**given, **{**kwargs, **_WITHOUT_AN_AGENT})

    @classmethod
    def _check(cls, task: Any, arguments: Mapping[str, Any]) -> list[tuple[Any, str]]:
        if task.is_mapped:
            _refuse_those_of_agents(arguments, getattr(task.get_dag(), "default_args", {}))
        if isinstance(arguments.get("source"), EachFile):
            raise AgentConfigError("EachFile gives no text to embed. Put the files' text in a column first.")
        return super()._check(
            task, {name: arguments[name] for name in _OWN & arguments.keys()} | {"output_type": list[str]}
        )

    @classmethod
    def _layout(cls, arguments: Mapping[str, Any]) -> Layout:
        split: str = arguments.get("split") or ""
        columns = ({split: Column(str)} if split else {}) | {EMBEDDING: Column(Vector)}
        names = [
            name.lower() for name in (*output_key(arguments), *[split, ITEM] * bool(split), EMBEDDING, MODEL, ERROR)
        ]
        if twice := [name for name in names if names.count(name) > 1]:
            raise AgentConfigError(f"the output would have two columns named {twice[0]!r}. Rename that of the source.")
        return Layout(columns, True, frozenset(columns), {}, has_items=bool(split))

    def _shaping(self) -> Shaping:
        return Shaping(self.split, max_prompt_tokens=self.max_prompt_tokens, keeps_parts=bool(self.split))

    def _prepare_run(
        self, context: Context, pinned: PinnedInputs, reply: Reply | None, journal: Any, logger: StepLogger
    ) -> Coroutine[Any, Any, RunResult]:
        from airflow_provider_agents.tables.embedding.task import embed_table

        model = world().embedder(AgentsLLMHook(self.llm_conn_id, self.model_id)._embedding_model)
        table = self._table_spec(context, read_limits(self.usage_limits, default_requests=None))
        return embed_table(model, self.dimensions, table, TaskIdentity.of(context["ti"]), journal, logger)


_OWN = frozenset(inspect.signature(EmbedTableOperator.__init__).parameters) - {"self", "kwargs"}
_WITHOUT_AN_AGENT = {
    name: parameter.default
    for kind in (AgentTableOperator, BaseAgentOperator)
    for name, parameter in inspect.signature(kind.__init__).parameters.items()
    if name not in _OWN | {"self", "kwargs", "resources", "agent_resources"}
}
"""A Dag's `default_args` may be meant for its agents."""


def _refuse_those_of_agents(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    for name in given.keys() & _WITHOUT_AN_AGENT.keys() - defaults.keys():
        raise AgentConfigError(f"EmbedTableOperator runs no agent, and takes no {name}. Drop it.")
