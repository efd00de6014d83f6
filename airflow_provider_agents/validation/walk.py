"""Every toolset, capability and tool that can be seen without running anything, and the way to each."""

from __future__ import annotations

import functools
from collections import UserDict, UserList
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic_ai import Tool, toolsets
from pydantic_ai.capabilities import AbstractCapability, CombinedCapability, WrapperCapability

from airflow_provider_agents.errors import AgentConfigError

MAX_DEPTH = 64
MAX_NODES = 10_000
RESULTS_TO = "results_to"

NODES = (toolsets.AbstractToolset, AbstractCapability, Tool)
SEQUENCES = (list, tuple, UserList)
MAPPINGS = (dict, UserDict)

# A loop through these never ends. One through any other attribute may be a mere reference to a parent.
_DELEGATING = ("wrapped", "toolset", "toolsets", "capabilities")
_DERIVED = {kind.get_toolset for kind in (AbstractCapability, CombinedCapability, WrapperCapability)}
_METHODS: dict[type, str] = {
    toolsets.ApprovalRequiredToolset: "approval_required",
    toolsets.FilteredToolset: "filtered",
    toolsets.PreparedToolset: "prepared",
    toolsets.RenamedToolset: "renamed",
}


def walk(roots: Mapping[str, Any]) -> list[tuple[Any, str]]:
    """Return each node once, with a path such as `toolsets[0] > prefixed('py')`."""
    found: dict[int, tuple[Any, str]] = {}
    above: dict[int, int] = {}
    referred: list[tuple[Any, list[str]]] = []

    def visit(node: Any, path: list[str], loose: int) -> None:
        """`loose` counts the edges on the path that may be mere references."""
        if above.get(id(node)) == loose:
            raise AgentConfigError(f"{' > '.join(path)} contains itself. Remove the cycle.")
        if id(node) in found:
            return
        if len(path) > MAX_DEPTH or len(found) >= MAX_NODES:
            raise AgentConfigError(
                f"{path[0]} is nested more than {MAX_DEPTH} deep, or has more than {MAX_NODES} parts. Flatten it."
            )
        found[id(node)], above[id(node)] = (node, " > ".join(path)), loose
        for attribute, index, child in _children(node):
            if attribute == RESULTS_TO:  # A sandbox is named for where it is listed, if it is.
                referred.append((child, [*path, _label(node, attribute)]))
            else:
                visit(child, [*path, _label(node, attribute) + index], loose + (attribute not in _DELEGATING))
        del above[id(node)]

    for name, value in roots.items():
        for index, node in _nodes_in(value):
            visit(node, [name + index], 0)
    for node, path in referred:
        visit(node, path, 0)
    return list(found.values())


def _children(node: Any) -> Iterator[tuple[str, str, Any]]:
    if isinstance(node, Tool):
        return
    parts = dict(getattr(node, "__dict__", {}))
    if isinstance(node, AbstractCapability) and type(node).get_toolset not in _DERIVED:
        with suppress(Exception):  # It may work only inside a run, where the run-time guard takes over.
            parts["get_toolset()"] = node.get_toolset()
    for attribute, value in parts.items():
        kind: type = type(value)
        if _may_hold_nodes(kind):
            yield from ((attribute, index, child) for index, child in _nodes_in(value))


@functools.cache
def _may_hold_nodes(kind: type) -> bool:
    """Cached, since a check against abstract classes is slow, and a Dag's tasks have many attributes."""
    return issubclass(kind, NODES + SEQUENCES + MAPPINGS)


def _nodes_in(value: Any, levels: int = 2) -> Iterator[tuple[str, Any]]:
    if isinstance(value, NODES):
        yield "", value
    elif levels and isinstance(value, SEQUENCES + MAPPINGS):
        for key, item in value.items() if isinstance(value, MAPPINGS) else enumerate(value):
            yield from ((f"[{key!r}]{index}", node) for index, node in _nodes_in(item, levels - 1))


def _label(parent: Any, attribute: str) -> str:
    if isinstance(parent, toolsets.PrefixedToolset):
        return f"prefixed({parent.prefix!r})"
    if method := _METHODS.get(type(parent)):
        return f"{method}()"
    return type(parent).__name__ + ("" if attribute in _DELEGATING else f".{attribute}")
