import asyncio
from contextlib import ExitStack
from decimal import Decimal
from types import SimpleNamespace

import pytest
from pydantic_ai import ModelRequest, ModelResponse, RequestUsage, TextPart, UsageLimitExceeded, UsageLimits
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel

from airflow_provider_agents.journal.budget import Budget, read_limits
from airflow_provider_agents.journal.entries import Usage
from airflow_provider_agents.models import pace
from airflow_provider_agents.models.budget import TableBudget
from airflow_provider_agents.models.pace import Pace
from airflow_provider_agents.models.stack import metered
from airflow_provider_agents.tables.shards import Shard
from tests.support.clock import Clock

SPENT = Usage(requests=2, tool_calls=2, input_tokens=20, output_tokens=5, cost=Decimal(1))


def journal(spent=SPENT):
    return SimpleNamespace(spent=spent)


@pytest.mark.parametrize(
    ("name", "needed"),
    [("request", 4), ("cost", Decimal(2)), ("input_tokens", 40), ("output_tokens", 10), ("total_tokens", 50)],
)
def test_a_limit_may_be_reached_and_not_passed(name, needed):
    found = [Budget(journal(), UsageLimits(**{f"{name}_limit": it})).exceeded_by(SPENT) for it in (needed, needed - 1)]
    assert found == [None, f"{name}_limit of {needed - 1}"]


@pytest.mark.parametrize(("kind", "limit"), [("model", "request_limit"), ("tool", "tool_calls_limit")])
def test_steps_in_flight_count_until_they_end(kind, limit):
    budget = Budget(journal(), UsageLimits(**{limit: 4}))
    for _ in range(2):
        with ExitStack() as in_flight:
            for _ in range(2):
                in_flight.enter_context(budget.spending(kind))
            with pytest.raises(UsageLimitExceeded, match=limit):
                in_flight.enter_context(budget.spending(kind))


def test_limits_for_a_table_have_no_request_limit_that_no_one_set():
    assert read_limits(UsageLimits(tool_calls_limit=3), default_requests=None) == UsageLimits(
        request_limit=None, tool_calls_limit=3
    )


def test_the_shards_limits_add_up_to_the_whole():
    shares = [Shard(index, 4).limits(UsageLimits(request_limit=10, cost_limit=Decimal(3))) for index in range(4)]
    assert [(it.request_limit, it.cost_limit) for it in shares] == [(n, Decimal("0.75")) for n in (3, 3, 2, 2)]


@pytest.fixture
def ask(monkeypatch):
    """Return when each of some requests began. Each has 100 tokens, takes a second, and gets 20."""
    clock = Clock(monkeypatch, pace)

    def ask(count, limits=None, *rates, wrap=lambda model: model):
        began, start = [], clock.now

        async def answer(messages, info):
            began.append(round(clock.now - start, 3))
            assert (info.model_settings, info.allow_text_output) == ({"seed": 1}, False)
            await asyncio.sleep(1)
            return ModelResponse([TextPart("ok")], usage=RequestUsage(input_tokens=100, output_tokens=20))

        async def all_at_once():
            model = metered(
                wrap(FunctionModel(answer)), budget := TableBudget(journal(Usage()), limits, 8), Pace(*rates)
            )
            request = (
                [ModelRequest.user_text_prompt("x" * 299)],
                {"seed": 1},
                ModelRequestParameters(allow_text_output=False),
            )
            ends = await asyncio.gather(*(model.request(*request) for _ in range(count)), return_exceptions=True)
            began.extend(str(end).partition(". ")[0] for end in ends if isinstance(end, Exception))
            assert budget.is_spent() == any(isinstance(end, Exception) for end in ends)

        clock.run(all_at_once())
        return began

    return ask


def test_a_limit_on_tokens_sends_one_request_first_and_then_as_many_as_are_sure_to_fit(ask):
    refusal = "The next request would exceed the total_tokens_limit of 600"
    assert ask(6, UsageLimits(total_tokens_limit=600)) == [0, 1, 1, 1, 2, refusal]


def test_a_limit_on_requests_needs_no_reply_to_go_by(ask):
    assert ask(3, UsageLimits(request_limit=2)) == [0, 0, "The next request would exceed the request_limit of 2"]


@pytest.mark.parametrize("wrap", [lambda model: model, FallbackModel])
def test_a_rate_of_tokens_counts_those_of_the_reply_too(ask, wrap):
    assert ask(3, None, None, 600, wrap=wrap) == [0, 12, 24]
