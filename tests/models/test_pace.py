import asyncio

import pytest

from airflow_provider_agents.models import pace
from airflow_provider_agents.models.pace import Backoff, Pace
from tests.support.clock import Clock


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch, pace)


async def turns(limit, count, *tokens):
    await asyncio.gather(*(limit.wait(*tokens) for _ in range(count)))


@pytest.mark.parametrize(
    ("rates", "tokens", "seconds"),
    [((30, None), [500], 20), ((None, 6000), [500], 50), ((30, 6000), [100], 20), ((None, 60), [], 0), ((), [9], 0)],
)
def test_the_eleventh_request_waits_for_the_rate_that_binds(clock, rates, tokens, seconds):
    assert clock.run(turns(Pace(*rates), 11, *tokens)) == seconds


@pytest.mark.parametrize(("expected", "used", "seconds"), [(500, 900, 9), (500, 300, 3), (500, 10, 2), (10, 300, 3)])
def test_the_next_turn_goes_by_what_the_last_request_really_used(clock, expected, used, seconds):
    clock.run(turns(limit := Pace(30, 6000), 1, expected))
    limit.correct(expected, used)
    assert clock.run(turns(limit, 1)) == seconds


def test_the_refusals_of_one_wave_slow_down_once_and_each_answer_speeds_up(clock):
    backoff = Backoff(Pace())
    sent_at, clock.now = clock.now, clock.now + 1
    assert all(backoff.note_refusal(sent_at, None) for _ in range(5))
    assert backoff.seconds_for(1, 0) == 0.02
    backoff.note_refusal(clock.now, None)
    assert clock.run(turns(backoff, 2)) == 2 * 0.026
    backoff.note_answer()
    assert backoff.seconds_for(1, 0) == pytest.approx(0.026 * 0.9)
    gaps = [backoff.note_answer() or backoff.seconds_for(1, 0) for _ in range(16)]
    assert gaps[-2:] == [pytest.approx(0.026 * 0.9**16), 0]


def test_no_request_goes_before_the_time_that_a_server_named(clock):
    backoff = Backoff(Pace())
    backoff.note_refusal(clock.now, 7)
    backoff.note_refusal(clock.now, 3)
    assert clock.run(turns(backoff, 1)) == 7


def test_patience_ends_after_ninety_seconds_with_no_answer(clock):
    backoff = Backoff(Pace())
    assert [backoff.note_refusal(clock.now, wait) for wait in (90, 91)] == [True, False]
    clock.now += 90
    assert [backoff.note_refusal(clock.now, wait) for wait in (None, 1)] == [True, False]
    backoff.note_answer()
    assert backoff.note_refusal(clock.now, 90)
