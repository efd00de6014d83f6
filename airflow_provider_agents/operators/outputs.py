"""Typed output, through XCom and back."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import sys
import typing
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from airflow.sdk import serde
from pydantic import BaseModel
from pydantic_ai import NativeOutput, PromptedOutput, TextOutput, ToolOutput
from pydantic_core import to_jsonable_python

from airflow_provider_agents.errors import AgentConfigError

_WAY_OUT = "pass serialize_output=True to hand on plain JSON data"


def allow_classes(output_type: Any) -> None:
    """Let every task in this process read the output's classes from XCom, as each one parses the Dag."""
    for kind in _classes(output_type, set()):
        if "." in kind.__qualname__ or "[" in kind.__qualname__:
            raise AgentConfigError(
                f"other tasks cannot import the output class {kind.__qualname__}. Define it with a class statement "
                f"at the top level of a module, or {_WAY_OUT}."
            )
        with suppress(ValueError):  # Its module is not registered yet, and `encode` will try again.
            serde.allow_class(kind)


def encode(output: Any, output_type: Any) -> Any:
    """Return the output as XCom will store it, once sure that it can be read back."""
    try:
        for kind in {*_classes(output_type, set()), *map(type, _objects(output))}:
            # `dag.test()` parses the file again, which leaves the module with a twin of this task's class.
            if hasattr(module := sys.modules.get(kind.__module__), kind.__qualname__):
                setattr(module, kind.__qualname__, kind)
            serde.allow_class(kind)
        encoded = serde.serialize(_without_enums(output))
        serde.deserialize(encoded)
    except (TypeError, ValueError, ImportError, AttributeError) as error:
        raise AgentConfigError(f"XCom cannot carry the output ({error}). Change output_type, or {_WAY_OUT}.") from error
    return encoded


def encode_plain(output: Any) -> Any:
    return serde.serialize(to_jsonable_python(output, bytes_mode="base64"))


def _is_record(kind: Any) -> bool:
    return isinstance(kind, type) and (issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind))


def _classes(spec: Any, seen: set[int]) -> Iterator[type]:
    """Yield the outermost models and dataclasses of an output type: what is inside one travels as its data."""
    if id(spec) in seen:
        return
    seen.add(id(spec))
    inner: Any = typing.get_args(spec)
    match spec:
        case list() | tuple():
            inner = spec
        case ToolOutput(output=part) | NativeOutput(outputs=part) | PromptedOutput(outputs=part):
            inner = [part]
        case TextOutput():
            inner = [spec.output_function]
        case _ if inspect.isroutine(spec) or typing.is_typeddict(spec):
            with suppress(NameError, TypeError):
                hints = typing.get_type_hints(spec)
                inner = list(hints.values()) if isinstance(spec, type) else [hints.get("return")]
        case _ if not inner and _is_record(spec):
            yield spec
    for item in inner:
        yield from _classes(item, seen)


def _objects(value: Any) -> Iterator[Any]:
    if _is_record(type(value)):
        yield value
    elif isinstance(value, dict | list | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _objects(item)


def _without_enums(value: Any) -> Any:
    """XCom has no form for an enum outside a model, so it travels as its value."""
    if isinstance(value, list):
        return [_without_enums(item) for item in value]
    return value.value if isinstance(value, enum.Enum) else value
