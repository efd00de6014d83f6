"""A few rows run for trial, and from them a forecast for the whole input."""

from __future__ import annotations

import asyncio
import math
import random
import time
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from airflow_provider_agents.errors import describe_error
from airflow_provider_agents.journal.entries import Usage
from airflow_provider_agents.models.causes import is_about_the_input
from airflow_provider_agents.models.pace import Pace
from airflow_provider_agents.models.prices import batch_share
from airflow_provider_agents.runtime.step_logger import StepLogger
from airflow_provider_agents.tables.batching import all_of
from airflow_provider_agents.tables.journal import TableJournal, log_path
from airflow_provider_agents.tables.ledger import Ledger, Progress
from airflow_provider_agents.tables.outcome import Outcome, State
from airflow_provider_agents.tables.packing.packer import Packer
from airflow_provider_agents.tables.packing.steps import is_packed, paid_for
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.tables.row_log import RowLog
from airflow_provider_agents.tables.row_runner import RowRunner
from airflow_provider_agents.tables.shapes.parts import RowInParts
from airflow_provider_agents.tables.sheet.builder import SheetBuilder
from airflow_provider_agents.tables.snapshot import Snapshot
from airflow_provider_agents.tables.spec import TableSpec

_BATCH_WINDOW_SECONDS = 24 * 3600
_ROUNDS_OF_PARTS = 2
_SEED = 0
"""Fixed, so that a retry, or a run with another prompt, tries the same rows."""


@dataclass(frozen=True)
class _Trial:
    """What one row gave, and what it used."""

    outcome: Outcome
    root: Usage
    children: Usage
    seconds: float


class Sampler:
    """The run of a table task that has `sample`. It asks live, and writes nothing."""

    def __init__(
        self,
        table: TableSpec,
        rows: RowRunner,
        journal: TableJournal,
        logger: StepLogger,
        pace: Pace,
        sheet: SheetBuilder,
    ) -> None:
        self._sheet = sheet
        self._table = table
        self._rows = rows
        self._journal = journal
        self._logger = logger
        self._pace = pace
        self._running = asyncio.Semaphore(table.concurrency)
        self._packed: dict[int, Outcome] = {}

    async def run(self, snapshot: Snapshot, count: int) -> dict[str, Any]:
        table = self._table
        ledger = Ledger(Progress(rows=len(snapshot)), max_error_rate=1)
        packer = None
        if table.rows_per_request > 1 and self._rows.first:
            packer = Packer(table.rows_per_request, self._rows, self._journal, ledger, self._logger, self._take_packed)
        to_ask = await self._to_ask(snapshot)
        count = min(count, len(to_ask))
        picked = [snapshot[position] for position in sorted(random.Random(_SEED).sample(to_ask, count))]
        trials = await (self._try_packed(packer, picked) if packer else all_of(map(self._try, picked)))
        for trial in trials:
            self._note(trial.outcome, ledger)
        await self._sheet.save(picked)
        ledger.require_a_pass()
        result: dict[str, Any] = {"rows": count, "errors": ledger.count(State.FAILED)}
        use = _Use.of(trials, self._share_of_the_price).times(len(to_ask) / max(count, 1))
        if packer and picked:
            alone = await all_of(self._try(row.asked_by("alone")) for row in picked)
            use, result["packing"] = self._compare(packer, trials, alone, len(to_ask))
        result["forecast"] = forecast = {"rows": len(snapshot), **self._forecast(trials, use, len(to_ask))}
        cost = "an unknown cost" if forecast["cost"] is None else f"${forecast['cost']:.4f}"
        text = "Forecast for %d rows, of which %d would be asked: %s, %d tokens and %.0f s. Nothing was written."
        self._logger.info(text, len(snapshot), len(to_ask), cost, forecast["tokens"], forecast["seconds"])
        if table.cascade:
            self._logger.info("That is without the cascade, whose saving only a whole run can show.")
        return result

    @property
    def _share_of_the_price(self) -> Decimal:
        return batch_share(self._rows.model) if self._table.batch else Decimal(1)

    async def _to_ask(self, snapshot: Snapshot) -> list[int]:
        """Return the positions of the rows that a whole run would pay for."""
        positions, prompts = [], set()
        for row in snapshot:
            if row.error is None and row.prompt_hash not in prompts and await self._rows.would_be_bought(row):
                positions.append(row.position)
            if self._table.reuse:
                prompts.add(row.prompt_hash)
        return positions

    async def _try(self, row: Row) -> _Trial:
        logs = [] if row.parts else [RowLog(self._journal, row)]
        async with self._running:
            began = time.monotonic()
            if row.parts:
                outcome = await RowInParts(row, self._table, self._rows, self._journal, logs.append).run()
            else:
                outcome = await self._rows.run(row, *logs)
        return self._trial(outcome, logs, time.monotonic() - began)

    async def _try_packed(self, packer: Packer, rows: list[Row]) -> list[_Trial]:
        long_ones = await all_of(self._try(row) for row in rows if row.parts)
        rows = [row for row in rows if not row.parts]
        logs = [RowLog(self._journal, row) for row in rows]
        began = time.monotonic()
        await all_of(map(packer.add, rows, logs))
        await packer.flush()
        seconds = time.monotonic() - began
        trials = [self._trial(self._packed[row.position], [log], seconds) for row, log in zip(rows, logs, strict=True)]
        return sorted(trials + long_ones, key=lambda trial: trial.outcome.row.position)

    async def _take_packed(self, outcome: Outcome) -> None:
        self._require_its_own(outcome.raised)
        self._packed[outcome.row.position] = outcome

    def _require_its_own(self, error: Exception | None) -> None:
        if error and not (self._table.record_errors and is_about_the_input(error)):
            raise error

    def _trial(self, outcome: Outcome, logs: list[RowLog], seconds: float) -> _Trial:
        self._require_its_own(outcome.raised)
        # A row that failed has had its steps invalidated, and they were paid for all the same.
        inherited = self._journal.inherited
        steps = [step for log in logs for step in log.active()]
        steps += [step for log in logs for step in log.steps.invalidated if step.index >= inherited]
        own = [step for step in steps if step.scope == log_path(step.scope)]
        replayed = sum(step.seconds for step in own if step.index < inherited)
        return _Trial(
            outcome,
            root=sum(filter(None, map(paid_for, own)), Usage()),
            children=sum((step.usage for step in steps if step.usage and step.scope != log_path(step.scope)), Usage()),
            seconds=seconds + replayed,
        )

    def _note(self, outcome: Outcome, ledger: Ledger) -> None:
        if outcome.raised is None:
            outcome.state = State.WRITTEN
            self._logger.show(f"Row {outcome.row.label}", outcome.output)
        else:
            outcome.state, outcome.error = State.FAILED, self._logger.redact(describe_error(outcome.raised))
            self._logger.show(f"Row {outcome.row.label} failed", outcome.error)
        ledger.note(outcome, self._journal.mask)
        self._sheet.note(outcome)

    def _compare(
        self, packer: Packer, packed: list[_Trial], alone: list[_Trial], asked: int
    ) -> tuple[_Use, dict[str, Any]]:
        """Return what all rows would use in packs, and how that compares with asking each alone.

        A sample seldom fills its last pack. What a request uses whatever its rows is found from the two totals.
        """
        differing = [(a.outcome, b.outcome) for a, b in zip(packed, alone, strict=True) if not _agree(a, b)]
        for ours, other in differing:
            self._logger.show(f"Row {ours.row.label}, asked alone", "an error" if other.raised else other.output)
        together, apart = (_Use.of(trials, self._share_of_the_price) for trials in (packed, alone))
        spared = apart.requests - together.requests
        of_a_request = apart.plus(together, -1).times(1 / spared) if spared > 0 else _Use()
        rows = [trial.outcome.row for trial in packed]
        packs = sum(
            packer.sizes.share_taken(it.prompt) if isinstance(it.prompt, str) and not it.parts else 1 for it in rows
        )
        scale = asked / len(packed)
        in_full_packs = together.plus(of_a_request, packs - _ceil(packs)).times(scale)
        use = in_full_packs.plus(of_a_request, _ceil(packs * scale) - packs * scale)
        amount = "cost" if use.cost and apart.cost else "tokens"
        saving = 1 - getattr(use, amount) / (getattr(apart, amount) * scale) if apart.tokens else 0
        agreement = 1 - len(differing) / len(packed)
        effect = f"save {saving:.0%} of" if saving >= 0 else f"add {-saving:.0%} to"
        text = "Asked together and alone, %d of %d rows got the same answer. Packing would %s the %s."
        self._logger.info(text, len(packed) - len(differing), len(packed), effect, amount)
        if unpacked := sum(not any(map(is_packed, it.outcome.replies)) for it in packed):
            self._logger.warning("%d of those rows got no answer in a pack, and were asked alone both times.", unpacked)
        if packs * 1.001 < 1 and asked > len(packed):
            self._logger.warning(
                "The sample does not fill one request. Raise it to rows_per_request, to try a full one."
            )
        return use, {"agreement": round(agreement, 4), "saving": round(saving, 4)}

    def _forecast(self, trials: list[_Trial], use: _Use, asked: int) -> dict[str, Any]:
        table = self._table
        if not trials:
            return {"asked": 0, "requests": 0, "cost": 0.0, "tokens": 0, "seconds": 0.0}
        if table.batch:
            turns = (_ROUNDS_OF_PARTS if it.outcome.row.parts else it.root.requests for it in trials)
            seconds = float(_BATCH_WINDOW_SECONDS * max(turns))
        else:
            if self._packed:  # Each trial has the time of them all.
                tried = max(sum(trial.root.requests for trial in trials), 1)
                waves = _ceil(use.requests / table.concurrency) / math.ceil(tried / table.concurrency)
            else:
                waves = math.ceil(asked / table.concurrency)
            seconds = sum(trial.seconds for trial in trials) / len(trials) * waves
            seconds = max(seconds, self._pace.seconds_for(use.requests, use.tokens))
        return {
            "asked": asked,
            "requests": round(use.requests),
            "cost": None if use.cost is None else round(use.cost, 6),
            "tokens": round(use.tokens),
            "seconds": round(seconds, 2),
        }


class _Use(NamedTuple):
    """Usage that can be scaled."""

    requests: float = 0
    tokens: float = 0
    cost: float | None = 0

    @classmethod
    def of(cls, trials: list[_Trial], share_of_the_price: Decimal) -> _Use:
        """:param share_of_the_price: What the root agent's requests will cost, to what they cost live."""
        root = sum((trial.root for trial in trials), Usage())
        total = sum((trial.children for trial in trials), root)
        cost = None if root.cost is None else float((total.cost or 0) - root.cost * (1 - share_of_the_price))
        return cls(total.requests, total.input_tokens + total.output_tokens, cost)

    def times(self, factor: float) -> _Use:
        return _Use().plus(self, factor)

    def plus(self, other: _Use, times: float) -> _Use:
        cost = None if self.cost is None or other.cost is None else self.cost + times * other.cost
        return _Use(self.requests + times * other.requests, self.tokens + times * other.tokens, cost)


def _agree(one: _Trial, other: _Trial) -> bool:
    a, b = one.outcome, other.outcome
    return bool(a.raised and b.raised) or (not (a.raised or b.raised) and a.output == b.output)


def _ceil(count: float) -> int:
    return math.ceil(round(count, 6))
