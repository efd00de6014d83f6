"""What the first requests of all rows have in common."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import ModelMessage, ModelRequest, ModelSettings, UserPromptPart
from pydantic_ai.models import ModelRequestParameters

from airflow_provider_agents.journal.fingerprint import prompt_digest


@dataclass(frozen=True)
class FirstRequest:
    """One row's first request, as pydantic-ai built it. It was not sent."""

    terms: dict[str, str]
    """What that row's result would be recorded with."""
    fingerprint: dict[str, str]
    messages: list[ModelMessage]
    settings: ModelSettings | None
    parameters: ModelRequestParameters
    is_traced: bool

    def messages_for(self, prompt: Any) -> list[ModelMessage]:
        *history, last = self.messages
        assert isinstance(last, ModelRequest)
        parts = [UserPromptPart(prompt) if isinstance(part, UserPromptPart) else part for part in last.parts]
        return [*history, replace(last, parts=parts)]

    def terms_for(self, prompt: Any) -> dict[str, str]:
        return self.terms | {"prompt": prompt_digest(self.messages_for(prompt))}
