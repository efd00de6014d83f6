"""What is made of a provider's word on its batches, and what a person is told of those that are left."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace as Box

import pytest
from pydantic_ai import ModelAPIError, ModelHTTPError
from pydantic_ai.models.batch import Batch

from airflow_provider_agents.journal.entries import seal
from airflow_provider_agents.tables.batches.endings import errors_of, results_of, was_cancelled
from airflow_provider_agents.tables.batches.finding import CannotTell, candidates
from airflow_provider_agents.tables.batches.queue import Queue
from airflow_provider_agents.tables.batches.records import Records, Submission, release_batches
from airflow_provider_agents.testing.task import MemoryStore

AT = datetime(2026, 1, 31, 12, tzinfo=UTC)


def batch(name="b", status="ended", /, **details):
    names = {"model_name": "m", "provider_name": "p", "group": "g"}
    return Batch(id=name, **names, status=status, created_at=AT, request_count=15, provider_details=details or None)


def sent(it=None):
    return Submission(conn_id="llm", group="g", count=15, size=1, witness="w", at=AT, batch=it)


@pytest.mark.parametrize(
    ("details", "statuses", "expected"),
    [
        ({"status": "cancelled"}, [], True),
        ({"state": "JOB_STATE_CANCELLED"}, [], True),
        ({}, ["succeeded", "canceled"], True),
        ({}, ["expired"], False),
    ],
)
def test_each_provider_says_in_its_own_way_that_a_batch_was_cancelled(details, statuses, expected):
    assert was_cancelled(batch(**details), [Box(status=it) for it in statuses]) == expected


def test_the_first_three_errors_of_a_batch_are_told():
    assert errors_of(batch(errors=[{"code": n, "message": "No"} for n in range(4)])) == "0: No; 1: No; 2: No"


class BatchJobError(ModelHTTPError):
    """Gemini's."""


class Provider:
    model_name, system = "m", "p"

    def __init__(self, error=None, **after):
        self.error, self.after = error, after

    async def batch_results(self, it):
        raise self.error

    async def batch_status(self, it):
        if self.error:
            raise self.error
        return it

    async def batch_cancel(self, it):
        return replace(it, **self.after)


@pytest.mark.parametrize("error", [ModelHTTPError(404, "m"), ModelHTTPError(410, "m"), BatchJobError(500, "m")])
def test_results_that_are_gone_are_none_and_an_outage_is_raised(error):
    assert asyncio.run(results_of(Provider(error), batch())) == ([], str(error))
    with pytest.raises(ModelHTTPError, match="500"):
        asyncio.run(results_of(Provider(ModelHTTPError(500, "m")), batch()))


def listing(system, *batches, error=None):
    """:param batches: The minutes from the lost one's time to each one's, and its number of requests."""

    async def listed(**_):
        for number, (minutes, count) in enumerate(batches):
            at = AT + timedelta(minutes=minutes)
            counts = Box(total=count, processing=count - 14, succeeded=2, errored=3, canceled=4, expired=5)
            times = {"created_at": at.timestamp() if system == "openai" else at, "create_time": at}
            name = "pydantic-ai-batch" if count == 15 else "another tool's"
            yield Box(id=str(number), name=str(number), request_counts=counts, display_name=name, **times)
        if error:
            raise error

    async def page(**_):
        return listed()

    batches_api = Box(batches=Box(list=listed))
    client = Box(**vars(batches_api), beta=Box(messages=batches_api), aio=Box(batches=Box(list=page)))
    return Box(model_name="m", system=system, client=client)


@pytest.mark.parametrize(("system", "found"), [("openai", "134"), ("anthropic", "134"), ("google", "146")])
def test_a_lost_batch_may_be_any_of_its_size_from_about_its_time(system, found):
    model = listing(system, (60, 15), (59, 15), (0, 16), (0, 0), (-10, 15), (-11, 15), (1, 15))
    batches = asyncio.run(candidates(model, sent()))
    assert "".join(it.id for it in batches) == found
    assert batches[-2 if system == "google" else -1] == replace(
        batch("4", "in_progress"), provider_name=system, created_at=AT - timedelta(minutes=10)
    )


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        *((it, CannotTell) for it in (400, 403, 404, 405, 501)),
        *((it, ModelAPIError) for it in (None, "no", 408, 429)),
        (401, ModelHTTPError),
        (500, ModelHTTPError),
    ],
)
def test_a_list_that_is_refused_for_good_is_told_from_one_that_may_come(status, kind):
    error = OSError("It said no.")
    error.code = status
    with pytest.raises(kind, match="It said no") as raised:
        asyncio.run(candidates(listing("openai", error=error), sent()))
    assert (
        type(raised.value),
        getattr(raised.value, "model_name", "m"),
        getattr(raised.value, "status_code", status),
    ) == (kind, "m", status)
    with pytest.raises(CannotTell, match="mistral has no list of batches"):
        asyncio.run(candidates(listing("mistral"), sent()))


RUNNING, DOWN = batch("b", "in_progress"), ModelHTTPError(500, "m")


@pytest.mark.parametrize(
    ("it", "provider", "keep_results", "said"),
    [
        (batch(), Provider(), False, None),
        (None, Provider(), True, "A batch of 15 requests from 2026-01-31 12:00 UTC may have been made."),
        (RUNNING, Provider(status="ended"), False, "Cancelled the batch b.$"),
        (RUNNING, Provider(status="cancelling"), True, "Cancelled the batch b.$"),
        (RUNNING, Provider(status="cancelling"), False, "Cancelled the batch b. It is still writing its results"),
        (RUNNING, Provider(ModelHTTPError(404, "m")), True, "The provider does not know the batch b under this key."),
        (RUNNING, Provider(DOWN), True, f"Could not cancel, or delete the files of, the batch b ({DOWN})."),
        (batch(input_file_id="f"), Box(system="openai"), True, "Could not delete the files of the batch b ('NoneType'"),
    ],
)
def test_releasing_a_tasks_batches_says_what_became_of_each(monkeypatch, it, provider, keep_results, said):
    monkeypatch.setattr(Submission, "model", lambda _: provider)
    (state := MemoryStore()).set("agents/batches", seal(Records(journal="j", open=[sent(it)])))
    reports = asyncio.run(release_batches(state, keep_results=keep_results))
    assert [f"{report}$".startswith(said) for report in reports] == [True] * bool(said)


def test_a_released_batch_is_forgotten_and_no_other():
    records = Records(
        journal="j", open=[sent(batch("a")), sent(batch("b"))], closed=[sent(batch("c")), sent(batch("d"))]
    )
    for submission in records.open[0], records.closed[0]:
        asyncio.run(records.release(submission, Provider()))
    assert [it.name for it in records.leftovers(keep_results=True)] == ["b", "d"]


def test_the_room_in_a_queue_follows_its_refusals_and_successes():
    queue, rooms = Queue(), []
    for tokens, said in (
        (900_000, ""),
        (150_000, ""),
        (None, ""),
        (900_000, "Limit: 80,000 enqueued tokens"),
        (15_000, ""),
        (None, ""),
    ):
        queue.note_refusal(tokens, 2, said) if tokens else queue.note_success()
        rooms.append(queue.room)
    assert (rooms, queue.too_large) == ([450_000, 100_000, 150_000, 72_000, 10_000, 15_000], None)
    for tokens, too_large in (80_000, None), (80_001, 80_001):
        queue.note_refusal(tokens, 1, "")
        assert queue.too_large == too_large
