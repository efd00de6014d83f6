import re

import pytest
from pydantic_ai import FunctionToolset, ModelRetry, Tool

from airflow_provider_agents.runtime.step_logger import StepLogger
from airflow_provider_agents.testing import ScriptedModel, approve, call, run_task
from tests.support.agents import Log, agent
from tests.support.journals import step


def lines(log):
    return re.sub(r"\d+\.\d+ s", "… s", re.sub(r"\b[0-9a-f]{10}\b", "CODE", str(log))).splitlines()


async def rate(currency: str) -> float:
    if currency != "€":
        raise ModelRetry("Unknown.")
    return 1.1


def test_each_step_is_a_group_and_a_retry_says_what_it_replays(log):
    model = ScriptedModel(call("rate", currency="X"), call("rate", currency="€"), "Done.")
    run_task(agent(durable=True, toolsets=[FunctionToolset([rate])]), model, crash_at=3)
    first_try = """\
Got model reply 1 (… s, 10 tokens in, 5 out)
Running tool 'rate' of reply 1: {"currency": "X"}
::group::tool 'rate' of reply 1 (… s, not successful)
arguments: {"currency": "X"}
retry: Unknown.
::endgroup::"""
    second_try = """\
Replayed model reply 1 from try 1
Replayed tool 'rate' of reply 1 from try 1
Replayed model reply 2 from try 1
Running tool 'rate' of reply 2 again: it may have been in flight when a try ended.
Running tool 'rate' of reply 2: {"currency": "€"}
::group::tool 'rate' of reply 2 (… s)
arguments: {"currency": "€"}
returned: 1.1
::endgroup::
::group::model reply 3 (… s, 10 tokens in, 5 out)
text: Done.
::endgroup::
Ran 2 steps and replayed 3 in … s. Over all tries: 3 requests, 1 tool call, 30 tokens in, 15 out, cost unknown."""
    assert (lines(log)[:6], lines(log)[-13:]) == (first_try.splitlines(), second_try.splitlines())


def test_a_question_is_logged_with_the_commands_that_answer_it_and_then_with_who_did(log):
    task = agent(toolsets=[FunctionToolset([Tool(rate, requires_approval=True)])])
    run_task(task, ScriptedModel(call("rate", currency="€"), "Done."), answers=[approve(reason="Fine.")])
    asked = """\
Waiting for a person. Approve a call of rate [CODE]
{
  "tool": "rate",
  "arguments": {
    "currency": "€"
  }
}
Answer under Required Actions, or with one of:
airflow agents answer CODE --approve
airflow agents answer CODE --reject --reason TEXT
"""
    answered = (
        "::group::the answer to question CODE (… s)\ndecision: approve\nby: the scripted reviewer\ncomment: Fine."
    )
    assert [part in "\n".join(lines(log)) for part in (asked, answered)] == [True, True]
    assert "again" not in str(log)


@pytest.fixture
def logger():
    return StepLogger(Log(), lambda text: text.replace('"key"', "***"))


def test_a_value_is_masked_before_it_is_escaped_or_cut_and_cannot_end_its_group(logger):
    logger.show("A\n  title" + "x" * 153, ["x" * 1995 + '"key"'])
    logger.show("B", {"key": "::endgroup:: ##[group]"})
    logger.lines("y" * 20_001)
    assert logger.log == [
        f'A title{"x" * 151}… (2 more characters): ["{"x" * 1995}***… (2 more characters)',
        'B: {***: ": :endgroup:: # #[group]"}',
        "y" * 20_000 + "… (1 more characters)",
    ]


def test_a_failure_is_that_of_the_innermost_step_that_raised_it_or_its_cause(logger):
    inner, outer = ValueError('"key"'), RuntimeError("wrapped")
    outer.__cause__ = inner
    logger.raised(step("inner"), inner)
    logger.raised(step("outer"), inner)
    found = [(it.label, it.shown["Error"]) for it in map(logger.failure, [inner, outer, KeyError()])]
    assert [label for label, _ in found] == ["the step inner", "the step inner", "the run"]
    assert found[0][1] == "ValueError: ***"
