"""Each vendor's real SDK, at the wire."""

import json
import time

import pytest
from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai import ModelAPIError

from airflow_provider_agents.hooks.llm_provider import _is_vendors_own
from airflow_provider_agents.testing import run_task
from tests.support.agents import agent

pytestmark = pytest.mark.airflow

REGION = {"region_name": "eu-west-1"}
VENDORS = {
    "openai-chat": {},
    "azure": {"api_version": "2024-10-21"},
    "anthropic": {},
    "google": {},
    "google-cloud": {},
    "bedrock": REGION,
}


def ask(conn_id):
    return run_task(agent(llm_conn_id=conn_id, agent_params={"model_settings": {"max_tokens": 100}})).output


@pytest.fixture(params=VENDORS)
def vendor(request, server, connect):
    def define(model="some-model", password="sk-own-key", **extra):
        extra = VENDORS[request.param] | extra
        return connect(model=f"{request.param}:{model}", host=server.url, password=password, extra=extra)

    return define


def test_the_connections_key_and_headers_are_sent_and_nothing_of_the_workers(server, vendor):
    assert ask(vendor(default_headers={"X-Team": "data"})) == "hello"
    (request,) = server.requests
    assert request["headers"]["X-Team"] == "data"
    assert "sk-own-key" in str(request["headers"])
    assert "the-workers-key" not in str(request["headers"])


def test_a_host_gets_no_credential_of_the_workers(server, vendor):
    ask(vendor(password=None))
    assert "the-workers-key" not in str(server.requests[0]["headers"])


@pytest.mark.parametrize(("extra", "requests"), [({}, 3), ({"max_retries": 0}, 1), ({"max_retries": "5"}, 6)])
def test_every_vendor_is_asked_as_often(server, vendor, extra, requests):
    server.refusals += [(status, {"Retry-After": 0}, {"error": {"code": status}}) for status in (429, 503, 500) * 3]
    with pytest.raises(ModelAPIError):
        ask(vendor(**extra))
    assert len(server.requests) == requests


@pytest.mark.slow
def test_a_retry_is_never_sooner_than_the_server_asked(server, vendor):
    server.refusals.append((429, {"Retry-After": 1}, {"error": {"code": 429}}))
    assert ask(vendor()) == "hello"
    first, second = server.requests
    assert second["at"] - first["at"] >= 1


def test_the_timeout_ends_an_attempt(server, vendor):
    with pytest.raises(ModelAPIError, match=r"(?i)time"):
        ask(vendor("slow", timeout=0.05, max_retries=0))


@pytest.mark.parametrize(
    ("model", "extra"),
    [
        ("openai-chat:m", {"base_url": "URL"}),
        ("openrouter:a/m", {"base_url": "URL"}),
        ("snowflake:m", {"base_url": "URL", "account": "acme"}),
        ("azure:m", {"azure_endpoint": "URL", "api_version": "2024-10-21", "voice_live_api_key": "for-voice"}),
        ("bedrock:m", {"base_url": "URL", **REGION}),
        ("bedrock-mantle:openai.gpt-oss-safeguard-20b", {"base_url": "URL", **REGION}),
        ("google-cloud:m", {"base_url": "URL", "project": "shop", "location": "europe-west4"}),
    ],
)
def test_nor_does_a_host_in_an_extra(server, connect, model, extra):
    extra = {key: server.url if value == "URL" else value for key, value in extra.items()}
    server.refusals.append((401, {}, {"error": {}}))
    with pytest.raises(ModelAPIError):
        ask(connect(model=model, host=None, password=None, extra=extra))
    assert "the-workers-key" not in str(server.requests[0]["headers"])


def test_the_workers_custom_headers_are_refused_for_a_host(server, connect, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Gateway-Key: the-workers-key")
    with pytest.raises(AirflowFailException, match="ANTHROPIC_CUSTOM_HEADERS would be sent"):
        ask(connect(model="anthropic:m", host=server.url))
    assert server.requests == []


@pytest.mark.parametrize("has_token", [True, False])
def test_with_no_host_and_no_credentials_bedrock_gets_the_workers(server, connect, monkeypatch, has_token):
    if not has_token:
        monkeypatch.delenv("AWS_BEARER_TOKEN_BEDROCK")
    ask(connect(model="bedrock:m", host=None, password=None, extra=REGION))
    expected = "Bearer the-workers-key" if has_token else "AWS4-HMAC-SHA256 Credential=the-workers-key/"
    assert server.requests[0]["headers"]["Authorization"].startswith(expected)


@pytest.mark.parametrize(
    ("provider", "url", "expected"),
    [
        ("bedrock", "https://vpce-0a1b-c2d3.bedrock-runtime.eu-west-1.vpce.amazonaws.com", True),
        ("bedrock", "https://bedrock-runtime-fips.us-gov-west-1.amazonaws.com/", True),
        ("bedrock", "http://bedrock-runtime.eu-west-1.amazonaws.com", False),
        ("bedrock", "https://abc.execute-api.eu-west-1.amazonaws.com", False),
        ("bedrock", "https://bedrock-runtime.s3.amazonaws.com", False),
        ("bedrock", "https://bedrock-runtime.eu-west-1.amazonaws.com@example.com", False),
        ("google-cloud", "https://aiplatform-shop.p.googleapis.com", True),
        ("google-cloud", "https://aiplatform.googleapis.com.example.com", False),
        ("openai", "https://api.openai.com/v1", False),
    ],
)
def test_only_a_clouds_own_endpoint_may_get_the_workers_identity(provider, url, expected):
    assert _is_vendors_own(provider, url) == expected


def test_an_azure_connection_holds_a_bare_name(server, connect):
    extra = {"api_version": "2024-10-21"}
    ask(connect(conn_type="pydanticai_azure", model="gpt-4o", host=server.url, extra=extra))
    (request,) = server.requests
    assert request["path"] == "/openai/deployments/gpt-4o/chat/completions?api-version=2024-10-21"
    assert request["headers"]["api-key"] == "sk-own-key"


def test_a_bedrock_connection_signs_with_the_access_key_in_its_extras(server, connect):
    extra = {"aws_access_key_id": "AKIAOWN", "aws_secret_access_key": "own-secret", "aws_session_token": "own-session"}
    extra |= {"base_url": server.url, "aws_read_timeout": 60, "api_key": None, "profile_name": "", **REGION}
    fields = {"conn_type": "pydanticai_bedrock", "host": None, "password": None}
    ask(connect(model="us.amazon.nova-lite-v1:0", extra=extra, **fields))
    (request,) = server.requests
    scope = f"AKIAOWN/{time.strftime('%Y%m%d', time.gmtime())}/eu-west-1/bedrock/aws4_request"
    assert request["model"] == "us.amazon.nova-lite-v1:0"
    assert request["headers"]["Authorization"].startswith(f"AWS4-HMAC-SHA256 Credential={scope}")
    assert request["headers"]["X-Amz-Security-Token"] == "own-session"


VERTEX = {"conn_type": "pydanticai_vertex", "host": None, "password": None, "model": "gemini-3.8-flash"}
GEMINI = "publishers/google/models/gemini-3.8-flash:generateContent"


def test_a_vertex_api_key_is_used_with_its_project_and_location(server, connect):
    extra = {"api_key": "own-key", "project": "shop", "location": "europe-west4", "base_url": server.url}
    ask(connect(extra=extra, **VERTEX))
    (request,) = server.requests
    assert request["path"] == f"/v1beta1/projects/shop/locations/europe-west4/{GEMINI}"
    assert (request["headers"]["x-goog-api-key"], request["headers"]["Authorization"]) == ("own-key", None)


@pytest.mark.parametrize("write", [dict, json.dumps])
def test_a_vertex_service_account_signs_in(server, connect, write):
    from cryptography.hazmat.primitives import serialization as pem
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 1024).private_bytes(
        pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()
    )
    info = {"type": "service_account", "project_id": "shop", "client_email": "agent@shop.example"}
    info |= {"private_key": key.decode(), "token_uri": f"{server.url}/token"}
    ask(connect(extra={"service_account_info": write(info), "base_url": server.url}, **VERTEX))
    (request,) = server.requests
    assert request["path"] == f"/v1beta1/projects/shop/locations/us-central1/{GEMINI}"
    assert request["headers"]["Authorization"] == "Bearer token-of-the-service-account"
    assert request["headers"]["x-goog-api-key"] is None
