"""A packed request's schema and size, and the answers in its reply."""

import json
from decimal import Decimal
from functools import partial

import jsonschema
import pytest
from pydantic import BaseModel, create_model
from pydantic_ai import (
    Agent,
    ModelRequest,
    ModelResponse,
    NativeOutput,
    PromptedOutput,
    TextPart,
    ToolCallPart,
    ToolOutput,
    UnexpectedModelBehavior,
)
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

from airflow_provider_agents.journal.entries import Usage
from airflow_provider_agents.journal.requests import Request
from airflow_provider_agents.tables.direct import FirstRequest
from airflow_provider_agents.tables.packing.form import PackForm, row_ids
from airflow_provider_agents.tables.packing.sizes import PackSizes
from airflow_provider_agents.tables.packing.steps import shares_of
from tests.support.agents import Log


class Price(BaseModel):
    """What it costs."""

    cents: int


def form_of(output_type):
    """Return the form for what plain pydantic-ai sends for an output type."""

    def stop(messages, info):
        raise LookupError(info.model_request_parameters)

    with pytest.raises(LookupError) as sent:
        Agent(FunctionModel(stop), output_type=output_type).run_sync("Go.")
    return PackForm(sent.value.args[0])


def packed(form):
    first = FirstRequest({}, {}, [ModelRequest.user_text_prompt("")], {"seed": 1}, form.own, False)
    return form.request(first, {7: "a"})


@pytest.mark.parametrize(
    ("output_type", "mode", "tools", "has_object", "allows_text", "strict"),
    [
        (str, "auto", 1, True, True, None),
        (ToolOutput(Price, strict=True), "tool", 1, False, False, True),
        (NativeOutput(Price, strict=True), "native", 0, True, True, True),
        (PromptedOutput(Price), "prompted", 0, True, True, None),
    ],
)
def test_a_pack_is_answered_in_the_way_that_a_row_would_be(output_type, mode, tools, has_object, allows_text, strict):
    request = packed(form := form_of(output_type))
    sent = request.parameters
    assert (sent.output_mode, sent.allow_text_output, request.settings) == (mode, allows_text, {"seed": 1})
    assert [(it.kind, it.strict, it.parameters_json_schema, bool(it.description)) for it in sent.output_tools] == [
        ("output", strict, form.schema, True)
    ] * tools
    assert [(it.name, it.strict, it.json_schema) for it in filter(None, [sent.output_object])] == [
        ("Answers", strict, form.schema)
    ] * has_object


def with_a_line(name, kind):
    return create_model(name, line=(create_model("Line", value=(kind, ...)), ...))


EITHER = [with_a_line("Bill", int), with_a_line("Note", str), str]


@pytest.mark.parametrize(
    ("item", "is_valid"),
    [
        ({"id": 1, "final_result_Bill": {"line": {"value": 1}}}, True),
        ({"id": 1, "final_result_Note": {"line": {"value": "a"}}}, True),
        ({"id": 1, "text": "a"}, True),
        ({"id": 1, "final_result_Bill": {"line": {"value": "a"}}}, False),
        ({"id": 1, "final_result_Note": {"line": {"value": 1}}}, False),
        ({"id": 1, "text": "a", "more": 1}, False),
        ({"id": "1", "text": "a"}, False),
        ({"text": "a"}, False),
    ],
)
def test_the_schema_keeps_apart_two_types_of_one_name(item, is_valid):
    assert jsonschema.Draft202012Validator(form_of(EITHER).schema).is_valid({"answers": [item]}) == is_valid


@pytest.mark.parametrize(
    ("output_type", "said"),
    [
        (int, {"type": "integer"}),
        (ToolOutput(int, description="Days."), {"type": "integer", "description": "Days."}),
        (ToolOutput(Price, description="In euros"), {"description": "In euros. What it costs."}),
        (NativeOutput(Price), {"description": "What it costs."}),
    ],
)
def test_an_answer_has_the_outputs_description(output_type, said):
    answer = form_of(output_type).schema["properties"]["answers"]["items"]["properties"]["answer"]
    assert (said.items() <= answer.items(), "description" in answer) == (True, "description" in said)


def said(form, *items, as_text=False):
    data = {"answers": list(items)}
    reply = ModelResponse(
        [ToolCallPart("other", "{}"), ToolCallPart("final_result", json.dumps(data) if as_text else data)]
    )
    return {row: getattr(it, "args", None) or it.content for row, it in form.answers_in(reply, [1, 2]).items()}


@pytest.mark.parametrize(
    ("output_type", "answer", "alone", "unfit"),
    [
        (str, "é", "é", 7),
        (str, "é", "é", "\ud800"),
        (int, 7, {"response": 7}, None),
        (Price, {"cents": 7}, {"cents": 7}, 7),
        (NativeOutput(Price), {"cents": 7}, '{"cents":7}', None),
    ],
    ids=range(5),
)
def test_an_answer_becomes_the_reply_that_its_row_would_have_had(output_type, answer, alone, unfit):
    form = form_of(output_type)
    other = {"id": 2} if unfit is None else {"id": 2, "answer": unfit}
    assert said(form, {"id": 1, "answer": answer}, other, {"id": 3, "answer": answer}, {}, 4) == {"1": alone}
    part = TextPart(alone) if isinstance(alone, str) else ToolCallPart("final_result", alone)
    assert form.items_for(1, [ToolCallPart("other", {}), part]) == [{"id": 1, "answer": answer}]
    assert form.items_for(1, [ToolCallPart("other", {}) if isinstance(alone, str) else TextPart("7")]) == [{"id": 1}]


def test_arguments_stay_text_if_they_came_so_and_a_row_with_two_kinds_of_answer_has_none():
    both = {"id": 2, "text": "a", "final_result_Bill": {}}
    assert said(form_of(EITHER), {"id": 1, "final_result_Note": {"é": 1}}, both, as_text=True) == {"1": '{"é":1}'}


@pytest.mark.parametrize(
    "text", ["No.", '{"answers": 7}', '{"answers": [{"id": 2', "{" + '"a":[' * 9999 + "}"], ids=range(4)
)
def test_a_reply_with_no_list_answers_no_row(text):
    with pytest.raises(UnexpectedModelBehavior, match="nothing for the last row"):
        form_of(str).answers_in(ModelResponse([TextPart(text)]), [1, 2])


@pytest.mark.parametrize(("rows", "digits"), [(99, 3), (100, 5), (1000, 5)])
def test_ids_are_far_fewer_than_the_numbers_of_their_length(rows, digits):
    ids = row_ids(list(map(str, range(rows))))
    assert (len(set(ids)), {len(str(it)) for it in ids}) == (rows, {digits})


def test_the_shares_of_a_pack_add_up():
    whole = Usage(requests=1, input_tokens=11, output_tokens=2, cost=Decimal("0.1"))
    shares = shares_of(whole, 4)
    assert (sum(shares, Usage()), [it.input_tokens for it in shares]) == (whole, [2, 3, 3, 3])


def sizes(most_rows, settings=None, model=None, log=None):
    empty = Request([ModelRequest.user_text_prompt("x" * 2999)], settings, ModelRequestParameters())
    return PackSizes(most_rows, model or TestModel(), empty, log)


@pytest.mark.parametrize(
    ("make", "prompt_bytes", "rows"),
    [
        (partial(sizes, 40), 2, 40),
        (partial(sizes, 40), 3 * 7874 - 1, 10),
        (partial(sizes, 40, model=TestModel(profile={"context_window": 2000})), 3 * 94 - 1, 5),
        (partial(sizes, 40, {"max_tokens": 200}), 2, 10),
        (partial(sizes, 40, model=TestModel(settings={"max_tokens": 400})), 2, 20),
    ],
)
def test_a_pack_fills_four_fifths_of_the_context_and_of_the_reply(make, prompt_bytes, rows):
    assert 1 / make().share_taken("x" * prompt_bytes) == pytest.approx(rows)


def test_it_learns_how_long_answers_are():
    packs = sizes(40, {"max_tokens": 250})
    packs.note_answers(["x" * 101])
    packs.note_answers(["x" * 119, "x" * 119])
    assert 1 / packs.share_taken("") == pytest.approx(5)


def test_packs_are_halved_when_most_fail_and_doubled_after_ever_longer_runs_of_successes():
    packs = sizes(8, log=(log := Log()))

    def after(count, rows, failure=None):
        for _ in range(count):
            packs.note_ending(rows, failure=failure)
        return round(1 / packs.share_taken(""))

    assert [after(35, 8), after(3, 8, "Cut."), after(1, 8, "Cut."), after(9, 8, "Sent before.")] == [8, 8, 4, 4]
    assert [after(2, 3, "Odd."), after(1, 3, "Odd."), after(3, 1, "Odd.")] == [4, 1, 1]
    assert [after(31, 1), after(1, 1), after(63, 2), after(1, 2), after(127, 4), after(1, 4), after(256, 8)] == [
        1,
        2,
        2,
        4,
        4,
        8,
        8,
    ]
    assert log[0] == "Most requests of about 8 rows fail, so the next have 4. Cut."
