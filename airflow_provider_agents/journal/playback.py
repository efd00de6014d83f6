"""The places where a run that is played from a recording takes from that, and not from the world outside."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from pydantic_ai.models import Model
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

    from airflow_provider_agents.journal.entries import Entry
    from airflow_provider_agents.journal.requests import Request
    from airflow_provider_agents.journal.scope import Scope, Work


class Playback(Protocol):
    """A recording, as a run meets it. The run still has a journal of its own, which starts empty."""

    asks_a_model: bool
    exports: dict[str, str]

    def model_for(self, conn_id: str, model_id: str | None, *, is_root: bool) -> Model:
        """Return the model that stands behind a connection."""

    def model_work(self, scope: Scope, request: Request, model: Any, live: Work) -> Work:
        """Return what answers a model request."""

    def work_for(self, scope: Scope) -> Work:
        """Return what stands in for a tool call or an operation."""

    def recorded(self, scope: Scope, step: str) -> Entry | None:
        """Return a step that replays only as it went: a child's failure, or a check of the exports."""

    def refuse(self, scope: Scope, message: str) -> Any:
        """Stop the run, for something that a recording cannot stand in for."""

    def note_question(self, scope: Scope, step: str, code: str) -> None: ...

    def offline(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        """Return an agent's toolsets without those that would connect to list their tools."""

    def missing_tools(self, scope: Scope, toolset: AbstractToolset[Any]) -> dict[str, ToolsetTool[Any]]:
        """Return the recorded tools, if some toolset was left out."""

    def table(self, spec: Any) -> Any:
        """Return a table's spec with the recorded rows as its source, and memory as its sink."""


_current: ContextVar[Playback | None] = ContextVar("playback", default=None)
current = _current.get


@contextmanager
def playing(playback: Playback) -> Iterator[None]:
    token = _current.set(playback)
    try:
        yield
    finally:
        _current.reset(token)
