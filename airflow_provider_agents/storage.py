"""Airflow's object storage, without the habits of fsspec that lose data.

fsspec caches listings for as long as the process lives, makes a bucket along with a folder, and reads `[`, `*` and `?`
in a name as a pattern when it moves or removes a file.
"""

from __future__ import annotations

import glob
import hashlib
import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeAlias

from airflow.sdk import ObjectStoragePath, get_current_context

from airflow_provider_agents import address

Location: TypeAlias = str | os.PathLike[str] | ObjectStoragePath

_WITH_BUCKETS = ("s3", "s3a", "s3n", "gs", "gcs", "abfs", "abfss", "adl", "az", "oss")


class MissingBucket(OSError):
    """The error of a bucket that does not exist. Object stores report that as they do a missing file."""


def storage_path(location: Location, conn_id: str | None) -> ObjectStoragePath:
    if isinstance(location, ObjectStoragePath):
        return location
    if "://" not in (text := os.fspath(location)):
        return ObjectStoragePath(os.path.abspath(text), protocol="file")
    path = ObjectStoragePath(text)
    return path if path.conn_id or not conn_id else ObjectStoragePath(text, conn_id=conn_id)


def is_storage_path(value: Any) -> bool:
    return isinstance(value, ObjectStoragePath)


def filesystem(path: ObjectStoragePath) -> Any:
    """Return a path's file system, which from now on caches no listing."""
    fs = path.fs
    if fs.dircache.use_listings_cache:
        fs.dircache.use_listings_cache = False
        fs.dircache.clear()
    return fs


def is_local(path: ObjectStoragePath) -> bool:
    return path.protocol in ("", "file", "local")


def make_folder(store: ObjectStoragePath, path: str) -> None:
    """Make a folder in the same storage as `store`, if that has folders."""
    if store.protocol not in _WITH_BUCKETS:
        filesystem(store).makedirs(path, exist_ok=True)


def write_whole(folder: ObjectStoragePath, name: str, data: bytes | bytearray) -> None:
    """Write a file that others may not read, and that a reader sees whole or not at all."""
    path = f"{folder.path}/{name}"
    if not is_local(folder):
        filesystem(folder).pipe_file(path, bytes(data))
        return
    with open(partial := f"{path}.{uuid.uuid4().hex}", "wb", opener=_private) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o660)


def remove_folder(folder: ObjectStoragePath) -> None:
    fs = filesystem(folder)
    with suppress(FileNotFoundError):
        if is_local(folder) or not glob.has_magic(folder.path):
            fs.rm(folder.path, recursive=True)
        else:
            for path in fs.find(folder.path):
                fs.rm_file(path)


@contextmanager
def bucket_required(path: ObjectStoragePath) -> Iterator[None]:
    """Turn a `FileNotFoundError` into `MissingBucket`, if that is its cause."""
    try:
        yield
    except FileNotFoundError:
        if path.bucket and path.path.lstrip("/").partition("/")[0] == path.bucket:
            try:
                filesystem(path).info(path.bucket)
            except FileNotFoundError:
                raise MissingBucket(f"the bucket {path.bucket} does not exist. Mend its name, or create it.") from None
            except Exception:
                pass  # The connection may be limited to a prefix.
        raise


class StagedFiles:
    """Files that are written beside their destinations, and moved there once all are whole.

    Each is named for its task instance and try. A later try removes those that it finds: a killed try leaves them
    behind, and a stalled one would yet move them into place.
    """

    def __init__(self) -> None:
        self._owner, self._try_number = _running_try()
        self._moves: list[tuple[ObjectStoragePath, str, str]] = []

    @contextmanager
    def open(self, destination: ObjectStoragePath, *inside: str) -> Iterator[IO[bytes]]:
        """Open the file that is to be at `destination`, or at a path inside it."""
        fs = filesystem(destination)
        final = posixpath.join(destination.path, *inside)
        folder = posixpath.dirname(final.rstrip("/"))
        partial = posixpath.join(folder, f".{self._owner}-{self._try_number}-{uuid.uuid4().hex}.partial")
        with bucket_required(destination):
            make_folder(destination, folder)
            if final.endswith("/") or fs.isdir(final):
                raise IsADirectoryError(f"{final} is a folder. Give the path of the file to write.")
            self._moves.append((destination, partial, final))
            with fs.open(partial, "wb") as file:
                yield file

    def publish(self) -> None:
        if self._try_number > 1:
            for folder, store in {posixpath.dirname(partial): store for store, partial, _ in self._moves}.items():
                with suppress(OSError):  # The connection may be allowed only to write.
                    self._remove_earlier(filesystem(store), folder)
        for store, partial, final in self._moves:
            _move(store, partial, final)
        self._moves.clear()

    def discard(self) -> None:
        for store, partial, _ in self._moves:
            with suppress(OSError):
                filesystem(store).rm_file(partial)

    def _remove_earlier(self, fs: Any, folder: str) -> None:
        for path in fs.ls(folder, detail=False):
            found = re.fullmatch(rf"\.{self._owner}-(\d+)-\w+\.partial", posixpath.basename(path))
            if found and int(found[1]) < self._try_number:
                with suppress(FileNotFoundError):
                    fs.rm_file(path)


def _running_try() -> tuple[str, int]:
    """Return a hash that names the running task instance, and its try."""
    try:
        ti = get_current_context()["ti"]
    except RuntimeError:
        return "none", 0
    return hashlib.sha256(repr(address.identity(ti)).encode()).hexdigest()[:12], ti.try_number


def _move(store: ObjectStoragePath, source: str, target: str) -> None:
    fs = filesystem(store)
    if not is_local(store) and glob.has_magic(source + target):
        with suppress(NotImplementedError):  # One that cannot copy has a move of its own, which takes no patterns.
            fs.cp_file(source, target)
            fs.rm_file(source)
            return
    fs.mv(source, target)
