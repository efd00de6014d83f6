"""rows_per_request: several rows in one request, and all else by the row."""

import itertools
import json
from collections import Counter
from datetime import date
from decimal import Decimal
from typing import Literal

import pytest
from airflow.providers.agents import AgentConfigError, AgentTableOperator, EachFile
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, field_validator
from pydantic_ai import (
    BinaryContent,
    FunctionToolset,
    ModelHTTPError,
    ModelRequest,
    ModelRetry,
    NativeOutput,
    PromptedOutput,
    TextOutput,
    ToolOutput,
    UserPromptPart,
)
from pydantic_ai.capabilities import Hooks
from pydantic_ai.models import ModelRequestParameters

from airflow_provider_agents.tables.direct import FirstRequest
from airflow_provider_agents.tables.packing.form import PackForm
from airflow_provider_agents.testing import ScriptedModel, approve, edit, replay, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support import llm
from tests.support.agents import clear
from tests.support.packs import answering, rows_in
from tests.support.tables import labelling, notes, refused, too_long

BODIES = [f"Né {number}" for number in range(20)]
UPPER = [body.upper() for body in BODIES]


class Label(BaseModel):
    team: str

    @field_validator("team")
    @classmethod
    def _is_known(cls, team):
        if team == "?":
            raise ValueError("no such team")
        return team


@pytest.fixture
def lite(new_db, storage):
    return notes(new_db("sqlite"), BODIES)


@pytest.fixture
def server(monkeypatch):
    """An OpenAI server whose model answers each row with its text in capitals, unless `server.answers` is set."""
    with llm.serving() as server:
        server.answers = lambda rows: [{"id": row["id"], "answer": {"team": row["text"].upper()}} for row in rows]
        server.change = lambda reply, body: answering(reply, body, server.answers, lambda text: {"team": text.upper()})
        for name, model in (("LLM", "gpt-4o-mini"), ("SPARE", "gpt-4o"), ("SMALL", "gpt-4")):
            settings = {"host": f"{server.url}/v1", "password": "not-a-real-key-0001"}
            extra = {"model": f"openai-chat:{model}", "max_retries": 0}
            monkeypatch.setenv(
                f"AIRFLOW_CONN_{name}", json.dumps({"conn_type": "agents_llm", "extra": extra, **settings})
            )
        yield server


def packed(rows=8, **arguments):
    return labelling(**{"rows_per_request": rows, "output_type": Label, "llm_conn_id": "llm", **arguments})


def upper(turn):
    return Label(team=turn.prompt.upper())


def teams(db):
    return [team for (team,) in db("SELECT team FROM labels ORDER BY id")]


def sizes(server):
    return [len(rows_in(request["body"]["messages"][-1]["content"])) or 1 for request in server.requests]


def sizes_of(model):
    return [len(rows_in(turn.prompt)) or 1 for turn in model.requests]


def test_the_instructions_and_the_schema_go_out_once_for_a_pack(server, lite):
    run = run_task(packed(system_prompt="Find the team."))
    assert (teams(lite), sorted(sizes(server))) == (UPPER, [4, 8, 8])
    assert [json.dumps(request["body"]).count("Find the team.") for request in server.requests] == [1, 1, 1]
    assert len({json.dumps(request["body"]["tools"]) for request in server.requests}) == 1
    usage = run.xcom["usage"]
    assert (usage["requests"], usage["input_tokens"], usage["output_tokens"]) == (3, 3000, 300)
    assert usage["cost"] == pytest.approx((3000 * 0.15 + 300 * 0.6) / 1e6)


def test_an_answer_is_matched_by_its_id_and_not_by_its_place(server, lite):
    usual = server.answers
    server.answers = lambda rows: [it | {"id": str(it["id"])} for it in reversed(usual(rows))]
    run_task(packed())
    assert (teams(lite), len(server.requests)) == (UPPER, 3)


@pytest.mark.parametrize("start", [0, 1])
def test_a_model_that_numbers_the_rows_itself_gets_none_of_them_wrong(server, lite, start):
    server.answers = lambda rows: [{"id": start + n, "answer": {"team": "wrong"}} for n in range(len(rows))]
    run_task(packed())
    assert teams(lite) == UPPER


FAULTS = {
    "missing": lambda item: [],
    "doubled": lambda item: [item | {"answer": {"team": "wrong"}}, item],
    "invalid": lambda item: [item | {"answer": {"team": "?"}}],
    "of another type": lambda item: [item | {"answer": ["NÉ 3"]}],
    "with no answer": lambda item: [{"id": item["id"]}],
    "no record": lambda item: ["NÉ 3", None],
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("output_type", [Label, ToolOutput(Label)], ids=["plain", "marked"])
def test_a_row_with_no_good_answer_joins_one_more_pack_and_is_then_asked_alone(server, lite, fault, output_type):
    usual = server.answers
    server.answers = lambda rows: [
        it for item in usual(rows) for it in (FAULTS[fault](item) if item["answer"]["team"] == "NÉ 3" else [item])
    ]
    run_task(packed(output_type=output_type, concurrency=1, agent_params={"retries": 0}))
    asked = [request["body"]["messages"] for request in server.requests]
    times = Counter(row["text"] for messages in asked for row in rows_in(messages[-1]["content"]))
    assert (teams(lite), times) == (UPPER, Counter([*BODIES, "Né 3"]))
    assert [messages for messages in asked if not rows_in(messages[-1]["content"])] == [
        [{"role": "user", "content": "Né 3"}]
    ]


@pytest.mark.parametrize("error", [refused, too_long, lambda: ValueError("bad")])
@pytest.mark.parametrize("batch", [False, True])
def test_a_refused_request_is_halved_down_to_its_one_bad_row(lite, error, batch):
    model = ScriptedModel(lambda turn: error() if turn.prompt == "Né 3" else upper(turn))
    if batch and not isinstance(error(), ModelHTTPError):
        pytest.skip("A batch's results have only the provider's errors.")
    run = run_task(packed(on_row_error="record", batch=batch), model)
    assert (teams(lite), run.output["errors"]) == ([*UPPER[:3], None, *UPPER[4:]], 1)
    assert sorted(sizes_of(model)) == [1, 1, 2, 2, 4, 4, 4, 8, 8]


def test_a_model_whose_replies_are_cut_off_gets_smaller_packs_from_then_on(server, lite, log):
    def cut(reply, body):
        reply = usual(reply, body)
        return llm.ending_with(reply, "length") if len(rows_in(body["messages"][-1]["content"])) > 10 else reply

    notes(lite, bodies := [f"né {number}" for number in range(400)])
    usual, server.change = server.change, cut
    run = run_task(packed(20, concurrency=1))
    assert teams(lite) == [body.upper() for body in bodies]
    assert (Counter(sizes(server)), run.xcom["usage"]["requests"]) == ({20: 4, 10: 40}, 44)
    assert "Most requests of about 20 rows fail" in str(log)


def test_packs_grow_again_after_a_stretch_of_bad_rows(lite):
    notes(lite, ["bad"] * 24 + ["good"] * 400)
    model = ScriptedModel(lambda turn: refused() if turn.prompt == "bad" else upper(turn))
    run_task(packed(concurrency=1, on_row_error="record"), model)
    assert (sizes_of(model)[-10:], sizes_of(model).count(4) >= 32) == ([8] * 10, True)


def test_a_pack_is_kept_within_max_tokens_and_the_context(server, lite):
    run_task(packed(20, agent_params={"model_settings": {"max_tokens": 100}}))
    assert (teams(lite), max(sizes(server))) == (UPPER, 5)
    server.requests.clear()
    notes(lite, ["word " * 1000] * 20)
    server.change = lambda reply, body, usual=server.change: usual(reply, body) | {"usage": None}
    server.answers = lambda rows: [{"id": row["id"], "answer": {"team": "a"}} for row in rows]
    run_task(packed(20, llm_conn_id="small"))  # gpt-4 has a context of 8,192 tokens, and each word is one.
    assert 2 <= max(sizes(server)) <= 7


def test_an_outage_fails_the_try_and_writes_no_error(server, lite):
    server.refusals = [(500, {}, {"error": {}})]
    with pytest.raises(ModelHTTPError):
        run_task(packed(on_row_error="record", concurrency=1))
    assert (teams(lite), len(server.requests)) == ([], 1)


def test_a_fault_of_the_task_stops_it_before_the_table_is_bought(lite):
    notes(lite, [f"né {number}" for number in range(3000)])
    model = ScriptedModel(refused())
    with pytest.raises(Exception, match="all failed"):
        run_task(packed(on_row_error="record"), model)
    assert len(model.requests) < 400


TEXTS = st.text() | st.sampled_from(['"\n123: "', "\u2028123: ", "\x85", "\\", "\r", "\x0b\x1c"])


@given(st.lists(st.lists(TEXTS).map("".join), min_size=1, max_size=5))
@pytest.mark.heavy
def test_no_text_can_end_its_row_or_begin_another(texts):
    first = FirstRequest({}, {}, [ModelRequest([UserPromptPart("")])], None, ModelRequestParameters(), False)
    (message,) = PackForm(first.parameters).request(first, dict(enumerate(texts))).messages
    lines = message.parts[0].content.splitlines()[2:]
    assert list(map(rows_in, lines)) == [[{"id": number, "text": text}] for number, text in enumerate(texts)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date
    amount: Decimal


def test_strict_types_read_an_answer_as_they_would_alone(server, lite, tmp_path):
    server.answers = lambda rows: [{"id": row["id"], "answer": {"day": "2026-02-01", "amount": "1.10"}} for row in rows]
    run_task(packed(output_type=Strict, output_table=None, output_path=(path := tmp_path / "out.jsonl")))
    with open(path) as lines:
        assert (json.loads(next(lines)), len(server.requests)) == ({"id": 0, "day": "2026-02-01", "amount": "1.10"}, 3)


def test_prompted_output_may_come_in_a_code_fence(server, lite):
    def fenced(reply, body):
        text = json.dumps({"answers": server.answers(rows_in(body["messages"][-1]["content"]))})
        reply["choices"][0]["message"]["content"] = f"```json\n{text}\n```"
        return reply

    server.change = fenced
    run_task(packed(output_type=PromptedOutput(Label)))
    assert (teams(lite), len(server.requests), "tools" in server.requests[0]["body"]) == (UPPER, 3, False)


class Node(BaseModel):
    kind: Literal["a", "b"]
    below: list["Node"] = []


def length(text: str) -> int:
    return len(text)


def checked(team: str) -> str:
    if team == "?":
        raise ModelRetry("No.")
    return team


OUTPUTS = {
    "text": (str, str.upper),
    "a number": (int, len),
    "a list": (list[str], str.split),
    "an option": (Label | None, lambda text: None if "1" in text else Label(team=text)),
    "a union": (Label | Node, lambda text: Node(kind="a") if "1" in text else Label(team=text)),
    "text or a record": ([Label, str], lambda text: text if "1" in text else Label(team=text)),
    "a tree": (Node, lambda text: Node(kind="a", below=[Node(kind="b")] * len(text))),
    "native": (NativeOutput(Label), lambda text: Label(team=text)),
    "prompted": (PromptedOutput(Label), lambda text: Label(team=text)),
    "a function of text": (TextOutput(length), str),
    "a function": (checked, lambda text: {"team": text}),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_script_gives_the_same_table_with_packing_on(lite, name):
    output_type, answer = OUTPUTS[name]
    model = ScriptedModel(lambda turn: answer(turn.prompt))
    run_task(packed(1, output_type=output_type, output_table="alone"), model)
    model.requests.clear()
    run = run_task(task := packed(output_type=output_type), model)
    assert (lite("SELECT * FROM labels ORDER BY id"), len(model.requests)) == (
        lite("SELECT * FROM alone ORDER BY id"),
        3,
    )
    replay(task, run.recording)


def test_a_script_that_needs_a_correction_gets_it_alone(lite):
    model = ScriptedModel(lambda turn: {"team": "?"} if turn.prompt == "Né 3" else upper(turn), upper)
    run_task(packed(), model)
    assert teams(lite) == UPPER


def test_a_prompt_with_a_file_is_asked_alone(lite):
    def prompt(row):
        return [row["body"], BinaryContent(b"x", media_type="image/png")] if row["id"] == 3 else row["body"]

    model = ScriptedModel(lambda turn: Label(team=type(turn.prompt).__name__))
    run_task(packed(19, row_prompt=prompt), model)
    assert (teams(lite), len(model.requests)) == (["str"] * 3 + ["list"] + ["str"] * 16, 2)


@pytest.mark.parametrize("options", [{}, {"review_when": lambda label: False}, {"batch": True}])
@pytest.mark.heavy
def test_ten_changed_rows_in_a_thousand_cost_one_request(lite, options):
    notes(lite, bodies := [f"né {number}" for number in range(1000)])
    task, model = packed(50, reuse=True, **options), ScriptedModel(upper)
    run_task(task, model)
    assert len(model.requests) == 20
    notes(lite, bodies := [body + " new" * (number % 100 == 7) for number, body in enumerate(bodies)])
    run = run_task(task, model)
    assert (sizes_of(model)[20:], run.output["reused"], teams(lite)) == ([10], 990, [it.upper() for it in bodies])


def test_a_packed_answer_is_not_reused_as_a_single_one_but_a_single_one_is_in_a_pack(lite, log):
    def requests(rows, **more):
        return run_task(packed(rows, reuse=True, **more), ScriptedModel(upper)).xcom["usage"]["requests"]

    assert [requests(8), requests(5)] == [3, 0]
    assert "which saved 3 requests, 0 tool calls, 30 tokens in, 15 out" in str(log)
    assert requests(1) == 20
    assert [requests(1, system_prompt="New."), requests(8, system_prompt="New.")] == [20, 0]


def test_a_fallbacks_answers_are_not_reused_as_the_first_models(server, lite):
    task = packed(20, reuse=True, fallback_conn_ids=["spare"])
    server.refusals = [(500, {}, {"error": {}})]
    for _ in range(3):
        run_task(task)
    assert ([it["model"] for it in server.requests], teams(lite)) == (["gpt-4o-mini", "gpt-4o", "gpt-4o-mini"], UPPER)


def test_a_kept_answer_that_todays_validator_refuses_is_asked_again(lite):
    def run(refused_team, answer):
        def only(team: str) -> str:
            if team == refused_team:
                raise ModelRetry("No.")
            return team

        model = ScriptedModel(lambda turn: {"team": answer(turn.prompt)})
        run_task(packed(reuse=True, output_type=only), model)
        return sizes_of(model), lite("SELECT result FROM labels WHERE id = 3")

    run("", str.upper)
    assert run("NÉ 3", str.lower) == ([1], [("né 3",)])
    assert run("NÉ 3", str.title) == ([], [("né 3",)])


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("step", [1, 9, 10, 19, 23])
def test_a_crash_buys_nothing_again(lite, batch, step):
    model = ScriptedModel(lambda turn: {"team": "?"} if turn.prompt == "Né 3" else upper(turn), upper)
    run = run_task(packed(durable=True, batch=batch, concurrency=1), model, crash_at=step)
    times = Counter(row["text"] for turn in model.requests for row in rows_in(turn.prompt))
    assert (teams(lite), run.tries, run.xcom["usage"]["requests"]) == (UPPER, 2, len(model.requests))
    assert (times, sizes_of(model).count(1)) == (Counter(BODIES + ["Né 3"] * (not batch)), 2)


def test_a_row_that_waits_for_a_batch_alone_joins_no_pack_meanwhile(lite):
    def answer(turn):
        """The first pack misses a row and the second is refused. One of its halves then misses a row too."""
        is_missed = (turn.prompt, len(rows_in(model.requests[-1].prompt))) in (("a", 4), ("e", 2))
        return refused() if len(model.requests) == 2 else "no record" if is_missed else upper(turn)

    notes(lite, list("abcdefg"))
    run = run_task(packed(4, batch=True, concurrency=1), model := ScriptedModel(answer))
    assert (teams(lite), run.xcom["usage"]["requests"]) == (list("ABCDEFG"), len(model.requests) - 1)
    assert [turn.prompt for turn in model.requests].count("a") == 1


def test_after_an_edit_of_the_agent_the_finished_rows_are_packed_again(lite, log):
    instance = Instance(
        packed(durable=True, concurrency=1), ScriptedModel(lambda it: OSError() if "17" in it.prompt else upper(it))
    )
    with pytest.raises(OSError):  # noqa: PT011
        instance.attempt()
    instance.task, instance.model = packed(durable=True, system_prompt="New."), ScriptedModel({"team": "new"})
    clear(instance).attempt()
    assert (teams(lite), sorted(sizes_of(instance.model))) == (["new"] * 20, [4, 8, 8])


def test_a_limit_counts_a_pack_once_and_a_clear_goes_on(lite):
    instance = Instance(packed(durable=True, usage_limits={"request_limit": 2}), model := ScriptedModel(upper))
    with pytest.raises(AirflowFailException, match="request_limit"):
        instance.attempt()
    assert len(teams(lite)) == 16
    instance.task = packed(durable=True, usage_limits={"request_limit": 3})
    clear(instance).attempt()
    assert (teams(lite), len(model.requests)) == (UPPER, 3)


def test_a_person_sees_a_rows_own_prompt_and_the_decision_holds(lite):
    rules = {"review_when": lambda label: label.team == "NÉ 3", "allow_modifications": True, "reuse": True}
    run = run_task(packed(**rules), model := ScriptedModel(upper), answers=[edit({"id=3": {"team": "mine"}})])
    assert [(row["row"], row["prompt"]) for row in run.questions[0].content] == [("id=3", "Né 3")]
    for rows in (8, 1):
        run_task(packed(rows, **rules), model)
        assert teams(lite) == [*UPPER[:3], "mine", *UPPER[4:]]
    assert len(model.requests) == 3 + 20


def test_a_rejected_answer_alone_is_bought_again(lite):
    task = packed(review_when=lambda label: label.team in ("NÉ 3", "NÉ 13"), reuse=True)
    run_task(task, model := ScriptedModel(upper), answers=[approve(reject_rows=[3, 13])])
    run_task(task, model, answers=[approve()])
    assert (sizes_of(model)[3:], teams(lite)) == ([2], UPPER)


def test_a_result_that_the_table_refuses_is_asked_anew_by_the_retry(lite):
    lite("CREATE TABLE labels (id INTEGER, team TEXT CHECK (team != 'bad'))")
    model = ScriptedModel(lambda turn: Label(team="bad") if len(model.requests) == 1 else upper(turn))
    run_task(packed(20, batch=True, retries=1, concurrency=1), model)
    assert teams(lite) == UPPER


def priced_by_size(server):
    """Have the server count 1,000 tokens for a request, and 10 in and 5 out for each row."""

    def change(reply, body):
        rows = len(rows_in(body["messages"][-1]["content"])) or 1
        usage = {"prompt_tokens": 1000 + 10 * rows, "completion_tokens": 5 * rows, "total_tokens": 1000 + 15 * rows}
        return usual(reply, body) | {"usage": usage}

    usual, server.change = server.change, change


@pytest.mark.parametrize("sample", [10, 50, 70])
@pytest.mark.heavy
def test_a_sample_compares_with_asking_alone_and_forecasts_the_real_bill(server, lite, sample):
    notes(lite, [f"né {number}" for number in range(420)])
    priced_by_size(server)
    usual = server.answers
    server.answers = lambda rows: [
        {**it, "answer": {"team": "x"}} if n == 0 else it for n, it in enumerate(usual(rows))
    ]
    result = run_task(packed(50, sample=sample)).output
    packs = -(-sample // 50)
    assert (len(server.requests), result["packing"]["agreement"]) == (packs + sample, round(1 - packs / sample, 4))
    assert lite("SELECT name FROM sqlite_master WHERE name = 'labels'") == []
    real, alone = (run_task(packed(rows)).xcom["usage"] for rows in (50, 1))
    forecast = result["forecast"]
    assert (forecast["requests"], forecast["tokens"]) == (9, real["input_tokens"] + real["output_tokens"])
    assert forecast["cost"] == pytest.approx(real["cost"], abs=1e-6)
    assert result["packing"]["saving"] == pytest.approx(1 - real["cost"] / alone["cost"], abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"toolsets": [FunctionToolset([length])]}, "with toolsets.*set rows_per_request=1"),
        ({"agent_params": {"tools": [length]}}, r"agent_params\['tools'\]"),
        ({"agent_params": {"instructions": ["a", lambda: "b"]}}, r"agent_params\['instructions'\]"),
        ({"capabilities": [Hooks()]}, "with capabilities"),
        ({"sql": None, "source": EachFile("*.pdf")}, "EachFile"),
        ({"rows_per_request": 0}, "from 1 to 1,000"),
        ({"rows_per_request": 1001}, "from 1 to 1,000"),
        ({"rows_per_request": "8"}, "from 1 to 1,000"),
    ],
)
def test_what_cannot_be_packed_is_refused_when_the_dag_is_parsed(arguments, said):
    with pytest.raises(AgentConfigError, match=said):
        packed(**arguments)


def test_and_so_it_is_in_a_mapped_task():
    rows = {"conn_id": "db", "sql": "SELECT 1", "key": "id", "row_prompt": "{body}", "output_table": "t"}
    with DAG("mapped"), pytest.raises(AgentConfigError, match="rows_per_request cannot"):
        AgentTableOperator.partial(
            task_id="t", rows_per_request=8, toolsets=[FunctionToolset([length])], **rows
        ).expand(shard=[(0, 2), (1, 2)])


def test_the_description_of_an_output_reaches_the_model(server, lite):
    server.answers = lambda rows: [{"id": row["id"], "answer": 500} for row in rows]
    run_task(packed(20, output_type=ToolOutput(int, description="The price IN CENTS")))
    assert "The price IN CENTS" in json.dumps(server.requests[0]["body"])


def with_arguments(server, text_of):
    """Have the server answer a pack with the text that this makes of the right answers."""

    def change(reply, body):
        reply = usual(reply, body)
        function = reply["choices"][0]["message"]["tool_calls"][0]["function"]
        if answers := json.loads(function["arguments"]).get("answers"):
            function["arguments"] = text_of(answers)
        return reply

    usual, server.change = server.change, change


def test_two_answers_that_run_together_are_neithers(server, lite):
    def merged(answers):
        first, second, *others = map(json.dumps, answers)
        return f'{{"answers": [{", ".join([first[:-1] + second[second.index(",") :], *others])}]}}'

    with_arguments(server, merged)
    run_task(packed())
    assert teams(lite) == UPPER


def test_answers_that_have_slipped_by_a_row_are_not_written(server, lite):
    def slipped(answers):
        return json.dumps({"answers": [it | {"answer": to["answer"]} for it, to in itertools.pairwise(answers)]})

    with_arguments(server, slipped)
    run_task(packed())
    assert teams(lite) == UPPER


@pytest.mark.parametrize("text_of", [json.dumps, lambda answers: json.dumps({"answers": json.dumps(answers)})])
def test_the_list_of_answers_may_come_bare_or_as_a_string(server, lite, text_of):
    with_arguments(server, text_of)
    run_task(packed())
    assert (teams(lite), len(server.requests)) == (UPPER, 3)
