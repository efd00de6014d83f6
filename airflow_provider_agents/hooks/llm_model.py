"""What a connection adds to its model."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar, cast

from pydantic_ai import ModelAPIError, ModelHTTPError, ModelMessage, ModelResponse, ModelSettings, RunContext
from pydantic_ai.exceptions import ModelConnectionError, ModelRateLimitError, ModelServerError, ModelUnavailableError
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.batch import BatchRequest, BatchResult
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.usage import RequestUsage

from airflow_provider_agents.hooks.llm_extras import Extras
from airflow_provider_agents.hooks.pace import Backoff
from airflow_provider_agents.hooks.prices import Prices

T = TypeVar("T")

LONGEST_WAIT = 120
"""Seconds. A server that asks for more is left to a fallback, or to the task's next try."""

_TRANSIENT = (ModelRateLimitError, ModelUnavailableError, ModelServerError, ModelConnectionError)


class ConnectionModel(WrapperModel):
    """A model with its connection's headers, timeout, retries and prices.

    The SDKs' own retries are off, since each has other rules, and some ignore `Retry-After`. pydantic-ai's
    `RetryOnModelErrors` has one count for a whole chain of fallbacks, where each connection has its own.
    """

    def __init__(self, wrapped: Model, extras: Extras, log: Any, prices: Prices | None = None) -> None:
        super().__init__(wrapped)
        self.stated_prices = prices
        self.fallback_note = ""
        """What to log when a request has failed for good."""
        self.backoff: Backoff | None = None
        """If set, a rate limit slows all requests down, and uses up none of their retries."""
        self._extras = extras
        self._log = log
        self._next_warning = 0.0

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        send = functools.partial(self.wrapped.request, messages)
        response = await self._with_retries(lambda settings: send(settings, model_request_parameters), model_settings)
        self._price(response.usage)
        return response

    def batch_decode(self, result: BatchResult, request: BatchRequest) -> ModelResponse:
        response = self.wrapped.batch_decode(result, request)
        self._price(response.usage, in_a_batch=True)
        return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        async with AsyncExitStack() as stack:

            def open_stream(settings: ModelSettings) -> Awaitable[StreamedResponse]:
                stream = self.wrapped.request_stream(messages, settings, model_request_parameters, run_context)
                return stack.enter_async_context(stream)

            yield (stream := await self._with_retries(open_stream, model_settings))
            self._price(stream.usage)

    async def count_tokens(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> RequestUsage:
        send = functools.partial(self.wrapped.count_tokens, messages)
        return await self._with_retries(lambda settings: send(settings, model_request_parameters), model_settings)

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        def send(settings: ModelSettings) -> Awaitable[ModelResponse]:
            context = dataclasses.replace(request_context, model_settings=settings)
            return self.wrapped.compact_messages(context, instructions=instructions)

        response = await self._with_retries(send, request_context.model_settings)
        self._price(response.usage)
        return response

    def _price(self, usage: RequestUsage, *, in_a_batch: bool = False) -> None:
        if self.stated_prices:
            usage.cost = self.stated_prices.cost_of(usage, in_a_batch=in_a_batch)

    async def _with_retries(self, send: Callable[[ModelSettings], Awaitable[T]], given: ModelSettings | None) -> T:
        settings, most_retries = self._settings_for(given or {})
        retries = 0
        while True:
            if self.backoff:
                await self.backoff.wait()
            sent_at = time.monotonic()
            try:
                result = await send(settings)
            except ModelAPIError as error:
                if self.backoff and isinstance(error, ModelRateLimitError):
                    if not self.backoff.note_refusal(sent_at, error.retry_after):
                        raise
                    self._warn_of_rate_limit()
                    await self.backoff.stated.wait()
                    continue
                cause = f"HTTP {error.status_code}" if isinstance(error, ModelHTTPError) else type(error).__name__
                if retries >= most_retries or (seconds := seconds_to_wait(error, retries)) is None:
                    if self.fallback_note:
                        self._log.warning("%s failed with %s. %s", self.model_id, cause, self.fallback_note)
                    raise
            else:
                if self.backoff:
                    self.backoff.note_answer()
                return result
            self._log.warning("%s failed with %s. Asking again in %.1f s.", self.model_id, cause, seconds)
            await asyncio.sleep(seconds)
            retries += 1

    def _warn_of_rate_limit(self) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + 60
            self._log.warning("%s is at its rate limit, so the task slows down.", self.model_id)

    def _settings_for(self, given: ModelSettings) -> tuple[ModelSettings, int]:
        """Return the settings of one attempt, and how many retries there may be. The task's own settings win."""
        settings: dict[str, Any] = dict(given)
        most_retries = settings.pop("max_retries", self._extras.max_retries)
        unsupported = self.wrapped.unsupported_settings
        if "max_retries" not in unsupported:
            settings["max_retries"] = 0
        if self._extras.timeout and "timeout" not in unsupported:
            settings.setdefault("timeout", self._extras.timeout)
        if self._extras.default_headers:
            own = given.get("extra_headers") or {}
            replaced = {name.lower() for name in own}
            kept = {name: text for name, text in self._extras.default_headers.items() if name.lower() not in replaced}
            settings["extra_headers"] = kept | own
        return cast(ModelSettings, settings), most_retries


def seconds_to_wait(error: ModelAPIError, retries: int) -> float | None:
    """Return how long to wait before asking again, or None if that is of no use."""
    hint = error.provider_retry_hint if isinstance(error, ModelHTTPError) else None
    is_transient = isinstance(error, _TRANSIENT) or getattr(error, "status_code", None) == 409
    if not (is_transient if hint is None else hint):
        return None
    if error.retry_after is not None:
        return error.retry_after if error.retry_after <= LONGEST_WAIT else None
    return float(min(0.5 * 2**retries, 30)) * random.uniform(0.75, 1)
