"""`airflow agents clean`."""

from __future__ import annotations

import asyncio
import functools
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeAlias

from airflow.utils.cli import action_cli, suppress_logs_and_warning

from airflow_provider_agents import address
from airflow_provider_agents.compat import database
from airflow_provider_agents.errors import JournalError
from airflow_provider_agents.journal.entries import Head, seal, unseal
from airflow_provider_agents.journal.store import HEAD, PREFIX
from airflow_provider_agents.sandbox.checkpoints import store as checkpoints
from airflow_provider_agents.sandbox.registry import KEY, Sandboxes, SandboxRecord
from airflow_provider_agents.storage import remove_folder
from airflow_provider_agents.tables.batches import records as batches
from airflow_provider_agents.tables.reuse import store as reuse

Leftover: TypeAlias = tuple[str, Callable[[], None]]

_LIVE = ("running", "restarting")
_LONGEST_RUN = timedelta(days=2).total_seconds()
_KEPT_UNUSED = timedelta(days=30).total_seconds()


@suppress_logs_and_warning
@action_cli  # type: ignore[untyped-decorator]
def clean(args: Namespace) -> None:
    database.use_stored_connections()
    found = failed = 0
    for find in (_sandboxes, _checkpoints, _batches, _reused_results):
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
            print(f"Spared the sandboxes of {address.title(ti)}, which is running. If it is not, mark it as failed.")
        elif stored is not None:
            for record in unseal(Sandboxes, stored, "the list of sandboxes").records:
                yield f"sandbox {record.name} of {address.title(ti)}", functools.partial(_destroy, record, ti)


def _destroy(record: SandboxRecord, ti: Any) -> None:
    asyncio.run(record.destroy())
    store = database.StoredState(ti)
    if database.state_of(ti) not in _LIVE and (stored := store.get(PREFIX + KEY)):
        left = [other for other in unseal(Sandboxes, stored, "the list of sandboxes").records if other != record]
        if left:
            store.set(PREFIX + KEY, seal(Sandboxes(records=left)))
        else:
            store.delete(PREFIX + KEY)


def _checkpoints() -> Iterator[Leftover]:
    """Those of a failed durable task stay, since clearing it continues from them."""
    for folder, owner in checkpoints.owned_folders():
        ti = database.task_instance(*(owner[name] for name in address.IDENTITY)) or SimpleNamespace(**owner)
        state, stored = database.state_of(ti), database.StoredState(ti).get(PREFIX + HEAD)
        with suppress(JournalError):  # A head that this version cannot read may still need them.
            head = unseal(Head, stored, "its head") if stored else None
            ended = state in ("success", "failed") and not owner["durable"]
            if state not in _LIVE and (head is None or head.id != owner["journal"] or head.is_obsolete or ended):
                yield f"the checkpoints of {address.title(ti)}", functools.partial(remove_folder, folder)


def _batches() -> Iterator[Leftover]:
    """A task that a person ends while it is deferred never runs again to cancel its own."""
    for ti in database.tasks_with(PREFIX + batches.KEY):
        stored = database.StoredState(ti).get(PREFIX + batches.KEY)
        if stored is not None and database.state_of(ti) in ("failed", "success", "skipped"):
            for submission in unseal(batches.Records, stored, batches.NAME).open:
                if submission.batch and asyncio.run(submission.is_running()):
                    yield (
                        f"the batch {submission.batch.id} of {address.title(ti)}",
                        functools.partial(_cancel, submission),
                    )


def _cancel(submission: batches.Submission) -> None:
    asyncio.run(submission.model().batch_cancel(submission.batch))


def _reused_results() -> Iterator[Leftover]:
    """Those that have all expired, and those of an agent that has been edited or a task that is gone."""
    found = list(reuse.folders())
    for folder, about in found:
        task = {name: about[name] for name in ("dag_id", "task_id")}
        idle = time.time() - about["used_at"]
        has_expired = bool(about["seconds"]) and idle > about["seconds"] + _LONGEST_RUN
        is_replaced = any(task.items() <= other.items() and other["used_at"] > about["used_at"] for _, other in found)
        if has_expired or (idle > _KEPT_UNUSED and (is_replaced or not database.task_instances(**task))):
            what = f"the results that {about['dag_id']}.{about['task_id']} no longer reuses"
            yield what, functools.partial(remove_folder, folder)
