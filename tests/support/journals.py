"""A journal in memory, for tests of one part that needs one."""

from airflow_provider_agents.journal.entries import Entry
from airflow_provider_agents.journal.journal import Journal
from airflow_provider_agents.journal.log import Attempt, LogContext
from airflow_provider_agents.testing.task import MemoryStore
from airflow_provider_agents.values.data import unchanged


class Objects(dict):
    folder = "the folder"

    def put(self, data):
        self[name := str(len(self))] = bytes(data)
        return name

    def get(self, name):
        return self[name]

    def remove(self):
        self.clear()


class RefusingStore(MemoryStore):
    """It raises for each call that `refuses` is true of, and notes the others."""

    def __init__(self, refuses=lambda verb, key: False):
        super().__init__()
        self.refuses, self.calls = refuses, []

    def note(self, verb, key):
        if self.refuses(verb, key := key.removeprefix("agents/")):
            raise OSError("it is down")
        self.calls.append(f"{verb} {key}")

    def get(self, key):
        self.note("get", key)
        return super().get(key)

    def set(self, key, value):
        self.note("set", key)
        super().set(key, value)

    def delete(self, key):
        self.note("delete", key)
        super().delete(key)


async def opened(store=None, kind=Journal, *, objects=None, try_number=1, max_tries=0, durable=True, **attempt):
    """Return an open journal, with its store as `state`."""
    objects = Objects() if objects is None else objects
    context = LogContext(Attempt(try_number, max_tries, durable, **attempt), unchanged, *[lambda _: objects] * 2)
    journal = kind(store := store or MemoryStore(), context)
    journal.state = store
    await journal.open()
    return journal


def step(name="a", kind="operation", **fields):
    return Entry(kind=kind, step=name, label=f"the step {name}", **fields)
