"""Rounds of batches, with a provider in memory that can refuse, lose and keep them."""

from dataclasses import replace
from datetime import timedelta
from decimal import Decimal

import pytest
from airflow.sdk.exceptions import AirflowFailException, TaskDeferred
from pydantic_ai import ModelAPIError, ModelHTTPError

from airflow_provider_agents.errors import SourceError
from airflow_provider_agents.journal.entries import unseal
from airflow_provider_agents.journal.journal import mark_reset
from airflow_provider_agents.models.prices import Prices
from airflow_provider_agents.tables.batches import collecting
from airflow_provider_agents.tables.batches.records import Records
from airflow_provider_agents.testing import ScriptedModel
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import clear, retry
from tests.support.tables import labelling, notes


class Provider(ScriptedModel):
    """`on_create` may raise before a batch is made, and return an error to raise afterwards."""

    batch_max_bytes = None

    def __init__(self, on_create=lambda requests: None):
        super().__init__(lambda turn: turn.prompt.upper())
        self.on_create, self.made, self.status = on_create, [], "ended"

    async def batch_create(self, requests):
        error = self.on_create(requests)
        self.made.append(batch := await super().batch_create(requests))
        if error:
            raise error
        return batch

    async def batch_status(self, batch):
        return replace(await super().batch_status(batch), status=self.status)

    @property
    def sizes(self):
        return [batch.request_count for batch in self.made]


@pytest.fixture
def start(new_db, storage, monkeypatch):
    """Each row's request counts as 110 tokens."""
    notes(new_db("sqlite"), [letter * 299 for letter in "abcdef"])
    monkeypatch.setattr(collecting, "LISTING_LAG", timedelta(seconds=-1))

    def start(provider, **arguments):
        async def candidates(model, lost):
            return provider.made

        monkeypatch.setattr(collecting, "candidates", candidates)
        return Instance(labelling(batch=True, concurrency=1, **arguments), provider)

    return start


def wait(instance, *, resumed=True):
    with pytest.raises(TaskDeferred):
        instance.attempt(resumed=resumed)
    return unseal(Records, instance.store.get("agents/batches"), "")


def about_batches(log):
    return [line for line in log if not line.startswith(("Ran ", "Freeing")) and " rows written" not in line]


def raising(error):
    def on_create(requests):
        raise error

    return on_create


def test_a_round_is_split_at_the_providers_size_and_each_batch_is_logged(start, log):
    provider = Provider()
    provider.batch_max_bytes, provider.batch_request_size = 200, lambda request: 50
    records = wait(instance := start(provider), resumed=False)
    assert ([(it.count, it.tokens) for it in records.open], records.turn) == ([(4, 440), (2, 220)], 1)
    instance.attempt(resumed=True)
    first, second = (batch.id for batch in provider.made)
    assert about_batches(log) == [
        f"Sent 4 requests as the batch {first}.",
        f"Sent 2 requests as the batch {second}.",
        f"The batch {first} has ended, with 4 replies.",
        f"The batch {second} has ended, with 2 replies.",
    ]


def test_a_queue_that_names_its_limit_is_tried_again_at_once_with_what_fits(start, log):
    full = ModelHTTPError(400, "m", "token_limit_exceeded. Limit: 245 enqueued tokens")
    provider = Provider(lambda requests: len(requests) > 2 and raising(full)(requests))
    records = wait(instance := start(provider), resumed=False)
    assert about_batches(log)[:2] == [
        f"The provider's queue has no room for about 660 tokens, so at most 220 are sent at a time. {full}",
        "Trying again with fewer requests.",
    ]
    assert [records.turn, wait(instance).turn, wait(instance).turn] == [1, 2, 3]
    assert (instance.attempt(resumed=True).output["rows"], provider.sizes) == (6, [2, 2, 2])


def test_a_budget_ends_a_round_and_the_log_says_which_limit(start, log):
    wait(start(provider := Provider(), usage_limits={"input_tokens_limit": 499}), resumed=False)
    assert provider.sizes == [4]
    assert about_batches(log)[0].startswith(
        "This round stops at 4 requests, to keep within the input_tokens_limit of 499."
    )


def test_three_batches_in_a_row_that_never_arrive_fail_the_try(start, log):
    wait(instance := start(provider := Provider(raising(ModelAPIError("m", "Reset.")))), resumed=False)
    assert [wait(instance).lost_in_a_row for _ in range(2)] == [1, 2]
    with pytest.raises(SourceError, match=r"^3 batches in a row did not reach the provider"):
        instance.attempt(resumed=True)
    assert about_batches(log)[:2] == [
        "A batch got no clear reply, so it is looked for before it is sent again: Reset.",
        "A batch of 6 requests did not reach the provider, so they go in the next.",
    ]
    provider.on_create = lambda requests: None
    assert (wait(retry(instance), resumed=False).lost_in_a_row, provider.sizes) == (0, [6])


def test_a_batch_whose_id_was_lost_is_waited_for_and_then_known_by_its_results(start, log):
    provider = Provider(lambda requests: ModelHTTPError(500, "m"))
    wait(instance := start(provider), resumed=False)
    provider.status, (batch,) = "in_progress", provider.made
    wait(instance)
    provider.status = "ended"
    assert (instance.attempt(resumed=True).output["rows"], provider.sizes) == (6, [6])
    assert about_batches(log)[1:3] == [
        f"A batch's id was lost. It may be {batch.id}, and the provider cannot tell until that has ended.",
        f"Found the batch {batch.id} again, whose id was lost.",
    ]


def test_a_new_start_says_that_a_batch_may_be_left(start, log):
    wait(instance := start(provider := Provider(lambda requests: ModelHTTPError(500, "m"))), resumed=False)
    provider.on_create = lambda requests: None
    mark_reset(instance.store)
    records = wait(clear(instance), resumed=False)
    assert (len(records.open), records.closed, "may have been made. Its id was lost" in about_batches(log)[1]) == (
        1,
        [],
        True,
    )


@pytest.mark.parametrize("status", [404, 405])
def test_a_server_with_no_such_api_is_named_and_no_round_is_counted(start, status):
    instance = start(Provider(raising(ModelHTTPError(status, "m"))))
    with pytest.raises(AirflowFailException, match="connection 'agents_llm_default' has no batch API"):
        instance.attempt()
    records = unseal(Records, instance.store.get("agents/batches"), "")
    assert (records.turn, records.open) == (0, [])


def test_replies_that_an_edit_has_made_useless_are_on_the_bill(start, log):
    provider = Provider()
    decode = provider.batch_decode

    def priced(*arguments):
        (reply := decode(*arguments)).usage.cost = Decimal("0.01")
        return reply

    provider.batch_decode, provider.stated_prices = priced, Prices(input=1, output=1, batch_factor="0.25")
    wait(instance := start(provider), resumed=False)
    edited = labelling(batch=True, row_prompt=lambda row: row["body"] if row["id"] < 4 else "new")
    wait(clear(retry(instance, edited)), resumed=False)
    assert "2 replies are not used, since their rows or the agent have changed." in log
    usage = instance.attempt(resumed=True).xcom["usage"]
    assert [usage[name] for name in ("requests", "input_tokens", "output_tokens", "cost")] == [8, 80, 40, 0.08]
    assert '"batches":{"cost":"0.18"}' in instance.store.get("agents/journal")["json"]


def test_a_request_that_no_batch_answers_is_sent_three_times(start):
    provider = Provider()

    async def nothing(batch):
        return []

    provider.batch_results = nothing
    with pytest.raises(
        SourceError, match=r"3 batches gave no reply to a request. The last said: The batch ended without"
    ):
        start(provider).finish()
    assert provider.sizes == [6, 6, 6]
