"""A task's rendered inputs: read into what pydantic-ai takes, and held steady while the task waits."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic_ai import ModelMessage, ModelMessagesTypeAdapter, Tool
from pydantic_core import to_json

from airflow_provider_agents.errors import AgentConfigError, brief
from airflow_provider_agents.journal.entries import Entry
from airflow_provider_agents.journal.journal import Journal
from airflow_provider_agents.journal.values import Mask, digest, masked, pack, unpack
from airflow_provider_agents.validation.walk import MAPPINGS, NODES, SEQUENCES


class Pins:
    """Keeps rendered values from a pause on, so that a template that reads the clock or a Variable cannot move.

    A retry renders a value anew only if its template was edited, and a clear renders all of them anew.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        entry = journal.find("inputs")
        current = entry and entry.data["max_tries"] == journal.attempt.max_tries
        self._recorded: dict[str, Any] = entry.data["values"] if entry and current else {}
        self._values: dict[str, tuple[Any, Any]] = {}

    def get(self, name: str, template: Any, render: Callable[[], Any]) -> Any:
        pin = self._recorded.get(name)
        holds = pin and (self._journal.attempt.resumed or pin["template"] == key(template))
        self._values[name] = template, unpack(pin["value"]) if pin and holds else render()
        return self._values[name][1]

    async def save(self) -> None:
        values = {}
        for name, (template, value) in self._values.items():
            with suppress(ValueError):  # A live object, or a value with a secret in it, is rendered again instead.
                if unpack(packed := pack(value, self._journal.mask)) == value:
                    values[name] = {"template": key(template), "value": packed}
        if values.keys() - self._recorded.keys() or (values != self._recorded and not self._journal.attempt.resumed):
            data = {"max_tries": self._journal.attempt.max_tries, "values": values}
            await self._journal.append(Entry(kind="inputs", step="inputs", label="the task's inputs", data=data))


def read_prompt(prompt: Any, mask: Mask) -> Any:
    if isinstance(prompt, str) and prompt.strip():
        return unpack(pack(prompt, mask))
    if isinstance(prompt, list | tuple) and prompt:
        parts = unpack(pack(prompt, mask))
        if not any(isinstance(part, dict | list | int | float | None) for part in parts):
            return parts
    found = "empty" if isinstance(prompt, str) else f"a {type(prompt).__name__}"
    raise AgentConfigError(f"the prompt is {found}. Give text, or a list of text and pydantic-ai media.")


def history_text(history: Any, mask: Mask) -> str | None:
    """Return a history as masked JSON, whether it came as messages, JSON data or JSON text."""
    if history is None:
        return None
    try:
        if isinstance(history, str | bytes):
            messages = ModelMessagesTypeAdapter.validate_json(history.strip() or "[]")
        else:
            messages = ModelMessagesTypeAdapter.validate_python(list(history))
    except (ValueError, TypeError) as error:
        cause = "its template gave None" if history == "None" else brief(error)
        raise AgentConfigError(
            f"message_history is not a list of pydantic-ai messages ({cause}). Pass the message_history XCom of an "
            "earlier agent task, or [] to start a conversation."
        ) from error
    return to_json(masked(ModelMessagesTypeAdapter.dump_python(messages, mode="json"), mask)).decode()


def read_history(text: str | None) -> list[ModelMessage] | None:
    return None if text is None else ModelMessagesTypeAdapter.validate_json(text)


def templates_in(node: Any) -> Iterator[Any]:
    """Yield the values of a toolset's `template_fields`, and of theirs in turn."""
    for name in getattr(node, "template_fields", ()):
        if hasattr(value := getattr(node, name), "template_fields"):
            yield from templates_in(value)
        else:
            yield value


def render_tree(tree: Any, render: Callable[[Any], Any]) -> Any:
    """Render every toolset's `template_fields` into a copy. The Dag's own objects are shared, and never changed."""
    copies: dict[int, Any] = {}

    def visit(value: Any, levels: int = 3) -> Any:
        if isinstance(value, NODES) and not isinstance(value, Tool):
            if id(value) not in copies:
                copies[id(value)] = value
                parts = {name: visit(part) for name, part in getattr(value, "__dict__", {}).items()}
                copies[id(value)] = _with(value, parts | fields(value))
            return copies[id(value)]
        if not levels or not isinstance(value, SEQUENCES + MAPPINGS):
            return value
        before = dict(value) if isinstance(value, MAPPINGS) else dict(enumerate(value))
        after = {place: visit(item, levels - 1) for place, item in before.items()}
        if all(after[place] is item for place, item in before.items()):
            return value
        return after if isinstance(value, MAPPINGS) else list(after.values())

    def fields(node: Any) -> dict[str, Any]:
        values = {name: getattr(node, name) for name in getattr(node, "template_fields", ())}
        return {n: _with(v, fields(v)) if hasattr(v, "template_fields") else v and render(v) for n, v in values.items()}

    return visit(tree)


def _with(node: Any, attributes: Mapping[str, Any]) -> Any:
    if changes := {name: value for name, value in attributes.items() if value is not getattr(node, name)}:
        node = copy.copy(node)
        vars(node).update(changes)
    return node


def key(template: Any) -> str:
    return digest(repr(template))
