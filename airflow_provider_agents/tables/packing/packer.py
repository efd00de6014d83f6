"""Gathering rows into packs, and asking again for those that a pack leaves unanswered."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_provider_agents.errors import Queued
from airflow_provider_agents.models.causes import is_about_the_input
from airflow_provider_agents.runtime.step_logger import StepLogger
from airflow_provider_agents.tables.batching import all_of
from airflow_provider_agents.tables.journal import TableJournal
from airflow_provider_agents.tables.ledger import Ledger
from airflow_provider_agents.tables.outcome import Outcome, State
from airflow_provider_agents.tables.packing.request import Member, PackAsker
from airflow_provider_agents.tables.packing.sizes import PackSizes
from airflow_provider_agents.tables.packing.steps import Standing, is_packed, price_of
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.tables.row_log import RowLog
from airflow_provider_agents.tables.row_runner import RowRunner

_FULL = 1 + 1e-9


@dataclass
class _Filling:
    members: list[Member] = field(default_factory=list)
    share_taken: float = 0


class Packer:
    """What takes the rows that have no outcome yet, and delivers each one's in time.

    A row that a reply misses, or whose answer is invalid, joins one more pack, and is then asked alone. The rows of a
    request that fails as a whole go in packs of half its size.
    """

    def __init__(
        self,
        most_rows: int,
        agent: RowRunner,
        journal: TableJournal,
        ledger: Ledger,
        logger: StepLogger,
        deliver: Callable[[Outcome], Awaitable[None]],
    ) -> None:
        self._agent = agent
        self._journal = journal
        self._ledger = ledger
        self._logger = logger
        self._deliver = deliver
        self._asker = PackAsker(agent, journal, logger.redact)
        self.sizes = PackSizes(most_rows, agent.model, self._asker.empty, logger)
        self._filling: defaultdict[Standing, _Filling] = defaultdict(_Filling)
        self._full: list[list[Member]] = []
        self._has_warned = False
        if agent.cache:
            agent.cache.also_reuse(self._asker.empty)

    async def add(self, row: Row, log: RowLog) -> None:
        """Take a row, and send the packs that are full."""
        member = Member(row, log, Standing.of(log))
        if not isinstance(row.prompt, str) or await self._has_a_reply(member):
            await self._run(member)
        else:
            self._enqueue(member)
        await self._send(partial_ones=False)

    async def flush(self) -> None:
        """Send the rest, until every row has its outcome or the try has failed."""
        await self._send(partial_ones=True)

    async def _has_a_reply(self, member: Member) -> bool:
        """Whether the row's first reply is in its log or in the cache."""
        agent = self._agent
        if recorded := member.log.find("model:1", member.row.path):
            if agent.spec.on_divergence == "fail" or agent.is_current(recorded, member.row):
                return True
            if not self._has_warned:
                self._has_warned = True
                self._logger.warning(
                    "The agent or the prompt has changed, so the rows that were begun are asked again."
                )
        if not (agent.cache and member.standing == Standing() and (cached := await agent.cache.reply_to(member.row))):
            return False
        key, reply = cached
        if key != agent.cache.key_of(member.row):
            step = self._asker.reply_step(member, reply, request=key, reused=price_of(reply))
            for entry in (*member.rewind(), step):
                await member.log.append(entry)
        return True

    def _enqueue(self, member: Member) -> None:
        standing = replace(member.standing, was_missed=False)
        if standing.pack:
            share = 1 / standing.pack_size
        else:
            share = max(1 / standing.most_rows if standing.most_rows else 0, self.sizes.share_taken(member.row.prompt))
        if self._filling[standing].members and self._filling[standing].share_taken + share > _FULL:
            self._close(standing)
        filling = self._filling[standing]
        filling.members.append(member)
        filling.share_taken += share
        if filling.share_taken * _FULL >= 1:
            self._close(standing)

    def _close(self, standing: Standing) -> None:
        self._full.append(self._filling.pop(standing).members)

    async def _send(self, *, partial_ones: bool) -> None:
        while not self._ledger.failure:
            for standing in list(self._filling) if partial_ones else ():
                self._close(standing)
            packs, self._full = self._full, []
            if not packs:
                return
            await all_of(map(self._ask, packs))

    async def _ask(self, members: list[Member]) -> None:
        is_new = all(member.standing.most_rows is None for member in members)
        answers: list[Any] = []
        try:
            answers = await self._asker.ask(members) if len(members) > 1 else []
        except Queued:
            await all_of(self._deliver(Outcome(member.row, State.QUEUED)) for member in members)
            return
        except Exception as error:
            await self._deliver(Outcome(members[0].row, raised=error))
            return
        self.sizes.note_answers(answers)
        if is_new:
            self.sizes.note_ending(
                len(members), failure=None if answers or len(members) == 1 else self._asker.last_failure
            )
        to_run = []
        for member in sorted(members, key=lambda member: member.row.position):
            if len(members) == 1 or is_packed(member.log.steps.entries[-1]):
                to_run.append(member)
            else:
                self._enqueue(member)
        await all_of(map(self._run, to_run))

    async def _run(self, member: Member) -> None:
        """Run a row as any other. An answer from a pack must pass as it is, since the model never saw it alone."""
        log = member.log
        first = log.find("model:1", member.row.path)
        has_packed_answer = bool(first and is_packed(first) and self._agent.is_current(first, member.row))
        outcome = await self._agent.run(member.row, log, may_ask=not has_packed_answer)
        if outcome.state is State.QUEUED and member.standing.most_rows != 1:
            outcome.has_steps = False  # The step that it then gets says that it waits alone.
        if not (has_packed_answer and outcome.raised and is_about_the_input(outcome.raised)):
            return await self._deliver(outcome)
        if self._agent.cache:
            await self._agent.cache.replies.withdraw(outcome.requests)
        steps = [*member.rewind(), member.set_back(member.standing.after_a_miss(), "Its answer was not valid.")]
        await self._journal.add_together(steps)
        for step in steps:
            log.steps.add(step)
        return self._enqueue(member)
