"""All that a release writes in the course of each story, to the task state store and for reuse.

`python -m tests.formats.written`, run in a checkout of a release, saves it.
"""

import base64
import gzip
import itertools
import json
import os
import re
import sqlite3
import tempfile
import uuid
import zlib
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from airflow_provider_agents.journal.entries import FORMAT
from tests.formats.stories import STORIES
from tests.support.databases import Db

FIXTURE = Path(__file__).with_name(f"written-{FORMAT}.json")
_TIME, _UUID = r"\d{4}-\d\d-\d\d[T ][\d:.]+(Z|\+00:00)", r"\w{8}(-\w{4}){3}-\w{12}"
PARTICULARS = re.compile(rf"{_TIME}|{_UUID}|(pyd_ai_|batch_|in-memory:)\w{{32}}|(?<=`airflow agents reset )[^`]+")
BY_THE_CLOCK = {"seconds", "seconds_left", "day", "duration"}
MAKE_IDS = "journal.entries", "journal.journal", "tables.packing.request", "tables.sheet.builder"
TIMERS = "tables.progress._RECORD_EVERY_SECONDS", "tables.writer._SECONDS_BETWEEN_WRITES"


def written_in(story, db, storage):
    """Return for each moment of a story what is new or has changed, with None for what is gone."""
    moments, before = {}, {}
    with ExitStack() as patches:
        for module in MAKE_IDS:
            ids = (uuid.UUID(int=number << 96) for number in itertools.count(1))
            patches.enter_context(
                mock.patch(f"airflow_provider_agents.{module}.uuid", SimpleNamespace(uuid4=ids.__next__))
            )
        for timer in TIMERS:
            patches.enter_context(mock.patch(f"airflow_provider_agents.{timer}", 3600))
        for name, instance in story(db):
            stored = {key: _opened(json.loads(text)) for key, text in instance.store.values.items()}
            now = _steady(stored | _kept_for_reuse(storage) | {"XCom": instance.run.xcom})
            moments[name] = {key: now.get(key) for key in sorted(now | before) if now.get(key) != before.get(key)}
            before = now
    return json.loads(json.dumps(moments))


def _opened(value):
    if "zlib" in value:
        return json.loads(zlib.decompress(base64.b64decode(value["zlib"])))
    return json.loads(value["json"]) if "json" in value else value


def _kept_for_reuse(storage):
    segments = storage.glob("reuse-*/*/*/*.gz")
    lines = [
        (path, *line.split(" ", 2))
        for path in segments
        for line in gzip.decompress(path.read_bytes()).decode().splitlines()
    ]
    lines.sort(key=lambda line: float(line[2]))
    return {
        f"{path.parent.relative_to(storage)}/{key}": json.loads(value) or "withdrawn" for path, key, _, value in lines
    }


def _steady(data):
    if isinstance(data, dict):
        return {key: _steady(item) for key, item in data.items() if key not in BY_THE_CLOCK}
    if isinstance(data, list):
        return list(map(_steady, data))
    return PARTICULARS.sub("…", data) if isinstance(data, str) else data


def _line_for_each_key(data, depth):
    if not depth:
        return json.dumps(data, ensure_ascii=False)
    items = (f"{json.dumps(key)}: {_line_for_each_key(item, depth - 1)}" for key, item in data.items())
    return "{\n" + ",\n".join(items) + "\n}"


if __name__ == "__main__":
    saved = {}
    for story in STORIES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["AIRFLOW__AGENTS__CHECKPOINT_PATH"] = str(kept := Path(folder, "kept"))
            os.environ["AIRFLOW_CONN_DB"] = json.dumps({"conn_type": "sqlite", "host": (path := f"{folder}/db")})
            db = Db("sqlite", lambda path=path: sqlite3.connect(path, isolation_level=None), {})
            saved[story.__name__] = written_in(story, db, kept)
    FIXTURE.write_text(_line_for_each_key(saved, 3) + "\n")
