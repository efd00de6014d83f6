import asyncio
import json

import httpx
import pytest
from pydantic_ai import ModelAPIError, ModelHTTPError

from airflow_provider_agents.models.causes import Cause, classify, seconds_to_wait
from airflow_provider_agents.models.statuses import correct_status


def refusal(status, body=None, **headers):
    return ModelHTTPError(status, "m", body, headers={name.replace("_", "-"): it for name, it in headers.items()})


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        *((refusal(status), Cause.SERVER) for status in (409, 499, 500, 501)),
        *((refusal(status), Cause.UNKNOWN) for status in (400, 401, 410, 498)),
        (refusal(413), Cause.TOO_LARGE),
        (refusal(499, "Request too large"), Cause.TOO_LARGE),
        (refusal(400, {"code": "invalid_image"}), Cause.INPUT),
        (refusal(500, "context_length_exceeded"), Cause.SERVER),
        (ModelAPIError("m", "?"), Cause.SERVER),
        (ExceptionGroup("", [refusal(413), ValueError()]), Cause.INPUT),
        (ExceptionGroup("", [refusal(500), ValueError()]), Cause.UNKNOWN),
    ],
    ids=str,
)
def test_the_cause_of_an_error(error, cause):
    assert classify(error) is cause


def test_the_wait_doubles_up_to_half_a_minute_less_a_quarter_at_most(monkeypatch):
    for draw, share in (max, 1), (min, 0.75):
        monkeypatch.setattr("random.uniform", draw)
        waits = [seconds_to_wait(refusal(500), retries) / share for retries in range(8)]
        assert waits == [0.5, 1, 2, 4, 8, 16, 30, 30]


@pytest.mark.parametrize(
    ("error", "seconds"),
    [
        (refusal(500, retry_after="120"), 120),
        (refusal(500, retry_after="121"), None),
        (refusal(400, retry_after="3"), None),
        (refusal(400, retry_after="3", x_should_retry="true"), 3),
        (refusal(500, retry_after="3", x_should_retry="false"), None),
        (refusal(413, retry_after="3", x_should_retry="true"), None),
    ],
)
def test_a_server_has_its_say_on_whether_and_when(error, seconds):
    assert seconds_to_wait(error, 0) == seconds


def corrected(body, *, status=200, method="POST", path="/v1/chat", kind="application/json"):
    request = httpx.Request(method, f"http://127.0.0.1{path}")
    content = body if isinstance(body, str) else json.dumps(body)
    response = httpx.Response(status, headers={"content-type": kind} if kind else {}, content=content, request=request)
    asyncio.run(correct_status(response))
    return response.status_code


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"error": {"code": 429}}, 429),
        ({"error": {"code": 7, "status": "503"}}, 503),
        ({"choices": [{"error": {"type": "overloaded_error"}}, {}]}, 529),
        ({"error": "It broke."}, 502),
        ({"error": {}}, 200),
        ({"result": {"error": "only quoted"}}, 200),
        ('{"error": oops', 200),
    ],
)
def test_an_error_inside_status_200_gets_its_status(body, status):
    assert corrected(body) == status


@pytest.mark.parametrize("other", [{"method": "GET"}, {"path": "/v1/batches"}, {"kind": "text/plain"}, {"kind": None}])
def test_but_not_one_that_a_call_only_tells_of(other):
    assert (corrected(body := {"error": {"code": 429}}, **other), corrected(body, status=201)) == (200, 201)
