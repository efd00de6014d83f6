"""A large table's journal lies under `checkpoint_path`. The limits are set so low that a small one's does."""

import inspect
import itertools
import random
import shutil
import socket
import traceback
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import pytest
from airflow.providers.agents import JournalError
from pydantic_ai import FunctionToolset

from airflow_provider_agents.cli.clean import clean
from airflow_provider_agents.cli.show import print_run
from airflow_provider_agents.compat import database
from airflow_provider_agents.history.sheet import RowSelection, SheetReader
from airflow_provider_agents.journal import archive
from airflow_provider_agents.journal.journal import mark_reset
from airflow_provider_agents.storage.checkpoints import ArchiveFolder
from airflow_provider_agents.testing import ScriptedModel, approve, call, replay
from airflow_provider_agents.testing.task import Instance, MemoryStore
from tests.history import test_run
from tests.support.agents import clear, killed_after, reader_of, retry, unnoticed_success, waits
from tests.support.tables import labelling, notes, small_archive

shown = test_run.shown
BODIES = [f"né {n}" for n in range(40)]


@pytest.fixture
def lite(new_db, storage):
    """A test may set other limits, since all are put back."""
    with small_archive():
        yield notes(new_db("sqlite"), BODIES)


def echo():
    return ScriptedModel(lambda turn: turn.prompt)


def task(**arguments):
    return labelling(**{"durable": True, "concurrency": 1, **arguments})


def labels(db):
    return [label for (label,) in db("SELECT result FROM labels ORDER BY id")]


def objects(storage):
    return [path for path in storage.glob("*-archive/*/*") if path.name != "owner.json"]


def test_the_database_holds_no_more_entries_of_ten_times_the_rows(lite):
    def keys(rows):
        notes(lite, [f"né {n}" for n in range(rows)])
        (instance := Instance(task(), echo())).finish()
        return [key for key in instance.store.values if "/step/" in key]

    assert len(keys(200)) == len(keys(20)) < 8


def test_eight_shards_leave_no_more_entries_in_the_database_than_one_task_may(lite):
    archive.FIRST_BYTES, archive.TAIL_BYTES, archive.TAIL_KEYS = 40_000, 16_000, 200
    notes(lite, bodies := [f"né {n}" for n in range(320)])
    shards = [Instance(task(shard=(index, 8)), echo()) for index in range(8)]
    for shard in shards:
        shard.finish()
    stored = sum(len(text) for shard in shards for key, text in shard.store.values.items() if "/step/" in key)
    assert (labels(lite), stored < 1.5 * (40_000 + 16_000)) == (bodies, True)


def test_large_entries_do_not_stay_in_the_tail(lite):
    archive.TAIL_KEYS = 200
    long = lambda turn: random.Random(0).randbytes(50_000).hex() if turn.prompt in ("né 3", "né 5") else "a"  # noqa: E731
    (instance := Instance(task(sql="SELECT * FROM notes WHERE id < 9"), ScriptedModel(long))).finish()
    assert [key for key, text in instance.store.values.items() if len(text) > 20_000] == []


class DiesAt(MemoryStore):
    """Dies at one write or deletion, just before or just after it lands."""

    def __init__(self, fatal, lands):
        super().__init__()
        self.left, self.lands = fatal, lands

    def write(self, write, *args):
        self.check()
        self.left -= 1
        if self.left or self.lands:
            write(*args)
        self.crashed = not self.left
        self.check()

    def set(self, key, value):
        self.write(super().set, key, value)

    def delete(self, key):
        self.write(super().delete, key)


@pytest.mark.slow
@pytest.mark.parametrize("keep_transcript", [True, False])
@pytest.mark.parametrize("lands", [True, False])
def test_a_kill_at_any_write_costs_at_most_the_request_in_flight(lite, storage, lands, keep_transcript):
    notes(lite, BODIES[:7])
    for fatal in itertools.count(1):
        shutil.rmtree(storage, ignore_errors=True)
        instance = Instance(task(keep_transcript=keep_transcript), model := echo(), DiesAt(fatal, lands))
        instance.finish()
        assert (labels(lite), len(model.requests) in (7, 8)) == (BODIES[:7], True)
        assert instance.run.xcom["usage"]["requests"] == 7
        assert bool(objects(storage)) == keep_transcript
        if instance.store.left > 0:
            break
    assert fatal > 20


class Refuses(MemoryStore):
    """Fails one write, which may have landed, and goes on."""

    def __init__(self, failing, lands):
        super().__init__()
        self.left, self.lands = failing, lands

    def set(self, key, value):
        self.left -= 1
        if self.left or self.lands:
            super().set(key, value)
        if not self.left:
            raise ConnectionError("No reply.")


@pytest.mark.slow
@pytest.mark.parametrize("lands", [True, False])
def test_a_write_that_fails_among_rows_at_once_loses_no_other(lite, lands):
    notes(lite, BODIES[:16])
    for failing in range(1, 25):
        instance = Instance(task(concurrency=3, retries=1), model := echo(), Refuses(failing, lands))
        instance.finish()
        assert (labels(lite), len(model.requests) <= 16 + 3) == (BODIES[:16], True)


def test_storage_that_is_full_fails_the_try_and_the_next_goes_on(lite, monkeypatch):
    def full(self, data):
        raise OSError("No space left on device")

    instance = Instance(task(), model := echo())
    with monkeypatch.context() as patch:
        patch.setattr(ArchiveFolder, "put", full)
        with pytest.raises(JournalError, match=r"under \[agents\] checkpoint_path: No space left"):
            instance.attempt()
    retry(instance).attempt()
    assert (labels(lite), len(model.requests) <= 41) == (BODIES, True)


@pytest.mark.parametrize("durable", [True, False])
def test_a_retry_on_another_worker_says_what_is_missing_and_asks_nothing(lite, storage, tmp_path, durable):
    instance = killed_after(30, task(durable=durable), model := echo())
    storage.rename(tmp_path / "the other worker")
    with pytest.raises(JournalError, match=f"{socket.gethostname()} began .* storage that they all reach") as raised:
        instance.attempt()
    assert (str(storage) in str(raised.value), len(model.requests)) == (True, 30)
    assert f"`airflow agents reset {instance.dag_id} {instance.run_id} t`" in str(raised.value)
    (tmp_path / "the other worker").rename(storage)
    retry(instance).attempt()
    assert (labels(lite), len(model.requests)) == (BODIES, 40 if durable else 70)


def test_a_fresh_start_needs_no_archive(lite, storage):
    instance = killed_after(30, task(), model := echo())
    shutil.rmtree(storage)
    mark_reset(instance.store)
    clear(instance).finish()
    assert (labels(lite), len(model.requests)) == (BODIES, 70)


def test_a_fresh_start_goes_on_if_the_old_archive_cannot_be_removed(lite, monkeypatch, caplog):
    def refuse(folder):
        raise PermissionError("Access Denied")

    (instance := Instance(task(), model := echo())).finish()
    monkeypatch.setattr("airflow_provider_agents.storage.checkpoints.remove_folder", refuse)
    clear(instance).finish()
    assert (len(model.requests), "airflow agents clean" in caplog.text) == (80, True)


@pytest.mark.parametrize("loss", ["the archive", "an entry"])
def test_a_clear_that_cannot_tell_what_was_written_in_place_feeds_no_row_its_own_answer(lite, storage, loss):
    lite("ALTER TABLE notes RENAME body TO result")
    in_place = task(durable=False, output_table="notes", row_prompt="{result}")
    model = ScriptedModel(lambda turn: ConnectionError() if turn.prompt == "né 35" else f"{turn.prompt}!")
    with pytest.raises(ConnectionError):
        (instance := Instance(in_place, model)).attempt()
    shutil.rmtree(storage) if loss == "the archive" else instance.store.values.pop("agents/step/1")
    clear(instance).model = ScriptedModel(lambda turn: f"{turn.prompt}!")
    with pytest.raises(JournalError, match="all reach") if loss == "the archive" else nullcontext():
        instance.attempt()
    done = 35 if loss == "the archive" else 40
    assert lite("SELECT result FROM notes ORDER BY id") == [(it + "!" * (n < done),) for n, it in enumerate(BODIES)]


def test_a_wake_that_cannot_reach_the_archive_keeps_the_totals(lite, storage):
    instance = Instance(task(review_when=lambda label: label == "né 3"), echo())
    waits(instance)
    instance.answer(approve())
    min(objects(storage), key=lambda path: path.stat().st_mtime_ns).unlink()
    with pytest.raises(JournalError, match="all reach"):
        instance.attempt(resumed=True)
    assert (reader_of(instance).head.spent.requests, instance.run.xcom["usage"]["requests"]) == (40, 40)


def test_a_retry_that_cannot_reach_the_archive_reports_no_totals(lite, storage, log):
    (instance := Instance(task(), echo())).store.crash_at = [30]
    with pytest.raises(Exception, match="killed by the test"):
        instance.attempt()
    shutil.rmtree(storage)
    instance.run.xcom.clear()
    with pytest.raises(JournalError, match=f"the host {socket.gethostname()} began") as caught:
        retry(instance).attempt()
    assert (str(log).count("Over all tries"), instance.run.xcom) == (1, {})
    assert "Sandbox" not in "".join(traceback.format_exception(caught.value))


def test_the_log_says_where_the_archive_is(lite, storage, caplog):
    with caplog.at_level("INFO", "airflow.task"):
        Instance(task(), echo()).finish()
    (folder,) = {path.parent for path in objects(storage)}
    assert sum(str(folder) in line for line in caplog.messages) == 1


def test_show_begins_with_the_rows_and_the_error(lite, shown, capsys):
    model = ScriptedModel(lambda turn: ConnectionError("It is down.") if turn.prompt == "né 30" else "a")
    with pytest.raises(ConnectionError):
        (instance := Instance(task(), model)).attempt()
    capsys.readouterr()
    print_run(shown(instance, state="failed"))
    top = "\n".join(capsys.readouterr().out.splitlines()[:8])
    assert ("Rows: 30 of 40 done" in top, "It is down." in top) == (True, True)


def test_a_grid_that_began_an_archive_goes_with_it(lite):
    archive.FIRST_BYTES = 10**9
    archive.AID_BYTES = 700
    (instance := Instance(task(), echo())).finish()
    chunk = "agents/sheet/rows/0"
    assert ("zlib" in instance.store.values[chunk], "object" in instance.store.values["agents/sheet"]) == (True, True)
    retry(clear(instance), task(keep_transcript=False)).finish()
    assert chunk not in instance.store.values


def test_no_archive_begins_once_the_steps_are_being_erased(lite, monkeypatch):
    stop = archive.ArchivedState.stop
    archive.FIRST_BYTES = 10**9
    monkeypatch.setattr(archive.ArchivedState, "stop", lambda it: stop(it) or setattr(archive, "FIRST_BYTES", 0))
    (instance := Instance(task(keep_transcript=False), echo())).finish()
    assert [key for key in instance.store.values if "tail" in key or "archive" in key] == []


def test_an_old_try_that_was_writing_a_bundle_changes_nothing(lite):
    instance, put = Instance(task(), model := echo()), ArchiveFolder.put

    def stalls(self, data):
        monkeypatch.undo()
        mark_reset(instance.store)
        stalls.then = dict(instance.store.values)
        return put(self, data)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(ArchiveFolder, "put", stalls)
        with pytest.raises(JournalError, match="A newer try has begun"):
            instance.attempt()
    assert (instance.store.values, len(model.requests) < 10) == (stalls.then, True)


def test_a_record_that_is_out_of_date_is_damage_and_no_end_of_the_journal(lite):
    instance = killed_after(10, task(), model := echo())
    earlier, instance.store.crash_at = instance.store.values["agents/archive"], [30]
    with suppress(Exception):
        instance.attempt()
    instance.store.values["agents/archive"] = earlier
    with pytest.raises(JournalError, match="out of date"):
        retry(instance).attempt()
    assert len(model.requests) == 30


def test_a_clear_after_a_success_leaves_only_the_new_runs_archive(lite, storage):
    (instance := Instance(task(), echo())).finish()
    first, keys = set(objects(storage)), len(instance.store.values)
    notes(lite, BODIES[::-1])
    clear(instance).finish()
    assert (first & set(objects(storage)), len(instance.store.values) <= keys) == (set(), True)
    assert [row.output for row in instance.run.recording.rows] == BODIES[::-1]


def test_without_a_transcript_no_row_is_left_anywhere(lite, storage):
    (instance := Instance(task(keep_transcript=False), echo())).finish()
    assert (objects(storage), [key for key in instance.store.values if "tail" in key]) == ([], [])
    assert [it.kind for it in reader_of(instance).entries(range(200))] == ["result"]


@pytest.mark.heavy
def test_the_page_the_grid_and_a_recording_have_every_row(lite, shown):
    def shout(text: str) -> str:
        return text.upper()

    tools = [FunctionToolset([shout])]
    model = ScriptedModel(lambda turn: call("shout", text=turn.prompt), lambda turn: turn.results[0])
    (instance := Instance(labeller := task(toolsets=tools, concurrency=4), model)).finish()
    right = [body.upper() for body in BODIES]
    run, sheet = shown(instance), SheetReader.open(reader_of(instance))
    assert sorted(step.details["Result"] for step in run.steps if step.kind == "tool") == sorted(right)
    assert {step.row for step in shown(instance, 1, search="id=17").steps} == {"id=17"}
    assert [row.cells[0] for row in sheet.rows(sheet.choose(RowSelection(sort="key"))[1])] == right
    assert (run.usage.requests, replay(labeller, instance.run.recording).output["rows"]) == (80, 40)


def test_a_reader_misses_nothing_while_the_tail_becomes_a_bundle(lite):
    instance = killed_after(20, task(), echo())
    reader = reader_of(instance)
    end = reader.end()
    instance.attempt()
    assert ([entry.index for entry in reader.entries(range(end))], reader.missing) == (list(range(end)), 0)
    assert end > 20


def test_a_page_that_cannot_reach_the_archive_still_has_the_question(lite, storage, shown):
    instance = Instance(task(review_when=lambda label: label == "né 3"), echo())
    waits(instance)
    shutil.rmtree(storage)
    run = shown(instance, 1, state="awaiting_input")
    assert ([row["row"] for row in run.question.content], run.usage.requests) == (["id=3"], 40)
    assert "storage that they all reach" in run.notes[0]


@pytest.fixture
def cleaned(monkeypatch):
    def run(instance, state):
        stand_ins = {"tasks_with": [], "task_instance": instance, "state_of": state, "use_connections_of": None}
        for name, value in (stand_ins | {"StoredState": instance.store}).items():
            monkeypatch.setattr(database, name, lambda _, value=value: value)
        inspect.unwrap(clean)(SimpleNamespace(dry_run=False))

    return run


def test_clean_removes_an_archive_only_with_its_journal(lite, storage, cleaned):
    (instance := Instance(task(review_when=lambda label: label == "né 3"), echo())).finish([approve()])
    cleaned(instance, "success")
    assert objects(storage)
    instance.store.values.clear()
    cleaned(instance, "success")
    assert list(storage.glob("*-archive")) == []


def test_clean_spares_the_archive_of_a_run_that_follows_erased_steps(lite, cleaned):
    instance = unnoticed_success(task(keep_transcript=False), echo())
    instance.task, instance.store.crash_at = task(keep_transcript=False, system_prompt="Edited."), [30]
    with pytest.raises(Exception, match="killed by the test"):
        instance.attempt()
    cleaned(retry(instance), "up_for_retry")
    instance.attempt()
    assert len(instance.model.requests) == 80
