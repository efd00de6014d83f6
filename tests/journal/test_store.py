"""The journal on a store that fails, that loses writes, or that a newer try has taken over."""

import asyncio

import pytest

from airflow_provider_agents.errors import JournalDamaged, JournalError, RunStopped, Superseded
from airflow_provider_agents.hitl.mailbox import Mailbox
from airflow_provider_agents.hitl.questions import Question
from airflow_provider_agents.journal import store as store_module
from airflow_provider_agents.journal.entries import Usage
from airflow_provider_agents.journal.journal import mark_reset, mark_succeeded
from airflow_provider_agents.journal.reader import JournalReader
from airflow_provider_agents.journal.store import Store
from tests.support.clock import Clock
from tests.support.journals import RefusingStore, opened, step

pytestmark = pytest.mark.asyncio

QUESTION = Question(code="c", kind="review", subject="", content="")


async def with_steps(names, state=None, **attempt):
    journal = await opened(state := state or RefusingStore(), **attempt)
    for name in names:
        await journal.append(step(name, usage=Usage(requests=1)))
    return journal, state


def names(journal):
    return "".join(entry.step for entry in journal.active())


@pytest.mark.parametrize(
    ("act", "said"),
    [
        (lambda it: it.append(step()), "write the step a to"),
        (lambda it: it.rest(), "read the journal's head from"),
        (lambda it: it.store.in_turn("tidy", lambda: None), "read the journal's head from"),
        (lambda it: Store(None).in_turn("tidy", lambda: 1 / 0), "tidy"),
        (lambda it: Mailbox(it.store).question(), "read the open question from"),
        (lambda it: Mailbox(it.store).reply(), "read the answer from"),
        (lambda it: Mailbox(it.store).open(QUESTION), "write the open question to"),
        (lambda it: Mailbox(it.store).close(), "delete the answer from"),
        (lambda it: type(it)(it.state, it.context).open(), "read the journal's head from"),
    ],
)
async def test_a_store_that_is_down_is_named_with_what_was_being_done(act, said):
    journal, state = await with_steps("")
    state.refuses = lambda verb, key: True
    with pytest.raises(JournalError, match=f"^Could not {said} the task state store: (it is down|division by zero)$"):
        await act(journal)


@pytest.mark.parametrize(
    ("fenced_by_airflow", "options", "calls"),
    [
        (True, {}, "set k, delete k"),
        (True, {"fenced": True}, "get journal, set k, delete k"),
        (True, {"verify": True}, "get journal, set k, get k, delete k"),
        (False, {}, "get journal, set k, get journal, delete k"),
    ],
)
async def test_a_write_looks_for_a_newer_try_only_where_it_must(fenced_by_airflow, options, calls):
    journal, state = await with_steps("", fenced_by_airflow=fenced_by_airflow)
    state.calls.clear()
    await journal.store.set("k", 1, "it", **options)
    await journal.store.delete("k", "it")
    assert ", ".join(state.calls) == calls


async def test_a_step_looks_for_a_newer_try_once_a_second_has_passed_with_no_write(monkeypatch):
    clock = Clock(monkeypatch, store_module)
    journal, state = await with_steps("a")
    for seconds, reads in (1, 0), (0.5, 1), (1, 0):
        clock.now, state.calls = clock.now + seconds, []
        await asyncio.gather(*(journal.require_current() for _ in range(3)))
        assert len(state.calls) == reads
    clock.now += 2
    await opened(state, try_number=2)
    with pytest.raises(Superseded, match="A newer try has begun"):
        await journal.require_current()
    state.calls.clear()
    await journal.close()
    assert state.calls == []


async def test_a_write_that_was_accepted_and_lost_is_found_by_reading_it_back():
    state = RefusingStore()
    state.set = lambda key, value: None
    with pytest.raises(JournalError, match="accepted the journal's head and did not keep it"):
        await opened(state)


async def test_a_write_that_landed_counts_though_its_reply_was_lost():
    journal, state = await with_steps("a")
    write = state.set
    state.set = lambda key, value: write(key, value) or 1 / 0
    await journal.append(step("b", usage=Usage(requests=1)))
    state.set = write
    assert (names(await opened(state, try_number=2)), journal.spent.requests) == ("ab", 2)


@pytest.mark.parametrize("later", ["", "cd"])
async def test_a_write_that_failed_leaves_no_gap(later):
    journal, state = await with_steps("a")
    failures = iter([True])
    state.refuses = lambda verb, key: (verb, key) == ("set", "step/1") and next(failures, False)
    await asyncio.gather(*(journal.append(step(name)) for name in "b" + later), return_exceptions=True)
    assert (journal.head.end, journal.head.last) == ((4, "the step d") if later else (1, "the step a"))
    with pytest.raises(JournalError, match="write the step b"):
        journal.raise_fault()
    assert names(await opened(state, try_number=2)) == "a" + later


@pytest.mark.parametrize(
    ("lost", "is_closed", "said"),
    [
        ([1], False, r"1 \(the step b\)"),
        ([1, 2], False, r"1 \(the one after the step a\)"),
        ([0, 1], True, r"0 \(the first\)"),
        (range(2, 10), False, r"2 \(the one after the step b\)"),
        ([10], True, r"10 \(the step k\)"),
    ],
)
async def test_a_missing_step_is_named_as_well_as_can_be(lost, is_closed, said):
    journal, state = await with_steps("abcdefghijk")
    if is_closed:
        await journal.close()
    for index in lost:
        del state.values[f"agents/step/{index}"]
    with pytest.raises(JournalDamaged, match=f"Step {said} is missing"):
        await opened(state, try_number=2)


async def test_a_new_start_deletes_the_old_steps_once_and_keeps_what_they_cost():
    journal, state = await with_steps("ab")
    for start, deleted in enumerate([["step/0", "step/1"], ["step/2"]], 1):
        mark_reset(state)
        state.calls.clear()
        journal, _ = await with_steps("c", state)
        await journal.close()
        assert [call.removeprefix("delete ") for call in state.calls if "delete" in call] == deleted
        assert (journal.head.generation, journal.head.earlier_usage.requests, names(journal)) == (start, start + 1, "c")
    assert sum(charge.usage.requests for charge in journal.head.bill.charges) == 4


async def test_a_corrupt_head_is_named_and_can_be_reset():
    _, state = await with_steps("a")
    state.values["agents/journal"] = '{"format": 3}'
    for read in mark_succeeded, lambda it: JournalReader.open(it, None):
        with pytest.raises(JournalDamaged, match="record of its head is corrupt"):
            read(state)
    assert mark_reset(state)
    assert (await opened(state)).head.generation > 10**9


async def test_a_try_that_cannot_be_the_latest_does_not_open_the_journal():
    with pytest.raises(RunStopped, match="deleted or expired while it waited"):
        await opened(resumed=True)
    _, state = await with_steps("a", try_number=3)
    with pytest.raises(Superseded, match="Try 3 has begun"):
        await opened(state, try_number=2)


@pytest.mark.parametrize("count", [0, 1, 2, 3, 7, 8, 100])
async def test_a_reader_finds_the_end_of_a_running_try_in_few_reads(count):
    _, state = await with_steps("x" * count)
    reads, many = [], state.many
    state.many = lambda keys: reads.append(keys) or many(keys)
    assert (JournalReader.open(state, None).end(), len(reads) <= 3 * count.bit_length() + 1) == (count, True)


async def test_a_reader_counts_the_steps_that_have_expired_and_names_a_corrupt_one():
    _, state = await with_steps("abcd")
    del state.values["agents/step/0"], state.values["agents/step/2"]
    reader = JournalReader.open(state, None)
    assert ([entry.step for entry in reader.entries(range(4))], reader.missing) == (["b", "d"], 2)
    state.values["agents/step/3"] = '{"format": 3}'
    with pytest.raises(JournalDamaged, match="record of step 3 is corrupt"):
        list(reader.entries([3]))
