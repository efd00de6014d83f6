"""The connection of one call of a SQL tool."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic_ai import ModelRetry

from airflow_provider_agents.errors import SourceError
from airflow_provider_agents.toolsets.base import clipped

if TYPE_CHECKING:
    from airflow_provider_agents.databases.base import Database
    from airflow_provider_agents.toolsets.statements import Checker

T = TypeVar("T")


class Session:
    """One connection, with the thread that it must be used on."""

    checker: Checker

    def __init__(self, timeout: float) -> None:
        self.database: Database | None = None
        self._timeout = timeout
        self._thread = ThreadPoolExecutor(1, "agents-sql")

    async def on_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(contextvars.copy_context().run, function, *args))

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        database = self.database
        assert database
        loop = asyncio.get_running_loop()
        alarm = loop.call_later(self._timeout, self._interrupt)
        try:
            return await self.on_thread(function, database, *args)
        except asyncio.CancelledError:
            self._interrupt()
            raise
        except Exception as error:
            alarm.cancel()
            if not await self.on_thread(database.is_alive):
                raise SourceError(f"The connection to {database.conn_id!r} was lost: {error}") from error
            late = f"It ran for over {self._timeout:g} s. " if loop.time() >= alarm.when() else ""
            raise ModelRetry(f"The statement failed. {late}{clipped(str(error), 1000)}") from error
        finally:
            alarm.cancel()

    def _interrupt(self) -> None:
        if self.database:  # On a thread, since some drivers do it through another connection.
            threading.Thread(target=contextvars.copy_context().run, args=[self.database.interrupt], daemon=True).start()

    def close(self) -> None:
        if self.database:
            self._thread.submit(self.database.close)
        self._thread.shutdown(wait=False)
