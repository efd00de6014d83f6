"""From a row's parts to its one outcome: lists are joined, and any other outputs are combined by the model."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from airflow_provider_agents.errors import InputError, summarize_error
from airflow_provider_agents.journal.entries import Entry, Usage
from airflow_provider_agents.models.estimates import BYTES_PER_TOKEN
from airflow_provider_agents.tables.batching import all_of
from airflow_provider_agents.tables.journal import TableJournal
from airflow_provider_agents.tables.outcome import Outcome, State
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.tables.row_log import RowLog
from airflow_provider_agents.tables.row_runner import RowRunner
from airflow_provider_agents.tables.shapes.cutting import rank_of, runs
from airflow_provider_agents.tables.spec import TableSpec
from airflow_provider_agents.values.data import size_of
from airflow_provider_agents.values.output_types import returned_type
from airflow_provider_agents.values.quotes import Quotable
from airflow_provider_agents.values.steady import steady

PARTS = "parts"
"""The step which shows that a row with parts has begun."""


class _Unfinished(Exception):
    """A signal that a part has failed, or waits for a batch."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class RowInParts:
    """One row's run. Each of its requests has a log of its own, named by its prompt, so equal ones are made once.

    :param on_log: Is given each of those logs.
    """

    def __init__(
        self,
        row: Row,
        table: TableSpec,
        agent: RowRunner,
        journal: TableJournal,
        on_log: Callable[[RowLog], None] = lambda log: None,
    ) -> None:
        self._row = row
        self._table = table
        self._agent = agent
        self._journal = journal
        self._on_log = on_log
        self._quotable = Quotable(lambda: row.texts)
        self._asked: dict[str, Outcome] = {}

    async def run(self) -> Outcome:
        row = self._row
        if not self._journal.rows.has_begun(row):
            await RowLog(self._journal, row).append(
                Entry(kind="operation", step=PARTS, label=f"{len(row.parts)} parts")
            )
        try:
            answers = await self._ask(part.prompt for part in row.parts)
            outcome = await (self._combined(answers) if row.combine_prompt else self._joined(answers))
        except _Unfinished as unfinished:
            return replace(unfinished.outcome, row=row, has_steps=True)
        asked = self._asked.values()
        savings = [it.saved for it in asked if it.saved]
        return replace(
            outcome,
            row=row,
            fingerprint=self._agent.terms_of(row),
            requests=[key for it in asked for key in it.requests],
            asked_at=max(filter(None, (it.asked_at for it in asked)), key=datetime.fromisoformat, default=None),
            saved=sum(savings, Usage()) if savings else None,
            is_reused=all(it.is_reused for it in asked),
            is_replayed=all(it.is_replayed for it in asked),
        )

    async def _ask(self, prompts: Iterable[str]) -> list[Outcome]:
        """After an error no more are begun."""
        prompts = list(prompts)
        new = iter(dict.fromkeys(prompt for prompt in prompts if prompt not in self._asked))
        unfinished: list[Outcome] = []

        async def work() -> None:
            while not (unfinished and unfinished[0].raised) and (prompt := next(new, None)) is not None:
                part = self._row.asking(prompt)
                self._on_log(log := RowLog(self._journal, part))
                outcome = self._asked[prompt] = await self._agent.run(part, log, texts=self._quotable)
                outcome.replies = outcome.replies[-1:]
                if outcome.raised or outcome.state is State.QUEUED:
                    unfinished.insert(0 if outcome.raised else len(unfinished), outcome)

        await all_of(work() for _ in range(self._table.concurrency))
        if unfinished:
            raise _Unfinished(unfinished[0])
        return [self._asked[prompt] for prompt in prompts]

    async def _joined(self, answers: list[Outcome]) -> Outcome:
        """Where two neighbours have an item in common, the model is asked what their overlap alone has."""
        items = list(map(self._items, answers))
        overlaps = {
            number: part.overlap
            for number, part in enumerate(self._row.parts)
            if part.overlap and not set(items[number - 1]).isdisjoint(items[number])
        }
        found = dict(zip(overlaps, await self._ask(overlaps.values()), strict=True))
        joined = Outcome(self._row, output=[], value=[], model=answers[0].model)
        for number, answer in enumerate(answers):
            shared = self._items(found[number]) if number in found else []
            repeated = _repeated(items[number - 1], shared, items[number]) if shared else Counter[str]()
            for text, item, value in zip(items[number], answer.output, answer.value, strict=True):
                repeated[text] -= 1
                if repeated[text] < 0:
                    joined.output.append(item)
                    joined.value.append(value)
            joined.replies += answer.replies
            joined.last_replies += answer.last_replies
        _require_within_limits(joined, self._agent.spec.output_type)
        return joined

    def _items(self, answer: Outcome) -> list[str]:
        """Return them in a form in which equal ones are equal."""
        return [json.dumps(item, sort_keys=True) for item in steady(answer.output, self._agent.spec.output_type)]

    async def _combined(self, answers: list[Outcome]) -> Outcome:
        """Each output keeps the rank of its first part, so that a new one changes only its own way up the tree."""
        heading = self._row.combine_prompt + "\n"
        most_tokens = self._table.shaping.max_prompt_tokens or 0
        names = [part.prompt[:200] for part in self._row.parts]
        for level in itertools.count():
            if len(answers) == 1:
                break
            lines = ["\n" + json.dumps(answer.output, ensure_ascii=False) for answer in answers]
            ranks = [rank_of(f"{name}{level}") for name in names]
            together = runs(list(map(size_of, lines)), ranks, most_tokens * BYTES_PER_TOKEN - size_of(heading))
            if len(together) == len(answers):
                error = InputError(
                    f"No two of its parts' outputs fit beside combine_prompt within max_prompt_tokens={most_tokens}. "
                    "Raise that, or ask for shorter outputs."
                )
                raise _Unfinished(Outcome(self._row, raised=error))
            prompts = (heading + "".join(lines[run.start : run.stop]) for run in together if len(run) > 1)
            combined = iter(await self._ask(prompts))
            answers = [next(combined) if len(run) > 1 else answers[run.start] for run in together]
            names = [names[run.start] for run in together]
        return answers[0]


def _require_within_limits(joined: Outcome, output_type: Any) -> None:
    """Check a list's own constraints, such as its length. Its validators have run on each part, and run no more."""
    returned = returned_type(output_type)
    marks = get_args(returned)[1:] if get_origin(returned) is Annotated else ()
    if limits := [mark for mark in marks if type(mark).__module__ in ("annotated_types", "pydantic.fields")]:
        try:
            TypeAdapter(Annotated[list[Any], *limits]).validate_python(joined.value)
        except ValidationError as error:
            raised = InputError(f"Its parts' lists do not fit output_type once joined: {summarize_error(error)}.")
            raise _Unfinished(Outcome(joined.row, raised=raised)) from None


def _repeated(before: list[str], shared: list[str], after: list[str]) -> Counter[str]:
    """Return the items that both parts have from their overlap.

    Out of its context an item may read otherwise, so as many at the parts' edges as the overlap has count too.
    """
    at_the_edges = Counter(before[-len(shared) :]) & Counter(after[: len(shared)])
    return at_the_edges | (Counter(before) & Counter(shared) & Counter(after))
