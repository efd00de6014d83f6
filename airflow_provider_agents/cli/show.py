"""`airflow agents show`."""

from __future__ import annotations

import json
import textwrap
from argparse import Namespace
from contextlib import suppress
from typing import Any

from airflow.utils.cli import suppress_logs_and_warning

from airflow_provider_agents.address import TaskIdentity
from airflow_provider_agents.cli.instances import named_instance
from airflow_provider_agents.compat import database
from airflow_provider_agents.history.run import NoRun, read
from airflow_provider_agents.history.steps import Step
from airflow_provider_agents.history.table import duration
from airflow_provider_agents.history.view import RunView, Selection
from airflow_provider_agents.hitl.questions import visible
from airflow_provider_agents.journal.entries import Usage


@suppress_logs_and_warning
def show(args: Namespace) -> None:
    database.use_connections_of(args.dag_id)
    if args.task_id is None:
        _totals(args)
        return
    ti = named_instance(args)
    try:
        run = read(ti, Selection())
    except NoRun as why_not:
        raise SystemExit(str(why_not)) from None
    if args.output == "json":
        print(json.dumps(run.model_dump(exclude={"page", "pages"}), indent=2, default=_json))
    else:
        print_run(run)


def print_run(run: RunView) -> None:
    def timed(seconds: float | None, usage: Usage) -> str:
        return f"{duration(seconds)}, {usage}" if seconds else str(usage)

    print(
        f"{TaskIdentity.of(run)}: {run.state}, try {run.tries}, {timed(run.seconds, run.usage)}", *run.notes, sep="\n"
    )
    if (progress := run.progress) and progress.rows:
        done = f"{progress.with_an_output:,} of {progress.rows:,} done"
        print(f"Rows: {done}, {progress.errors:,} with errors, {progress.waiting:,} waiting")
    if run.failure and run.table:  # It is the last of very many steps too.
        print(_text_of(run.failure).lstrip())
    if run.partial_cost:
        print(run.partial_cost)
    if run.earlier_usage.requests:
        print(f"Before it was cleared: {run.earlier_usage}")
    if run.reused_rows:
        print(f"Reused {run.reused_rows} rows, which saved {run.reuse_saved}")
    if table := run.table:
        for line in (*map(str, table.checks), *table.batches, *table.forecast, *table.savings):
            print(visible(line))
    if run.replayed.steps:
        print(f"Replay saved {run.replayed.steps} steps: {run.replayed.usage}")
    for name, spend in run.by_agent.items():
        print(f"  {name}: {timed(spend.seconds, spend.usage)}")
    if run.earlier:
        print("\nEarlier tries:", *map(_text_of, run.earlier), "\nSteps:", sep="\n")
    for step in filter(None, [*run.steps, run.failure]):
        print(_text_of(step))
    if run.question:
        print(f"\nWaiting:\n{_block(run.question.subject, run.question.text)}", *run.question.commands, sep="\n")
    if run.result is not None:
        print(f"\nResult:\n{run.result}")


def _text_of(step: Step) -> str:
    facts: list[Any] = [
        step.number and f"step {step.number}",
        step.row,
        step.depth and step.agent,
        f"try {step.try_number}",
        duration(step.seconds),
    ]
    facts += [not step.ok and "not successful", step.withdrawn and "set aside", step.replayed and "replayed"]
    lines = [f"{step.kind}: {step.title} ({', '.join(str(fact) for fact in facts if fact)})"]
    lines += [_block(name, text) for name, text in step.details.items()] or [f"  {step.summary}"]
    return "\n" + textwrap.indent("\n".join(lines), "    " * step.depth)


def _totals(args: Namespace) -> None:
    runs = []
    for ti in database.task_instances(dag_id=args.dag_id, run_id=args.run_id):
        with suppress(NoRun):
            runs.append(read(ti, Selection(page=1)))
    if not runs:
        raise SystemExit(f"No agent task has a journal in run {args.run_id!r} of {args.dag_id!r}.")
    tasks: dict[str, list[Usage]] = {}
    for run in runs:
        tasks.setdefault(run.task_id, []).append(run.usage)
    total = sum((run.usage for run in runs), Usage())
    unpriced = sorted({run.task_id for run in runs if run.unpriced})
    if args.output == "json":
        by_task = {name: {"instances": len(all_), **sum(all_, Usage()).as_json()} for name, all_ in tasks.items()}
        print(json.dumps({"by_task": by_task, "total": total.as_json(), "unpriced": unpriced}, indent=2))
        return
    for name, usages in tasks.items():
        instances = f" ({len(usages)} instances)" if len(usages) > 1 else ""
        print(f"{name}{instances}: {sum(usages, Usage())}")
    print(f"Total: {total}")
    if unpriced and total.cost is not None:
        print(f"The cost is partial: no price is known for a model of {', '.join(unpriced)}.")


def _block(name: str, text: str) -> str:
    return f"  {name}:\n" + "\n".join(f"    | {line}" for line in text.splitlines())


def _json(value: Any) -> Any:
    return value.isoformat() if hasattr(value, "isoformat") else float(value)
