import json
from concurrent.futures import wait

import pytest
from airflow.providers.agents import JournalError
from airflow.sdk import get_current_context

from airflow_provider_agents.runtime.thread import Killed
from airflow_provider_agents.testing import ScriptedModel, call
from airflow_provider_agents.testing.task import Instance, MemoryStore
from tests.support.agents import Bank, agent, retry
from tests.support.tables import labelling, notes

TOOL_STEP = "agents/step/1"


def instance_of(bank, store=None):
    model = ScriptedModel(call("pay", to="a"), call("pay", to="b"), ConnectionError("down"))
    return Instance(agent(durable=True, toolsets=[bank.tools()]), model, store or MemoryStore())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda record: None, "is missing"),
        (lambda record: "text", "is corrupt"),
        (lambda record: {**record, "json": record["json"].replace("paid a", "paid z")}, "is corrupt"),
        (lambda record: {**record, "format": 99}, "has format 99.*Upgrade"),
    ],
)
def test_a_damaged_entry_is_named_and_nothing_runs(damage, cause):
    instance = instance_of(bank := Bank())
    with pytest.raises(ConnectionError):
        instance.attempt()
    instance.store.values[TOOL_STEP] = json.dumps(damage(instance.store.get(TOOL_STEP)))
    with pytest.raises(JournalError, match=rf"tep 1 \(tool 'pay' of reply 1\) {cause}"):
        retry(instance).attempt()
    assert bank.paid == ["a", "b"]


def test_a_write_that_fails_stops_the_run_and_names_the_step():
    class Full(MemoryStore):
        def set(self, key, value):
            if key == TOOL_STEP:
                raise OSError("disk full")
            super().set(key, value)

    with pytest.raises(JournalError, match=r"write tool 'pay' of reply 1 .* disk full"):
        instance_of(bank := Bank(), Full()).attempt()
    assert bank.paid == ["a"]


class Mute(MemoryStore):
    """Keeps one step, and does not say so."""

    def __init__(self, index):
        super().__init__()
        self.unanswered = [f"agents/step/{index}"]

    def set(self, key, value):
        super().set(key, value)
        if key in self.unanswered:
            self.unanswered.clear()
            raise TimeoutError("no reply")


@pytest.mark.parametrize("index", range(6))
def test_a_step_whose_write_got_no_reply_is_not_lost_to_a_parallel_call(index):
    bank, model = Bank(), ScriptedModel([call("pay", to=name) for name in "abc"], "Paid.")
    Instance(agent(durable=True, retries=1, toolsets=[bank.tools()]), model, store := Mute(index)).finish()
    assert (store.unanswered, sorted(bank.paid), len(model.requests)) == ([], ["a", "b", "c"], 2)


@pytest.mark.parametrize("index", range(3))
def test_nor_to_another_row_of_a_table(index, new_db):
    notes(new_db("sqlite"), list("abcdef"))
    bank, model = Bank(), ScriptedModel(lambda turn: call("pay", to=turn.prompt), "Paid.")
    task = labelling(durable=True, retries=1, toolsets=[bank.tools()], concurrency=3)
    Instance(task, model, store := Mute(index)).finish()
    assert (store.unanswered, sorted(bank.paid), len(model.requests)) == ([], list("abcdef"), 12)


class RefusingAtSigterm(MemoryStore):
    """Has the task told to stop during one write, and refuses that write once the run is cancelled."""

    def __init__(self, index):
        super().__init__()
        self.refused = [f"agents/step/{index}"]

    def set(self, key, value):
        if key in self.refused:
            self.refused.clear()
            (task := get_current_context()["task"]).on_kill()
            wait([task._thread._outcome], 20)
            raise OSError("disk full")
        super().set(key, value)


@pytest.mark.parametrize("index", [0, 2])
@pytest.mark.parametrize("is_table", [False, True])
def test_a_write_that_fails_as_the_task_is_stopped_leaves_no_gap(index, is_table, new_db):
    notes(new_db("sqlite"), ["a"])
    bank, model = Bank(), ScriptedModel(call("pay", to="a"), "Paid.")
    task = (labelling if is_table else agent)(durable=True, toolsets=[bank.tools()])
    with pytest.raises(Killed):
        (instance := Instance(task, model, RefusingAtSigterm(index))).attempt()
    retry(instance).attempt()
    assert (len(bank.paid), len(model.requests)) == (1, 3)


def test_a_store_that_keeps_nothing_is_found_before_any_step():
    class Forgetful(MemoryStore):
        def set(self, key, value):
            pass

    with pytest.raises(JournalError, match="did not keep it"):
        instance_of(bank := Bank(), Forgetful()).attempt()
    assert bank.paid == []
