"""A real scheduler, Dag processor and API server."""

import json
import re
import time

import pytest

from airflow_provider_agents.compat.running import CARDS_ARE_REPLACED, SETTLE
from tests.support.airflow import until
from tests.support.expected import BRANCHES_RUN, REMOVED, TYPED

pytestmark = [pytest.mark.cluster, pytest.mark.airflow, pytest.mark.xdist_group("cluster"), pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def airflow(new_airflow):
    with new_airflow("cluster.py", "typed.py", "branches.py", "values.py").serving() as airflow:
        yield airflow


@pytest.fixture(scope="module")
def killed(airflow):
    return airflow.trigger("killed")


def sandboxes(airflow, task_id):
    return list((airflow.home / "tmp" / task_id).glob("*"))


def test_sigkill_repeats_no_step_and_clearing_after_success_runs_afresh(airflow, killed):
    assert killed.reaches("durable", "success")["try_number"] == 2
    assert len(airflow.facts("stamp")) == 1
    until(lambda: "Post Execute" in killed.log("durable") and time.sleep(3) is None, "the task's callbacks")
    killed.clear("durable")
    assert killed.reaches("durable", "success")["try_number"] == 3
    assert len(airflow.facts("stamp")) == 2


def test_the_next_try_destroys_the_sandbox_of_a_killed_one(airflow, killed):
    killed.reaches("retried", "success")
    assert "which an earlier try left behind" in killed.log("retried")
    assert sandboxes(airflow, "retried") == []


def test_sigterm_stops_the_run_and_destroys_its_sandbox(airflow, killed):
    killed.reaches("terminated", "failed")
    assert "the agent's run was cancelled" in killed.log("terminated")
    assert sandboxes(airflow, "terminated") == []


def test_clean_removes_what_a_killed_last_try_left_and_spares_a_live_task(airflow, killed):
    killed.reaches("last_try", "failed")
    killed.reaches("clearable", "failed")
    live = airflow.trigger("live")
    (used,) = until(lambda: sandboxes(airflow, "live"), "the live task's sandbox")
    (orphan,) = sandboxes(airflow, "last_try")
    assert f"Would remove sandbox {orphan.name}" in airflow.run("agents", "clean", "--dry-run").stdout
    assert orphan.exists()
    airflow.run("agents", "clean")
    assert (orphan.exists(), used.exists()) == (False, True)
    (used / "workspace/go").touch()
    live.reaches("live", "success")

    owners = [json.loads(path.read_text()) for path in airflow.home.glob("agents/checkpoints/*/*/owner.json")]
    assert [owner["task_id"] for owner in owners] == ["clearable"]
    killed.clear("clearable")
    killed.reaches("clearable", "success")
    assert "Replayed tool 'run_command'" in killed.log("clearable")


@pytest.fixture(scope="module")
def by_hand(airflow):
    return airflow.trigger("by_hand")


def test_a_task_that_was_marked_successful_and_then_cleared_runs_afresh(airflow, by_hand):
    by_hand.reaches("marked", "failed")
    by_hand.api("PATCH", "marked", new_state="success")
    by_hand.clear("marked")
    by_hand.reaches("marked", "success")
    assert len(airflow.facts("marked")) == 2


def test_a_cleared_task_continues_until_the_command_that_it_logs_resets_it(airflow, by_hand):
    by_hand.reaches("reset", "failed")
    by_hand.clear("reset")
    by_hand.reaches("reset", "failed")
    assert len(airflow.facts("reset")) == 1
    (command,) = re.findall(r"`airflow (agents reset [^`]+)`", by_hand.log("reset"))
    assert "starts afresh" in airflow.run(*command.split()).stdout
    assert "no such task instance" in airflow.run(*command.split(), "--map-index", "3", check=False).stderr
    by_hand.clear("reset")
    by_hand.reaches("reset", "success")
    assert len(airflow.facts("reset")) == 2


def test_typed_output_arrives_typed(airflow):
    airflow.trigger("typed").reaches("collect", "success")
    assert airflow.facts("typed") == [TYPED]


def test_an_aliased_output_reaches_mapped_tasks_in_other_processes(airflow):
    airflow.trigger("aliased")
    until(lambda: airflow.api("GET", "/dags/aliased/dagRuns/run")["state"] in ("success", "failed"), "the Dag")
    assert sorted(airflow.facts("removed")) == REMOVED


def test_branches_skip_the_other_side_mapped_or_not(airflow):
    airflow.trigger("branches")
    until(lambda: airflow.api("GET", "/dags/branches/dagRuns/run")["state"] == "success", "the branches")
    assert sorted(airflow.facts("ran")) == BRANCHES_RUN


def test_two_approvals_and_two_review_rounds_hold_no_slot(airflow):
    airflow.api("POST", "/pools", name="single", slots=1)
    run = airflow.trigger("people")

    def question(number):
        code = until(lambda: airflow.facts("notified")[number - 1 :], f"question {number}")[0]
        run.reaches("settle", "awaiting_input")
        time.sleep(SETTLE.total_seconds())
        return code

    def answer(choice, **form):
        run.api("PATCH", "settle", "/-1/hitlDetails", chosen_options=[choice], params_input=form)

    first = question(1)
    airflow.trigger("bystander").reaches("bystander", "success")
    assert "alice" in run.api("GET", "settle", "/-1/hitlDetails")["body"]
    answer("Approve")
    second = question(2)
    card = run.api("GET", "settle", "/-1/hitlDetails")
    assert card["params"]["code"]["value"] == (second if CARDS_ARE_REPLACED else first)
    answer("Reject", code=second, comment="Not bob.")
    round_1 = question(3)
    answer("Request changes", code=round_1, comment="Sign it.")
    round_2 = question(4)
    answer("Approve", code=round_1)
    until(lambda: f"it came with the code {round_1}" in run.log("settle"), "the stale answer to be refused")
    assert (question(4), airflow.facts("announced")) == (round_2, [])
    answer("Approve", code=round_2)

    run.reaches("announce", "success")
    denial = "A person rejected this call, so it did not run. The reason: Not bob."
    assert airflow.facts("announced") == [["paid alice", denial, "Sign it."]]
    assert (airflow.facts("paid"), len(airflow.facts("notified"))) == (["alice"], 4)
    assert run.api("GET", "settle")["try_number"] == 1


def test_an_answer_outlasts_the_try_that_it_woke(airflow):
    run = airflow.trigger("woken")
    for index in (0, 1):
        run.reaches(f"woken/{index}", "awaiting_input")
    code = run.api("GET", "woken/1", "/hitlDetails")["params"]["code"]["value"]
    time.sleep(SETTLE.total_seconds())
    run.api("PATCH", "woken/0", "/hitlDetails", chosen_options=["Approve"], params_input={})
    airflow.run("agents", "answer", code, "--approve")
    until(lambda: airflow.api("GET", "/dags/woken/dagRuns/run")["state"] == "success", "both retries", seconds=120)
    assert [run.api("GET", f"woken/{index}")["try_number"] for index in (0, 1)] == [2, 2]


def test_a_timeout_fails_the_task_without_retries(airflow):
    run = airflow.trigger("unanswered")
    assert run.reaches("unanswered", "failed")["try_number"] == 1
    assert "within hitl_timeout" in run.log("unanswered")
