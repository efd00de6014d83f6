"""The prices that a connection states for its models."""

from __future__ import annotations

from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, Field
from pydantic_ai import RequestUsage

_Dollars = Annotated[Decimal, Field(ge=0)]
_MILLION = 10**6


class Prices(BaseModel, extra="forbid", defer_build=True):
    """One model's prices, in US dollars for a million tokens. Cached input is plain input unless it has its own."""

    input: _Dollars
    output: _Dollars
    cache_read: _Dollars | None = None
    cache_write: _Dollars | None = None
    batch_factor: _Dollars = Decimal("0.5")

    def cost_of(self, usage: RequestUsage, *, in_a_batch: bool = False) -> Decimal:
        cost = usage.input_tokens * self.input + usage.output_tokens * self.output
        for tokens, price in ((usage.cache_read_tokens, self.cache_read), (usage.cache_write_tokens, self.cache_write)):
            if price is not None:  # These tokens are among the input's.
                cost += tokens * (price - self.input)
        return cost * (self.batch_factor if in_a_batch else 1) / _MILLION
