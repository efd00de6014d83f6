from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from airflow_provider_agents.journal import billing
from airflow_provider_agents.journal.entries import Charge, Head, Usage
from tests.support.journals import step

DAY = date(2026, 1, 31)
AT = datetime(2026, 1, 31, 23, 59, tzinfo=UTC)


def used(requests, cost=None, **more):
    return Usage(requests=requests, cost=cost and Decimal(cost), **more)


@pytest.mark.parametrize(
    ("head", "requests", "counted"),
    [
        ({"closed": True, "spent": used(1)}, 101, 9),
        ({"closed": False, "spent": used(1)}, 130, 4),
        ({"closed": True}, 130, 4),
    ],
)
def test_a_head_from_before_there_were_bills_gets_one_of_what_it_knows(head, requests, counted):
    old = Head(first=4, end=9, earlier_usage=used(100), carried={"root": used(10), "kid": used(20)}, **head)
    bill = billing.bill_of(old, DAY)
    assert (bill.charges, bill.counted) == (
        [Charge(day=DAY, model="", usage=used(requests), unpriced=requests)],
        counted,
    )


def test_each_entry_is_charged_once_to_the_model_that_answered():
    head = Head()
    reply = step(kind="model", index=0, at=AT, usage=used(1, "0.2"), data={"model_name": "m"}, discount=Decimal("0.1"))
    charge = Charge(day=DAY, model="m", usage=used(1, "0.2"), saved={"batches": used(0, "0.1")})
    assert [billing.count(head, reply) for _ in range(2)] == [[charge], []]
    tool = step(kind="tool", index=1, at=AT, usage=used(0, tool_calls=1, output_tokens=3), data={"model_name": "x"})
    assert billing.count(head, tool) == [nested := Charge(day=DAY, model="", usage=used(0, output_tokens=3))]
    assert billing.count(head, step(kind="tool", index=2, at=AT, usage=used(0, tool_calls=1))) == []
    assert (head.bill.charges, head.bill.counted) == ([charge, nested], 3)


def test_the_steps_of_rows_are_charged_each_by_itself():
    steps = [
        {"kind": "model", "usage": {"requests": 1}, "data": {"response": {"model_name": "m"}}, "discount": "0.5"},
        {"kind": "operation", "usage": {"input_tokens": 7}, "data": {"model_name": "e"}},
        {"kind": "result"},
    ]
    assert billing.count(Head(), step(kind="rows", index=0, at=AT, data={"steps": steps, "progress": {}})) == [
        Charge(day=DAY, model="m", usage=used(1), unpriced=1, saved={"batches": used(0, "0.5")}),
        Charge(day=DAY, model="e", usage=used(0, input_tokens=7)),
    ]


def test_what_reuse_saved_counts_once_though_each_try_counts_from_nothing():
    head, added = Head(), []
    for index, rows in enumerate([2, 2, 1, 5]):
        saved = {"requests": rows, "cost": str(Decimal("0.1") * rows)}
        data = {"steps": [], "progress": {"saved": saved}} | ({"model": "m"} if index else {})
        added += billing.count(head, step(kind="rows", index=index, at=AT, data=data))
    assert added == [
        Charge(day=DAY, model="", saved={"reuse": used(2, "0.2")}),
        Charge(day=DAY, model="m", saved={"reuse": used(3, "0.3")}),
    ]


def test_usage_in_words_and_as_data_says_what_is_an_estimate():
    usage = used(1, "0.5", tool_calls=2, input_tokens=1200, output_tokens=3000)
    assert str(usage) == "1 request, 2 tool calls, 1,200 tokens in, 3,000 out, cost $0.5000"
    both = usage + used(1, "0.5", estimated_requests=1)
    assert str(both).endswith("cost $1.00 (an estimate for 1 of the requests)")
    assert both.as_json() == usage.as_json() | {"requests": 2, "cost": 1.0, "estimated_requests": 1}
    assert "estimated_requests" not in vars(both.as_run_usage())
