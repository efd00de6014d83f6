"""What a connection adds to a model, on a clock of the test's own. `tests/hooks` has the same through each SDK."""

import asyncio
from decimal import Decimal

import pytest
from pydantic_ai import (
    ModelHTTPError,
    ModelRequest,
    ModelResponse,
    RequestUsage,
    SystemPromptPart,
    TextContent,
    TextPart,
    ToolReturnPart,
    UnexpectedModelBehavior,
    UserPromptPart,
)
from pydantic_ai.exceptions import (
    ContentFilterError,
    ModelInvalidResponseError,
    ModelRateLimitError,
    ModelTimeoutError,
    OutputTokenLimitExceeded,
)
from pydantic_ai.messages import CompactionPart, InstructionPart
from pydantic_ai.models import ModelRequestContext, ModelRequestParameters
from pydantic_ai.models.test import TestModel

from airflow_provider_agents.models import connection, pace
from airflow_provider_agents.models.connection import ConnectionModel, ConnectionOptions
from airflow_provider_agents.models.pace import Backoff, Pace
from airflow_provider_agents.models.prices import Prices
from airflow_provider_agents.models.replies import BrokenReply, PromptCut, require_whole
from tests.support.agents import Log
from tests.support.clock import Clock

MESSAGES = [ModelRequest.user_text_prompt("x" * 299)]
PARAMETERS = ModelRequestParameters(instruction_parts=[InstructionPart("i" * 29)])


def reply(word=None, *, parts=None, tokens=10, **fields):
    usage = RequestUsage(input_tokens=tokens, output_tokens=tokens and 5)
    parts = [TextPart("hello")] if parts is None else parts
    return ModelResponse(parts, usage=usage, model_name="m", provider_details={"finish_reason": word}, **fields)


class Server(TestModel):
    """It gives or raises its outcomes in order, and sleeps for a number."""

    unsupported_settings = frozenset()

    def __init__(self, outcomes):
        super().__init__()
        self.outcomes, self.got = list(outcomes), []

    async def request(self, *request):
        self.got.append(request)
        outcome = self.outcomes.pop(0)
        if isinstance(outcome, int):
            await asyncio.sleep(outcome)
            return reply()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    count_tokens = request

    async def compact_messages(self, context, *, instructions=None):
        return await self.request(context.messages, context.model_settings, instructions)


class Connected:
    def __init__(self, clock, *outcomes, **options):
        given = {"max_retries": 2, "timeout": None, "headers": {}, "prices": None, "normal_finish_reasons": ()}
        self.clock, self.server, self.log = clock, Server(outcomes), Log()
        self.model = ConnectionModel(self.server, ConnectionOptions(**given | options), self.log)

    def run(self, call):
        async def keep():
            self.result = await call

        self.seconds = self.clock.run(keep())
        return self.result

    def ask(self, settings=None, messages=MESSAGES):
        return self.run(self.model.request(messages, settings, PARAMETERS))


@pytest.fixture
def connect(monkeypatch):
    monkeypatch.setattr("random.uniform", max)
    clock = Clock(monkeypatch, connection, pace)
    return lambda *outcomes, **options: Connected(clock, *outcomes, **options)


def test_each_retry_is_logged_with_its_cause_and_its_wait(connect):
    it = connect(ModelHTTPError(503, "m"), reply("abort"), KeyError("choices"), reply(), max_retries=3)
    assert (it.ask().text, it.seconds) == ("hello", 3.5)
    assert it.log == [
        "test:test failed with HTTP 503. Asking again in 0.5 s.",
        "test:test failed with a reply that ended with 'abort'. Asking again in 1.0 s.",
        "test:test failed with ModelInvalidResponseError. Asking again in 2.0 s.",
    ]


def test_the_last_failure_says_where_the_request_goes_next(connect):
    it = connect(reply(finish_reason="error"))
    it.model.fallback_note = "Trying 'spare'."
    with pytest.raises(BrokenReply, match="ended with 'error'") as raised:
        it.ask({"max_retries": 0})
    assert (it.log, raised.value.model_name) == (
        ["test:test failed with a reply that ended with 'error'. Trying 'spare'."],
        "m",
    )


def test_a_rate_limit_uses_no_retry_keeps_the_tasks_pace_and_is_logged_once_a_minute(connect):
    it = connect(*[ModelRateLimitError("m", "slow down")] * 9, reply(), max_retries=0)
    it.model.backoff = Backoff(Pace(requests_per_minute=6))
    assert (it.ask().text, round(it.seconds)) == ("hello", 80)
    assert it.log == ["test:test is at its rate limit, so the task slows down."] * 2


@pytest.mark.parametrize(("settings", "seconds"), [(None, 9), ({"timeout": 2.5}, 2.5)])
def test_each_attempt_has_the_whole_timeout(connect, settings, seconds):
    it = connect(10, 10, timeout=9, max_retries=1)
    began = it.clock.now
    with pytest.raises(ModelTimeoutError, match=f"test:test did not finish .* timeout of {seconds} s") as raised:
        it.ask(settings)
    assert (it.clock.now - began, raised.value.model_name) == (pytest.approx(2 * seconds + 0.5), "test")


def test_another_timeout_is_not_taken_for_the_connections(connect):
    with pytest.raises(TimeoutError, match="of a hook"):
        connect(TimeoutError("of a hook"), timeout=9).ask()


SENT = {"max_retries": 0, "timeout": 9, "seed": 1, "extra_headers": {"X-Kept": "a", "x-team": "mine"}}
GIVEN = {"seed": 1, "extra_headers": {"x-team": "mine"}}
OPTIONS = {"timeout": 9, "headers": {"X-Kept": "a", "X-Team": "theirs"}}


@pytest.mark.parametrize("method", ["request", "count_tokens"])
def test_every_call_has_the_connections_settings_under_the_tasks_and_its_retries(connect, method):
    it = connect(ModelHTTPError(503, "m"), answer := reply(), **OPTIONS)
    assert it.run(getattr(it.model, method)(MESSAGES, GIVEN, PARAMETERS)) is answer
    assert it.server.got == [(MESSAGES, SENT, PARAMETERS)] * 2


def test_so_has_a_compaction_and_it_is_counted_and_priced(connect):
    it = connect(ModelHTTPError(503, "m"), reply(tokens=0), prices=Prices(input=1000, output=0), **OPTIONS)
    context = ModelRequestContext(
        model=it.model, messages=MESSAGES, model_settings=GIVEN, model_request_parameters=PARAMETERS
    )
    usage = it.run(it.model.compact_messages(context, instructions="Keep names.")).usage
    assert (it.server.got, usage.input_tokens, usage.cost) == (
        [(MESSAGES, SENT, "Keep names.")] * 2,
        110,
        Decimal("0.11"),
    )


def test_a_setting_that_the_model_lacks_is_not_sent(connect):
    it = connect(reply(), timeout=9)
    it.server.unsupported_settings = {"timeout", "max_retries"}
    it.ask()
    assert it.server.got[0][1] == {}


def test_estimated_usage_is_said_once(connect):
    it = connect(reply(), reply(tokens=0), reply(tokens=0))
    assert [(it.ask().usage.input_tokens, len(it.log)) for _ in range(3)] == [(10, 0), (110, 1), (110, 1)]
    assert it.log == ["test:test reported no usage, so its tokens and their cost are an estimate."]


def test_a_reply_that_is_to_be_continued_is_only_priced(connect):
    paused = reply("pause_turn", parts=[], state="suspended")
    assert connect(paused, prices=Prices(input=1000, output=0)).ask().usage.cost == Decimal("0.01")
    require_whole(paused)


@pytest.mark.parametrize(
    ("broken", "said"),
    [
        (reply(parts=[]), "ValueError: it has nothing in it"),
        (reply(parts=[TextPart(None)]), "ValueError: it has a part that lacks its text"),
        (UnexpectedModelBehavior("no JSON"), "no JSON"),
    ],
)
def test_a_body_that_is_no_reply_is_the_servers_fault(connect, broken, said):
    with pytest.raises(
        ModelInvalidResponseError, match=f"test:test gave no reply that could be read.*{said}"
    ) as raised:
        connect(broken, max_retries=0).ask()
    assert raised.value.model_name == "test"


@pytest.mark.parametrize(
    ("ended", "error", "said"),
    [
        (reply("MAX_TOKENS"), OutputTokenLimitExceeded, "at its token limit"),
        (reply("refusal"), ContentFilterError, "by a content filter"),
        (reply("MALFORMED_FUNCTION_CALL", finish_reason="error"), UnexpectedModelBehavior, "'MALFORMED_FUNCTION_CALL'"),
        (reply("stop", finish_reason="error"), BrokenReply, "ended with 'stop'"),
        (reply(state="incomplete"), BrokenReply, "before the end of its stream"),
    ],
)
def test_each_ending_that_is_no_result_has_its_own_error(ended, error, said):
    with pytest.raises(error, match=said) as raised:
        require_whole(ended)
    assert (type(raised.value), getattr(raised.value, "reply", ended)) == (error, ended)


def of_words(count, *more):
    """A thousand of them are spread over each place where a request can have any."""
    some = "word " * 250
    parts = [
        SystemPromptPart(some),
        ToolReturnPart("t", {"rows": [some]}),
        UserPromptPart([TextContent(some), "配送" * 500]),
    ]
    return [ModelRequest([*parts, UserPromptPart("word " * (count - 1001) + "- " * 50)]), *more]


def test_a_prompt_is_cut_if_it_has_over_two_words_for_each_token(connect):
    assert connect(reply(tokens=1001)).ask(messages=of_words(2002))
    with pytest.raises(PromptCut, match="2,003 words, and the server read only 1,001 tokens") as raised:
        connect(cut := reply(tokens=1001)).ask(messages=of_words(2003))
    assert (raised.value.reply, raised.value.model_name) == (cut, "m")


@pytest.mark.parametrize(
    ("tokens", "settings", "more"),
    [(1000, None, []), (1001, {"openai_truncation": "auto"}, []), (1001, None, [ModelResponse([CompactionPart("…")])])],
)
def test_but_not_if_the_count_is_small_or_the_server_was_to_shorten_it(connect, tokens, settings, more):
    assert connect(reply(tokens=tokens)).ask(settings, of_words(9000, *more)).text == "hello"
