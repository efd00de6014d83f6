"""Checks of a task's arguments, made when the Dag is parsed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

from pydantic_ai import Agent, FunctionToolset, Tool, toolsets
from pydantic_ai.capabilities import AbstractCapability, Toolset

from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.journal.budget import read_limits
from airflow_provider_agents.sandbox.toolset import SandboxToolset, tool_names
from airflow_provider_agents.subagents.compiler import Compiled, compile_team, place
from airflow_provider_agents.subagents.definitions import AgentDefinition
from airflow_provider_agents.subagents.delegation import PREFIX
from airflow_provider_agents.subagents.nodes import Child, Definition, Live
from airflow_provider_agents.validation import rules
from airflow_provider_agents.validation.walk import MAPPINGS, MAX_NODES, SEQUENCES, walk

TREES = ("toolsets", "capabilities", "agent_params")
TEAM = ("subagents", "agent_resources")
_OWN_PARAMS = {"model": "llm_conn_id and model_id", "output_type": "output_type"}
_AGENT_PARAMS = (inspect.signature(Agent.__init__).parameters.keys() | {"deps"}) - {"self"}


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, SEQUENCES) and all(map(test, value))


def _made_by(kind: Any) -> Callable[[Any], bool]:
    return _list_of(lambda item: isinstance(item, kind) or (callable(item) and not isinstance(item, type)))


def _is_user(user: Any) -> bool:
    return isinstance(user, dict) and all(isinstance(user.get(key), str) for key in ("id", "name"))


_FLAGS = ("durable", "enable_hitl_review", "keep_transcript", "serialize_output", "code_mode")
_COUNTS = ("max_hitl_iterations", "max_concurrent_subagents", "concurrency")
_EXPECTED: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(_FLAGS, (lambda value: isinstance(value, bool), "True or False")),
    "toolsets": (_made_by(toolsets.AbstractToolset | str), "a list of toolsets, functions that return one, or names"),
    "capabilities": (_made_by(AbstractCapability), "a list of capabilities, or of functions that return one"),
    "agent_params": (lambda value: isinstance(value, MAPPINGS), "a dict of arguments for pydantic-ai's Agent"),
    "on_divergence": (lambda value: value in ("rerun", "fail"), '"rerun" or "fail"'),
    **dict.fromkeys(_COUNTS, (lambda value: type(value) is int and value > 0, "a whole number above zero")),
    "on_row_error": (lambda value: value in ("fail", "record"), '"fail" or "record"'),
    "row_prompt": (lambda value: isinstance(value, str) or callable(value), "text with {column} in it, or a function"),
    "key": (lambda v: bool(v) and (isinstance(v, str) or _list_of(lambda n: isinstance(n, str))(v)), "column names"),
    "hitl_timeout": (lambda value: isinstance(value, timedelta) and value > timedelta(), "a timedelta above zero"),
    "hitl_assigned_users": (lambda v: _is_user(v) or _list_of(_is_user)(v), 'a list of {"id": "…", "name": "…"}'),
    "hitl_notifiers": (lambda value: callable(value) or _list_of(callable)(value), "a list of notifiers"),
}


def check_arguments(arguments: Mapping[str, Any]) -> list[tuple[Any, str]]:
    """Raise `AgentConfigError` for what cannot work, and return the walked tree. Any argument may be missing."""
    for name, (test, expected) in _EXPECTED.items():
        if (value := arguments.get(name)) is not None and not test(value):
            shown = repr(value) if isinstance(value, str | int | float | timedelta) else f"this {type(value).__name__}"
            raise AgentConfigError(f"{name} must be {expected}, not {shown}.")
    params = arguments.get("agent_params") or {}
    for name in params:
        if name in _OWN_PARAMS:
            raise AgentConfigError(f"agent_params has {name!r}. Use the task's {_OWN_PARAMS[name]}.")
        if name not in _AGENT_PARAMS:
            raise AgentConfigError(f"agent_params has {name!r}. pydantic-ai's Agent takes no such thing.")
    if isinstance(limits := arguments.get("usage_limits"), dict):  # A template's value is checked once it is rendered.
        read_limits({name: value if isinstance(value, int | float) else 1 for name, value in limits.items()})
    roots = {name: arguments[name] for name in TREES if arguments.get(name)}
    has_team = any(arguments.get(name) for name in TEAM) or any(isinstance(t, str) for t in roots.get("toolsets", ()))
    team = team_of(arguments) if has_team else None
    nodes = walk(roots | (team.live if team else {}))
    declared = [*nodes, *((kind, at) for at, kind in (team.live if team else {}).items())]
    parts = rules.fleeting(declared)
    if arguments.get("code_mode"):
        parts.append(rules.CODE_MODE)
    if arguments.get("table"):
        parts.append(rules.TABLE)
        if sandboxes := [at for node, at in declared if rules.is_sandbox(node)]:
            raise rules.sandbox_in_table(f"the sandbox at {sandboxes[0]}")
    if error := rules.refusal(rules.flagged(arguments) + rules.approvals(nodes), parts):
        raise error
    extras = {f"agent_params[{name!r}]": params.get(name) for name in ("tools", "toolsets", "capabilities")}
    extras["capabilities"] = arguments.get("capabilities")
    if team:
        _refuse_team_duplicates(team, team.plan, "", extras)
    else:
        _refuse_duplicates({"toolsets": arguments.get("toolsets"), **extras}, {})
    return nodes


def team_of(arguments: Mapping[str, Any]) -> Compiled:
    """Compile a task as the root of its team."""
    given = {
        "toolsets": list(arguments.get("toolsets") or ()),
        "subagents": arguments.get("subagents"),
        "resources": arguments.get("agent_resources"),
        "max_concurrent_subagents": arguments.get("max_concurrent_subagents"),
    }
    return compile_team(AgentDefinition(**{name: value for name, value in given.items() if value is not None}))  # type: ignore[arg-type]


def _refuse_team_duplicates(team: Compiled, plan: Definition, at: str, extras: Mapping[str, Any]) -> None:
    def toolset(item: str | Live) -> Any:
        if isinstance(item, Live):
            return team.live[item.live]
        return team.live.get(place(at, "resources", item)) or team.live[place("", "resources", item)]

    children = {PREFIX + name: place(at, "subagents", name) for name in plan.subagents}
    _refuse_duplicates({f"{at}toolsets": [toolset(item) for item in plan.toolsets], **extras}, children)
    for name, child in plan.subagents.items():
        if isinstance(child, Child):
            _refuse_team_duplicates(team, child.plan, f"{place(at, 'subagents', name)}.", {})


def _refuse_duplicates(lists: Mapping[str, Any], places: dict[str, str]) -> None:
    budget = iter(range(10 * MAX_NODES))  # A part that is used many times over is looked at each time.
    for argument, items in lists.items():
        for index, item in enumerate(items or ()):
            here = f"{argument}[{index}]"
            is_function = argument == "agent_params['tools']" and inspect.isroutine(item)
            for name in [item.__name__] if is_function else _names(item, budget):
                if name in places:
                    raise AgentConfigError(
                        f"two tools are named {name!r}, in {places[name]} and {here}. "
                        "Rename one, or give its toolset a prefix with .prefixed('name')."
                    )
                places[name] = here


def _names(node: Any, budget: Iterator[int]) -> Iterator[str]:
    """Yield the names that are sure to be offered. pydantic-ai checks the rest before the first request."""
    if next(budget, None) is None:
        raise AgentConfigError(f"the toolsets have more than {MAX_NODES} parts. Flatten them.")
    match node:
        case SandboxToolset():
            yield from tool_names(node)
        case toolsets.AbstractToolset() if isinstance(known := getattr(node, "tool_names", None), tuple):
            yield from known
        case Tool(prepare=None):
            yield node.name
        case FunctionToolset():
            yield from (name for name, tool in node.tools.items() if tool.prepare is None)
        case toolsets.CombinedToolset():
            yield from (name for toolset in node.toolsets for name in _names(toolset, budget))
        case toolsets.PrefixedToolset():
            yield from (f"{node.prefix}_{name}" for name in _names(node.wrapped, budget))
        case toolsets.RenamedToolset():
            renames = {old: new for new, old in node.name_map.items()}
            yield from (renames.get(name, name) for name in _names(node.wrapped, budget))
        case toolsets.ApprovalRequiredToolset():
            yield from _names(node.wrapped, budget)
        case Toolset(defer_loading=False):
            yield from _names(node.toolset, budget)
