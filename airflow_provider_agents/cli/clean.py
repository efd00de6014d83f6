"""`airflow agents clean`."""

from __future__ import annotations

import asyncio
from argparse import Namespace

from airflow.utils.cli import action_cli, suppress_logs_and_warning

from airflow_provider_agents.compat import database
from airflow_provider_agents.journal.entries import seal, unseal
from airflow_provider_agents.journal.store import PREFIX
from airflow_provider_agents.sandbox.ledger import KEY, Sandboxes

_LIVE = ("running", "restarting")


@suppress_logs_and_warning
@action_cli  # type: ignore[untyped-decorator]
def clean(args: Namespace) -> None:
    found = failed = 0
    for ti, _ in database.tasks_with(KEY):
        store = database.StoredState(ti)
        # Read before the state is: a try that starts later gives its sandboxes new names.
        stored = store.get(PREFIX + KEY)
        if stored is None or database.state_of(ti) in _LIVE:
            continue
        left = Sandboxes()
        for record in unseal(Sandboxes, stored, "the list of sandboxes").records:
            found += 1
            what = f"sandbox {record.name} of {ti.dag_id}.{ti.task_id} in {ti.run_id}"
            try:
                if not args.dry_run:
                    asyncio.run(record.destroy())
                print("Would remove" if args.dry_run else "Removed", what)
            except Exception as error:
                failed += 1
                left.records.append(record)
                print(f"Could not remove {what}: {error}")
        if not args.dry_run and store.get(PREFIX + KEY) == stored:
            store.set(PREFIX + KEY, seal(left)) if left.records else store.delete(PREFIX + KEY)
    if failed:
        raise SystemExit(f"{failed} of {found} could not be removed.")
    if not found:
        print("Nothing was left behind.")
