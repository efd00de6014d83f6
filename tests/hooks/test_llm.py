import json

import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_agents.testing import run_task
from tests.support import llm
from tests.support.agents import agent


@pytest.fixture
def server(monkeypatch):
    with llm.serving() as server:
        for vendor in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{vendor}_API_KEY", "the-workers-key")
            monkeypatch.setenv(f"{vendor}_BASE_URL", f"{server.url}/from-the-environment")
        yield server


@pytest.fixture
def connect(server, monkeypatch):
    def define(conn_id="llm", model="openai-chat:gpt-4o-mini", extra=None, **fields):
        fields = {"conn_type": "agents_llm", "host": f"{server.url}/v1", "password": "sk-own-key", **fields}
        text = json.dumps({**fields, "extra": {"model": model, **(extra or {})}})
        monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", text)
        return conn_id

    return define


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


def test_the_workers_key_never_goes_to_a_host_that_a_connection_names(server, connect):
    run_task(agent(llm_conn_id=connect(password=None)))
    assert "the-workers-key" not in str(server.requests[0]["headers"])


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
        ({"model": "nobody:x"}, "cannot give the model"),
        ({"host": "llm.internal"}, "must be a URL"),
        ({"password": None, "login": "me"}, "has a login"),
        ({"extra": {"access_token": "t0ken-value"}}, "access_token, which the provider"),
    ],
)
def test_a_connection_that_cannot_be_used_as_written_fails_the_task(server, connect, fields, message):
    with pytest.raises(AirflowFailException, match=message):
        run_task(agent(llm_conn_id=connect(**fields), retries=1))
    assert server.requests == []
