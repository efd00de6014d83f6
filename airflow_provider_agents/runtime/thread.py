"""An event loop on a thread of its own, so that Airflow's signal handlers never raise in the middle of it."""

from __future__ import annotations

import asyncio
import contextvars
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_DRAIN_SECONDS = 30
_CLEANUP_SECONDS = 30


class Killed(Exception):
    """The error of a task that was told to stop, by SIGTERM or by a person."""


class AgentThread(Generic[T]):
    """A thread that runs one coroutine while the caller waits, and that a signal handler can stop."""

    def __init__(self) -> None:
        self._outcome: Future[T] = Future()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stop_asked = asyncio.Event()
        self._give_up_at: float | None = None

    def run(self, work: Coroutine[Any, Any, T], drain: Callable[[], Awaitable[None]]) -> T:
        """Return what `work` does. If it is stopped, `drain` gets some time before `work` is cancelled."""
        context = contextvars.copy_context()
        main = self._main(work, drain)
        threading.Thread(target=context.run, args=(asyncio.run, main), name="agent", daemon=True).start()
        try:
            self._wait()
        except BaseException:  # execution_timeout, or Ctrl-C.
            self.stop()
            self._wait()
            raise
        if not self._outcome.done():
            raise Killed("The task was told to stop, and the agent did not stop in time.")
        return self._outcome.result()

    def stop(self) -> None:
        if self._give_up_at is None:
            self._give_up_at = time.monotonic() + _DRAIN_SECONDS + _CLEANUP_SECONDS
            if self._loop:
                with suppress(RuntimeError):  # The loop has closed.
                    self._loop.call_soon_threadsafe(self._stop_asked.set)

    def _wait(self) -> None:
        while wait([self._outcome], 0.5).not_done:
            if self._give_up_at is not None and time.monotonic() >= self._give_up_at:
                return

    async def _main(self, work: Coroutine[Any, Any, T], drain: Callable[[], Awaitable[None]]) -> None:
        async def stop_when_asked() -> None:
            await self._stop_asked.wait()
            with suppress(TimeoutError):
                await asyncio.wait_for(drain(), _DRAIN_SECONDS)
            task.cancel()

        self._loop = asyncio.get_running_loop()
        task = asyncio.create_task(work)
        stopper = asyncio.create_task(stop_when_asked())
        if self._give_up_at is not None:
            task.cancel()
        try:
            self._outcome.set_result(await task)
        except asyncio.CancelledError:
            self._outcome.set_exception(Killed("The task was told to stop, and the agent's run was cancelled."))
        except BaseException as error:
            self._outcome.set_exception(error)
        stopper.cancel()
