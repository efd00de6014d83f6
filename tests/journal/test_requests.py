"""Which differences between two requests count, for replay and for reuse, and how a request is put in words."""

from dataclasses import replace

import pytest
from pydantic_ai import (
    BinaryContent,
    ModelRequest,
    ModelResponse,
    RequestUsage,
    SystemPromptPart,
    TextPart,
    ToolDefinition,
    UserPromptPart,
    WebSearchTool,
)
from pydantic_ai.messages import InstructionPart
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.models.test import TestModel
from pydantic_ai.output import OutputObjectDefinition

from airflow_provider_agents.journal.fingerprint import SANDBOX_TAG, Fingerprinter, differences, drifted
from airflow_provider_agents.journal.replies import fill_reply
from airflow_provider_agents.journal.requests import PARTS, Describer, Request, prompt_text
from airflow_provider_agents.models.request_keys import RequestKeys, hash_of_definition
from airflow_provider_agents.values.data import unchanged
from tests.support.journals import step


def tool(name, description="Does it.", **fields):
    return ToolDefinition(name=name, description=description, parameters_json_schema={"type": "object"}, **fields)


def request(prompt="Go.", *, earlier="Hi.", system="You help.", settings=None, now="Monday", tokens=1, **parameters):
    history = [
        ModelRequest.user_text_prompt("Hello."),
        ModelResponse([TextPart(earlier)], usage=RequestUsage(input_tokens=tokens)),
    ]
    instructions = [InstructionPart(parameters.pop("rule", "Be brief.")), InstructionPart(now, dynamic=True)]
    given = {"function_tools": [tool("a")], "instruction_parts": instructions, **parameters}
    messages = [*history, ModelRequest([SystemPromptPart(system), UserPromptPart(prompt)])]
    return Request(messages, {"seed": 1, **(settings or {})}, ModelRequestParameters(**given))


def fingerprint(it, model="m", **sources):
    return Fingerprinter(model).of(it.messages, it.settings, it.parameters, first=True, **sources)


CHANGES = [
    ({"prompt": "go."}, "prompt"),
    ({"system": "You hinder."}, "prompt"),
    ({"earlier": "Bye."}, "history"),
    ({"rule": "Be long."}, "system prompt"),
    ({"now": "Tuesday"}, "system prompt"),
    ({"settings": {"seed": 2}}, "settings"),
    ({"function_tools": [tool("a", "Undoes it.")]}, "tools"),
    ({"native_tools": [WebSearchTool()]}, "tools"),
    ({"output_tools": [tool("final")]}, "output type"),
    ({"output_object": OutputObjectDefinition({})}, "output type"),
    ({"allow_text_output": False}, "output type"),
    ({"settings": {"timeout": 9, "extra_headers": {"a": "b"}, "cache": True}}, None),
    ({"tokens": 2}, None),
]


@pytest.mark.parametrize(("change", "part"), CHANGES)
def test_all_that_the_model_reads_counts_and_nothing_else(change, part):
    one, other, keys = request(), request(**change), RequestKeys(TestModel())
    assert differences(fingerprint(one), fingerprint(other)) == [part] * bool(part)
    assert (keys.of(one) != keys.of(other)) == bool(part)
    assert (hash_of_definition(TestModel(), one) != hash_of_definition(TestModel(), other)) == bool(part)


@pytest.mark.parametrize(
    ("change", "sources", "edited", "kept"),
    [
        ({"now": "Tuesday"}, {}, [], ["system prompt"]),
        ({"system": "You hinder."}, {}, [], ["prompt"]),
        ({"now": "Tuesday"}, {"instructions_source": "new"}, ["system prompt"], []),
        ({"system": "You hinder."}, {"system_prompt_source": "new"}, ["prompt"], []),
        ({"rule": "Be long."}, {}, ["system prompt"], []),
        ({"prompt": "go."}, {}, ["prompt"], []),
        ({}, {"instructions_source": "new"}, [], []),
    ],
)
def test_what_an_unedited_function_makes_otherwise_is_no_edit(change, sources, edited, kept):
    same = {"instructions_source": "i", "system_prompt_source": "s"}
    pair = fingerprint(request(), **same), fingerprint(request(**change), **same | sources)
    assert (differences(*pair), drifted(*pair)) == (edited, kept)


class Elsewhere(TestModel):
    base_url = "http://127.0.0.1:9"


@pytest.mark.parametrize(
    ("model", "change", "has_its_own_folder"),
    [
        (TestModel(model_name="other"), {}, True),
        (Elsewhere(), {}, True),
        (TestModel(), {"rule": "Be long."}, True),
        (TestModel(), {"output_tools": [tool("final")]}, True),
        (TestModel(), {"now": "Tuesday"}, False),
        (TestModel(settings={"top_p": 1}), {}, False),
    ],
)
def test_each_agent_and_server_has_a_folder_of_replies(model, change, has_its_own_folder):
    one, other = RequestKeys(TestModel()).of(request()), RequestKeys(model).of(request(**change))
    assert (one != other, one.split("/")[0] != other.split("/")[0]) == (True, has_its_own_folder)


def test_a_key_does_not_depend_on_the_order_of_a_set_nor_on_the_last_request():
    def key(items):
        return RequestKeys(TestModel()).of(request(settings={"extra_body": {"ids": items}}))

    assert key({0, 8}) == key({8, 0}) != key({0, 9})
    keys, first = RequestKeys(TestModel()), request()
    others = replace(first, settings={"seed": 2}), replace(first, parameters=ModelRequestParameters())
    assert len({keys.of(it) for other in others for it in (first, other)}) == 3


def test_a_request_in_words_is_masked_and_tells_nothing_of_a_sandboxs_machine():
    tools = [tool("run", "On this host.", metadata={SANDBOX_TAG: "t"}), tool("a", "KEY")]
    given = request(
        settings={"timeout": 9, "user": "KEY", "client": object()},
        function_tools=tools,
        native_tools=[WebSearchTool()],
        now="KEY",
        output_object=OutputObjectDefinition({"type": "integer"}),
    )
    given = replace(given, messages=given.messages[2:])
    words = {name: given.part(name, lambda text: text.replace("KEY", "***")) for name in PARTS}
    parameters = {"parameters": {"type": "object"}}
    assert list(words["tools"].items()) == [
        ("a", {"description": "***", **parameters}),
        ("run", {"description": None, **parameters}),
        ("web_search", {}),
    ]
    assert words["system prompt"] == "You help.\n\nBe brief.\n\n***"
    assert (words["output type"], words["settings"]) == (
        {"type": "integer"},
        {"seed": 1, "user": "***", "client": "object"},
    )


def test_each_version_of_a_part_is_put_in_words_once_up_to_fifty_for_each_agent():
    describer, described = Describer(), []
    for agent, day in [*(("root", n // 2) for n in range(120)), ("kid", 0)]:
        sent = request(now=str(day))
        describer.describe(entry := step(agent=agent, fingerprint=fingerprint(sent)), sent, unchanged)
        described.append(len(entry.words))
    assert described == [4, 0, *[1, 0] * 49, *[0] * 20, 4]


def test_a_prompt_in_words_names_a_file_by_its_kind():
    assert (
        prompt_text(request(["See:", BinaryContent(b"", media_type="audio/wav")]).messages) == "See:\n(BinaryContent)"
    )
    assert prompt_text([ModelRequest([SystemPromptPart("Only this.")])]) is None


@pytest.mark.parametrize(("scope", "words"), [("", {"prompt": "é" * 2001}), ("/row:1", {})])
def test_a_recorded_reply_has_an_id_for_each_call_and_a_long_prompt_whole(scope, words):
    calls = [{"part_kind": "tool-call", "tool_name": "a", "tool_call_id": it, "args": None} for it in "ccd"]
    texts = [{"part_kind": "text", "content": it} for it in ("One.", "Two.")]
    entry, data = step(scope=scope), {"parts": calls + texts, "usage": {"input_tokens": 3, "output_tokens": 0}}
    assert fill_reply(entry, data, request("é" * 2001).messages) == {"text": "One.\nTwo."}
    assert [part["tool_call_id"] for part in entry.reply["parts"][:3]] == ["c", "c_1", "d"]
    assert (entry.words, entry.usage.input_tokens, entry.reply["usage"]) == (words, 3, {"input_tokens": 3})
