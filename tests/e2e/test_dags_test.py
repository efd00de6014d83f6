"""What a user sees with `airflow dags test`."""

import json
import re

import pytest

from tests.support.airflow import ROOT, until
from tests.support.typed import TYPED

pytestmark = pytest.mark.xdist_group("dags test")


@pytest.fixture(scope="module")
def airflow(new_airflow):
    return new_airflow("retries.py", "typed.py", *(path for path in (ROOT / "dags").glob("[a-z]*")))


@pytest.fixture(scope="module")
def outputs(airflow):
    airflow.run("dags", "test", "retries")
    return airflow.facts("outputs")[0]


def test_a_failed_create_is_retried_by_airflow(airflow, outputs):
    assert (outputs["flaky_create"][0], len(airflow.facts("create"))) == ("hi\n", 2)


def test_parallel_results_stay_with_their_calls_when_the_delays_swap(airflow, outputs):
    assert (outputs["swap"][0], airflow.facts("price")) == ("A=1, B=2", ["B", "A"])
    assert len(airflow.facts("price tries")) == 2


def test_a_system_prompt_edited_between_tries_gets_a_fresh_answer(outputs):
    output, usage = outputs["edited"]
    assert (output, usage["requests"]) == ("Version 2", 2)


def test_a_failure_just_after_execute_costs_no_model_call(airflow, outputs):
    output, usage = outputs["late"]
    assert (output, usage["requests"], len(airflow.facts("late request"))) == ("[1]", 2, 2)


def test_execution_timeout_stops_the_run_and_destroys_its_sandbox(airflow):
    done = airflow.run("dags", "test", "timeout", check=False)
    assert all(text in done.stdout for text in ("Running tool 'run_command'", "AirflowTaskTimeout"))
    assert airflow.sandboxes() == []


def test_typed_output_arrives_typed(airflow):
    airflow.run("dags", "test", "typed")
    assert airflow.facts("typed") == [TYPED]


def test_the_demo_hands_on_a_report_and_a_finding(airflow):
    printed = airflow.run("dags", "test", "agents_demo").stdout
    assert "Revenue fell most in the west: -64.5%." in printed
    assert "| west | -64.5% |" in printed


def test_the_review_example_is_answered_from_a_second_terminal(airflow):
    answers = [["--approve"], ["--reject", "--reason", "Too much."], ["--changes", "Sign it."], ["--approve"]]
    with airflow.started("dags", "test", "agents_review") as process:

        def codes():
            assert process.poll() is None, process.log.read_text()[-8000:]
            return re.findall(r"airflow agents answer (\w+) --approve", process.log.read_text())

        for number, flags in enumerate(answers):
            code = until(lambda number=number: codes()[number:], "a question")[0]
            if number == 1:
                stale = airflow.run("agents", "answer", codes()[0], "--approve", check=False)
                assert (stale.returncode, "is not open" in stale.stderr) == (1, True)
                (question,) = json.loads(airflow.run("agents", "pending", "-o", "json").stdout)
                assert (question["code"], json.loads(question["text"])["arguments"]["amount"]) == (code, 9000)
            airflow.run("agents", "answer", code, *flags)
        assert process.wait(120) == 0
    printed = process.log.read_text()
    assert re.findall(r"Paying \d+ for (\S+)", printed) == ["INV-1"]
    assert re.search(r"^Paid INV-1\.\n.*The reason: Too much\.\nNote: Sign it\.$", printed, re.MULTILINE)


def test_airflow_discovers_the_provider_and_its_connection_form(airflow):
    assert "airflow-provider-agents" in airflow.run("providers", "list", "-o", "plain").stdout
    assert "extra__agents_llm__model" in airflow.run("providers", "widgets", "-o", "plain").stdout
