"""Replay for one agent: take each step from the journal, or run it and record it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from pydantic_ai.durable_exec import record_durable_unit

from airflow_provider_agents.errors import RunStopped
from airflow_provider_agents.journal.budget import Budget
from airflow_provider_agents.journal.calls import Call, CallNamer
from airflow_provider_agents.journal.entries import ROOT_AGENT, START_AFRESH, Entry
from airflow_provider_agents.journal.fingerprint import differences
from airflow_provider_agents.journal.journal import Journal
from airflow_provider_agents.journal.report import Report

OnDivergence: TypeAlias = Literal["rerun", "fail"]
Work: TypeAlias = Callable[[Entry], Awaitable[dict[str, Any]]]
"""Does a step, fills in its entry, and returns the details to log."""


class AlreadyFinished(Exception):
    """An earlier try finished this very run, so its result stands."""

    def __init__(self, result: Entry) -> None:
        self.result = result


@dataclass
class Scope:
    journal: Journal
    report: Report
    budget: Budget
    on_divergence: OnDivergence = "rerun"
    path: str = ""
    agent: str = ROOT_AGENT

    def __post_init__(self) -> None:
        self.turn = 0
        self.request_failed = False
        self.calls = CallNamer(self.journal.head.id + self.path)
        self._operations: Counter[str] = Counter()
        self._step_error: Exception | None = None

    def entry(self, kind: Any, step: str, label: str, **fields: Any) -> Entry:
        where = {"scope": self.path, "agent": self.agent, "turn": self.turn}
        return Entry(kind=kind, step=step, label=self.label(label), **{**where, **fields})

    def label(self, text: str) -> str:
        return f"{text} in {self.agent}" if self.agent != ROOT_AGENT else text

    def path_of(self, step: str) -> str:
        return f"{self.path}/{step}"

    def child(self, step: str, name: str) -> Scope:
        return replace(
            self, path=self.path_of(step), agent=name if self.agent == ROOT_AGENT else f"{self.agent}/{name}"
        )

    def find(self, step: str) -> Entry | None:
        return self.journal.find(step, self.path)

    async def model(self, fingerprint: dict[str, str], work: Work) -> Entry:
        self.journal.check()
        turn = self.turn + 1
        step = self.entry("model", f"model:{turn}", f"model reply {turn}", turn=turn, fingerprint=fingerprint)
        result = self.find("result") if turn == 1 else None
        if recorded := result or self.find(step.step):
            if changed := differences(recorded.fingerprint, fingerprint):
                await self._diverge(step, changed)
            elif result:
                raise AlreadyFinished(result)
        self.request_failed = True
        entry = await self.take(step, work)
        self.turn, self.request_failed = turn, False
        self.budget.check()
        return entry

    async def operation(self, name: str, arguments: str, work: Work) -> Entry:
        step = f"{name}:{arguments}"
        self._operations[step] += 1
        return await self.take(self.entry("operation", f"{step}:{self._operations[step]}", f"operation {name!r}"), work)

    async def take(self, step: Entry, work: Work) -> Entry:
        if recorded := self.find(step.step):
            self.report.skipped(recorded)
            record_durable_unit(executed=False)
            return recorded
        with self.budget.spending(step.kind):
            try:
                async with self.budget.place_for(step.kind):
                    started = time.monotonic()
                    details = await work(step)
            except Exception as error:
                self._step_error = error
                step.seconds = round(time.monotonic() - started, 3)
                self.report.raised(step, error)
                raise
            finally:
                record_durable_unit(executed=True)
            step.seconds = round(time.monotonic() - started, 3)
            await self.journal.append(step)
        self.report.finished(step, details)
        return step

    def was_reached_before(self, call: Call, *, approved: bool) -> bool:
        """Whether an earlier process got far enough to start `call`."""
        if approved and (answer := self.find(f"answer:{call.step}")):
            return answer.index < self.journal.inherited
        reply = self.find(f"model:{self.turn}")
        return reply is not None and reply.index < self.journal.inherited

    async def withdraw_failing_tail(self, error: Exception) -> None:
        """Withdraw the replies that led only to failure, so that the next try asks the model again.

        Results of calls that worked stay: if the model asks for the same call again, it gets them.
        """
        if error is self._step_error:
            return
        own = [entry for entry in self.journal.standing() if entry.scope == self.path and entry.turn]
        progress = [entry for entry in own if entry.kind == "answer" or (entry.kind == "tool" and entry.ok)]
        since = min(self.turn, max((entry.turn for entry in progress), default=0) + 1)
        tail = [e for e in own if e.turn >= since and (e.kind == "model" or not e.ok)]
        tail = [entry for entry in tail if all(before == after for before, after in entry.checkpoints.values())]
        await self.journal.withdraw(tail, "the model ran out of retries")

    async def _diverge(self, step: Entry, changed: list[str]) -> None:
        standing, inside = self.journal.standing(), self.path_of("")
        own = [entry for entry in standing if entry.scope == self.path]
        kept = {entry.call for entry in own if entry.turn < step.turn}
        stale = [entry for entry in own if entry.turn >= step.turn or entry.kind == "result"]
        stale += [
            e for e in standing if e.scope.startswith(inside) and e.scope[len(inside) :].split("/")[0] not in kept
        ]
        what = f"The {' and the '.join(changed)} changed since {step.label} was recorded"
        if self.on_divergence == "fail":
            raise RunStopped(f'{what}, and on_divergence="fail". Undo the change, or set "rerun". {START_AFRESH}')
        tools = sorted({entry.step.partition(":")[0] for entry in stale if entry.kind == "tool"})
        self.report.log.warning(
            "%s, so the run goes live from there. Tools that may run again: %s.",
            what,
            ", ".join(tools) or ("any" if self.journal.head.carried else "none"),
        )
        await self.journal.withdraw(stale, f"a change of {', '.join(changed)}")
