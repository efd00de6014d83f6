from decimal import Decimal

import pytest
from genai_prices import Usage as Tokens
from genai_prices import calc_price
from pydantic_ai import BinaryContent, ModelRequest, ModelResponse, RequestUsage, TextPart, ToolCallPart, ToolDefinition
from pydantic_ai.messages import InstructionPart
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.test import TestModel

from airflow_provider_agents.journal.entries import Usage
from airflow_provider_agents.models.estimates import Estimator, RequestSize, estimate_missing_usage, tokens_in
from airflow_provider_agents.models.prices import Prices, batch_share, cost_at, prices_of

MILLION = 10**6


def priced(**prices):
    model = TestModel()
    model.stated_prices = Prices(**{"input": 2, "output": 10, **prices})
    return model


def usage(tokens_in, tokens_out, factor=1):
    cost = Decimal(2 * tokens_in + 10 * tokens_out) / MILLION * Decimal(factor)
    return Usage(requests=1, input_tokens=tokens_in, output_tokens=tokens_out, cost=cost)


def reply(tokens_in, tokens_out, factor=1):
    cost = usage(tokens_in, tokens_out, factor).cost
    return ModelResponse([], usage=RequestUsage(input_tokens=tokens_in, output_tokens=tokens_out, cost=cost))


def test_before_any_reply_the_most_allows_for_a_long_one():
    estimator = Estimator(priced())
    assert (estimator.likely(size := RequestSize(300, None)), estimator.at_most(size)) == (
        usage(300, 0),
        usage(300, 4096),
    )
    assert estimator.likely(size := RequestSize(300, 50)) == estimator.at_most(size) == usage(300, 50)
    assert Estimator(priced(), in_a_batch=True).likely(size) == usage(300, 50, "0.5")
    assert Estimator(TestModel()).likely(size).cost == 0


def test_replies_show_how_dense_the_text_is_and_how_long_an_answer():
    estimator = Estimator(priced())
    assert estimator.learn(RequestSize(400, None), reply(300, 20)) == usage(300, 20)
    estimator.learn(RequestSize(400, None), reply(100, 5))
    assert (estimator.likely(size := RequestSize(800, None)), estimator.at_most(size)) == (
        usage(600, 20),
        usage(800, 40),
    )


def test_tokens_and_cost_that_the_count_did_not_foresee_are_added_from_then_on():
    estimator = Estimator(priced())
    estimator.learn(RequestSize(0, None), reply(70, 20, "1.25"))
    estimator.learn(RequestSize(100, None), reply(110, 20))
    assert estimator.likely(RequestSize(200, None)) == usage(270, 20, "1.25")


def test_a_requests_size_has_its_messages_instructions_and_tools():
    tools = [ToolDefinition(name=name, description="d" * 29, parameters_json_schema={}) for name in "ab"]
    parameters = ModelRequestParameters(
        function_tools=tools[:1], output_tools=tools[1:], instruction_parts=[InstructionPart("i" * 299)]
    )
    messages = [ModelRequest.user_text_prompt("é" * 1499), ModelResponse([ToolCallPart("a", "x" * 29_999)])]
    size = RequestSize.of(messages, {"max_tokens": 7}, parameters)
    assert (size.tokens, size.max_tokens, size.in_a_queue) == (11_122, 7, 11_132)


@pytest.mark.parametrize(("kind", "tokens"), [("text/csv", 1033), ("image/png", 30)])
def test_a_file_counts_by_its_bytes_and_its_kind(kind, tokens):
    assert repr(tokens_in(BinaryContent(b"x" * 3099, media_type=kind))) == repr(tokens)


@pytest.mark.parametrize(
    ("given", "parts", "counted"),
    [
        ({}, [TextPart("x" * 29)], (100, 10)),
        ({"input_tokens": 7, "cost": Decimal(0)}, [ToolCallPart("a", "x" * 59)], (7, 20)),
        ({"output_tokens": 3, "cache_read_tokens": 90, "cache_write_tokens": 40}, [TextPart("x")], (130, 3)),
        ({"cost": Decimal("0.5")}, [], (100, 0)),
    ],
)
def test_only_the_counts_that_a_server_left_out_are_estimated(given, parts, counted):
    response = ModelResponse(parts, usage=RequestUsage(**given))
    assert estimate_missing_usage(response, [ModelRequest.user_text_prompt("x" * 299)], ModelRequestParameters())
    found = Usage.of(response.usage, requests=1)
    assert (found.input_tokens, found.output_tokens, found.estimated_requests) == (*counted, 1)
    assert (found.cost, response.usage.unmeasured_requests) == (given.get("cost") or None, 0)


def test_an_empty_reply_has_no_output_to_estimate():
    assert not estimate_missing_usage(reply(7, 0), [], ModelRequestParameters())


class Listed(TestModel):
    model_name, system = "gpt-4o-mini", "openai"


def test_a_known_model_has_the_price_lists_prices_and_half_of_them_in_a_batch():
    listed = calc_price(Tokens(input_tokens=1000, output_tokens=1000), "gpt-4o-mini", provider_id="openai")
    assert prices_of(Listed()) == (listed.input_price / 1000, listed.output_price / 1000)
    assert cost_at(Listed(), RequestUsage(input_tokens=1000)) == listed.input_price
    assert batch_share(Listed()) == Decimal("0.5")


@pytest.mark.parametrize(
    ("model", "share"), [(priced(batch_factor="0.7"), "0.7"), (priced(input=0, output=0), 1), (TestModel(), 1)]
)
def test_a_batch_saves_what_the_connection_states_and_nothing_that_is_unknown(model, share):
    assert batch_share(model) == Decimal(share)
