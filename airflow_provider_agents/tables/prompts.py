"""From a `row_prompt` with `{column}` in it, to each row's prompt."""

from __future__ import annotations

import difflib
import json
import re
import uuid
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

from airflow_provider_agents.errors import AgentConfigError
from airflow_provider_agents.tables.sources import Rows

RowPrompt: TypeAlias = Callable[[dict[str, Any]], Any]

_PLACEHOLDER = re.compile(r"\{\{.*?\}\}|\{([^{}:]+)(?::([^{}]*))?\}", re.DOTALL)  # The first form is Jinja's.


def column_named(name: str, rows: Rows, argument: str) -> str:
    """Return a column's name as the source spells it. Some databases return every name in capitals."""
    if name in rows.columns:
        return name
    for column in rows.columns:
        if column.lower() == name.lower():
            return column
    raise AgentConfigError(f"{argument} names {name!r}, and {rows.origin} has only: {', '.join(rows.columns)}.")


def _resembles_a_column(name: str, columns: Sequence[str]) -> bool:
    """Whether a name is a column's, or is a slip for one that has spaces in it."""
    name, lowered = name.lower(), [column.lower() for column in columns]
    spaced = [column for column in lowered if " " in column and re.fullmatch(r"\w[\w ]*", name)]
    return name in lowered or bool(difflib.get_close_matches(name, spaced, cutoff=0.8))


def prompt_of_template(template: str, rows: Rows, render: Callable[[str], Any]) -> RowPrompt:
    """Return a function that fills a template's `{column}` placeholders from a row.

    The placeholders are found before Jinja runs, so that braces in what it renders, or in a row, stay text.
    """
    columns = rows.columns
    fields: list[tuple[str, str]] = []
    mark = uuid.uuid4().hex

    def marked(match: re.Match[str]) -> str:
        name = match[1] or ""
        # Braces around anything else, such as an example of JSON, stay text. A misspelt column is an error.
        is_one_word = re.fullmatch(r"\w[\w!-]*(:\S*)?", match[0][1:-1])
        if not (is_one_word or _resembles_a_column(name, columns)):
            return match[0]
        fields.append((column_named(name, rows, "row_prompt"), match[2] or ""))
        return f"{mark}{len(fields) - 1}."

    text = str(render(_PLACEHOLDER.sub(marked, template)))
    if not (fields or rows.file_of):
        raise AgentConfigError(f"row_prompt uses no column, so all rows would ask alike. Add {{{columns[-1]}}}, say.")

    def filled(row: dict[str, Any], column: str, spec: str) -> str:
        return _as_text(row[column], spec)

    return lambda row: re.sub(rf"{mark}(\d+)\.", lambda match: filled(row, *fields[int(match[1])]), text)


def _as_text(value: Any, spec: str) -> str:
    """Spell a value as its source would, and not in Python's notation."""
    if isinstance(value, dict | list) and not spec:
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else format(value, spec or ("f" if isinstance(value, Decimal) else ""))
