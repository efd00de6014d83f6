"""An expected value, however it was saved, in the type of its output column."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from types import NoneType, UnionType
from typing import Annotated, Any, NotRequired, Required, Union, get_args, get_origin, get_type_hints

from pydantic import Secret, SecretBytes, SecretStr, TypeAdapter
from pydantic_core import to_jsonable_python

from airflow_provider_agents.errors import summarize_error
from airflow_provider_agents.values.columns import Layout, closed_set, item_type
from airflow_provider_agents.values.output_types import classes_in, returned_type
from airflow_provider_agents.values.steady import steady

PREFIX = "expected_"
_PLAIN: dict[type, TypeAdapter[Any]] = {kind: TypeAdapter(kind) for kind in (bool, int, float)}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.000")
_NUMBER = re.compile(r"[+-]?[\d.]+")


def by_column(layout: Layout, output: Any) -> dict[str, Any]:
    """Return an output's JSON data by column. With `explode`, each has the list of the items' values."""
    if not layout.has_items:
        return layout.values(output)
    return {name: [layout.values(item)[name] for item in output] for name in layout.columns}


def is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, float) and cell != cell)


class ColumnType:
    """The values of one output column."""

    def __init__(self, output_type: Any, layout: Layout, name: str) -> None:
        column = layout.columns[name]
        hint = item_type(output_type) if layout.has_items else returned_type(output_type)
        hint = _field_of(hint, name) if layout.spread else hint
        if hint is None or column.declared not in (None, column.kind):  # It is computed, or a serializer changes it.
            hint = Any if column.kind is dict else column.kind | None
        self._hint: Any = list[hint] if layout.has_items else hint  # type: ignore[valid-type]
        self._kind = dict if layout.has_items else column.kind
        self._adapter: TypeAdapter[Any] = TypeAdapter(self._hint)
        self._choices = [] if layout.has_items else closed_set(layout, name) or []
        self._labels = _labels_in(layout.schema)
        classes = list(classes_in(self._hint, nested=True))
        self._has_secrets = any(issubclass(kind, Secret | SecretStr | SecretBytes) for kind in classes)
        is_open = any(getattr(kind, "model_config", {}).get("extra") == "allow" for kind in classes)
        has_computed = any(getattr(kind, "model_computed_fields", None) for kind in classes)
        self._extra: Any = None if is_open or has_computed else "forbid"  # A misspelt name must not be passed over.

    def read(self, cell: Any) -> Any:
        """Return a cell as JSON data, or raise `ValueError`."""
        text = cell.strip() if isinstance(cell, str) else None
        if self._kind is int and text and _THOUSANDS.fullmatch(text):
            raise ValueError("its point could part thousands or a fraction. Write it with none")
        if self._kind in (date, datetime) and _NUMBER.fullmatch(str(text or cell)):
            raise ValueError("a number is no date. Write it as 2026-01-31")
        errors = []
        for reading in self._readings(cell if text is None else text):
            try:  # It is kept and compared as JSON data, in which a decimal, for one, is no longer a number.
                data = to_jsonable_python(reading, serialize_unknown=True)
                self._adapter.validate_python(data, strict=False, by_name=True, extra=self._extra)
            except (ValueError, TypeError, ArithmeticError, LookupError) as error:
                errors.append(error)
            else:  # Its validators have their say when it is compared, and only then.
                return data
        raise ValueError(summarize_error(errors[0]))

    def are_equal(self, expected: Any, got: Any) -> bool:
        """:param expected: What `read` gave. In a column of text, `null` may have been meant as that word."""
        if expected is None:
            return got is None or (isinstance(got, str) and got.lower() == "null" and got not in self._choices)
        with suppress(ValueError, TypeError, ArithmeticError, LookupError):
            values = [_normal(self._validated(data)) for data in (expected, got)]
            if values[0] == values[1]:
                return True
            expected, got = (self._adapter.dump_python(it, warnings=False) for it in values)
        return bool(steady(expected, self._hint) == steady(got, self._hint))

    def shown(self, data: Any) -> str:
        """Return text that equal values share."""
        if self._has_secrets:
            return "(a secret)"
        with suppress(ValueError):
            data = _PLAIN[self._kind].validate_python(data) if self._kind in _PLAIN else data
        return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)

    def _validated(self, data: Any) -> Any:
        return self._adapter.validate_python(data, strict=False, by_name=True)

    def _readings(self, cell: Any) -> Iterator[Any]:
        """Yield what a cell may stand for, with the likeliest first. A file's cells are text, whatever they hold."""
        if isinstance(cell, str):
            cell = unicodedata.normalize("NFC", cell)
        if isinstance(cell, str) and cell.lower() == "null" and cell not in self._choices:
            yield None
        if isinstance(cell, str) and self._kind is dict and cell not in self._choices:
            with suppress(ValueError, RecursionError):
                yield (data := json.loads(cell))
                yield self._respelled(data)
        yield cell
        yield self._respelled(cell)
        text = str(int(cell) if isinstance(cell, float | Decimal) and cell % 1 == 0 else cell)
        if not isinstance(cell, list | dict):
            yield text
        yield from (it for it in self._choices if not isinstance(it, str) and _spells(text, it))

    def _respelled(self, data: Any) -> Any:
        """Return data with each label of a closed set in the letter case that the type has."""
        if isinstance(data, dict):
            return {key: self._respelled(item) for key, item in data.items()}
        if isinstance(data, list):
            return list(map(self._respelled, data))
        alike = [
            it for it in self._labels if isinstance(data, str) and _normal(it).casefold() == _normal(data).casefold()
        ]
        return alike[0] if len(alike) == 1 else data


def _spells(text: str, choice: Any) -> bool:
    with suppress(ArithmeticError):
        return Decimal(text) == Decimal(str(choice))
    return text == str(choice)


def _labels_in(schema: Any) -> set[str]:
    if not isinstance(schema, dict | list):
        return set()
    own = schema.get("enum") or [schema.get("const")] if isinstance(schema, dict) else ()
    inner = map(_labels_in, schema.values() if isinstance(schema, dict) else schema)
    return {label for label in own if isinstance(label, str)}.union(*inner)


def _field_of(record: Any, name: str) -> Any:
    while get_origin(record) in (Annotated, Union, UnionType):
        record = next(part for part in get_args(record) if part is not NoneType)
    if field := getattr(record, "__pydantic_fields__", {}).get(name):
        return field.rebuild_annotation()
    with suppress(NameError, TypeError):
        hint = get_type_hints(record, include_extras=True).get(name)
        return get_args(hint)[0] if get_origin(hint) in (Required, NotRequired) else hint
    return None


def _normal(value: Any) -> Any:
    """An accent can be saved in two ways, and a spreadsheet keeps no space at a text's end and no carriage return."""
    return unicodedata.normalize("NFC", value).strip().replace("\r\n", "\n") if type(value) is str else value
