"""Questions that the agent asks."""

import itertools

import pytest
from airflow.providers.agents import AgentConfigError, AgentDefinition, AskHumanToolset
from pydantic_ai import Agent

from airflow_provider_agents.testing import ScriptedModel, answer, approve, call, reject, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import DyingStore, agent, sandbox
from tests.support.tables import labelling

OPTIONS = [{"label": "Red", "description": "Warm."}, {"label": "Blue"}]
QUESTIONS = [
    {"header": "One", "question": "Which?", "options": OPTIONS},
    {"header": "Many", "question": "Which others?", "options": OPTIONS, "multi_select": True},
    {"header": "Own", "question": "And?", "options": OPTIONS},
]


def results(turn):
    return repr(turn.results)


def asking(*calls, answers):
    return run_task(agent(toolsets=[AskHumanToolset()]), ScriptedModel(list(calls), results), answers=answers)


def test_the_model_gets_each_answer_or_is_told_that_there_is_none():
    calls = (call("ask_human", question=text) for text in ("Größe?", "Why?"))
    run = asking(*calls, answers=[approve(), answer("XL 😀"), reject("No idea.")])
    assert [(question.kind, question.text) for question in run.questions] == [
        *[("text", "Größe?")] * 2,
        ("text", "Why?"),
    ]
    assert run.output == repr(["XL 😀", "The person declined to answer. The reason: No idea."])


def test_with_choices_the_answer_must_be_one_in_any_case():
    run = asking(
        call("ask_human", question="Which?", choices=["Red", "Blue"]), answers=[answer("green"), answer("BLUE")]
    )
    assert (run.output, "none of the choices: Red, Blue" in run.questions[1].notice) == ("['Blue']", True)


def test_words_do_not_approve_an_output():
    run = run_task(agent(enable_hitl_review=True), ScriptedModel("a"), answers=[answer("no"), approve()])
    assert len(run.questions) == 2


@pytest.mark.slow
def test_a_child_asks_once_wherever_the_task_dies():
    kid = AgentDefinition(llm_conn_id="kid", toolsets=[AskHumanToolset()])
    for fatal in itertools.count(1):
        root = ScriptedModel(call("subagent_kid", input="Go."), results)
        models = {"root": root, "kid": ScriptedModel(call("ask_human", question="Who?"), results)}
        task = agent(llm_conn_id="root", subagents={"kid": kid}, durable=True)
        run = Instance(task, models, DyingStore(fatal, lands=bool(fatal % 2))).finish([answer("Nobody")])
        assert "Nobody" in run.output
        if run.tries == 1:
            break
    assert fatal > 8


def test_it_is_refused_with_what_cannot_wait():
    with pytest.raises(AgentConfigError, match=r"asks a person .* the sandbox at toolsets"):
        agent(toolsets=[AskHumanToolset(), sandbox()])
    with pytest.raises(AgentConfigError, match=r"asks a person .* AgentTableOperator"):
        labelling(toolsets=[AskHumanToolset()])


@pytest.mark.parametrize("who", ["people", "the answerer", "people, told by the answerer"])
def test_the_harnesss_ask_user_gives_what_it_does_in_plain_pydantic_ai(who):
    harness = pytest.importorskip("pydantic_ai_harness.ask_user")
    told = []

    async def answerer(request):
        told.append(request)
        given = [("One", ("Red",), None), ("Many", ("Red", "Blue"), None), ("Own", (), "Grün")]
        answers = (harness.AskUserAnswer(header=h, selected=s, custom_answer=c) for h, s, c in given)
        return harness.AskUserResponse(answers=tuple(answers))

    async def notify(ctx, request, token):
        told.append(request)

    model = ScriptedModel(call("ask_user_question", questions=QUESTIONS), results)
    expected = Agent(model, capabilities=[harness.AskUser(answerer=answerer)]).run_sync("Go.").output
    told.clear()
    function = {"people": None, "the answerer": answerer}.get(who, notify)
    task = agent(capabilities=[harness.AskUser(answerer=function)], durable=True, enable_hitl_review=True)
    answers = [] if function is answerer else [answer("red"), answer("Red, blue"), answer("Grün")]
    assert run_task(task, model, answers=[*answers, approve()]).output == expected
    assert len(told) == bool(function)
