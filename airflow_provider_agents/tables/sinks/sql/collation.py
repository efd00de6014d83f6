"""Keys that differ, and that a table takes for one: by its collation, or as two spellings of a number or a time."""

from __future__ import annotations

import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from uuid import UUID

from airflow_provider_agents.databases.cells import in_utc
from airflow_provider_agents.databases.schema import Naive
from airflow_provider_agents.tables.row import Key, Row
from airflow_provider_agents.tables.sinks.shape import refuse

_KEYS_PER_QUERY = 200
_READERS: dict[type | None, Callable[[str], Hashable]] = {
    **dict.fromkeys((int, float, Decimal), lambda text: Decimal(text).normalize()),
    **dict.fromkeys((datetime, Naive), lambda text: in_utc(datetime.fromisoformat(text))),
    date: date.fromisoformat,
    UUID: UUID,
}


def refuse_merged_keys(
    table: str,
    rows: Iterable[Row],
    others: Iterable[Key],
    kinds: Sequence[type | None],
    are_distinct: Callable[[list[Key]], bool],
) -> None:
    """Those that it might confuse are picked here, and it is the database that decides.

    :param kinds: What the table's key columns hold.
    """

    def keys() -> Iterable[Key]:
        return itertools.chain((tuple(row.key.values()) for row in rows), others)

    counts = Counter(hash(_folded(key, kinds)) for key in keys())
    if len(counts) == counts.total():
        return
    groups: defaultdict[Key, list[Key]] = defaultdict(list)
    for key in keys():
        if counts[hash(folded := _folded(key, kinds))] > 1:
            groups[folded].append(key)
    for batch in _batches(groups.values()):
        if not are_distinct(batch):
            end = next(end for end in range(2, len(batch) + 1) if not are_distinct(batch[:end]))
            merged = next(pair for other in batch[: end - 1] if not are_distinct(pair := [other, batch[end - 1]]))
            shown = " and ".join(", ".join(map(repr, key)) for key in merged)
            refuse(table, f"it takes the keys {shown} for one, so that one row would overwrite the other")


def _batches(groups: Iterable[list[Key]]) -> Iterable[list[Key]]:
    """Keep each group in one batch. Of a larger one, such as every casing of a word, the first ones tell."""
    batch: list[Key] = []
    for group in groups:
        if len(batch) + len(group) > _KEYS_PER_QUERY and batch:
            yield batch
            batch = []
        batch += group[:_KEYS_PER_QUERY]
    yield batch


def _folded(key: Key, kinds: Sequence[type | None]) -> Key:
    return tuple(map(_folded_part, map(str, key), kinds))


def _folded_part(text: str, kind: type | None) -> Hashable:
    """Return the value that it spells, or else the text without case, accents, invisible marks and trailing spaces."""
    if read := _READERS.get(kind):
        with suppress(ValueError, ArithmeticError):
            if (value := read(text)) == value:  # NaN is not.
                return value
    if not text.isascii():
        text = "".join(c for c in unicodedata.normalize("NFKD", text) if unicodedata.category(c) not in ("Mn", "Cf"))
    return text.casefold().rstrip(" ")
