"""The batches that a task instance has open, under one key of the task state store."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import BaseModel, Field
from pydantic_ai.models.batch import Batch

from airflow_provider_agents.hooks.llm import AgentsLLMHook
from airflow_provider_agents.journal.entries import Usage, unseal
from airflow_provider_agents.journal.store import PREFIX, StateStore

KEY = "batches"
NAME = "the list of batches"
LONGEST_BATCH = timedelta(hours=72)


class Submission(BaseModel, defer_build=True):
    """A batch, recorded before it is sent."""

    conn_id: str
    model_id: str | None = None
    group: str
    count: int
    size: int
    """In bytes."""
    witness: str
    """The id of one of its requests, by which its results are known for ours."""
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    batch: Batch | None = None
    """None until the provider's reply is recorded."""
    read_by: int | None = None
    """The try that first had its results."""
    stopped_at: int | None = None
    """The task's `max_tries` when it stopped because the provider could not say whether it has this batch."""

    def model(self) -> Any:
        """Return the model that it was sent to, which the Dag may no longer name."""
        return AgentsLLMHook(self.conn_id, self.model_id, []).get_conn()

    async def is_running(self) -> bool:
        """If the provider cannot be asked, it may be."""
        try:
            return bool((await self.model().batch_status(self.batch)).status == "in_progress")
        except Exception:
            return datetime.now(UTC) - self.at < LONGEST_BATCH


class Records(BaseModel, defer_build=True):
    """The open batches of one journal, and what the next round must know of earlier ones."""

    journal: str
    open: list[Submission] = []
    others: list[str] = []
    """The ids of batches that are known not to be a lost one."""
    spent_before: Usage = Usage()
    """What the root agent had used when the open ones were sent."""
    unused_rounds: int = 0
    """How many rounds in a row gave replies that no row asked for."""
    lost_in_a_row: int = 0


async def cancel_open_batches(state: StateStore) -> list[str]:
    """Cancel what can be, and return a sentence for each batch. The records stay, for the replies already paid for."""
    stored = state.get(PREFIX + KEY)
    return await cancel(unseal(Records, stored, NAME)) if stored else []


async def cancel(records: Records) -> list[str]:
    reports = []
    for submission in records.open:
        if submission.batch is None:
            reports.append(
                f"A batch of {submission.count} requests may have been made at {submission.at:%Y-%m-%d %H:%M} UTC. "
                "Its id was lost, so look for it at the provider."
            )
            continue
        try:
            if await submission.is_running():
                await submission.model().batch_cancel(submission.batch)
                reports.append(f"Cancelled the batch {submission.batch.id}.")
        except Exception as error:
            reports.append(f"Could not cancel the batch {submission.batch.id}: {error}")
    return reports
