"""A run that is killed at any write to the store ends as if it never was."""

import itertools
from collections import Counter

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from pydantic_ai import FunctionToolset, ModelRetry, Tool

from airflow_provider_agents.testing import ScriptedModel, approve, call, request_changes
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import DyingStore, agent

CALLS = st.lists(st.sampled_from(["plain", "plain", "picky", "gated"]), min_size=1, max_size=3)


def play(replies, options, store):
    ran, numbers = Counter(), itertools.count()

    async def plain(n: int):
        ran[n] += 1
        return n * n

    async def picky(n: int):
        ran[n] += 1
        raise ModelRetry(f"Not {n}.")

    tools = FunctionToolset([plain, picky, Tool(plain, name="gated", requires_approval=True)], max_retries=20)
    script = [[call(name, n=next(numbers)) for name in reply] for reply in replies]
    model = ScriptedModel(*script, lambda turn: repr(turn.results), lambda turn: f"again {turn.results!r}")

    def reviewer(question):
        return request_changes("More.") if "output 1" in question.subject else approve()

    instance = Instance(agent(durable=True, toolsets=[tools], **options), model, store)
    answered = []
    run = instance.finish(answered.append(instance.run.questions[-1].code) or reviewer for _ in range(20))
    return run, ran, model, answered


@settings(max_examples=3, phases=[Phase.explicit, Phase.generate])
@example([["gated", "plain", "picky"]], True, False)
@given(st.lists(CALLS, max_size=2), st.booleans(), st.booleans())
@pytest.mark.slow
def test_a_crash_at_any_write_changes_no_output_and_repeats_no_finished_step(replies, review, keep):
    options = {"enable_hitl_review": review, "keep_transcript": keep}
    whole, _, whole_model, whole_answers = play(replies, options, counter := DyingStore(0, True))
    # The last writes come after Airflow has recorded success, so no retry follows them.
    has_inputs_to_erase = not keep and bool(whole_answers)
    for fatal, lands in itertools.product(range(1, counter.writes - has_inputs_to_erase), (False, True)):
        run, ran, model, answered = play(replies, options, store := DyingStore(fatal, lands))
        assert (run.output, run.tries) == (whole.output, 2)
        assert len(answered) == len(whole_answers)
        assert run.xcom["usage"] == whole.xcom["usage"]

        calls = {part.tool_call_id: part.args["n"] for turn in model.requests for part in _calls(turn)}
        finished = [calls[e.call_id] for e in store.recorded if e.kind == "tool" and e.call_id in calls]
        assert all(ran[n] == 1 for n in finished)
        asked = Counter(len(turn.messages) // 2 + 1 for turn in model.requests)
        assert all(asked[entry.turn] == 1 for entry in store.recorded if entry.kind == "model")
        assert len(model.requests) - len(whole_model.requests) in (0, 1)


def _calls(turn):
    return [part for message in turn.messages for part in message.parts if part.part_kind == "tool-call"]
