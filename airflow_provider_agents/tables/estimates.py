"""What a request will use, judged by its size and by the replies so far."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from pydantic_ai import BinaryContent, ModelMessage, ModelResponse, ModelSettings, RequestUsage
from pydantic_ai.models import Model, ModelRequestParameters

from airflow_provider_agents.journal.entries import Usage
from airflow_provider_agents.journal.replies import with_price
from airflow_provider_agents.journal.values import size_of

_BYTES_PER_TOKEN = 3  # English has about four.
_FILE_BYTES_PER_TOKEN = 100
_UNSEEN_REPLY_TOKENS = 4096


@dataclass(frozen=True, slots=True)
class RequestSize:
    """What is known of a request before it is sent."""

    tokens: int
    """A rough count of its input."""
    max_tokens: int | None

    @classmethod
    def of(
        cls, messages: Sequence[ModelMessage], settings: ModelSettings | None, parameters: ModelRequestParameters
    ) -> RequestSize:
        parts: list[Any] = [part for message in messages for part in message.parts]
        parts += parameters.instruction_parts or ()
        contents = [getattr(part, "content", None) or getattr(part, "args", "") for part in parts]
        tools = (*parameters.function_tools, *parameters.output_tools)
        contents += [[tool.description, tool.parameters_json_schema] for tool in tools]
        return cls(_tokens_in(contents), (settings or {}).get("max_tokens"))


class Estimator:
    """The estimates for one model."""

    def __init__(self, model: Model, *, in_a_batch: bool = False) -> None:
        self._prices = prices_of(model, in_a_batch=in_a_batch)
        self.has_seen_a_reply = False
        self._uncounted = 0
        """The most input tokens that a request had beyond its rough count."""
        self._density = 0.0
        """The most input tokens that a request had, to its rough count."""
        self._longest_reply = 0
        self._surcharge = Decimal(1)
        """The most that a reply cost, to the plain price of its tokens. Cache writes and long prompts cost more."""

    def learn(self, size: RequestSize, response: ModelResponse) -> Usage:
        """Take a reply into account, and return what it used."""
        usage = Usage.of(with_price(response).usage, requests=1)
        self.has_seen_a_reply = True
        self._uncounted = max(self._uncounted, usage.input_tokens - size.tokens)
        self._density = max(self._density, usage.input_tokens / max(size.tokens, 1))
        self._longest_reply = max(self._longest_reply, usage.output_tokens)
        if usage.cost and (plain := self._price(usage.input_tokens, usage.output_tokens)):
            self._surcharge = max(self._surcharge, usage.cost / plain)
        return usage

    def likely(self, size: RequestSize) -> Usage:
        """Expect a reply as long as `max_tokens`, or else as the longest so far."""
        share = min(self._density, 1) if self.has_seen_a_reply else 1
        return self._usage(round(size.tokens * share), size.max_tokens or self._longest_reply)

    def at_most(self, size: RequestSize) -> Usage:
        """The same, with room for a reply that is longer than any so far."""
        longest = 2 * self._longest_reply if self.has_seen_a_reply else _UNSEEN_REPLY_TOKENS
        return self._usage(size.tokens, size.max_tokens or longest)

    def _usage(self, counted: int, output_tokens: int) -> Usage:
        input_tokens = counted + self._uncounted
        cost = self._price(input_tokens, output_tokens) * self._surcharge
        return Usage(requests=1, input_tokens=input_tokens, output_tokens=output_tokens, cost=cost)

    def _price(self, input_tokens: int, output_tokens: int) -> Decimal:
        return self._prices[0] * input_tokens + self._prices[1] * output_tokens if self._prices else Decimal()


def prices_of(model: Model, *, in_a_batch: bool = False) -> tuple[Decimal, Decimal] | None:
    """Return the dollars for one token in and for one out, if they are known."""
    if stated := getattr(model, "stated_prices", None):
        one_in, one_out = RequestUsage(input_tokens=1), RequestUsage(output_tokens=1)
        return stated.cost_of(one_in, in_a_batch=in_a_batch), stated.cost_of(one_out, in_a_batch=in_a_batch)
    response = ModelResponse(
        [],
        usage=RequestUsage(input_tokens=1000, output_tokens=1000),
        model_name=model.model_name,
        provider_name=model.system,
        provider_url=model.base_url,
        provider_details={"processing": "batch"} if in_a_batch else None,
    )
    with suppress(LookupError, ValueError):
        price = response.cost()
        return price.input_price / 1000, price.output_price / 1000
    return None


def batch_share(model: Model) -> Decimal:
    """Return what a request costs in a batch, to what it costs live."""
    live, batched = (prices_of(model, in_a_batch=in_a_batch) for in_a_batch in (False, True))
    return sum(batched, Decimal()) / sum(live) if live and batched and any(live) else Decimal(1)


def _tokens_in(content: Any) -> int:
    if isinstance(content, list | tuple):
        return sum(map(_tokens_in, content))
    if isinstance(content, BinaryContent):
        return len(content.data) // (
            _BYTES_PER_TOKEN if content.media_type.startswith("text/") else _FILE_BYTES_PER_TOKEN
        )
    return size_of(content) // _BYTES_PER_TOKEN + 1
