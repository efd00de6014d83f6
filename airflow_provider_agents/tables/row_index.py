"""An index of a table's journal, by which a reader finds a row's steps without reading every batch.

It is only an aid. It holds hashes alone, replay never reads it, and a reader scans what it does not cover.
"""

from __future__ import annotations

import re
import zlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from airflow_provider_agents.errors import JournalError
from airflow_provider_agents.journal.entries import FAILURE, Head, unseal
from airflow_provider_agents.journal.reader import ReadableState
from airflow_provider_agents.journal.store import PREFIX

REJECTED = "rejected"
"""The step of a row that a person rejected."""
ROWS_PER_PAGE = 30
_MOST_BATCHES_PER_PAGE = 50
_PAIRS_PER_PART = 4096
_COLUMN_NAMES = re.compile(r"(^|(?<=, ))[^=,]{1,128}=")


class Directory(BaseModel, defer_build=True):
    """The index's first record. Its numbers are indexes of the journal's entries."""

    journal: str
    end: int
    parts: int = 0
    pages: list[tuple[int, int]] = []
    """The start and the stop of the batches in which each page's rows have their first step."""
    failed: list[int] = []
    answers: list[int] = []


class _Part(BaseModel, defer_build=True):
    journal: str
    end: int
    batches: dict[str, list[int]]
    """By some digits of a row's hash, so a batch may turn out not to have the row."""


def index_key(number: int) -> str:
    return f"row-index/{number}"


def key_text(label: str) -> str:
    """Return a row's label without its columns' names, so that `id=7` and `7` find the same row."""
    return _COLUMN_NAMES.sub("", label).casefold()


def is_failure(step: Mapping[str, Any]) -> bool:
    return not step.get("ok", True) and (step["step"] in (FAILURE, REJECTED) or step["kind"] != "operation")


def _hash(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _name(row_hash: int) -> str:
    return f"{row_hash >> 14:x}"


class RowIndexBuilder:
    """The index while a task writes it, at eight bytes for each row of each batch."""

    def __init__(self) -> None:
        self.answers: list[int] = []
        self._pairs = array("Q")
        self._failed: list[int] = []

    def add(self, index: int, steps: list[dict[str, Any]]) -> None:
        self._pairs.extend(_hash(key_text(label)) << 32 | index for label in {step.get("row", "") for step in steps})
        if any(map(is_failure, steps)):
            self._failed.append(index)

    @property
    def record_count(self) -> int:
        return 1 + -(-len(self._pairs) // _PAIRS_PER_PART)

    def records(self, head: Head) -> Iterator[tuple[str, BaseModel]]:
        """Yield each record with its key. The directory comes last, so it never names a part that is not there."""
        parts = [array("Q") for _ in range(self.record_count - 1)]
        for pair in self._pairs:
            parts[(pair >> 32) % len(parts)].append(pair)
        new_rows: Counter[int] = Counter()
        for number, pairs in enumerate(parts, 1):
            batches: dict[str, list[int]] = {}
            previous = None
            for row_hash, index in (divmod(pair, 2**32) for pair in sorted(pairs)):
                batches.setdefault(_name(row_hash), []).append(index)
                if row_hash != previous:
                    new_rows[index] += 1
                previous = row_hash
            yield index_key(number), _Part(journal=head.id, end=head.end, batches=batches)
        facts: dict[str, Any] = {"pages": _pages(new_rows), "failed": self._failed, "answers": self.answers}
        yield index_key(0), Directory(journal=head.id, end=head.end, parts=len(parts), **facts)


def _pages(new_rows: Counter[int]) -> list[tuple[int, int]]:
    pages: list[tuple[int, int]] = []
    rows = 0
    for index in sorted(new_rows):
        if not pages or rows >= ROWS_PER_PAGE or index - pages[-1][0] >= _MOST_BATCHES_PER_PAGE:
            pages.append((index, index))
            rows = 0
        pages[-1] = pages[-1][0], index + 1
        rows += new_rows[index]
    return pages


class RowIndex:
    """A stored index. Where there is none, its directory covers nothing."""

    def __init__(self, state: ReadableState, head: Head) -> None:
        self._state = state
        self._head = head
        found = self._record(Directory, state.get(PREFIX + index_key(0))) if head.index_records else None
        self.directory: Directory = found or Directory(journal=head.id, end=head.first)

    def batches_of(self, texts: Iterable[str]) -> set[int]:
        """Return the indexes of the batches that may have steps of the rows with these `key_text`s."""
        directory = self.directory
        wanted: dict[int, list[str]] = {}
        for row_hash in map(_hash, texts if directory.parts else ()):
            wanted.setdefault(1 + row_hash % directory.parts, []).append(_name(row_hash))
        found: set[int] = set()
        stored = self._state.many([PREFIX + index_key(number) for number in wanted]) if wanted else ()
        for names, value in zip(wanted.values(), stored, strict=True):
            if (part := self._record(_Part, value)) is None or part.end != directory.end:  # It is being rewritten.
                return set(range(self._head.first, directory.end))
            found.update(index for name in names for index in part.batches.get(name, ()))
        return found

    def _record(self, kind: type[Directory | _Part], stored: Any) -> Any:
        try:
            record = unseal(kind, stored, "the index of rows")
        except JournalError:
            return None
        return record if record.journal == self._head.id else None
