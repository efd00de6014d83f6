"""What a run is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from pydantic import BaseModel
from pydantic_ai import ModelMessage, UsageLimits
from pydantic_ai.models import Model

from airflow_provider_agents.human.questions import Reply
from airflow_provider_agents.journal.scope import OnDivergence
from airflow_provider_agents.subagents.nodes import Definition


@dataclass(frozen=True, kw_only=True)
class Job:
    identity: Mapping[str, Any]
    """The Dag, run, task and map index."""
    models: Mapping[tuple[str | None, str | None], Model]
    """By an agent's own connection and model id. The root's is under (None, None)."""
    plan: Definition
    """The root's toolsets, resources and children."""
    live: Mapping[str, Any]
    prompt: Any
    system_prompt: str
    output_type: Any
    capabilities: Sequence[Any]
    instrumentation: Sequence[Any]
    """Capabilities for every agent of the team."""
    agent_params: Mapping[str, Any]
    limits: UsageLimits | None
    history: Sequence[ModelMessage] | None
    on_divergence: OnDivergence
    keep_transcript: bool
    review_rounds: int
    answer_within: timedelta | None
    reply: Reply | None
    encode: Callable[[Any], Any]
    """Turns the output into the JSON data that is kept as the result."""


class Done(BaseModel):
    output: Any = None
    history: Any = None
    exports: dict[str, str] = {}
    answers: list[dict[str, Any]] = []
    """Who decided what, which is kept even when the transcript is not."""
