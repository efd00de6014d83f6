"""Tables on a real scheduler and triggerer, with PostgreSQL as their database."""

import json
import os
import signal
import time
from collections import Counter
from contextlib import ExitStack

import pytest

from airflow_provider_agents.compat.running import CARDS_ARE_REPLACED
from tests.support import batch_api
from tests.support.airflow import stop, until
from tests.support.tables import notes

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.airflow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(CARDS_ARE_REPLACED, reason="It runs on Airflow 3.3 alone."),
]

BODIES = [f"né {n % 15}" for n in range(20)]


def killer(airflow, task_id):
    """Kill the task before its first batch is made, at a poll of that one, and just as its second is made."""
    plan = ["before", "poll", "after"]

    def on(moment):
        if plan[len(on.met) :][:1] != [moment]:
            return None
        on.met.append(moment)
        os.kill(airflow.facts(task_id)[-1], signal.SIGKILL)
        return 500

    on.met = []
    return on


def test_batches_survive_kills_and_shards_give_the_table_of_one_task(new_airflow, new_db):
    db, airflow = notes(new_db("postgres"), BODIES), new_airflow("tables.py")
    airflow.env["AIRFLOW_CONN_DB"] = json.dumps({"conn_type": "postgres", **db.settings})
    with ExitStack() as stack:
        servers = {provider: stack.enter_context(batch_api.serving()) for provider in batch_api.MODELS}
        for provider, server in servers.items():
            airflow.env[f"AIRFLOW_CONN_{provider.upper()}"] = server.connection(provider)
            server.on = killer(airflow, provider)
        held = {name: stack.enter_context(batch_api.serving()) for name in ("marked", "reset")}
        for name, server in held.items():
            airflow.env[f"AIRFLOW_CONN_{name.upper()}"] = server.connection("openai")
            server.holds = True
        stack.enter_context(airflow.serving())
        triggerer = stack.enter_context(airflow.started("triggerer", "--skip-serve-logs"))

        batches = airflow.trigger("batches")
        airflow.trigger("shards")
        for provider, server in servers.items():
            assert batches.reaches(provider, "success")["try_number"] == 4
            assert (server.sizes, server.bought) == ([20, 20], Counter((b, turn) for b in BODIES for turn in (1, 2)))
            assert db(f"SELECT result FROM {provider} ORDER BY id") == [(f"{b}:{b.upper()}",) for b in BODIES]
            assert "whose id was lost" in batches.log(provider)
        assert Counter(airflow.facts("lookups")) == Counter(BODIES * 3)

        until(lambda: airflow.api("GET", "/dags/shards/dagRuns/run")["state"] == "success", "the shards")
        assert db("SELECT * FROM parts ORDER BY id") == db("SELECT * FROM whole ORDER BY id") != []
        assert Counter(airflow.facts("asked by whole")) == dict.fromkeys(BODIES, 1)
        by_shards = Counter(airflow.facts("asked by parts"))  # Two that run at once may both buy an equal prompt.
        assert Counter(set(BODIES)) <= by_shards <= Counter(BODIES)

        stop(triggerer)  # Nothing wakes the next tasks, so only the commands can cancel their batches.
        abandoned = airflow.trigger("abandoned")
        for name in held:
            abandoned.reaches(name, "deferred")
        abandoned.api("PATCH", "marked", new_state="failed")
        about = {path: json.loads(path.read_text()) for path in airflow.home.glob("agents/*/reuse-2/*/*/about.json")}
        for path, facts in about.items():
            gone = {"task_id": "gone"} if facts["task_id"] == "whole" else {}
            path.write_text(json.dumps(facts | {"used_at": time.time() - 40 * 86400, **gone}))

        assert "shards.gone no longer reuses" in airflow.run("agents", "clean").stdout
        assert {(facts["task_id"], path.exists()) for path, facts in about.items()} == {
            ("whole", False),
            ("parts", True),
        }
        assert [server.jobs["b0"].is_cancelled for server in held.values()] == [True, False]
        assert "Cancelled the batch b0" in airflow.run("agents", "reset", "abandoned", "run", "reset").stdout
        assert held["reset"].jobs["b0"].is_cancelled


def test_a_spot_checks_decisions_check_the_next_night_and_a_kill_in_each_repeats_one_request(new_airflow, new_db):
    bodies = [f"né {n}" for n in range(12)]
    db, airflow = notes(new_db("postgres"), bodies), new_airflow("checks.py")
    airflow.env["AIRFLOW_CONN_DB"] = json.dumps({"conn_type": "postgres", **db.settings})
    with airflow.serving():
        (spot := airflow.trigger("spot")).reaches("t", "awaiting_input")
        seen = sorted({int(body.split()[1]) for body in airflow.facts("spot")})
        assert (len(seen), db("SELECT * FROM labels")) == (5, [])
        code = spot.api("GET", "t", "/-1/hitlDetails")["params"]["code"]["value"]
        airflow.run("agents", "answer", code, "--edit", f'{{"id={seen[0]}": "É"}}', "--reject-row", str(seen[1]))
        assert spot.reaches("t", "success")["try_number"] == 2
        assert db("SELECT id FROM labels WHERE row_reviewer IS NOT NULL ORDER BY id") == [(key,) for key in seen]
        assert (len(airflow.facts("spot")), set(airflow.facts("spot"))) == (13, set(bodies))

        said = airflow.run("agents", "labels", "spot", "t", "--to", airflow.home / "labels.jsonl").stdout
        assert "which now has 4 with expected values" in said
        assert (known := airflow.trigger("known")).reaches("t", "success")["try_number"] == 2
        assert "result is right in 3 of 4 rows" in known.log("t")
        assert (len(airflow.facts("known")), set(airflow.facts("known"))) == (13, set(bodies))
        assert db("SELECT count(*) FROM labels WHERE row_asked_at > now() - interval '1 hour'") == [(12,)]

    airflow.run("dags", "test", "known")  # Every row is reused.
    compared = airflow.run(
        "agents", "compare", "known", "t", "--last", "1", "--min-agreement", "1", "-o", "json"
    ).stdout
    assert (json.loads(compared)["agree"], json.loads(compared)["likely"]["requests"]) == (12, 12)
