"""Checkpoints, large steps and rows: `<checkpoint_path>/<task instance>/<journal>/<SHA-256 of the content>`."""

from __future__ import annotations

import glob
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from airflow.sdk import ObjectStoragePath, conf

from airflow_provider_agents.address import TaskIdentity
from airflow_provider_agents.errors import SandboxTerminalError
from airflow_provider_agents.journal.entries import FORMAT, START_AFRESH
from airflow_provider_agents.storage.paths import (
    bucket_required,
    filesystem,
    is_local,
    make_folder,
    remove_folder,
    storage_path,
    write_whole,
)
from airflow_provider_agents.values.data import digest

_OWNER = "owner.json"
_log = logging.getLogger("airflow.task")


def root() -> ObjectStoragePath:
    home = os.environ.get("AIRFLOW_HOME", "~/airflow")
    location = conf.get("agents", "checkpoint_path", fallback="") or f"{home}/agents/checkpoints"
    return storage_path(os.path.expanduser(location), None)


def task_folder(identity: TaskIdentity) -> ObjectStoragePath:
    folder: ObjectStoragePath = root() / digest(list(identity.facts.values()), length=32)
    return folder


def owned_folders() -> Iterator[tuple[ObjectStoragePath, dict[str, Any]]]:
    """Yield the folder of each journal that has checkpoints, and what it says of its task instance."""
    top = root()
    fs = filesystem(top)
    for marker in fs.glob(f"{glob.escape(top.path.rstrip('/'))}/*/*/{_OWNER}"):
        task, journal, _ = marker.split("/")[-3:]
        with suppress(FileNotFoundError, ValueError):  # It is being removed, or is not ours.
            yield top / task / journal, json.loads(fs.cat_file(marker))


def remove_journal_folder(folder: ObjectStoragePath) -> None:
    """Remove one journal's objects, and their task instance's folder if that is then empty."""
    remove_folder(folder)
    if is_local(folder):
        with suppress(OSError):
            os.rmdir(folder.parent.path)


class CheckpointStore:
    """The objects of one journal, each named by its hash.

    Nothing is shared between runs, so removing a run's objects needs no count of references.
    """

    _error: type[Exception] = SandboxTerminalError

    def __init__(self, identity: TaskIdentity, journal_id: str, *, durable: bool) -> None:
        self._identity = identity
        self._owner: dict[str, Any] = {"format": FORMAT, **identity.facts, "journal": journal_id, "durable": durable}
        self._claimed = False

    @cached_property
    def folder(self) -> ObjectStoragePath:
        folder: ObjectStoragePath = task_folder(self._identity) / self._owner["journal"]
        return folder

    def put(self, data: bytes | bytearray) -> str:
        if not self._claimed:
            with bucket_required(self.folder):
                make_folder(self.folder, self.folder.path)
                write_whole(self.folder, _OWNER, json.dumps(self._owner).encode())
            self._claimed = True
        write_whole(self.folder, name := hashlib.sha256(data).hexdigest(), data)
        return name

    def get(self, name: str) -> bytes:
        try:
            data: bytes = filesystem(self.folder).cat_file(f"{self.folder.path}/{name}")
        except FileNotFoundError:
            raise self._error(
                f"The checkpoint object {name} is missing from {self.folder}. Every worker must reach the same "
                f"[agents] checkpoint_path. {START_AFRESH}"
            ) from None
        if hashlib.sha256(data).hexdigest() != name:
            raise self._error(f"The checkpoint object {name} in {self.folder} is corrupt. {START_AFRESH}")
        return data


class ArchiveFolder(CheckpointStore):
    """The objects of a large table's journal. They outlast the task's success, which checkpoints do not."""

    _error = OSError

    def __init__(self, identity: TaskIdentity, journal_id: str) -> None:
        super().__init__(identity, journal_id, durable=True)
        self._owner["archive"] = True

    @cached_property
    def folder(self) -> ObjectStoragePath:
        folder: ObjectStoragePath = root() / f"{task_folder(self._identity).name}-archive" / self._owner["journal"]
        return folder

    def put(self, data: bytes | bytearray) -> str:
        if not self._claimed:
            _log.info("This table's journal goes on in an archive, which a retry must reach: %s", self.folder)
        return super().put(data)

    def remove(self) -> None:
        try:
            remove_journal_folder(self.folder)
        except Exception as error:  # Each kind of storage has errors of its own.
            _log.warning("Could not remove %s, which `airflow agents clean` tries again: %s", self.folder, error)
