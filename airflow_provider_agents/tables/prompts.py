"""From a `row_prompt` with `{column}` in it, to each row's prompt."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

from airflow_provider_agents.errors import AgentConfigError, describe_error
from airflow_provider_agents.journal.values import Mask, digest, pack, unchanged
from airflow_provider_agents.runtime.attachments import reference
from airflow_provider_agents.runtime.inputs import read_prompt
from airflow_provider_agents.tables.row import Row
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


class _Values(dict[str, Any]):
    """A row as a `row_prompt` function gets it. Some databases return every name in capitals."""

    def __missing__(self, name: str) -> Any:
        if (column := self._spelled(name)) is None:
            raise KeyError(name)
        return self[column]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._spelled(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name if super().__contains__(name) else self._spelled(name) or name, default)

    def _spelled(self, name: object) -> str | None:
        return next((column for column in self if column.lower() == str(name).lower()), None)


class Prompter:
    """What makes each row's prompt.

    :param errors_as: Makes the text of a row's error from why its prompt failed. Without it that is raised.
    """

    def __init__(
        self, given: str | RowPrompt, rows: Rows, render: Callable[[str], Any], mask: Mask, errors_as: Mask | None
    ) -> None:
        self._function = None if isinstance(given, str) else given
        self._pieces, self._fields = _parsed(given, rows, render) if isinstance(given, str) else ([], [])
        self.columns = rows.columns if self._function else [column for column, _ in self._fields]
        """Those that a prompt may use."""
        self._file_of = rows.file_of
        self._mask = mask
        self._errors_as = errors_as
        self._is_known_steady = False

    def fill(self, row: Row, values: dict[str, Any], *, marked: bool) -> Any:
        """Give a row its prompt or its error.

        :param marked: Return what tells its prompt from others, and is the same in every task that has the row.
        """
        try:
            if self._function:
                prompt = mark = self._function(_Values(values))
            else:
                mark = [_as_text(values[column], spec) for column, spec in self._fields]
                prompt = "".join(piece if isinstance(piece, str) else mark[piece] for piece in self._pieces)
            row.prompt = read_prompt(prompt, self._mask)
            if self._file_of:
                parts = [row.prompt] if isinstance(row.prompt, str) else row.prompt
                row.prompt = [*parts, reference(self._file_of(values))]
        except Exception as error:
            if self._errors_as:
                row.error = read_prompt(describe_error(error), self._errors_as)
                return row.label
            if isinstance(error, AgentConfigError):
                raise AgentConfigError(f"in row {row.label}, {error}") from error
            error.add_note(f"This was the prompt of row {row.label}.")
            raise
        return self._steady_mark(mark, values) if marked else None

    def _steady_mark(self, mark: Any, values: dict[str, Any]) -> Any:
        if self._function:
            mark = pack(read_prompt(mark, unchanged), unchanged)
            if not self._is_known_steady and mark != pack(
                read_prompt(self._function(_Values(values)), unchanged), unchanged
            ):
                raise AgentConfigError(
                    "row_prompt gave two prompts for one row, so the shards would not agree on whose row it is. "
                    "Make it depend on the row alone, and put the rest in system_prompt."
                )
            self._is_known_steady = True
        return mark, self._file_of and self._file_of(values)


def _parsed(template: str, rows: Rows, render: Callable[[str], Any]) -> tuple[list[str | int], list[tuple[str, str]]]:
    """Return a template as pieces of text and numbers of fields, and each field's column and format.

    The placeholders are found before Jinja runs, so that braces in what it renders, or in a row, stay text.
    """
    columns = rows.columns
    fields: list[tuple[str, str]] = []
    mark = digest(template, length=32)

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

    pieces = re.split(rf"{mark}(\d+)\.", text)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], fields


def _as_text(value: Any, spec: str) -> str:
    """Spell a value as its source would, and not in Python's notation."""
    if isinstance(value, dict | list) and not spec:
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else format(value, spec or ("f" if isinstance(value, Decimal) else ""))
