"""With `reuse`, what the cache has for a row's first request. It is found with no run of the agent."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pydantic_ai import ModelResponse

from airflow_provider_agents.errors import UnusableFile
from airflow_provider_agents.journal.entries import Head
from airflow_provider_agents.journal.requests import Request
from airflow_provider_agents.migrations.reuse_1 import OldResults
from airflow_provider_agents.models.cached import ReplyCache
from airflow_provider_agents.models.request_keys import RequestKeys
from airflow_provider_agents.runtime.spec import RunSpec
from airflow_provider_agents.storage.cache import DECISIONS
from airflow_provider_agents.tables.decisions import DECIDED
from airflow_provider_agents.tables.direct import DirectRunner, FirstRequest, UnusualReply
from airflow_provider_agents.tables.outcome import Outcome
from airflow_provider_agents.tables.packing.steps import price_of
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.values.quotes import Quotable, quoting


class RowCache:
    """One agent's cached replies, by row.

    :param direct: What reads a reply, if the agent is plain.
    :param attach: Returns a prompt with the content of its files.
    """

    def __init__(
        self,
        replies: ReplyCache,
        spec: RunSpec,
        keys: RequestKeys,
        first: FirstRequest,
        direct: DirectRunner | None,
        attach: Callable[[Any], Awaitable[Any]],
    ) -> None:
        self.replies = replies
        self.old_results: OldResults | None = None
        self._spec = spec
        self._keys = keys
        self._first = first
        self._direct = direct
        self._attach = attach
        self._key_by_prompt = keys.by_prompt(first.with_prompt)
        self._packed_folder: str | None = None

    async def find_old_results(self, head: Head) -> None:
        """Also take the results that an earlier release kept for this agent."""
        first = self._first
        self.old_results = await OldResults.open(self._spec, first.terms, first.parameters, self.replies.store, head)

    def also_reuse(self, packed: Request) -> None:
        """Take answers from earlier requests like this one, where a row has none of its own."""
        self._packed_folder = self._keys.of(packed).partition("/")[0]

    def key_of(self, row: Row) -> str:
        """Return the key of the first request of a row whose prompt is text."""
        return self._key_by_prompt(row.prompt)

    def key_among(self, packed: str, row: Row) -> str:
        """Return the key of a row's answer to a packed request. It is in the folder of the model that gave it."""
        return f"{packed.partition('/')[0]}/{self.key_of(row).partition('/')[2]}"

    async def reply_to(self, row: Row) -> tuple[str, ModelResponse] | None:
        """Return the key and the reply that the cache has for a row whose prompt is text."""
        reply = await self.replies.find(key := self.key_of(row))
        if reply is None and self._packed_folder:
            reply = await self.replies.find(key := self.key_among(self._packed_folder, row))
        return (key, reply) if reply else None

    async def has(self, row: Row) -> bool:
        """Whether there is a first reply for a row, or for each of its parts."""
        if row.parts:
            return all([await self.has(row.asking(part.prompt)) for part in row.parts])
        with suppress(UnusableFile):
            if isinstance(row.prompt, str):
                return bool(await self._carried_over(row, self.key_of(row)) or await self.reply_to(row))
            key = self._keys.of(self._first.with_prompt(await self._attach(row.prompt)))
            return bool(await self._carried_over(row, key) or await self.replies.find(key))
        return False

    async def outcome_of(self, row: Row) -> Outcome | None:
        """Return the output of a plain agent's reply, unless a person may have a say in it."""
        direct = self._direct if isinstance(row.prompt, str) else None
        outcome = await self._carried_over(row, self.key_of(row) if direct and self.old_results else None)
        if direct and not outcome and (row.check or not (self._spec.review_when or await self._was_decided(row))):
            with suppress(UnusualReply), quoting(Quotable(lambda: row.texts)):
                if found := await self.reply_to(row):
                    key, reply = found
                    output = self._spec.encode(direct.read(reply))
                    outcome = Outcome(row, output=output, requests=[key], saved=price_of(reply))
                    outcome.model, outcome.asked_at = reply.model_name or "", reply.timestamp.isoformat()
        return outcome

    async def _was_decided(self, row: Row) -> bool:
        return DECIDED + row.prompt_hash in await self.replies.store.folder(DECISIONS)

    async def _carried_over(self, row: Row, key: str | None) -> Outcome | None:
        read = self._direct.read if self._direct else None
        old = await self.old_results.carry_over(row.prompt_hash, key, read) if self.old_results else None
        if old is None:
            return None
        asked_at = datetime.fromtimestamp(old.at, UTC).isoformat()
        return Outcome(row, output=old.output, saved=old.usage, requests=[old.key], asked_at=asked_at)
