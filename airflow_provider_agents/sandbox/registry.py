"""The names of a task's sandboxes, written down before each is made so that none outlives a killed try."""

from __future__ import annotations

import asyncio
import pkgutil
import socket
from collections.abc import Sequence
from typing import Any, Self

from pydantic import BaseModel
from pydantic_ai.workspaces import WorkspaceRef

from airflow_provider_agents.journal.entries import seal, unseal
from airflow_provider_agents.journal.store import Store
from airflow_provider_agents.logs import Logger
from airflow_provider_agents.sandbox.backend import SandboxBackend

KEY = "sandboxes"
_NAME = "the list of sandboxes"
_DESTROY_SECONDS = 60


class SandboxRecord(BaseModel, frozen=True, defer_build=True):
    """A sandbox that may exist, and what another process needs in order to destroy it."""

    name: str
    backend: str
    locator: dict[str, Any]
    host: str | None = None
    ref: WorkspaceRef | None = None

    @classmethod
    def of(cls, backend: SandboxBackend, name: str) -> Self:
        kind = type(backend)
        host = socket.gethostname() if backend.host_bound else None
        return cls(name=name, backend=f"{kind.__module__}:{kind.__qualname__}", locator=backend.locator(), host=host)

    async def destroy(self, declared: Sequence[SandboxBackend] = ()) -> None:
        if self.host not in (None, socket.gethostname()):
            raise LookupError(f"it is on {self.host}")
        made = self.model_copy(update={"ref": None})
        backend = next((backend for backend in declared if self.of(backend, self.name) == made), None)
        if backend is None:
            if not issubclass(kind := pkgutil.resolve_name(self.backend), SandboxBackend):
                raise TypeError(f"{self.backend} is not a SandboxBackend")
            backend = kind(**self.locator)
        if self.ref:
            backend.adopt(self.name, self.ref)
        await asyncio.wait_for(backend.destroy(self.name), _DESTROY_SECONDS)


class Sandboxes(BaseModel):
    """The stored list of a task instance's sandboxes."""

    records: list[SandboxRecord] = []


class SandboxRegistry:
    """The list of a task instance's sandboxes, kept up to date in the task state store."""

    def __init__(self, store: Store, log: Logger) -> None:
        self._store = store
        self._log = log
        self._sandboxes = Sandboxes()

    async def destroy_orphans(self, declared: Sequence[SandboxBackend]) -> None:
        if (stored := await self._store.get(KEY, _NAME)) is not None:
            self._sandboxes = unseal(Sandboxes, stored, _NAME)
        for record in list(self._sandboxes.records):
            self._log.info("Destroying sandbox %s, which an earlier try left behind.", record.name)
            await self.destroy(record, declared)

    def require_current(self) -> None:
        """Raise if a newer try has begun. This blocks."""
        self._store.require_current()

    async def add(self, record: SandboxRecord) -> None:
        self._sandboxes.records = [*(other for other in self._sandboxes.records if other.name != record.name), record]
        await self._store.set(KEY, seal(self._sandboxes), _NAME)

    async def forget(self, record: SandboxRecord) -> None:
        self._sandboxes.records.remove(record)
        if self._sandboxes.records:
            await self._store.set(KEY, seal(self._sandboxes), _NAME)
        else:
            await self._store.delete(KEY, _NAME)

    async def destroy(self, record: SandboxRecord, declared: Sequence[SandboxBackend]) -> None:
        """Destroy a sandbox. A failure is logged and stays on the list: it must not fail a finished task."""
        try:
            await record.destroy(declared)
            await self.forget(record)
        except Exception as error:
            self._log.warning("Could not destroy sandbox %s: %r. Run `airflow agents clean`.", record.name, error)
