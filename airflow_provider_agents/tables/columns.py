"""An output type as columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.tables.row import Row

RESULT = "result"
ERROR = "row_error"
_TYPES: dict[frozenset[str], type] = {
    frozenset(names.split()): kind
    for names, kind in {
        "integer": int,
        "number": float,
        "integer number": float,
        "decimal": Decimal,
        "boolean": bool,
        "string": str,
        "date": date,
        "date-time": datetime,
    }.items()
}


@dataclass(frozen=True)
class Column:
    """The type of one output column."""

    kind: type
    """`dict` stands for any JSON data."""
    nullable: bool = False


@dataclass(frozen=True)
class Layout:
    """The columns that an output is written to."""

    columns: dict[str, Column]
    spread: bool
    """Whether the output is a record, with a column for each field."""
    schema: dict[str, Any]
    """The output's JSON Schema."""

    def values(self, row: Row) -> dict[str, Any]:
        """Return a row's output by column. They are all NULL for a row with an error."""
        if row.error is not None:
            return dict.fromkeys(self.columns)
        return {name: row.output.get(name) for name in self.columns} if self.spread else {RESULT: row.output}


class _Schema(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "decimal"}


def layout_of(output_type: Any, key: Sequence[str]) -> Layout:
    try:
        schema = TypeAdapter(output_type).json_schema(by_alias=False, schema_generator=_Schema)
    except (PydanticUserError, TypeError):
        raise AgentConfigError(
            "output_type must be one type that columns can be made of, such as a pydantic model or int."
        ) from None

    def options(part: dict[str, Any]) -> list[dict[str, Any]]:
        if "$ref" in part:
            return options(schema["$defs"][part["$ref"].rpartition("/")[2]])
        return [option for item in part["anyOf"] for option in options(item)] if "anyOf" in part else [part]

    def column(part: dict[str, Any]) -> Column:
        kinds = {o["format"] if o.get("format") in ("date", "date-time") else str(o.get("type")) for o in options(part)}
        return Column(_TYPES.get(frozenset(kinds - {"null"}), dict), "null" in kinds)

    whole = options(schema)
    fields = whole[0].get("properties") if len(whole) == 1 else None
    columns = {name: column(part) for name, part in (fields or {RESULT: schema}).items()}
    layout = Layout(columns, bool(fields), schema)
    if taken := {name.lower() for name in layout.columns} & {ERROR, *(name.lower() for name in key)}:
        raise AgentConfigError(f"output_type would overwrite the column {min(taken)!r}. Rename or drop that field.")
    return layout
