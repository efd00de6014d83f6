"""`airflow agents clean`."""

from __future__ import annotations

import asyncio
import functools
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeAlias

from airflow.utils.cli import action_cli, suppress_logs_and_warning

from airflow_provider_agents.address import TaskIdentity
from airflow_provider_agents.compat import database
from airflow_provider_agents.errors import JournalError
from airflow_provider_agents.journal.entries import Head, seal, unseal
from airflow_provider_agents.journal.store import HEAD, PREFIX
from airflow_provider_agents.sandbox.registry import KEY, Sandboxes, SandboxRecord
from airflow_provider_agents.storage import cache, checkpoints
from airflow_provider_agents.storage.paths import remove_folder
from airflow_provider_agents.tables.batches import records as batches

Leftover: TypeAlias = tuple[str, Callable[[], None]]

_LIVE = ("running", "restarting")
_ENDED = ("failed", "success", "skipped")
_UNDER_WAY = (*_LIVE, "queued", "deferred", "awaiting_input", "up_for_retry")
_LONGEST_RUN = timedelta(days=2).total_seconds()
_KEPT_UNUSED = timedelta(days=30).total_seconds()


@suppress_logs_and_warning
@action_cli  # type: ignore[untyped-decorator]
def clean(args: Namespace) -> None:
    found = failed = 0
    for find in (_sandboxes, _checkpoints, _batches, _cached_replies):
        database.use_connections_of(None)
        for what, remove in find():
            found += 1
            try:
                if not args.dry_run:
                    remove()
                print("Would remove" if args.dry_run else "Removed", what)
            except Exception as error:
                failed += 1
                print(f"Could not remove {what}: {error}")
    if failed:
        raise SystemExit(f"{failed} of {found} could not be removed.")
    if not found:
        print("Nothing was left behind.")


def _sandboxes() -> Iterator[Leftover]:
    for ti in database.tasks_with(PREFIX + KEY):
        store = database.StoredState(ti)
        # Read before the state is: a try that starts later gives its sandboxes new names.
        stored = store.get(PREFIX + KEY)
        if stored is not None and database.state_of(ti) in _LIVE:
            print(f"Spared the sandboxes of {TaskIdentity.of(ti)}, which is running. If it is not, mark it as failed.")
        elif stored is not None:
            for record in unseal(Sandboxes, stored, "the list of sandboxes").records:
                yield f"sandbox {record.name} of {TaskIdentity.of(ti)}", functools.partial(_destroy, record, ti)


def _destroy(record: SandboxRecord, ti: Any) -> None:
    database.use_connections_of(ti.dag_id)
    asyncio.run(record.destroy())
    store = database.StoredState(ti)
    if database.state_of(ti) not in _LIVE and (stored := store.get(PREFIX + KEY)):
        left = [other for other in unseal(Sandboxes, stored, "the list of sandboxes").records if other != record]
        if left:
            store.set(PREFIX + KEY, seal(Sandboxes(records=left)))
        else:
            store.delete(PREFIX + KEY)


def _checkpoints() -> Iterator[Leftover]:
    """Those of a failed durable task stay, since clearing it continues from them. An archive goes with its journal."""
    for folder, owner in checkpoints.owned_folders():
        identity = TaskIdentity(**{name: owner[name] for name in TaskIdentity._fields if name in owner})
        ti = database.task_instance(identity) or identity
        state, stored = database.state_of(ti), database.StoredState(ti).get(PREFIX + HEAD)
        with suppress(JournalError):  # A head that this version cannot read may still need them.
            head = unseal(Head, stored, "its head") if stored else None
            if owner.get("archive"):
                what, is_unneeded = "archive", head and head.carried and head.succeeded
            else:
                ended = state in ("success", "failed") and not owner["durable"]
                what, is_unneeded = "checkpoints", head and (head.is_obsolete or ended)
            if state not in _LIVE and (head is None or head.id != owner["journal"] or is_unneeded):
                yield (
                    f"the {what} of {TaskIdentity.of(ti)}",
                    functools.partial(checkpoints.remove_journal_folder, folder),
                )


def _batches() -> Iterator[Leftover]:
    """A task that a person ends while it is deferred never runs again to cancel its own, or to delete their files."""
    for ti in database.tasks_with(PREFIX + batches.KEY):
        store = database.StoredState(ti)
        stored, state = store.get(PREFIX + batches.KEY), database.state_of(ti)
        if stored is not None and state in _ENDED:
            records = unseal(batches.Records, stored, batches.NAME)
            head = unseal(Head, store.get(PREFIX + HEAD), "its head") if store.get(PREFIX + HEAD) else None
            may_go_on = state == "failed" and head is not None and head.id == records.journal and not head.is_obsolete
            for submission in records.leftovers(keep_results=may_go_on):
                what = f"anything left of the batch {submission.name} of {TaskIdentity.of(ti)}"
                yield what, functools.partial(_release, records, submission, ti)


def _release(records: batches.Records, submission: batches.Submission, ti: Any) -> None:
    database.use_connections_of(ti.dag_id)
    try:
        asyncio.run(records.release(submission, submission.model()))
    finally:
        if database.state_of(ti) in _ENDED:
            database.StoredState(ti).set(PREFIX + batches.KEY, seal(records))


def _cached_replies() -> Iterator[Leftover]:
    """Those that have all expired, and those of an agent that has been edited or a task that is gone."""
    found = list(cache.all_folders())
    for folder, about in found:
        idle = time.time() - about["used_at"]
        has_one_lifetime = bool(about["seconds"]) and about.get("map_index", -1) < 0  # A sibling's may be longer.
        has_expired = has_one_lifetime and idle > about["seconds"] + _LONGEST_RUN
        if not (has_expired or idle > _KEPT_UNUSED):
            continue
        instances = database.task_instances(dag_id=about["dag_id"], task_id=about["task_id"])
        is_replaced = folder.name != cache.DECISIONS and any(_is_later_run(other, about) for _, other in found)
        if (has_expired or is_replaced or not instances) and not any(ti.state in _UNDER_WAY for ti in instances):
            what = f"the results that {about['dag_id']}.{about['task_id']} no longer reuses"
            yield what, functools.partial(remove_folder, folder)


def _is_later_run(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether a folder was used by a later run of the instance that last used another. Its siblings have their own."""
    is_same = all(one.get(name, -1) == other.get(name, -1) for name in ("dag_id", "task_id", "map_index"))
    return is_same and bool(one["used_at"] > other["used_at"] + _LONGEST_RUN)
