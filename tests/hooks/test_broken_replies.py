"""Replies that are not what a healthy server sends, through each vendor's real SDK."""

import asyncio
import copy
import json
import random
import socket
import threading
from contextlib import suppress

import pytest
from airflow.providers.agents import AgentDefinition
from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai import Agent, FunctionToolset, ModelAPIError, ModelResponse, TextOutput, TextPart, UsageLimitExceeded
from pydantic_ai.capabilities import ProcessEventStream
from pydantic_ai.exceptions import ModelAuthenticationError, ModelRateLimitError, ModelTimeoutError

from airflow_provider_agents.hooks.llm import AgentsLLMHook
from airflow_provider_agents.models.replies import settle_ending
from airflow_provider_agents.testing import ScriptedModel, call, replay, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import agent
from tests.support.llm import ending_with
from tests.support.tables import labelling, notes

pytestmark = pytest.mark.airflow

PROTOCOLS = ["openai-chat", "openai", "anthropic", "google", "bedrock"]
SETTINGS = {"model_settings": {"max_tokens": 100}}
EACH_REPLY = (1000 * 0.15 + 100 * 0.6) / 10**6
"""Dollars, at OpenAI's list price for gpt-4o-mini."""


async def drain(ctx, events):
    async for _ in events:
        pass


STREAMED = {"capabilities": [ProcessEventStream(drain)]}
live_and_streamed = pytest.mark.parametrize("way", [{}, STREAMED], ids=["live", "streamed"])


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("airflow_provider_agents.models.causes.random.uniform", lambda *_: 0)


@pytest.fixture(params=PROTOCOLS)
def speaking(request, server, connect):
    def define(**extra):
        region = {"region_name": "eu-west-1"} if request.param == "bedrock" else {}
        return connect(model=f"{request.param}:m", host=server.url, extra=region | extra)

    define.protocol = request.param
    return define


def asking(**arguments):
    return agent(llm_conn_id="llm", agent_params=SETTINGS, **arguments)


def once(change):
    changes = [change]
    return lambda reply, request: changes.pop()(reply) if changes else reply


def results(db):
    return [result for (result,) in db("SELECT result FROM labels ORDER BY id")]


def test_an_unknown_ending_is_asked_again_and_then_named_and_each_reply_is_counted(server, speaking):
    speaking()
    server.change = lambda reply, request: ending_with(reply, "OTHER")
    instance = Instance(asking())
    with pytest.raises(ModelAPIError, match="ended with 'OTHER'"):
        instance.attempt()
    usage = instance.run.xcom["usage"]
    assert (len(server.requests), usage["requests"], usage["input_tokens"]) == (3, 3, 3000)


def test_a_connection_can_declare_an_ending_normal(server, speaking):
    speaking(normal_finish_reasons="Other, fin")
    server.change = lambda reply, request: ending_with(reply, "OTHER")
    assert (run_task(asking()).output, len(server.requests)) == ("hello", 1)


@live_and_streamed
@pytest.mark.parametrize(("word", "extra"), [("eos", {}), (None, {}), ("fin", {"normal_finish_reasons": ["fin"]})])
def test_a_servers_own_word_for_a_normal_end_or_none_is_a_result(server, connect, word, extra, way):
    connect(extra=extra)
    server.change = lambda reply, request: ending_with(reply, word)
    assert run_task(asking(**way)).output == "hello"


@live_and_streamed
@pytest.mark.parametrize("word", ["error", "insufficient_system_resource", "abort"])
def test_the_calls_of_a_broken_reply_do_not_run(server, connect, word, way):
    connect(model="openai-chat:steps-1", extra={"max_retries": 0})
    looked_up = []

    def lookup(key: int):
        looked_up.append(key)

    server.change = once(lambda reply: ending_with(reply, word))
    run = run_task(task := asking(toolsets=[FunctionToolset([lookup])], durable=True, retries=1, **way))
    assert way or replay(task, run.recording).output == "hello"
    assert (run.tries, looked_up, run.xcom["usage"]["requests"]) == (2, [0], len(server.requests))


def test_a_broken_reply_goes_to_the_fallback(server, connect):
    connect(extra={"max_retries": 0, "fallback_conn_ids": [connect("spare", "openai-chat:spare")]})
    server.change = once(lambda reply: ending_with(reply, "error"))
    assert (run_task(asking()).output, server.requests[-1]["model"]) == ("hello", "spare")


def test_a_childs_broken_reply_fails_the_try_and_is_no_failed_result(server, connect):
    server.change = lambda reply, request: ending_with(reply, "error")
    task = agent(llm_conn_id="root", subagents={"kid": AgentDefinition(llm_conn_id=connect())})
    with pytest.raises(ModelAPIError, match="ended with 'error'"):
        run_task(task, {"root": ScriptedModel(call("subagent_kid", input="Go."), "It went well.")})


def test_a_broken_reply_is_not_asked_again_past_the_limit(server, connect):
    connect(extra={"max_retries": 20})
    server.change = lambda reply, request: ending_with(reply, "error")
    with pytest.raises(ModelAPIError):
        run_task(asking(usage_limits={"total_tokens_limit": 3500}))
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("status", "kind", "requests"), [(429, ModelRateLimitError, 3), (401, ModelAuthenticationError, 1)]
)
def test_an_error_inside_status_200_is_the_error_that_its_status_would_be(server, speaking, status, kind, requests):
    if speaking.protocol == "bedrock":
        kind, requests = ModelAPIError, 3  # botocore shows no body that it did not expect.
    speaking()
    server.change = lambda reply, request: {"error": {"code": status, "message": "no"}}
    with pytest.raises(kind):
        run_task(asking())
    assert len(server.requests) == requests


def test_that_holds_once_pydantic_ai_has_closed_its_client_and_made_another(server, connect):
    plain = Agent(AgentsLLMHook(connect(extra={"max_retries": 0})).get_conn())

    async def ask():
        async with plain:
            return (await plain.run("Go.")).output

    assert asyncio.run(ask()) == "hello"
    server.change = lambda reply, request: {"error": {"type": "rate_limit_error"}}
    with pytest.raises(ModelRateLimitError):
        asyncio.run(ask())


@live_and_streamed
@pytest.mark.parametrize("blank", ["\n\n", " \t\u200b", "<think>Hm.</think>\n"])
def test_blank_text_is_asked_for_again_before_any_function_gets_it(server, connect, blank, way):
    connect()
    seen = []

    def keep(text: str) -> str:
        seen.append(text)
        return text

    server.change = once(lambda reply: json.loads(json.dumps(reply).replace('"hello"', json.dumps(blank))))
    assert (run_task(asking(output_type=TextOutput(keep), **way)).output, seen) == ("hello", ["hello"])


def test_a_blank_row_is_never_stored_or_reused(server, connect, new_db, storage):
    db = notes(new_db("sqlite"), ["a", "blank"])
    blanked = lambda reply: json.loads(json.dumps(reply).replace("hello", " "))  # noqa: E731
    server.change = lambda reply, request: blanked(reply) if '"blank"' in json.dumps(request) else reply
    task = labelling(llm_conn_id=connect(), reuse=True, on_row_error="record")
    assert (run_task(task).output["errors"], results(db)) == (1, ["hello", None])
    server.change = lambda reply, request: reply
    assert (run_task(task).output["reused"], results(db)) == (1, ["hello", "hello"])


def with_usage(tokens):
    usage = {"prompt_tokens": tokens, "completion_tokens": 5, "total_tokens": tokens + 5}
    return lambda reply, request: reply | {"usage": usage}


@live_and_streamed
def test_a_prompt_that_the_server_cut_is_an_error_with_both_numbers(server, connect, way):
    connect()
    server.change = with_usage(2048)
    with pytest.raises(AirflowFailException, match=r"4,097 words.*only 2,048 tokens"):
        run_task(asking(prompt="Größe " * 4000, system_prompt="brief " * 97, **way))
    assert len(server.requests) == 1


def test_so_is_one_in_a_script_with_no_spaces(server, connect):
    connect()
    server.change = with_usage(2048)
    with pytest.raises(AirflowFailException, match="only 2,048 tokens"):
        run_task(asking(prompt="这个产品很好，" * 9000))  # noqa: RUF001


def test_a_reply_that_announces_calls_and_has_none_is_asked_again(server, connect):
    connect()
    server.change = once(lambda reply: ending_with(reply, "tool_calls"))
    assert (run_task(asking()).output, len(server.requests)) == ("hello", 2)


def test_a_gateways_normal_end_does_not_hide_that_the_model_was_cut_off():
    reply = ModelResponse([TextPart("The tot")], finish_reason="stop", provider_details={"finish_reason": "MAX_TOKENS"})
    settle_ending(reply, ())  # As pydantic-ai reads OpenRouter's `native_finish_reason`.
    assert reply.finish_reason == "length"


@pytest.mark.parametrize(
    ("prompt", "tokens"),
    [("a " * 4096, 2048), ("a " * 9000, 1000), ("- . | " * 9000, 2048)],
    ids=["half", "cached", "rules"],
)
def test_a_count_that_proves_no_cut_is_no_error(server, connect, prompt, tokens):
    connect()
    server.change = with_usage(tokens)
    assert run_task(asking(prompt=prompt)).output == "hello"


def test_a_request_too_large_for_the_accounts_rate_is_its_rows_error_and_is_sent_once(server, connect, new_db):
    db = notes(new_db("sqlite"), ["long", "a", "b"])
    error = {"message": "Request too large for gpt-4o-mini on tokens per min (TPM)", "code": "rate_limit_exceeded"}
    server.refusals.append((429, {}, {"error": error}))
    run_task(labelling(llm_conn_id=connect(), on_row_error="record", concurrency=1))
    assert (results(db), len(server.requests)) == ([None, "hello", "hello"], 3)


@live_and_streamed
def test_the_timeout_ends_an_attempt_whose_server_only_keeps_the_line_alive(connect, way):
    """Each read succeeds, and the server never stops by itself within the test's own limit."""
    has_ended = threading.Event()

    def dribble():
        with suppress(OSError), listener.accept()[0] as line:
            kind = b"text/event-stream" if way else b"application/json"
            line.sendall(b"HTTP/1.1 200 OK\r\ncontent-type: %s\r\ntransfer-encoding: chunked\r\n\r\n" % kind)
            delta = {"id": "1", "created": 1, "model": "m", "choices": [{"index": 0, "delta": {"content": "a"}}]}
            chunk = f"data: {json.dumps(delta)}\n\n".encode() if way else b"\n"
            for _ in range(1200):
                line.sendall(b"%x\r\n%s\r\n" % (len(chunk), chunk))
                if has_ended.wait(0.05):
                    break

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=dribble, daemon=True).start()
        connect(host=f"http://127.0.0.1:{listener.getsockname()[1]}", extra={"timeout": 1, "max_retries": 0})
        with pytest.raises(ModelTimeoutError, match="timeout of 1 s"):
            run_task(asking(**way))
        has_ended.set()


@live_and_streamed
def test_a_reply_that_names_a_deployment_has_the_price_of_the_model_that_was_asked(server, connect, way):
    connect()
    server.change = lambda reply, request: reply | {"model": "prod-7"}
    assert run_task(asking(**way)).xcom["usage"]["cost"] == pytest.approx(EACH_REPLY)
    with pytest.raises(UsageLimitExceeded):
        run_task(asking(usage_limits={"cost_limit": EACH_REPLY / 2}, **way))


@pytest.mark.parametrize("whose", ["task", "child"])
def test_a_cost_limit_is_refused_at_the_first_reply_that_has_no_price(server, connect, whose):
    limits = {"usage_limits": {"cost_limit": 1}}
    kid = AgentDefinition(llm_conn_id=connect(model="openai-chat:own-model"), **limits if whose == "child" else {})
    task = agent(llm_conn_id="root", subagents={"kid": kid}, **limits if whose == "task" else {})
    with pytest.raises(AirflowFailException, match="no price is known"):
        run_task(task, {"root": ScriptedModel(call("subagent_kid", input="Go."), "done")})


@live_and_streamed
@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}])
def test_usage_that_is_missing_is_estimated_and_said_to_be(server, connect, log, usage, way, monkeypatch):
    connect()
    monkeypatch.setattr("airflow_provider_agents.hooks.llm.AgentsLLMHook.log", log)
    server.change = lambda reply, request: reply | {"usage": usage}
    counted = run_task(asking(prompt="word " * 1000, **way)).xcom["usage"]
    assert 1000 <= counted["input_tokens"] < 2000  # Each of those words is one token of OpenAI's.
    assert counted["cost"] == pytest.approx((counted["input_tokens"] * 0.15 + counted["output_tokens"] * 0.6) / 10**6)
    assert (counted["estimated_requests"], counted["output_tokens"] > 0) == (1, True)
    assert ("reported no usage" in str(log), "an estimate for 1 of the requests" in log[-1]) == (True, True)
    with pytest.raises(UsageLimitExceeded):
        run_task(asking(prompt="word " * 1000, usage_limits={"total_tokens_limit": 900}, **way))


def places_in(data, above=()):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        yield (*above, key), value
        yield from places_in(value, (*above, key))


def changed(reply, place, how):
    *above, last = place
    holder = reply = copy.deepcopy(reply)
    for key in above:
        holder = holder[key]
    if how == "drop":
        del holder[last]
    else:
        holder[last] = None if how == "null" else "unheard_of"
    return reply


def changes_of(reply):
    """Each way to change one thing in a reply, by its name. Another text would be another answer, and no fault."""
    changes = {}
    for place, value in places_in(reply):
        for how in ("drop", "null", *(["unknown word"] if isinstance(value, str) and value != "hello" else [])):
            changes[f"{how} {place}"] = changed(reply, place, how)
    errors = [{"code": code, "message": "no"} for code in (400, 402, 429, 500, "unheard_of")]
    changes |= {f"error {error}": {"error": error} for error in (*errors, "no")}
    return changes | {f"body {body}": body for body in (None, {}, [], "hello", 7)}


@pytest.mark.slow
def test_whatever_one_thing_changes_in_a_reply_the_row_is_right_or_the_try_fails(server, speaking, new_db, monkeypatch):
    """The seed decides for each change whether it meets the row once, or each time that it is asked."""
    monkeypatch.setattr("airflow_provider_agents.models.pace.PATIENCE", 0)
    db, valid, chance = notes(new_db("sqlite"), ["first", "second", "third"]), [], random.Random(28)
    task = labelling(llm_conn_id=speaking(max_retries=1), on_row_error="record", agent_params=SETTINGS)
    server.change = lambda reply, request: valid.append(reply) or reply
    run_task(task)
    outcomes = set()
    for name, reply in changes_of(valid[0]).items():
        for times in (1, 100) if "content" in name or "parts" in name else [chance.choice([1, 100])]:
            left = [reply] * times
            db("UPDATE labels SET result = 'old'")
            server.change = lambda usual, asked, left=left: left.pop() if left and "second" in str(asked) else usual
            try:
                run_task(task)
            except Exception:
                assert (results(db)[1], set(results(db)) <= {"hello", "old"}) == ("old", True), name
                outcomes.add("failed")
            else:
                assert results(db) == ["hello"] * 3, name
                outcomes.add("right")
    assert outcomes == {"failed", "right"}
