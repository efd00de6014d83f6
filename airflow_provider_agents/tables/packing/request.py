"""One packed request, from its rows to their steps."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import ModelResponse, RequestUsage
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.models.instrumented import instrument_model

from airflow_provider_agents.errors import Queued, describe_error
from airflow_provider_agents.journal.entries import Entry, Usage
from airflow_provider_agents.journal.fingerprint import prompt_digest
from airflow_provider_agents.journal.replies import fill_reply, with_price
from airflow_provider_agents.models.causes import is_about_the_input
from airflow_provider_agents.models.replies import require_whole
from airflow_provider_agents.tables.journal import TableJournal
from airflow_provider_agents.tables.packing.form import PackForm, row_ids
from airflow_provider_agents.tables.packing.steps import QUEUED, SET_BACK, SHARE, PackLog, Standing, shares_of
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.tables.row_log import RowLog
from airflow_provider_agents.tables.row_runner import RowRunner
from airflow_provider_agents.values.data import clip


@dataclass
class Member:
    """A row on its way to a packed request."""

    row: Row
    log: RowLog
    standing: Standing

    def step(self, kind: Any, step: str, label: str, **fields: Any) -> Entry:
        return Entry(
            kind=kind, step=step, label=label, scope=self.row.path, row=self.log.mask(self.row.label), **fields
        )

    def set_back(self, standing: Standing, why: str, share: Usage | None = None) -> Entry:
        self.standing = standing
        data = standing.as_data() | ({SHARE: share.model_dump(mode="json")} if share else {})
        return self.step("operation", SET_BACK, "a request with other rows", data=data, ok=False, shown={"Error": why})

    def rewind(self) -> list[Entry]:
        """Return the step that sets aside what the row has from an earlier asking, if it has anything."""
        stale = [(step.scope, step.step) for step in self.log.active() if step.kind in ("model", "result")]
        return [self.step("rewind", "rewind", "the rewind before asking again", data=stale)] if stale else []


class PackAsker:
    """What sends a pack. Each of its rows then has its first reply, or a step that says how to ask it next."""

    def __init__(self, agent: RowRunner, journal: TableJournal, redact: Callable[[str], str]) -> None:
        assert agent.first
        self._agent = agent
        self._cache = agent.cache
        self._first = agent.first
        self._journal = journal
        self._redact = redact
        self._form = PackForm(self._first.parameters)
        self.empty = self._form.request(self._first, {})
        self.last_failure = "Their replies have no usable answer."
        self._model = agent.model
        for tracing in agent.spec.instrumentation:
            self._model = instrument_model(self._model, tracing.settings)

    async def ask(self, members: list[Member]) -> list[Any]:
        """Return the answers that came. Raise `Queued`, or an error that smaller packs would meet as well."""
        members.sort(key=lambda member: member.row.path)  # A pack that waits for a batch is put together again.
        standing = members[0].standing
        pack = Row({"pack": standing.pack if standing.pack_size == len(members) else uuid.uuid4().hex[:12]})
        prompts = [member.row.prompt for member in members]
        ids = row_ids(prompts)
        sent = self._form.request(self._first, dict(zip(ids, prompts, strict=True)))
        messages = list(sent.messages)
        log = PackLog(self._journal, pack)
        answers: dict[str, Any] = {}

        async def request(entry: Entry) -> dict[str, Any]:
            reply = with_price(await self._model.request(messages, self._first.settings, sent.parameters))
            fill_reply(entry, JSON_CODEC.dump(ModelResponse, reply), messages, reply)
            if self._cache and entry.request:
                self._cache.replies.stop_sharing([entry.request])
            why = "The reply has no answer to any row."
            try:
                require_whole(reply)
                answers.update(self._form.answers_in(reply, ids))
            except Exception as error:
                why = self._why_halved(error)
            shares = shares_of(entry.usage or Usage(), len(members))
            for row_id, member, share in zip(map(str, ids), members, shares, strict=True):
                if row_id in answers:
                    steps = self._reply_steps(member, _as_own(reply, answers[row_id], share), entry, pack)
                elif answers:
                    steps = [member.set_back(member.standing.after_a_miss(), "It got no single answer.", share)]
                else:
                    steps = [member.set_back(_halved(members), why, share)]
                log.steps_of_rows += steps
            return {}

        try:
            fingerprint = self._first.fingerprint | {"prompt": prompt_digest(messages)}
            await self._agent.ask(pack, log, fingerprint, request)
        except Queued:
            await self._queue(members, pack)
            raise
        except Exception as error:
            why = self._why_halved(error)
            log.steps_of_rows = [member.set_back(_halved(members), why) for member in members]
            await self._journal.add_together(log.steps_of_rows)
        logs = {member.row.path: member.log for member in members}
        for step in log.steps_of_rows:
            logs[step.scope].steps.add(step)
        return [getattr(part, "args", None) or getattr(part, "content", "") for part in answers.values()]

    def reply_step(self, member: Member, reply: ModelResponse, **fields: Any) -> Entry:
        """Return the step that the row would have, had it been asked alone and got this reply."""
        own = self._first.with_prompt(member.row.prompt)
        fingerprint = self._agent.fingerprint_of(own)
        step = member.step("model", "model:1", "model reply 1", turn=1, fingerprint=fingerprint, **fields)
        fill_reply(step, JSON_CODEC.dump(ModelResponse, reply), own.messages, reply)
        step.usage = None  # The pack's own step has it.
        self._journal.context.describer.describe(step, own, self._journal.mask)
        return step

    def _reply_steps(self, member: Member, reply: ModelResponse, of_the_pack: Entry, pack: Row) -> list[Entry]:
        key = self._cache.key_among(of_the_pack.request, member.row) if self._cache and of_the_pack.request else None
        step = self.reply_step(member, reply, request=key)
        step.shown["Asked with other rows in"] = pack.label
        return [*member.rewind(), step]

    async def _queue(self, members: list[Member], pack: Row) -> None:
        if members[0].standing.pack != pack.key["pack"]:
            waiting = [replace(it.standing, pack=pack.key["pack"], pack_size=len(members)) for it in members]
            await self._journal.add_together(
                [
                    member.step("operation", QUEUED, "the wait for a batch", data=standing.as_data())
                    for member, standing in zip(members, waiting, strict=True)
                ]
            )

    def _why_halved(self, error: Exception) -> str:
        if not is_about_the_input(error):
            raise error
        self.last_failure = clip(self._redact(describe_error(error)), 200)
        return self.last_failure


def _halved(members: list[Member]) -> Standing:
    return Standing(most_rows=(len(members) + 1) // 2)


def _as_own(reply: ModelResponse, answer: Any, share: Usage) -> ModelResponse:
    """It has nothing by which a provider would take it for a reply of its own, such as an id."""
    return ModelResponse(
        [answer],
        usage=RequestUsage(),
        model_name=reply.model_name,
        metadata={SHARE: share.model_dump(mode="json", exclude_defaults=True)},
    )
