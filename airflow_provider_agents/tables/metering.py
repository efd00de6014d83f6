"""A table's models, held to its budget and its pace."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from typing import Any, Protocol

from pydantic_ai import ModelMessage, ModelResponse, ModelSettings, RunContext
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.hooks.llm_model import ConnectionModel
from airflow_provider_agents.hooks.pace import Backoff, Pace
from airflow_provider_agents.journal.entries import Usage
from airflow_provider_agents.runtime.spec import RunSpec
from airflow_provider_agents.tables.budget import TableBudget
from airflow_provider_agents.tables.estimates import Estimator, RequestSize, prices_of


def with_metered_models(spec: RunSpec, budget: TableBudget, pace: Pace) -> RunSpec:
    def metered(model: Model) -> Model:
        if isinstance(model, FallbackModel):
            return FallbackModel(*map(metered, model.models))
        if spec.limits and spec.limits.cost_limit is not None and not prices_of(model):
            raise AgentConfigError(
                f"usage_limits has a cost_limit, and no price is known for the model {model.model_id}, so it would "
                "limit nothing. State it in the connection's extra `prices`, or use total_tokens_limit."
            )
        if isinstance(model, ConnectionModel) and not model.fallback_note:  # Or else the fallback is the way on.
            model.backoff = Backoff(pace)
        return MeteredModel(model, budget, pace) if spec.limits or pace.seconds_for(1, 1) else model

    return replace(spec, models={key: metered(model) for key, model in spec.models.items()})


class Reserving(Protocol):
    """A budget, as a model meets it."""

    def reserving(self, estimator: Estimator, size: RequestSize) -> AbstractAsyncContextManager[None]: ...
    def note_paid(self, usage: Usage) -> None: ...


class MeteredModel(WrapperModel):
    """A model whose requests wait for room in the budget, and then for their turn."""

    def __init__(self, wrapped: Model, budget: Reserving, pace: Pace) -> None:
        super().__init__(wrapped)
        self._budget = budget
        self._pace = pace
        self._estimator = Estimator(wrapped)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        async with self._admitted(RequestSize.of(messages, model_settings, model_request_parameters)) as settle:
            response = await self.wrapped.request(messages, model_settings, model_request_parameters)
            settle(response)
            return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        request = messages, model_settings, model_request_parameters
        async with self._admitted(RequestSize.of(*request)) as settle:
            async with self.wrapped.request_stream(*request, run_context) as stream:
                yield stream
            settle(stream.get())

    @asynccontextmanager
    async def _admitted(self, size: RequestSize) -> AsyncIterator[Callable[[ModelResponse], None]]:
        async with self._budget.reserving(self._estimator, size):
            likely = self._estimator.likely(size)
            expected = likely.input_tokens + likely.output_tokens

            def settle(response: ModelResponse) -> None:
                usage = self._estimator.learn(size, response)
                self._budget.note_paid(usage)
                self._pace.correct(expected, usage.input_tokens + usage.output_tokens)

            await self._pace.wait(expected)
            yield settle
