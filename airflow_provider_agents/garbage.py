"""Python's garbage collector, for work that makes many objects."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 20_000


@contextmanager
def rarer_collections() -> Iterator[None]:
    """At Python's usual threshold, looking for garbage among Airflow's objects is up to a third of a task's CPU."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _THRESHOLD:  # It is off, or whoever raised it will put it back.
        yield
        return
    gc.set_threshold(_THRESHOLD, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Spare imported modules from collections, in a process that has done so for its own.

    The Dag processor freezes its objects before it imports what Dag files name. Each child that it forks would
    otherwise go through all of pydantic-ai's objects, which takes as long as parsing 200 tasks.
    """
    with rarer_collections():
        yield
    if gc.get_freeze_count():
        gc.freeze()
