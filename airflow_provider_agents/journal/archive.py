"""The archive: where a large table's journal lies, so that it does not fill Airflow's database.

The first entries have keys of their own, as in any journal. Each later one is written to the tail, a few keys that are
used again and again. When the tail is full, its entries become one object, a bundle, and the archive's record names it.
So an entry still takes one write, which Airflow refuses of an old try, and the record's write is what frees the tail.
"""

from __future__ import annotations

import bisect
import functools
import json
import socket
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any

from pydantic import BaseModel

from airflow_provider_agents.errors import JournalDamaged, JournalError
from airflow_provider_agents.journal.entries import FORMAT, START_AFRESH, Head, seal, unseal
from airflow_provider_agents.journal.log import ArchiveStore
from airflow_provider_agents.journal.store import PREFIX, step_key

FIRST_BYTES = 3_000_000
"""How much of a journal stays under keys of its own."""
AID_BYTES = 1_500_000
"""The same for the records that only the page reads."""
TAIL_BYTES = 1_000_000
TAIL_KEYS = 200
_MOST_SHARES = 16
"""With a smaller share of the tail, nearly every entry would be an object of its own."""
_LARGE_BYTES = 50_000
"""An entry of this size is deleted from the tail once it is in a bundle. A smaller one waits to be overwritten."""
_KEY = PREFIX + "archive"
_STEP = PREFIX + "step/"
_AIDS = PREFIX + "sheet", PREFIX + "row-index/"
_INDEX, _BYTES = "index", "bytes"
"""What a stored entry has besides its envelope: which it is, and how full the journal or the tail is with it."""


class ArchiveOutOfReach(JournalError):
    """The error of a process that cannot read an archive. One on another host may be able to."""


class _Record(BaseModel, defer_build=True):
    journal: str
    host: str
    start: int
    stop: int | None = None
    """Entries from here on have keys of their own again."""
    bundles: list[tuple[int, str]] = []
    """The index after each one's last entry, and its object."""
    earlier_aids: list[str] = []
    """The keys of the page's records that were written before it. What names them is in it, so they go with it."""

    @property
    def tail(self) -> int:
        return self.bundles[-1][0] if self.bundles else self.start

    def covers(self, index: int) -> bool:
        return self.start <= index and (self.stop is None or index < self.stop)

    def bundle_of(self, index: int) -> tuple[int, int]:
        """Return the number of an entry's bundle, and its place in that."""
        number = bisect.bisect(self.bundles, index, key=itemgetter(0))
        return number, index - (self.bundles[number - 1][0] if number else self.start)


class ArchivedState:
    """A task state store in which every record of a table seems to have its own key. Its methods block.

    :param fence: Raises if a newer try has begun. Writing an object can take long enough for that.
    """

    def __init__(
        self,
        state: Any,
        stores: Callable[[str], ArchiveStore],
        head: Callable[[], Head],
        fence: Callable[[], None] = lambda: None,
    ) -> None:
        self._state = state
        self._stores = functools.cache(stores)
        self._head = head
        self._fence = fence
        self._bundle = functools.lru_cache(2)(self._load)
        self._tail: dict[int, Any] = {}
        """What this process has written to the tail."""
        self._last: Any = None
        self._highest: int | None = None
        self._aid_bytes = 0
        self._aids: list[str] = []
        self._may_begin = True
        self._shares = 1

    @property
    def least_end(self) -> int:
        """An index below which every entry has been written."""
        return self._record.tail if self._record else 0

    def share_limits(self, shards: int) -> None:
        """Keep to one shard's part of what a table may leave in the database."""
        self._shares = min(shards, _MOST_SHARES)

    def get(self, key: str) -> Any:
        place = self._place(key)
        return self._value(key, self._state.get(place) if place else None)

    def many(self, keys: list[str]) -> Iterable[Any]:
        """Read for a process that does not write, so the tail may have become a bundle meanwhile."""
        while True:
            record, places = self._record, [self._place(key) for key in keys]
            stored = dict(zip(filter(None, places), self._state.many(list(filter(None, places))), strict=True))
            is_in_tail = any(place and place != key for key, place in zip(keys, places, strict=True))
            if is_in_tail or None in stored.values():
                vars(self).pop("_stored_record")
            if self._record == record:
                return (self._value(key, stored.get(place or "")) for key, place in zip(keys, places, strict=True))

    def set(self, key: str, value: Any) -> None:
        if key.startswith(_STEP):
            self._set_entry(int(key.removeprefix(_STEP)), value)
            return
        if key.startswith(_AIDS):
            self._aid_bytes += _size(value)
            if self._record or self._aid_bytes > AID_BYTES / self._shares:
                record = self._record or self._begin(self._head().end)
                value = {"format": FORMAT, "journal": record.journal, "object": self._put(record, value)}
            else:
                self._aids.append(key)
        self._state.set(key, value)

    def delete(self, key: str) -> None:
        self._state.delete(key)

    def stop(self) -> None:
        """Keep later entries out of the archive, so that they outlast it."""
        self._may_begin = False
        if (record := self._record) and record.stop is None:
            self._save(record.model_copy(update={"stop": self._head().end}))

    def discard_if_erased(self) -> None:
        """Remove an archive none of whose entries counts any more, and the entries before it."""
        head, record = self._head(), self._stored_record
        if record is None or (record.journal == head.id and (record.stop is None or head.first < record.stop)):
            return
        keys = [PREFIX + step_key(index) for index in range(head.erased, min(record.start, head.first))]
        for key in (*keys, *record.earlier_aids, *map(_tail_key, range(TAIL_KEYS))):
            self._fence()
            self._state.delete(key)
        self._stores(record.journal).remove()
        self._state.delete(_KEY)
        self._stored_record, self._tail, self._last = None, {}, None
        head.erased = max(head.erased, head.first if record.stop is None else min(record.stop, head.first))

    @functools.cached_property
    def _stored_record(self) -> _Record | None:
        stored = self._state.get(_KEY)
        return unseal(_Record, stored, "its archive") if stored else None

    @property
    def _record(self) -> _Record | None:
        record = self._stored_record
        return record if record and record.journal == self._head().id else None

    def _covering(self, key: str) -> tuple[_Record, int] | None:
        if key.startswith(_STEP) and (record := self._record) and record.covers(index := int(key.removeprefix(_STEP))):
            return record, index
        return None

    def _place(self, key: str) -> str | None:
        """Return the key that a value is stored under, or None for an entry in a bundle."""
        if (found := self._covering(key)) is None:
            return key
        record, index = found
        return _tail_key(index - record.tail) if index >= record.tail else None

    def _value(self, key: str, stored: Any) -> Any:
        if key.startswith(_AIDS) and stored and "object" in stored:
            record = self._record
            return self._load(stored["object"]) if record and record.journal == stored["journal"] else None
        if found := self._covering(key):
            record, index = found
            if index < record.tail:
                number, place = record.bundle_of(index)
                return self._bundle(record.bundles[number][1])[place]
            if stored and stored[_INDEX] > index:
                raise JournalDamaged(f"The journal's record of its archive is out of date. {START_AFRESH}")
            if stored and stored[_INDEX] < index:
                return None
        return _envelope(stored) if key.startswith(_STEP) else stored

    def _set_entry(self, index: int, value: Any) -> None:
        key, record, size = PREFIX + step_key(index), self._record, _size(value)
        if record and record.covers(index) and index < record.tail:
            self._rewrite_bundle(record, index, value)
            return
        before = self._bytes_before(index)
        highest = self._head().end - 2 if self._highest is None else self._highest
        is_newest, self._highest = index > highest, max(index, highest)  # Another one fills a gap.
        is_heavy = is_newest and before > TAIL_BYTES / self._shares
        if record is None and self._may_begin and is_newest and before + size > FIRST_BYTES / self._shares:
            record, before = self._begin(index), 0
        elif record and record.covers(index) and (is_heavy or index - record.tail >= TAIL_KEYS):
            self._bundle_tail(record, index)
            before = 0
        stored = value | {_INDEX: index, _BYTES: before + size}
        self._tail.pop(index, None)
        self._state.set(self._place(key), stored)
        self._last = stored
        if self._covering(key):
            self._tail[index] = value

    def _bytes_before(self, index: int) -> int:
        if index <= self._head().first or (self._record and index == self._record.tail):
            return 0
        if not (self._last and self._last[_INDEX] == index - 1):
            self._last = self._state.get(self._place(PREFIX + step_key(index - 1)))
        return int((self._last or {}).get(_BYTES, 0))

    def _begin(self, index: int) -> _Record:
        record = _Record(journal=self._head().id, host=socket.gethostname(), start=index, earlier_aids=self._aids)
        self._save(record)
        return record

    def _bundle_tail(self, record: _Record, stop: int) -> None:
        values = [self._tail.get(index) or self.get(PREFIX + step_key(index)) for index in range(record.tail, stop)]
        self._save(record.model_copy(update={"bundles": [*record.bundles, (stop, self._put(record, values))]}))
        self._tail = {}
        for slot, value in enumerate(values):
            if slot and value and _size(value) > _LARGE_BYTES:
                self._state.delete(_tail_key(slot))

    def _rewrite_bundle(self, record: _Record, index: int, value: Any) -> None:
        number, place = record.bundle_of(index)
        bundles = list(record.bundles)
        values = self._load(bundles[number][1])
        values[place] = value
        bundles[number] = bundles[number][0], self._put(record, values)
        self._save(record.model_copy(update={"bundles": bundles}))

    def _save(self, record: _Record) -> None:
        vars(self).pop("_stored_record")  # If the write fails, it may have landed.
        self._state.set(_KEY, seal(record))
        self._stored_record = record

    def _put(self, record: _Record, value: Any) -> str:
        try:
            name = self._stores(record.journal).put(json.dumps(value).encode())
        except Exception as error:
            raise JournalError(
                f"Could not write the table's journal under [agents] checkpoint_path: {error}"
            ) from error
        self._fence()
        return name

    def _load(self, name: str) -> Any:
        record = self._record
        assert record
        store = self._stores(record.journal)
        try:
            return json.loads(store.get(name))
        except Exception as error:  # Each kind of storage has errors of its own, and their text may name a credential.
            raise ArchiveOutOfReach(
                f"A part of this table's journal, which the host {record.host} began to write, cannot be read from "
                f"{store.folder}. "
                "Set [agents] checkpoint_path, on the workers and the API server, to storage that they all reach, "
                f"such as s3://CONN_ID@BUCKET/agents, and copy what that host has to there. {START_AFRESH}"
            ) from error


def _tail_key(slot: int) -> str:
    return f"{_STEP}tail/{slot}"


def _envelope(stored: Any) -> Any:
    return (
        {name: stored[name] for name in stored if name not in (_INDEX, _BYTES)} if isinstance(stored, dict) else stored
    )


def _size(envelope: dict[str, Any]) -> int:
    return len(envelope.get("zlib") or envelope["json"])
