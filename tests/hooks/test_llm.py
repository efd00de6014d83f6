import json

import pytest
from airflow.providers.agents import AgentDefinition, InternalSubagent
from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai import ModelHTTPError
from pydantic_ai.capabilities import ProcessEventStream

from airflow_provider_agents.hooks.llm import AgentsLLMHook
from airflow_provider_agents.testing import run_task
from tests.support.agents import Log, agent

pytestmark = pytest.mark.airflow


@pytest.mark.parametrize("conn_type", ["agents_llm", "pydanticai"])
def test_the_connection_gives_the_key_the_server_and_the_model(server, connect, conn_type):
    run = run_task(agent(llm_conn_id=connect(conn_type=conn_type), system_prompt="Be brief."))
    (request,) = server.requests
    assert (request["path"], request["headers"]["Authorization"]) == ("/v1/chat/completions", "Bearer sk-own-key")
    assert [message["content"] for message in request["body"]["messages"]] == ["Be brief.", "Go."]
    assert run.output == "hello"


def test_usage_has_the_cost(connect):
    usage = run_task(agent(llm_conn_id=connect())).xcom["usage"]
    cost = pytest.approx((1000 * 0.15 + 100 * 0.60) / 1e6)
    totals = {"requests": 1, "tool_calls": 0, "input_tokens": 1000, "output_tokens": 100, "cost": cost}
    assert usage == {**totals, "by_agent": {"root": totals}}


def test_a_connection_written_as_a_uri_keeps_its_port_and_path(server, monkeypatch):
    uri = f"agents-llm://http://:sk-own-key@127.0.0.1:{server.server_port}/v1?model=openai-chat%3Alocal"
    monkeypatch.setenv("AIRFLOW_CONN_LLM", uri)
    assert run_task(agent(llm_conn_id="llm")).xcom["usage"]["cost"] is None
    assert server.requests[0]["path"] == "/v1/chat/completions"


def test_a_failing_model_falls_back_with_the_next_connections_own_key(server, connect):
    spare = connect("spare", password="sk-spare-key")
    run = run_task(agent(llm_conn_id=connect(), model_id="openai-chat:retired", fallback_conn_ids=[spare]))
    sent = [(request["body"]["model"], request["headers"]["Authorization"]) for request in server.requests]
    assert (run.output, sent) == ("hello", [("retired", "Bearer sk-own-key"), ("gpt-4o-mini", "Bearer sk-spare-key")])


@pytest.mark.parametrize("cache", [True, False])
def test_prompts_are_cached_unless_the_author_says_no(server, connect, cache):
    conn_id = connect(model="anthropic:claude-sonnet-5-5", host=server.url)
    params = {"model_settings": {"max_tokens": 100} | ({} if cache else {"cache": False})}
    run_task(agent(llm_conn_id=conn_id, system_prompt="Be brief.", agent_params=params))
    (request,) = server.requests
    assert "sk-own-key" in str(request["headers"])
    assert ("cache_control" in json.dumps(request["body"])) == cache


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": None}, "names no model"),
        ({"model": "gpt-4o"}, "names no provider"),
        ({"model": "llama3.2:3b"}, "Write 'openai-chat:llama3.2:3b'"),
        ({"model": "google-vertex:m", "conn_type": "pydanticai_vertex"}, "Write 'google-cloud'"),
        ({"model": "azure:m", "host": "http://127.0.0.1:9"}, "connection 'llm' cannot give the model.*api_version"),
        ({"password": "sk-own\nkey"}, "the password of connection 'llm' has a line break"),
        ({"host": "llm.internal"}, "must be a URL"),
        ({"password": None, "login": "me"}, "has a login"),
        ({"extra": {"access_token": "t0ken-value"}}, "access_token, which the provider"),
        ({"extra": {"max_retries": "many"}}, "max_retries: Input should be a valid integer"),
        ({"extra": {"timeout": 0}}, "timeout: Input should be greater than 0"),
        ({"extra": {"default_headers": {"X-Team": "a\r\nHost: elsewhere"}}}, "default_headers.X-Team: String should"),
        ({"extra": {"default_headers": "X-Team: data"}}, "default_headers"),
        ({"extra": {"fallback_conn_ids": {"a": "b"}}}, "fallback_conn_ids: Input should be a valid list"),
        ({"model": "bedrock:m", "login": "AKIAOWN", "password": None}, "only a part of an access key"),
        ({"model": "bedrock:m"}, "names no region"),
        ({"model": "bedrock:m", "password": None, "extra": {"profile_name": "default"}}, "the worker's are not sent"),
        ({"model": "google-cloud:m", "extra": {"location": "europe-west4"}}, "needs the extra project"),
        ({"model": "google-cloud:m", "extra": {"location": "127.0.0.1:9/"}}, "must be a plain name"),
        ({"model": "google-cloud:m", "extra": {"service_account_info": "/keys/a.json"}}, "JSON key file"),
    ],
)
def test_a_connection_that_cannot_be_used_as_written_fails_the_task(server, connect, fields, message):
    with pytest.raises(AirflowFailException, match=message):
        run_task(agent(llm_conn_id=connect(**fields), retries=1))
    assert server.requests == []


@pytest.mark.parametrize("listed", [["spare"], ["spare", " ", "llm", "spare"], "spare", '["spare"]', "spare\n"])
def test_a_connection_lists_its_own_fallbacks(server, connect, listed):
    connect("spare", model="openai-chat:retired", extra={"fallback_conn_ids": ["llm", "last"]})
    connect("last")
    run = run_task(agent(llm_conn_id=connect(model="openai-chat:retired", extra={"fallback_conn_ids": listed})))
    assert run.output == "hello"
    assert [request["model"] for request in server.requests] == ["retired", "retired", "gpt-4o-mini"]


def test_an_empty_list_on_the_task_turns_the_connections_fallbacks_off(server, connect):
    conn_id = connect(model="openai-chat:retired", extra={"fallback_conn_ids": [connect("spare")]})
    with pytest.raises(ModelHTTPError):
        run_task(agent(llm_conn_id=conn_id, fallback_conn_ids=[]))
    assert len(server.requests) == 1


def test_a_fallback_that_names_no_model_takes_the_first_ones_bare_name(server, connect):
    azure = {"conn_type": "pydanticai_azure", "host": f"{server.url}/openai/v1"}
    connect("west", model=None, **azure)
    server.refusals.append((401, {}, {"error": {}}))
    run_task(agent(llm_conn_id=connect(model="gpt-4o", extra={"fallback_conn_ids": ["west"]}, **azure)))
    assert [request["model"] for request in server.requests] == ["gpt-4o", "gpt-4o"]


def test_an_extra_that_nothing_uses_is_named(connect, monkeypatch):
    monkeypatch.setattr(AgentsLLMHook, "log", log := Log())
    extra = {"temperature": 0.2, "max_tokens": "1000", "timeout": 5, "max_retries": None}
    run_task(agent(llm_conn_id=connect(extra=extra)))
    assert list(log) == ["Connection 'llm' has extras that nothing uses: max_tokens, temperature."]


def test_the_tasks_settings_win_over_the_connections(server, connect):
    conn_id = connect(extra={"max_retries": 0, "default_headers": {"X-Team": "data", "x-tier": "low"}})
    server.refusals.append((429, {"Retry-After": 0}, {}))
    settings = {"max_retries": 1, "extra_headers": {"X-Tier": "high"}}
    run_task(agent(llm_conn_id=conn_id, agent_params={"model_settings": settings}))
    headers = server.requests[1]["headers"]
    assert (headers.get_all("X-Team"), headers.get_all("X-Tier")) == (["data"], ["high"])


def test_a_secret_header_reaches_only_the_server(server, connect):
    token = "gateway-token-5f1c-canary"
    conn_id = connect(extra={"default_headers": {"Helicone-Auth": f"Bearer {token}", "Accept": "application/json"}})
    run = run_task(agent(llm_conn_id=conn_id, prompt=f"Is {token} application/json?", durable=True))
    (request,) = server.requests
    assert request["headers"]["Helicone-Auth"] == f"Bearer {token}"
    assert request["body"]["messages"][0]["content"] == "Is *** application/json?"
    assert token not in str(vars(run))


@pytest.mark.parametrize(
    "refusal",
    [
        (429, {}, {"error": {"code": "insufficient_quota", "type": "insufficient_quota"}}),
        (429, {"Retry-After": 3600}, {}),
        (500, {"x-should-retry": "false"}, {}),
        (400, {}, {}),
    ],
    ids=["no credit", "an hour", "told not to", "bad request"],
)
def test_what_waiting_cannot_mend_is_asked_once(server, connect, refusal):
    server.refusals.append(refusal)
    with pytest.raises(ModelHTTPError):
        run_task(agent(llm_conn_id=connect()))
    assert len(server.requests) == 1


def test_a_stream_that_is_refused_is_opened_again(server, connect):
    async def ignore(ctx, events):
        pass

    server.refusals += [(429, {"Retry-After": 0}, {})] * 3
    with pytest.raises(ModelHTTPError):
        run_task(agent(llm_conn_id=connect(), capabilities=[ProcessEventStream(ignore)]))
    assert [request["body"]["stream"] for request in server.requests] == [True] * 3


def test_a_pasted_key_loses_its_line_break_and_a_fallback_is_logged(server, connect, monkeypatch):
    monkeypatch.setattr(AgentsLLMHook, "log", log := Log())
    spare = connect("spare", password=" sk-spare-key\n")
    run_task(agent(llm_conn_id=connect(model="openai-chat:retired"), fallback_conn_ids=[spare]))
    assert server.requests[1]["headers"]["Authorization"] == "Bearer sk-spare-key"
    assert "HTTP 404. The request of connection 'llm' goes to 'spare'." in str(log)


def test_a_childs_schema_reaches_the_model_as_open_as_it_was_written(server, connect):
    schema = {"type": "object", "properties": {"anything": {"type": "object"}}}
    child = InternalSubagent(AgentDefinition(), input_schema=schema)
    run_task(agent(llm_conn_id=connect(), subagents={"kid": child}))
    assert "additionalProperties" not in str(server.requests[0]["body"]["tools"])
