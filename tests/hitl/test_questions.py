import itertools
from datetime import UTC, datetime, timedelta

import pytest
from airflow.sdk import task
from airflow.sdk.exceptions import AirflowFailException
from pydantic import BaseModel
from pydantic_ai import ApprovalRequired, CallDeferred, DeferredToolResults, FunctionToolset, RunContext
from pydantic_ai.capabilities import HandleDeferredToolCalls

from airflow_provider_agents.testing import ScriptedModel, approve, call, reject, request_changes, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import Bank, agent, clear, entries, retry, waits


class Verdict(BaseModel):
    score: int


def drafts():
    return ScriptedModel("one", "two", "three")


def answers_in(instance):
    return [entry.data for entry in entries(instance.store) if entry.kind == "answer"]


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize(("output_type", "output"), [(list[str], ["a", "b"]), (Verdict, Verdict(score=1)), (int, 0)])
def test_an_approved_output_keeps_its_type(output_type, output, durable):
    model = ScriptedModel(output)
    run = run_task(agent(enable_hitl_review=True, output_type=output_type, durable=durable), model, answers=[approve()])
    assert (run.output, type(run.output), len(model.requests), run.tries) == (output, type(output), 1, 1)


def test_feedback_reaches_the_agent_with_its_history():
    run = run_task(agent(enable_hitl_review=True), model := drafts(), answers=[request_changes("Shorter."), approve()])
    assert (run.output, [question.content for question in run.questions]) == ("two", ["one", "two"])
    said = [part.content for message in model.requests[-1].messages for part in message.parts]
    assert (said[:2], said[-1].endswith("Shorter.")) == (["Go.", "one"], True)


def test_a_typed_output_can_be_revised():
    work = agent(enable_hitl_review=True, output_type=list[str])
    assert run_task(work, ScriptedModel(["a"], ["b"]), answers=[request_changes("B."), approve()]).output == ["b"]


def test_a_reviewer_who_always_asks_for_changes_ends_the_task_at_the_limit():
    work, model = agent(enable_hitl_review=True, max_hitl_iterations=2, retries=3), drafts()
    with pytest.raises(AirflowFailException, match="max_hitl_iterations is 2"):
        run_task(work, model, answers=itertools.repeat(request_changes("More.")))
    assert len(model.requests) == 2


def test_a_rejection_fails_the_task_and_clearing_it_asks_again():
    instance = Instance(agent(enable_hitl_review=True, durable=True, retries=3), model := drafts())
    with pytest.raises(AirflowFailException, match="Rejected by the scripted reviewer: Wrong"):
        instance.finish([reject("Wrong")])
    assert (clear(instance).finish([approve()]).output, len(model.requests)) == ("one", 1)


@pytest.mark.parametrize("durable", [False, True])
def test_one_payment_is_approved_one_rejected_and_their_sibling_runs_once(durable):
    bank, other = Bank(), Bank()
    model = ScriptedModel([call("pay", to="alice"), call("free_pay", to="x"), call("pay", to="bob")], "done")
    work = agent(durable=durable, toolsets=[bank.tools(requires_approval=True), other.tools().prefixed("free")])
    run = run_task(work, model, answers=[approve(), reject("Not bob.")])
    assert [question.content["arguments"] for question in run.questions] == [{"to": "alice"}, {"to": "bob"}]
    assert (bank.paid, other.paid, len(model.requests)) == (["alice"], ["x"], 2)
    assert model.requests[-1].results[-1].endswith("The reason: Not bob.")


def test_a_tool_can_ask_for_approval_as_it_runs():
    def pay(ctx: RunContext, amount: int):
        if amount > 100 and not ctx.tool_call_approved:
            raise ApprovalRequired({"limit": 100})
        return amount

    model = ScriptedModel(call("pay", amount=1), call("pay", amount=500), lambda turn: str(turn.results))
    run = run_task(agent(toolsets=[FunctionToolset([pay])]), model, answers=[approve()])
    assert (run.output, run.questions[0].content["details"]) == ("[1, 500]", {"limit": 100})


def test_a_handler_of_the_authors_answers_first():
    def handle(ctx, requests):
        return DeferredToolResults(approvals={c.tool_call_id: True for c in requests.approvals if c.args["to"] == "a"})

    bank = Bank()
    work = agent(toolsets=[bank.tools(requires_approval=True)], capabilities=[HandleDeferredToolCalls(handle)])
    run = run_task(work, ScriptedModel([call("pay", to="a"), call("pay", to="b")], "done"), answers=[reject()])
    assert (bank.paid, len(run.questions)) == (["a"], 1)


def test_a_deferred_result_that_nothing_delivers_fails_the_task():
    def later():
        raise CallDeferred

    with pytest.raises(AirflowFailException, match="'later' deferred its result"):
        run_task(agent(toolsets=[FunctionToolset([later])]), ScriptedModel(call("later")))


@pytest.mark.parametrize("stale", ["code", "no code"])
def test_a_round_1_answer_sent_in_round_2_changes_nothing(stale):
    instance = Instance(agent(enable_hitl_review=True), model := drafts())
    first = waits(instance)
    instance.answer(request_changes("More."))
    second = waits(instance, resumed=True)
    instance.answer(approve())
    instance.event["params_input"] = {"code": first.code} if stale == "code" else {}
    again = waits(instance, resumed=True)
    assert (again.code, len(model.requests), len(answers_in(instance))) == (second.code, 2, 1)
    assert f"and the open question is {second.code}" in again.notice


def test_an_answer_is_not_applied_to_an_output_that_changed_meanwhile():
    instance = Instance(agent(enable_hitl_review=True), drafts())
    first = waits(instance)
    instance.answer(approve())
    instance.task = agent(enable_hitl_review=True, agent_params={"instructions": "New."})
    instance.model = ScriptedModel("other")
    second = waits(instance, resumed=True)
    assert (second.content, second.code != first.code, answers_in(instance)) == ("other", True, [])


@pytest.mark.parametrize(("late", "decision"), [(False, "approve"), (True, "timeout")])
def test_an_answer_racing_the_timeout_gives_one_recorded_decision(late, decision):
    instance = Instance(agent(enable_hitl_review=True, durable=True, hitl_timeout=timedelta(hours=1)), drafts())
    deadline = waits(instance).deadline
    instance.answer(approve())
    instance.event["responded_at"] = deadline + timedelta(milliseconds=1 if late else -1)
    instance.store.crash_at = [1]
    with pytest.raises(Exception, match="killed by the test"):
        instance.attempt(resumed=True)
    # The other side of the race arrives after the first was recorded.
    instance.event = {**instance.event, "responded_at": datetime.now(UTC)} if late else {"error": "timeout"}
    if late:
        with pytest.raises(AirflowFailException, match="within hitl_timeout"):
            retry(instance).attempt()
    else:
        assert retry(instance).attempt().output == "one"
    assert [answer["decision"] for answer in answers_in(instance)] == [decision]


@pytest.mark.parametrize(
    "event",
    [
        {"error": "The response timeout has passed.", "error_type": "timeout"},
        {"timedout": True, "chosen_options": ["Approve"], "params_input": {}, "responded_by_user": None},
    ],
)
def test_a_timeout_never_approves_a_tool(event):
    bank = Bank()
    work = agent(toolsets=[bank.tools(requires_approval=True)], hitl_timeout=timedelta(hours=1))
    waits(instance := Instance(work, ScriptedModel(call("pay", to="a"), "done")))
    instance.event = event
    with pytest.raises(AirflowFailException, match="within hitl_timeout"):
        instance.attempt(resumed=True)
    assert bank.paid == []


def test_inputs_that_would_render_anew_hold_still_across_a_resume_and_a_retry():
    clock = itertools.count()

    @task.agent(enable_hitl_review=True, durable=True, system_prompt="{{ tick() }}")
    def work():
        return f"It is {next(clock)}."

    model = ScriptedModel(lambda turn: turn.prompt, lambda turn: turn.instructions)
    answers = [request_changes("More."), approve()]
    run = run_task(work(), model, context={"tick": lambda: next(clock)}, answers=answers, crash_at=2)
    assert ([question.content for question in run.questions], run.tries) == (["It is 1.", "0"], 2)


def test_the_journal_keeps_who_answered_what_and_when_even_without_the_transcript():
    instance = Instance(agent(enable_hitl_review=True, keep_transcript=False), drafts())
    instance.finish([request_changes("More."), approve()])
    (result,) = entries(instance.store)
    kept = [(a["code"], a["decision"], a["by"]["id"], bool(a["at"])) for a in result.data["answers"]]
    first, second = (question.code for question in instance.run.questions)
    assert kept == [(first, "changes", "scripted", True), (second, "approve", "scripted", True)]


def test_a_notifier_hears_of_each_question_once_and_its_failure_is_only_logged(log):
    heard = []
    notifiers = [lambda context: 1 / 0, lambda context: heard.append(context["agent_question"].content)]
    answers = [request_changes(""), request_changes("More."), approve()]
    run_task(agent(enable_hitl_review=True, hitl_notifiers=notifiers), drafts(), answers=answers)
    assert heard == ["one", "two"]
    assert "ZeroDivisionError" in str(log)


def test_a_question_shows_text_as_text():
    model = ScriptedModel("```\n[link](x) \x1b[2J\u202e")
    instance = Instance(agent(enable_hitl_review=True), model)
    body = waits(instance).card(replaceable=True)["body"]
    assert body == "````\n```\n[link](x) \\x1b[2J\\u202e\n````"


@pytest.mark.parametrize("tries_before_the_edit", [0, 1])
def test_an_approval_recorded_by_a_dying_try_is_not_used_for_a_second_call(tries_before_the_edit):
    bank = Bank()

    def paying(system_prompt):
        return agent(durable=True, system_prompt=system_prompt, toolsets=[bank.tools(requires_approval=True)])

    instance = Instance(paying("A"), ScriptedModel(call("pay", to="a"), OSError("outage")))
    instance.store.crash_at = [2]
    waits(instance)
    instance.answer(approve())
    with pytest.raises(Exception, match="killed by the test"):
        instance.attempt(resumed=True)
    for _ in range(tries_before_the_edit):
        with pytest.raises(OSError, match="outage"):
            retry(instance).attempt()
    waits(retry(instance, paying("B"), ScriptedModel(call("pay", to="a"), "done")))
    assert bank.paid == ["a"] * tries_before_the_edit


def test_no_question_or_reply_outlives_a_run_that_died_as_it_recorded_the_answer():
    instance = Instance(agent(durable=True, keep_transcript=False, enable_hitl_review=True), drafts())
    instance.store.crash_at = [2]
    assert instance.finish([approve()]).tries == 2
    assert not {"agents/question", "agents/reply"} & instance.store.values.keys()
