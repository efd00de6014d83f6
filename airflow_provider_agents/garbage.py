"""Python's garbage collector, for work that makes many short-lived objects."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 20_000


@contextmanager
def rarer_collections() -> Iterator[None]:
    """At Python's usual threshold, looking for garbage among Airflow's objects is a third of a row's CPU."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _THRESHOLD:  # It is off, or whoever raised it will put it back.
        yield
        return
    gc.set_threshold(_THRESHOLD, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
