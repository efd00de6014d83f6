import pytest

from airflow_provider_agents.journal.earlier import keep_answers, keep_failure
from airflow_provider_agents.journal.entries import Head
from tests.support.journals import step


@pytest.mark.parametrize(
    ("head", "was_killed"),
    [({}, True), ({"closed": True}, False), ({"writer": ""}, False), ({"try_number": 3}, False)],
)
def test_only_an_earlier_try_that_never_closed_its_journal_is_said_to_be_killed(head, was_killed):
    keep_failure(head := Head(**{"writer": "w", "try_number": 2, **head}), 3)
    kept = [(it.label, it.try_number, "killed" in it.shown["Error"]) for it in head.earlier]
    assert kept == [("the task", 2, True)] * was_killed


def test_the_head_keeps_the_last_ten_failures_and_answers_in_short():
    head = Head()
    for number in range(1, 13):
        head.try_number, head.failure = number, step().as_failure("é" * 600)
        keep_failure(head, number + 1)
        keep_answers(head, [step(kind="answer", try_number=number, data={"comment": "c" * 501}), step(data={"a": 1})])
    assert [(it.try_number, it.kind) for it in head.earlier] == [
        (n, k) for n in range(3, 13) for k in ("answer", "operation")
    ]
    assert head.earlier[-1].shown == {"Error": "é" * 500 + "… (100 more characters)"}
    assert head.earlier[0].data["comment"] == "c" * 500 + "… (1 more characters)"


CALL = {"tool": "pay", "arguments": {"to": "Bo"}}


@pytest.mark.parametrize(
    ("answer", "content"),
    [
        ({"kind": "tool", "content": CALL}, {"tool": "pay", "arguments": '{"to": "Bo"}'}),
        (
            {"kind": "tool", "content": CALL, "edited": "x" * 502},
            {"tool": "pay", "arguments": "x" * 500 + "… (2 more characters)"},
        ),
        ({"kind": "review", "content": CALL}, None),
    ],
)
def test_of_what_was_asked_only_the_call_as_it_ran_is_kept(answer, content):
    keep_answers(head := Head(), [step(kind="answer", data=answer)])
    assert head.earlier[0].data == {
        "kind": answer["kind"],
        "content": content,
        "edited": None,
        "edit": None,
        "comment": "",
    }
