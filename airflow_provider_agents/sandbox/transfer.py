"""Files between object storage and a sandbox, as tar streams. Nothing from a sandbox is unpacked on the worker."""

from __future__ import annotations

import asyncio
import os
import shutil
import tarfile
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from pathlib import PurePosixPath
from typing import IO, TypeAlias

from airflow.sdk import ObjectStoragePath

from airflow_provider_agents.errors import SandboxError
from airflow_provider_agents.sandbox.streams import CHUNK_BYTES, StreamingWorkspace, Tail, sh

Location: TypeAlias = str | os.PathLike[str] | ObjectStoragePath

_UNEXPORTABLE = """
for path; do
    if [ ! -e "$path" ]; then printf '%s does not exist\n' "$path"
    else find "$path" ! -type f ! -type d -exec printf '%s is not a regular file or a folder\n' {} + ; fi
done"""


def resolve(locations: Mapping[str, Location], conn_id: str | None) -> dict[str, ObjectStoragePath]:
    return {name: _storage_path(location, conn_id) for name, location in locations.items()}


async def stage(workspace: StreamingWorkspace, inputs: Mapping[str, ObjectStoragePath]) -> None:
    async def archive() -> AsyncIterator[bytes]:
        chunks = _archive(inputs)
        while chunk := await asyncio.to_thread(next, chunks, b""):
            yield chunk

    errors = Tail(2000)
    if await workspace.stream(["tar", "-xmof", "-"], errors, errors, stdin=archive()):
        raise SandboxError(str(errors))


async def unexportable(workspace: StreamingWorkspace, names: list[str]) -> str:
    """Describe what stops these paths from being exported, or return "" if nothing does."""
    problems = Tail(2000)
    await workspace.stream(sh(_UNEXPORTABLE, *(f"./{name}" for name in names)), problems, problems)
    return str(problems).strip()


class Export:
    """Copies files out beside their destinations, then moves them into place once all have arrived whole."""

    def __init__(self) -> None:
        self._moves: list[tuple[ObjectStoragePath, ObjectStoragePath]] = []

    async def fetch(self, workspace: StreamingWorkspace, name: str, destination: ObjectStoragePath) -> None:
        errors = Tail(2000)
        read, write = os.pipe()
        reading = asyncio.ensure_future(asyncio.to_thread(self._unpack, read, PurePosixPath(name), destination))
        try:
            with open(write, "wb") as pipe:  # noqa: ASYNC230
                argv = ["tar", "-cf", "-", f"./{name}"]
                code = await workspace.stream(argv, lambda chunk: asyncio.to_thread(pipe.write, chunk), errors)
        except BrokenPipeError:
            await reading
            raise
        finally:
            await asyncio.wait([reading])
            unreadable = reading.exception()
        if code or unreadable:
            raise SandboxError(f"Could not export {name!r}: {str(errors).strip() or unreadable}") from unreadable

    def publish(self) -> None:
        for partial, final in self._moves:
            final.fs.mv(partial.path, final.path)
        self._moves.clear()

    def discard(self) -> None:
        for partial, _ in self._moves:
            with suppress(OSError):
                partial.unlink(missing_ok=True)

    def _unpack(self, fd: int, root: PurePosixPath, destination: ObjectStoragePath) -> None:
        written: dict[str, ObjectStoragePath] = {}
        with open(fd, "rb") as pipe, tarfile.open(fileobj=pipe, mode="r|", bufsize=CHUNK_BYTES) as archive:
            for member in archive:
                path = PurePosixPath(member.name)
                if ".." in path.parts or not path.is_relative_to(root):
                    raise SandboxError(f"the sandbox sent {member.name!r}, which is outside {str(root)!r}")
                final = destination.joinpath(*path.relative_to(root).parts)
                if member.isdir():
                    final.fs.makedirs(final.path, exist_ok=True)
                elif member.islnk() and member.linkname in written:
                    self._copy(written[member.linkname].open("rb"), final)
                elif member.isfile() and (content := archive.extractfile(member)):
                    written[member.name] = self._copy(content, final)
                else:
                    raise SandboxError(f"{member.name!r} is not a regular file or a folder")
            while pipe.read(CHUNK_BYTES):  # tar pads its output past the last member.
                pass

    def _copy(self, content: IO[bytes], final: ObjectStoragePath) -> ObjectStoragePath:
        if final.is_dir():
            raise IsADirectoryError(f"{final} is a folder. Give the path of the file to write.")
        final.fs.makedirs(final.parent.path, exist_ok=True)
        partial: ObjectStoragePath = final.parent / f".{uuid.uuid4().hex}.partial"
        self._moves.append((partial, final))
        with content, partial.open("wb") as target:
            shutil.copyfileobj(content, target, CHUNK_BYTES)
        return partial


def _storage_path(location: Location, conn_id: str | None) -> ObjectStoragePath:
    if isinstance(location, ObjectStoragePath):
        return location
    if "://" not in (text := os.fspath(location)):
        return ObjectStoragePath(os.path.abspath(text), protocol="file")
    path = ObjectStoragePath(text)
    return path if path.conn_id or not conn_id else ObjectStoragePath(text, conn_id=conn_id)


def _archive(inputs: Mapping[str, ObjectStoragePath]) -> Iterator[bytes]:
    for name, source in inputs.items():
        if not source.exists():
            raise FileNotFoundError(f"the input {name!r} does not exist at {source}")
        if not source.is_dir():
            yield from _member(name, source, source.path)
            continue
        yield _header(name, tarfile.DIRTYPE, 0o755)
        for path, info in source.fs.find(source.path, withdirs=True, detail=True).items():
            inside = f"{name}/{PurePosixPath(path).relative_to(source.path)}"
            if info.get("islink"):
                raise OSError(f"{path} is a symbolic link. Name its target as an input of its own")
            if info["type"] == "directory" or path.endswith("/"):
                yield _header(inside, tarfile.DIRTYPE, 0o755)
            else:
                yield from _member(inside, source, path)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _member(name: str, source: ObjectStoragePath, path: str) -> Iterator[bytes]:
    info = source.fs.info(path)
    size = left = info["size"]
    yield _header(name, tarfile.REGTYPE, 0o755 if info.get("mode", 0) & 0o100 else 0o644, size)
    with source.fs.open(path, "rb") as file:
        while left and (chunk := file.read(min(left, CHUNK_BYTES))):
            left -= len(chunk)
            yield chunk
        if left or file.read(1):
            raise OSError(f"{path} changed while it was being copied")
    if padding := -size % tarfile.BLOCKSIZE:
        yield bytes(padding)


def _header(name: str, kind: bytes, mode: int, size: int = 0) -> bytes:
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.size, member.mtime = kind, mode, size, int(time.time())
    return member.tobuf(tarfile.GNU_FORMAT)
