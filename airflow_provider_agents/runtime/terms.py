"""What recorded steps depend on that a model request does not show, as hashes that are the same in every process."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import os
import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from types import CodeType, SimpleNamespace
from typing import Any
from uuid import UUID

import attrs
from pydantic import BaseModel
from pydantic_ai import Tool

from airflow_provider_agents.journal.values import digest
from airflow_provider_agents.runtime.spec import RunSpec
from airflow_provider_agents.sandbox.toolset import SandboxToolset, config_of
from airflow_provider_agents.subagents.plan_schema import Described, descendants
from airflow_provider_agents.subagents.setups import SETTINGS

_CREDENTIAL = re.compile("password|secret(s|key)?(?![a-z])|token$|api_?key", re.IGNORECASE)
_MOST_DEPTH = 20
_SETTINGS = (str, int, float, Decimal, tuple, frozenset)


@dataclass(frozen=True)
class Terms:
    """The hashes of a task's arguments, each under the name that a warning calls it by."""

    declaration: str
    """The tools as the Dag declares them. While it is the same, a change in the tools on offer is no edit."""
    of_run: dict[str, str]
    """What any step may depend on, so that a change is a divergence from the first one."""
    of_result: dict[str, str]
    """What else the result depends on. After a change the steps are replayed, and each is checked by itself."""

    @classmethod
    def of(cls, spec: RunSpec, nodes: list[Any], deps: str) -> Terms:
        ours = [node for node in nodes if hasattr(node, "_declaration")]
        foreign = [node for node in nodes if hasattr(node, "template_fields") and not hasattr(node, "_declaration")]
        rendered = [{name: getattr(node, name) for name in node.template_fields} for node in foreign]
        exports = [config_of(node).destinations for node in ours if isinstance(node, SandboxToolset)]
        team = spec.plan.model_dump(include={"subagents"}, exclude_defaults=True)
        return cls(
            declaration=digest(_declaration(spec, nodes), team, length=8),
            of_run={
                "deps": deps,
                "toolsets' arguments": hash_of([rendered, list(_described_arguments(spec))], times=True),
            },
            of_result={
                "terms": digest(
                    bool(spec.review_rounds), spec.history is not None, team, *_condition(spec.review_when)
                ),
                "toolsets' targets": digest([getattr(node, "_target", None) for node in ours], length=8),
                "export destinations": hash_of(exports),
            },
        )


def hash_of(value: Any, *, times: bool = False) -> str:
    """Hash the data in any Python value.

    What differs between processes, or is renewed without changing the target, is left out: credentials, private
    attributes, and of an object that is no record, such as a client, all attributes that are no settings.

    :param times: Count every time. Otherwise only a whole minute counts, since any other is mostly that of the parse.
    """
    hashes: dict[int, tuple[Any, str | None]] = {}
    """By id, with the value itself so that no other gets that id. It is None while the value is being hashed."""

    def data_in(value: Any, depth: int) -> Any:
        match value:
            case enum.Enum():
                return str(value)
            case None | bool() | int() | float() | bytes():
                return value
            case str():
                return value.encode(errors="replace")
            case datetime() if not times and (value.second or value.microsecond):
                return "a time"
            case date() | timedelta() | Decimal() | UUID() | os.PathLike():
                return str(value)
        if id(value) not in hashes and depth < _MOST_DEPTH:
            hashes[id(value)] = value, None
            hashes[id(value)] = value, digest(parts_of(value, depth + 1))
        return hashes.get(id(value), (value, None))[1]

    def parts_of(value: Any, depth: int) -> Any:
        if isinstance(value, list | tuple):
            return [data_in(item, depth) for item in value]
        if isinstance(value, Set):
            return sorted(digest(data_in(item, depth)) for item in value)
        if isinstance(value, dict):
            pairs = ((key, item) for key, item in value.items() if not _is_credential(key))
            return sorted(digest(data_in(key, depth), data_in(item, depth)) for key, item in pairs)
        public = {name: item for name, item in _fields(value).items() if not name.startswith("_")}
        return type(value).__name__, parts_of(public, depth)

    return digest(data_in(value, 0), length=8)


def _condition(function: Any) -> list[Any]:
    """Describe `review_when` by its code and by the values that it reads, such as a threshold."""
    if not inspect.isfunction(function):
        return [] if function is None else [hash_of(function)]
    found = inspect.getclosurevars(function)
    values = {
        name: value for name, value in {**found.globals, **found.nonlocals}.items() if isinstance(value, _SETTINGS)
    }
    return [code_of(function.__code__), hash_of([values, function.__defaults__])]


def _is_credential(name: Any) -> bool:
    return isinstance(name, str) and bool(_CREDENTIAL.search(name))


def _fields(value: Any) -> Mapping[str, Any]:
    if isinstance(value, type):
        return {"name": value.__qualname__}
    if hasattr(type(value), "joinpath"):  # A path in object storage, which is no `os.PathLike`.
        return {"path": str(value)}
    if isinstance(value, BaseModel):
        return dict(value)
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    attributes = getattr(value, "__dict__", {})
    return {name: item for name, item in attributes.items() if _is_setting(item)}


def _is_setting(value: Any) -> bool:
    """A float is left out, since it may be a reading of the clock."""
    if isinstance(value, list | tuple | set | frozenset):
        return all(isinstance(item, str | int) for item in value)
    return isinstance(value, str | int | os.PathLike | enum.Enum | date | Decimal)


def _described_arguments(spec: RunSpec) -> Iterator[Any]:
    """Yield what each resource and external agent is built from."""
    for plan in (spec.plan, *descendants(spec.plan)):
        for node in (*plan.resources.values(), *plan.subagents.values()):
            if isinstance(node, Described):
                yield node.clazz, {name: value for name, value in node.arguments.items() if name not in SETTINGS}


def _declaration(spec: RunSpec, nodes: list[Any]) -> list[Any]:
    params = spec.agent_params
    functions = [Tool(tool) for tool in params.get("tools") or () if not isinstance(tool, Tool)]
    listed = [*spec.live.values(), *spec.capabilities]
    listed += [*(params.get("toolsets") or ()), *(params.get("capabilities") or ())]
    factories = [code_of(item.__code__) for item in listed if inspect.isfunction(item)]
    return [[_declared(node) for node in (*nodes, *functions)], factories, spec.plan.toolsets]


def _declared(node: Any) -> Any:
    """Return what the Dag says of a tool, a toolset or a capability, and nothing that it learns as it runs."""
    if isinstance(node, Tool):
        prepare = _option(node.prepare)
        return node.name, node.description, node.function_schema.json_schema, node.defer_loading, prepare
    if hasattr(node, "_declaration"):
        return type(node).__name__, node._declaration
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    return type(node).__name__, [_option(getattr(node, field.name, None)) for field in fields if field.init]


def _option(value: Any) -> Any:
    if inspect.isfunction(value):
        return code_of(value.__code__)
    if isinstance(value, dict):
        return [_option(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return [_option(item) for item in value]
    return value if isinstance(value, str | int | float) else None


def code_of(code: CodeType) -> Any:
    """Describe a function by what it does, wherever in its file it stands."""
    constants = [code_of(item) if isinstance(item, CodeType) else hash_of(item) for item in code.co_consts]
    return code.co_code, code.co_names, code.co_freevars, constants
