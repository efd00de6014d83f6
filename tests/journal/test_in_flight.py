"""The call that was running when a try ended."""

import pytest
from airflow.providers.agents import AgentConfigError, idempotency_key, unsafe_to_repeat
from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai import FunctionToolset, Tool

from airflow_provider_agents.testing import ScriptedModel, call
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import agent, clear, retry


def killed_while_paying(*replies, **options):
    keys = []

    def pay(to: str):
        keys.append(idempotency_key())
        instance.store.crashed = len(keys) == 1
        return f"paid {to}"

    model = ScriptedModel(call("pay", to="a"), *replies, lambda turn: turn.results[0])
    instance = Instance(agent(durable=True, toolsets=[FunctionToolset([Tool(pay, **options)])]), model)
    with pytest.raises(Exception, match="killed by the test"):
        instance.attempt()
    return retry(instance), keys


def test_it_runs_again_with_the_same_key_and_the_log_says_so(log):
    instance, keys = killed_while_paying(call("pay", to="a"))
    instance.attempt()
    assert keys[0] == keys[1] != keys[2]
    assert str(log).count("again: it may have been in flight") == 1


def test_two_task_instances_get_different_keys():
    assert killed_while_paying()[1] != killed_while_paying()[1]


def test_an_unsafe_one_stops_the_task_until_it_is_cleared():
    instance, keys = killed_while_paying(metadata=unsafe_to_repeat())
    with pytest.raises(AirflowFailException, match="Try 1 started tool 'pay' of reply 1, which is marked unsafe"):
        instance.attempt()
    assert len(keys) == 1
    assert clear(instance).attempt().output == "paid a"
    assert len(keys) == 2


@pytest.mark.parametrize(("found", "output", "runs"), [("found a", "found a", 1), (None, "paid a", 2)])
def test_a_recover_function_decides(found, output, runs):
    asked = []

    def recover(to):
        asked.append((to, idempotency_key()))
        return found

    instance, keys = killed_while_paying(metadata=unsafe_to_repeat(recover))
    assert (instance.attempt().output, len(keys), asked) == (output, runs, [("a", keys[0])])


def test_there_is_no_key_outside_a_tool():
    with pytest.raises(AgentConfigError, match="only inside a tool"):
        idempotency_key()
