"""The classes that an output type is made of."""

from __future__ import annotations

import dataclasses
import inspect
import typing
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic_ai import NativeOutput, PromptedOutput, TextOutput, ToolOutput


def is_record(kind: Any) -> bool:
    """Whether this is a pydantic model or a dataclass."""
    return isinstance(kind, type) and (issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind))


def classes_in(spec: Any, *, nested: bool, seen: dict[int, Any] | None = None) -> Iterator[type]:
    """Yield the classes that an output may be made of.

    :param nested: Look into the fields of models and dataclasses too.
    """
    seen = {} if seen is None else seen
    if id(spec) in seen:
        return
    seen[id(spec)] = spec
    if isinstance(spec, type) and typing.get_origin(spec) is None:
        yield spec
        if is_record(spec) and not nested:
            return
    for part in _parts(spec):
        yield from classes_in(part, nested=nested, seen=seen)


def _parts(spec: Any) -> list[Any]:
    match spec:
        case list() | tuple():
            return list(spec)
        case ToolOutput(output=part) | NativeOutput(outputs=part) | PromptedOutput(outputs=part):
            return [part]
        case TextOutput():
            return [spec.output_function]
    origin, arguments = typing.get_origin(spec), typing.get_args(spec)
    if origin is typing.Literal:
        return [type(value) for value in arguments]
    if origin is typing.Annotated:
        return [arguments[0]]
    if origin:
        return [origin, *arguments]
    if isinstance(spec, type) and issubclass(spec, BaseModel):
        return [*(field.annotation for field in spec.model_fields.values()), *hints_of(spec, own=True).values()]
    if inspect.isroutine(spec):
        return [hints_of(spec).get("return")]
    if isinstance(spec, type):
        return list(hints_of(spec).values())
    # What a type alias or a NewType stands for.
    return [getattr(spec, name) for name in ("__value__", "__supertype__") if hasattr(spec, name)]


def hints_of(spec: Any, *, own: bool = False) -> dict[str, Any]:
    """Return resolved annotations, as far as they can be. `own` leaves out those that pydantic's classes have."""
    with suppress(NameError, TypeError):
        hints = typing.get_type_hints(spec)
        return {name: hint for name, hint in hints.items() if not (own and name.startswith(("__", "model_")))}
    return {}
