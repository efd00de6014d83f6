"""`airflow agents cost` and `compare`, and the metrics, after runs on a real scheduler. The model server counts too."""

import json
import socket
import sqlite3
from collections import Counter
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import pytest
from pydantic_evals import Dataset

from airflow_provider_agents.testing import Recording
from tests.support import llm
from tests.support.airflow import until

pytestmark = [pytest.mark.cluster, pytest.mark.airflow, pytest.mark.xdist_group("bills"), pytest.mark.timeout(900)]

# Dollars for the server's 1,000 tokens in and 100 out: at OpenAI's list price, and at the connection's.
PRICES = {"gpt-4o-mini": 0.00021, "steps-2": 0.0028, "own": 0}
WANTED = ["billing", "shipping"] * 10


@pytest.fixture(scope="module")
def server():
    with llm.serving() as server:
        yield server


@pytest.fixture(scope="module")
def airflow(new_airflow, server):
    """An Airflow in which both Dags have ended, and that is no longer running."""
    airflow = new_airflow("bills.py")
    with closing(sqlite3.connect(airflow.home / "notes.db")) as database, database:
        database.execute("CREATE TABLE notes (id INTEGER, body TEXT)")
        database.executemany("INSERT INTO notes VALUES (?, ?)", [(n, f"né {n % 4}") for n in range(10)])
    airflow.env["AIRFLOW_CONN_DB"] = json.dumps({"conn_type": "sqlite", "host": str(airflow.home / "notes.db")})
    extra = {"model": "openai-chat:gpt-4o-mini", "prices": {"steps-2": {"input": 2, "output": "8.00"}}}
    connection = {"conn_type": "agents_llm", "host": f"{server.url}/v1", "password": "not-a-real-key", "extra": extra}
    airflow.run("connections", "add", "llm", "--conn-json", json.dumps(connection))
    with socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        settings = {"ON": True, "HOST": "127.0.0.1", "PORT": statsd.getsockname()[1]}
        airflow.env |= {f"AIRFLOW__METRICS__STATSD_{name}": str(value) for name, value in settings.items()}
        airflow.env["AIRFLOW__METRICS__METRICS_ALLOW_LIST"] = "^agents"
        with airflow.serving():
            run_bills(airflow)
            airflow.counters = counters(statsd)
            airflow.asked = Counter(request["model"] for request in server.requests)
            review_tickets(airflow)
            counters(statsd)
        airflow.statsd = statsd
        yield airflow


def run_bills(airflow):
    run = airflow.trigger("bills")
    for task_id in ("retried", "team", "cleared", "table", "failed", "killed"):
        run.reaches(task_id, "failed" if task_id in ("failed", "killed") else "success")
    run.clear("cleared")
    until(lambda: run.api("GET", "cleared")["try_number"] == 2, "the second try")
    run.reaches("cleared", "success")


def review_tickets(airflow):
    """The first model calls every fifth ticket spam. A reviewer mends two of those, and rejects the other two."""
    run = airflow.trigger("tickets")
    run.reaches("numbers", "success")
    until(lambda: airflow.client.get("/api/v2/dags/tickets/dagRuns/run/taskInstances/triage/19").is_success, "mapping")
    for number in range(20):
        parked = datetime.fromisoformat(run.reaches(f"triage/{number}", "awaiting_input")["start_date"])
        until(lambda parked=parked: datetime.now(UTC) > parked + timedelta(seconds=15), "the worker to let go")
        form = {"edit": json.dumps({"team": WANTED[number]})} if number in (0, 5) else {}
        choice = "Reject" if number in (10, 15) else "Approve"
        run.api("PATCH", f"triage/{number}", "/hitlDetails", chosen_options=[choice], params_input=form)
    for number in range(20):
        run.reaches(f"triage/{number}", "failed" if number in (10, 15) else "success")


def counters(statsd):
    found = Counter()
    statsd.settimeout(1)
    with suppress(TimeoutError):
        while True:
            name, _, count = statsd.recv(1000).decode().removesuffix("|c").partition(":")
            found[name.removeprefix("airflow.agents.")] += int(count)
    return found


def as_json(airflow, *args):
    return json.loads(airflow.run("agents", *args, "-o", "json").stdout)


def dollars(asked):
    return pytest.approx(sum(PRICES[model] * count for model, count in asked.items()))


def test_cost_is_the_servers_own_count_over_retries_a_kill_a_clear_children_and_a_table(airflow):
    report, asked = as_json(airflow, "cost", "--dag", "bills", "--by", "model"), airflow.asked
    assert (
        {row["model"]: row["requests"] for row in report["rows"]}
        == asked
        == {"steps-2": 10, "gpt-4o-mini": 6, "own": 2}
    )
    total = report["total"]
    assert (total["input_tokens"], total["output_tokens"], total["cost"]) == (18_000, 1800, dollars(asked))
    assert (total["unpriced_requests"], total["unpriced_models"]) == (2, ["own"])
    assert total["saved"]["replay"] == {"requests": 2, "cost": dollars({"steps-2": 2})}
    assert total["saved"]["reuse"] == {"requests": 6, "cost": dollars({"gpt-4o-mini": 6})}


def test_cost_is_a_table_for_people_and_counts_from_a_day(airflow):
    lines = [line.split() for line in airflow.run("agents", "cost", "--by", "task").stdout.splitlines()]
    assert ["bills.team", "5", "5,000", "500", "$0.0084", "+", "unpriced"] in lines
    assert ["tickets.triage", "40", "400", "200", "unpriced"] in lines
    tomorrow = (datetime.now(UTC) + timedelta(days=1)).date().isoformat()
    assert as_json(airflow, "cost", "--since", tomorrow)["rows"] == []


def test_the_metrics_count_the_same(airflow):
    counted = dict(airflow.counters)
    assert counted.pop("cost_microdollars") == pytest.approx(dollars(airflow.asked).expected * 10**6, abs=7)
    tokens = {"input_tokens": 18_000, "output_tokens": 1800}
    assert counted == {"requests": 18, **tokens, "unpriced_requests": 2, "replayed_steps": 3}


def test_compare_tells_a_good_model_from_a_bad_one_and_no_tool_runs(airflow):
    before = airflow.facts("tickets")
    good = as_json(airflow, "compare", "tickets", "triage", "--last", "20", "--llm-conn-id", "good")
    assert (good["cases"], good["reviewed"], good["changed"], good["failed"]) == (20, 20, 4, 0)
    assert [(good[side]["agrees"], good[side]["came_back"]) for side in ("recorded", "today")] == [(16, 4), (18, 0)]
    guard = "agents", "compare", "tickets", "triage", "--last", "20", "--min-agreement", "0.9", "--llm-conn-id"
    assert (airflow.run(*guard, "good").returncode, good["agreement"]) == (0, 0.9)
    refused = airflow.run(*guard, "bad", check=False)
    assert (refused.returncode, "7 of 20 cases agree, which is below 0.9" in refused.stderr) == (1, True)
    bad = refused.stdout
    lines = [line.split() for line in bad.splitlines()]
    assert ["Agree", "with", "reviewers", "16", "of", "20", "7", "of", "20"] in lines
    assert ["Turned", "down", "by", "reviewers", "4", "3"] in lines
    assert '-  "team": "shipping"\n    +  "team": "spam"' in bad
    assert (sorted(before), airflow.facts("tickets"), counters(airflow.statsd)) == (list(range(20)), before, {})


def test_compare_states_the_cost_of_a_tables_rows_and_keeps_to_its_budget(airflow, server):
    compare, before = ("agents", "compare", "bills", "table", "--model", "openai-chat:gpt-4o"), len(server.requests)
    (airflow.home / "notes.db").unlink()
    assert "10 cases on gpt-4o will likely take 10 requests and 11,000 tokens, cost $0.0350" in (
        airflow.run(*compare, "--dry-run").stderr
    )
    report = as_json(airflow, *compare[1:], "--budget", "0.01")
    assert (report["cases"], report["not_run"], report["today"]["cost"]) == (2, 8, pytest.approx(0.007))
    assert report["agreement"] <= 0.2
    assert [request["model"] for request in server.requests[before:]] == ["gpt-4o"] * 2
    unpriced = airflow.run(*compare[:-1], "openai-chat:own", "--budget", "1", check=False)
    assert ("would limit nothing" in unpriced.stderr, (airflow.home / "notes.db").exists()) == (True, False)


def test_the_cases_are_a_pydantic_evals_dataset(airflow):
    airflow.run("agents", "compare", "tickets", "triage", "--last", "20", "--dataset", path := airflow.home / "c.json")
    cases = {case.inputs.map_index: case for case in Dataset[Recording, object, dict].from_file(path).cases}
    assert [cases[n].expected_output for n in (1, 5, 10)] == [{"team": "shipping"}, {"team": "shipping"}, None]
    assert [cases[n].metadata["rejected"] for n in (1, 5, 10)] == [[], [{"team": "spam"}], [{"team": "spam"}]]
