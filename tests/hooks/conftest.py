import json

import pytest

from tests.selection import skip_if_quick
from tests.support import llm

WORKERS_CREDENTIALS = """
    OPENAI_API_KEY OPENAI_ADMIN_KEY ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN AZURE_OPENAI_API_KEY AZURE_OPENAI_AD_TOKEN
    GOOGLE_API_KEY GEMINI_API_KEY AWS_BEARER_TOKEN_BEDROCK AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN
    OPENROUTER_API_KEY SNOWFLAKE_TOKEN
"""


@pytest.fixture
def server(request, monkeypatch):
    """A model server, on a worker that has credentials of its own for every vendor."""
    skip_if_quick(request)
    with llm.serving() as server:
        for name in WORKERS_CREDENTIALS.split():
            monkeypatch.setenv(name, "the-workers-key")
        for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "AWS_ENDPOINT_URL", "GOOGLE_VERTEX_BASE_URL"):
            monkeypatch.setenv(name, f"{server.url}/from-the-environment")
        yield server


@pytest.fixture
def connect(server, monkeypatch):
    def define(conn_id="llm", model="openai-chat:gpt-4o-mini", extra=None, **fields):
        fields = {"conn_type": "agents_llm", "host": f"{server.url}/v1", "password": "sk-own-key", **fields}
        text = json.dumps({**fields, "extra": {"model": model, **(extra or {})}})
        monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", text)
        return conn_id

    return define
