"""A child process of the worker, with streamed input and output."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE

from airflow_provider_agents.sandbox.streams import CHUNK_BYTES, Sink, Source


async def stream_process(
    argv: Sequence[str],
    stdout: Sink,
    stderr: Sink,
    *,
    env: Mapping[str, str],
    stdin: Source | None = None,
    timeout: float | None = None,
    pass_fds: Sequence[int] = (),
    after_kill: Callable[[], None] = lambda: None,
) -> int:
    """Run `argv` and return its exit code. It is killed at the timeout, on cancellation, and if a stream fails."""
    try:
        process = await asyncio.create_subprocess_exec(
            *argv,
            stdin=PIPE if stdin else DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
            env=env,
            pass_fds=pass_fds,
            limit=CHUNK_BYTES,
        )
    except asyncio.CancelledError:  # asyncio has killed it.
        after_kill()
        raise
    assert process.stdout is not None
    assert process.stderr is not None
    pumps = [_drain(process.stdout, stdout), _drain(process.stderr, stderr)]
    if stdin and process.stdin:
        pumps.append(feed(stdin, process.stdin))
    try:
        async with asyncio.timeout(timeout):
            await together(*pumps)
            return await process.wait()
    except BaseException:
        with suppress(ProcessLookupError):
            process.kill()
        after_kill()
        if process.stdin:
            process.stdin.close()
        with suppress(TimeoutError):  # Another process may hold the pipes open.
            await asyncio.wait_for(process.communicate(), 2)
        raise


async def together(*jobs: Awaitable[object]) -> None:
    """Await all jobs. The first failure cancels the rest and is raised as it is, not in a group."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        raise


async def watched(job: Awaitable[int], check: Callable[[], None]) -> int:
    """Await `job`, and cancel it if `check`, which is called every second, raises."""
    task = asyncio.ensure_future(job)

    async def watch() -> None:
        while not (await asyncio.wait([task], timeout=1))[0]:
            check()

    await together(task, watch())
    return task.result()


async def _drain(pipe: asyncio.StreamReader, sink: Sink) -> None:
    while chunk := await pipe.read(CHUNK_BYTES):
        await sink(chunk)


async def feed(source: Source, pipe: asyncio.StreamWriter) -> None:
    async for chunk in source:
        try:
            pipe.write(chunk)
            await pipe.drain()
        except ConnectionError:
            break  # The command stopped reading; its exit code says why.
    with suppress(OSError):
        pipe.write_eof()
