"""From a source's values to rows: a key of its own and a prompt for each."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from pydantic_ai import BinaryContent

from airflow_provider_agents.databases.schema import Naive
from airflow_provider_agents.errors import AgentConfigError, UnusableFile, describe_error
from airflow_provider_agents.journal.log import ObjectStore
from airflow_provider_agents.models.causes import is_about_the_input
from airflow_provider_agents.models.estimates import BYTES_PER_TOKEN
from airflow_provider_agents.runtime.attachments import attach, has_files, with_copies
from airflow_provider_agents.runtime.inputs import read_prompt
from airflow_provider_agents.runtime.masking import names_a_secret
from airflow_provider_agents.tables.placeholders import as_text
from airflow_provider_agents.tables.prompts import Prompter
from airflow_provider_agents.tables.row import Part, Row
from airflow_provider_agents.tables.shapes.groups import Group, groups_of
from airflow_provider_agents.tables.shapes.prompts import parts_of_group, parts_of_text
from airflow_provider_agents.tables.sources import Rows
from airflow_provider_agents.tables.spec import TableSpec
from airflow_provider_agents.values import exact
from airflow_provider_agents.values.data import Mask, digest, size_of
from airflow_provider_agents.values.quotes import no_text_to_quote


class RowReader:
    """One reading of an open source.

    :param redact: Hides every secret that Airflow knows.
    :param copies: Where to copy the rows' files, if the task will need them again after a wait.
    """

    def __init__(self, table: TableSpec, rows: Rows, mask: Mask, redact: Mask, copies: ObjectStore | None) -> None:
        if twice := [name for name in rows.columns if rows.columns.count(name) > 1]:
            raise AgentConfigError(f"{rows.origin} has two columns named {twice[0]!r}. Rename one, as with AS in SQL.")
        shaping = table.shaping
        self.prompter = Prompter(table.row_prompt, rows, table.render, mask)
        self._key_columns = self._columns(rows, table.key, "group_by" if shaping.member_key else "key")
        self._member_columns = self._columns(rows, shaping.member_key, "key")
        self.key_types = {name: rows.types.get(column, str) for name, column in self._key_columns.items()}
        self._split = shaping.split and rows.column_named(shaping.split, "split")
        if self._split and self._split not in self.prompter.columns:
            raise AgentConfigError(f"split names {self._split}, which row_prompt does not use. Add {{{self._split}}}.")
        self._combiner = None
        if shaping.combine_prompt:
            shared = Rows(list(self._key_columns.values()), (), "a group") if shaping.member_key else rows
            with _as_about("combine_prompt"):
                self._combiner = Prompter(shaping.combine_prompt, shared, table.render, mask, needs_a_column=False)
        self.columns_to_combine_by = self._combiner.columns if self._combiner else []
        if self._split in self.columns_to_combine_by:
            raise AgentConfigError(
                f"combine_prompt has {{{self._split}}}, which is too long for one prompt. Drop that."
            )
        if shaping and self.prompter.version:
            self.prompter.version = digest(self.prompter.version, shaping, self._combiner and self._combiner.version)
        self._mask = mask
        self.has_read_a_row = False
        self._table = table
        self._rows = rows
        self._redact = redact
        self._copies = copies

    def keyed(self) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Yield each of the task's rows, with no prompt yet, and its values. Those of a group are a `Group`."""
        for row, values in self._groups() if self._member_columns else self._source_rows(self._key_columns):
            for name, value in row.key.items():  # A column of SQLite's can hold several types, and is then text.
                kind = _kind_of(value)
                self.key_types[name] = kind if not self.has_read_a_row or kind is self.key_types[name] else str
            self.has_read_a_row = True
            yield row, values

    def fill(self, row: Row, values: dict[str, Any]) -> None:
        """Give a row its prompt or its parts, or else its error."""
        try:
            self._make_prompts(row, values)
        except Exception as error:
            row.drop_prompts()
            if self._table.record_errors and (isinstance(error, AgentConfigError) or is_about_the_input(error)):
                row.error = read_prompt(describe_error(error), self._redact)
                return
            if isinstance(error, AgentConfigError):
                raise AgentConfigError(f"in row {row.label}, {error}") from error
            error.add_note(f"This was the prompt of row {row.label}.")
            raise
        content = row.prompt
        if not isinstance(content, str):
            with suppress(UnusableFile):  # The row will meet that when it runs.
                if self._copies:
                    row.prompt = with_copies(row.prompt, self._copies)
                content = attach(row.prompt, self._copies) if self._table.reuse else content
            content = list(map(_by_content, content))
        if row.parts:
            content = [digest(*part, length=32) for part in row.parts], row.combine_prompt
        row.prompt_hash = digest(content, length=32)

    def _source_rows(self, key_columns: dict[str, str]) -> Iterator[tuple[Row, dict[str, Any]]]:
        rows = self._rows
        seen: set[bytes] = set()
        is_secret = list(map(names_a_secret, rows.columns))  # A short value can be found from its checksum.
        for number, cells in enumerate(rows.values, start=1):
            if len(cells) != len(rows.columns):
                raise AgentConfigError(
                    f"row {number} of {rows.origin} has {len(cells)} values for {len(rows.columns)} columns. Mend it."
                )
            values = dict(zip(rows.columns, cells, strict=True))
            row = Row({name: plain_key(values[column]) for name, column in key_columns.items()})
            key_hash = hashlib.blake2b(repr(list(map(str, row.key.values()))).encode(), digest_size=12).digest()
            if None in row.key.values() or key_hash in seen:
                fault = "repeats the key" if key_hash in seen else "has NULL in its key"
                raise AgentConfigError(
                    f"row {number} of {rows.origin} {fault} {row.label}. Each row needs a key of its own."
                )
            seen.add(key_hash)
            row.checksums = [0 if secret else _checksum(cell) for cell, secret in zip(cells, is_secret, strict=True)]
            yield row, values

    def _groups(self) -> Iterator[tuple[Row, Group]]:
        for group in groups_of(self._source_rows(self._member_columns), self._key_columns):
            row = Row({name: plain_key(group[column]) for name, column in self._key_columns.items()})
            if None in row.key.values():
                member, _ = next(group.members())
                raise AgentConfigError(
                    f"the row {member.label} has NULL in group_by ({row.label}), and a group needs a key. Leave such "
                    "rows out, or name their group, as with COALESCE in SQL."
                )
            row.checksums = group.checksums()
            yield row, group

    def _make_prompts(self, row: Row, values: dict[str, Any]) -> None:
        shaping, parts = self._table.shaping, []
        if isinstance(values, Group):
            members = ((member.label, self._text_prompt(its)) for member, its in self._members(values))
            parts = parts_of_group(members, shaping.max_prompt_tokens)
        elif self._split:
            parts = self._parts_of_text(row, values, self._split)
        row.prompt = parts[0].prompt if parts else self.prompter.make(values)
        if len(parts) > 1:
            row.parts, row.combine_prompt = parts, self._combiner.make(values) if self._combiner else ""
        if shaping.keeps_texts:
            if has_files(row.prompt):
                raise no_text_to_quote()
            every = (its for _, its in self._members(values)) if isinstance(values, Group) else [values]
            row.texts = [text for its in every for text in self.prompter.own_texts(its)]

    def _members(self, group: Group) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Yield those that say anything."""
        for member, values in group.members():
            if not isinstance(text := self.prompter.call(values), str) or text.strip():
                yield member, values

    def _parts_of_text(self, row: Row, values: dict[str, Any], column: str) -> list[Part]:
        most_tokens = self._table.shaping.max_prompt_tokens or 0
        text = self._mask(as_text(values[column], "", column))  # A cut could hide a secret from the mask.
        whole = self._text_prompt(values | {column: ""} if text.isspace() else values)
        if size_of(whole) <= most_tokens * BYTES_PER_TOKEN:
            parts, texts = [Part(whole)], [text]
        else:
            parts, texts = parts_of_text(text, lambda it: self._text_prompt(values | {column: it}), most_tokens)
        row.texts = texts if self._table.shaping.keeps_parts else []
        return parts

    def _text_prompt(self, values: dict[str, Any]) -> str:
        if not isinstance(prompt := self.prompter.make(values), str):
            raise AgentConfigError("row_prompt must give text alone, to be used with split or group_by.")
        return prompt

    @staticmethod
    def _columns(rows: Rows, names: Sequence[str], argument: str) -> dict[str, str]:
        return {name: rows.column_named(name, argument) for name in names}


@contextmanager
def _as_about(argument: str) -> Iterator[None]:
    try:
        yield
    except AgentConfigError as error:
        raise AgentConfigError(str(error).replace("row_prompt", argument, 1)) from None


def _kind_of(key: Any) -> type:
    if isinstance(key, datetime):
        return datetime if key.tzinfo else Naive
    return str if isinstance(key, int) and not -(2**63) <= key < 2**63 else type(key)  # No BIGINT holds that.


def _by_content(part: Any) -> Any:
    if isinstance(part, BinaryContent):
        return part.media_type, hashlib.sha256(part.data).hexdigest(), part.vendor_metadata
    return part


def _checksum(value: Any) -> int:
    return zlib.crc32(value if isinstance(value, bytes | memoryview) else str(value).encode(errors="replace"))


def plain_key(value: Any) -> Any:
    """Return a part of a key in Python's own types, in which it can be stored and read back as it is."""
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if type(value) in (int, str):
        return value
    if getattr(value, "nanosecond", 0):
        raise AgentConfigError(f"the key {value} has nanoseconds, which would be lost. Use another key.")
    if isinstance(value, datetime):
        value = datetime.combine(value.date(), value.timetz())
    return exact.from_data(exact.to_data(value))
