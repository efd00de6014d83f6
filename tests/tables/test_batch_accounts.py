"""batch=True on an account with limits, outages and other people: its queue, its keys and its files."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest
from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai import ModelRetry, TextOutput

from airflow_provider_agents.journal.entries import seal, unseal
from airflow_provider_agents.tables.batches.records import Records, release_batches
from airflow_provider_agents.tables.sinks.sql.staged import StagedSink
from airflow_provider_agents.testing import run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import clear
from tests.support.tables import notes
from tests.tables import test_batches
from tests.tables.test_batches import TOOLS, batched, deferred, everywhere, results, to_the_end

lite, provider, server = test_batches.lite, test_batches.provider, test_batches.server
ANSWERS = ["a:None", "é:None", "c:None"]


def long_notes(db, count):
    """Each takes 10,000 tokens of the queue."""
    notes(db, bodies := [f"{number:04} " + "word " * 7_993 for number in range(count)])
    return bodies


@everywhere
@pytest.mark.parametrize("options", [{}, {"reuse": True}, TOOLS], ids=["plain", "reuse", "tools"])
def test_a_table_larger_than_the_queue_goes_through_it_in_parts(server, lite, options):
    bodies = long_notes(lite, 24)
    server.queue_limit = 80_000
    run = run_task(batched(**options))
    turns = 2 if options is TOOLS else 1
    assert [result[:4] for result in results(lite)] == [body[:4] for body in bodies]
    assert (run.tries, server.bought.total(), len(server.bought), server.left) == (1, 24 * turns, 24 * turns, [])
    assert (run.output["rows"], run.xcom["usage"]["requests"]) == (24, 24 * turns)
    assert 3 * turns <= len(server.sizes) <= 8 * turns**2  # A second turn repeats the prompt in its call.


def test_over_many_parts_a_row_is_written_twice_and_the_table_may_be_dropped(server, lite, monkeypatch):
    def write(sink, rows, before_commit):
        written.extend(rows)
        return usual(sink, rows, before_commit)

    written, usual = [], StagedSink.write
    monkeypatch.setattr(StagedSink, "write", write)
    long_notes(lite, 30)
    server.queue_limit = 50_000
    instance = deferred(Instance(batched()))
    for _ in range(4):
        deferred(instance, resumed=True)
    lite("DROP TABLE labels")
    to_the_end(instance)
    assert (len(results(lite)), len(server.sizes), len(written) <= 60) == (30, 10, True)


@everywhere
def test_a_queue_that_others_fill_is_waited_for_a_day(server, lite):
    server.queue_limit = server.others_tokens = 2_000_000
    instance = deferred(Instance(batched(retries=1)))
    for _ in range(6):
        deferred(instance, resumed=True)
    records = unseal(Records, json.loads(instance.store.values["agents/batches"]), "")
    records.queue.full_since = datetime.now(UTC) - timedelta(hours=26)
    instance.store.values["agents/batches"] = json.dumps(seal(records))
    with pytest.raises(ConnectionError, match=r"full for a day.*drop batch=True"):
        to_the_end(instance)
    server.others_tokens = 0
    clear(instance).finish()
    assert (results(lite), server.sizes, server.left) == (ANSWERS, [3], [])


def test_a_request_that_is_larger_than_the_queue_is_its_rows_error(server, lite):
    notes(lite, ["a", "word " * 8000, "c", "word " * 9000, "e"])
    server.queue_limit = 9_000
    run = run_task(batched(on_row_error="record"))
    assert (results(lite), run.output["errors"], server.left) == (["a:None", None, "c:None", None, "e:None"], 2, [])
    assert "more than the account may queue" in lite("SELECT row_error FROM labels WHERE id = 1")[0][0]


def test_equal_rows_share_a_failure_and_do_not_each_buy_it(server, lite):
    def is_short(text: str) -> str:
        if text.startswith("bad"):
            raise ModelRetry("No.")
        return text

    notes(lite, ["a", "b", "c", "d", "e", "f", *["bad"] * 3, *["long"] * 3])
    server.outcome = {"long": "too long"}.get
    run = run_task(batched(reuse=True, on_row_error="record", output_type=TextOutput(is_short)))
    assert (run.output["errors"], server.sizes[0], set(server.sizes[1:]), len(server.sizes) < 5) == (6, 8, {1}, True)


@everywhere
def test_a_batch_that_someone_cancelled_is_kept_as_far_as_it_got_and_not_bought_again(server, lite):
    server.holds = True
    instance = deferred(Instance(batched(retries=2)))
    server.cancel("b0", finished=1)
    server.holds = False
    with pytest.raises(AirflowFailException, match=r"Someone cancelled the batch .*b0.*Clearing the task"):
        to_the_end(instance)
    assert (results(lite), server.sizes, server.left) == (ANSWERS[:1], [3], [])
    clear(instance).finish()
    assert (results(lite), server.sizes, set(server.bought.values())) == (ANSWERS, [3, 2], {1})


@everywhere
def test_a_clear_uses_what_the_tasks_own_cancelled_batch_had_finished(server, lite):
    server.holds = True
    instance = deferred(Instance(batched()))
    context = {"ti": instance, "task_state_store": instance.store}
    with pytest.raises(Exception, match="ran out"):
        instance.task.resume_execution("__fail__", {"error": "Time ran out"}, context)
    server.cancel("b0", finished=2)
    server.holds = False
    clear(instance).finish()
    assert (results(lite), server.sizes, server.left) == (ANSWERS, [3, 1], [])


@everywhere
@pytest.mark.parametrize("status", [429, 503])
def test_the_search_for_a_lost_batch_outlasts_an_outage(server, lite, status):
    server.on = {"after": 500, "list": status}.get
    instance = deferred(deferred(Instance(batched())), resumed=True)
    server.on = lambda moment: None
    assert (to_the_end(instance).output["rows"], server.sizes, server.left) == (3, [3], [])


@everywhere
@pytest.mark.parametrize("is_put_back", [False, True])
def test_a_batch_of_another_project_stops_the_task_and_a_clear_goes_on(server, lite, is_put_back):
    def poll(moment):
        return 404 if moment == "poll" and len(server.jobs) == 1 and is_changed else None

    instance, is_changed, server.on = deferred(Instance(batched(retries=2))), True, poll
    with pytest.raises(AirflowFailException, match=r"b0 cannot be reached.*key, project.*put those back"):
        to_the_end(instance)
    is_changed = not is_put_back
    clear(instance).finish()
    assert (results(lite), server.sizes) == (ANSWERS, [3] if is_put_back else [3, 3])


def test_so_does_one_of_another_host(server, lite, monkeypatch):
    instance = deferred(Instance(batched()))
    monkeypatch.setenv("AIRFLOW_CONN_LLM", server.connection("openai").replace("/v1", "/other/v1"))
    with pytest.raises(AirflowFailException, match="cannot be reached"):
        to_the_end(instance)


@everywhere
def test_a_reset_leaves_no_file(server, lite):
    server.holds = True
    instance = deferred(Instance(batched()))
    (report,) = asyncio.run(release_batches(instance.store, keep_results=False))
    assert (report.startswith("Cancelled"), server.left) == (True, [])


def test_a_file_that_cannot_be_deleted_fails_nothing_and_is_tried_again(server, lite):
    server.on = lambda moment: 403 if moment == "delete" and len(server.jobs) == 1 else None
    run = run_task(batched(**TOOLS))
    assert (run.tries, server.left) == (1, [])


def test_a_lost_batch_that_someone_cancelled_is_known_by_its_input(server, lite):
    server.on = {"after": 500}.get
    instance = deferred(Instance(batched()))
    server.jobs["b0"].results.reverse()
    server.cancel("b0", finished=1)
    with pytest.raises(AirflowFailException, match="Someone cancelled"):
        to_the_end(instance)
    assert (results(lite), server.left) == (ANSWERS[2:], [])
