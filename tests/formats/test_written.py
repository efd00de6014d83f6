"""Two releases that have one format write the same, so that either can go on from the other during an upgrade.

A hash that is made another way would buy every step again. This shows that nothing has changed, not that it is right.
"""

import json

import pytest

from tests.formats.stories import STORIES
from tests.formats.written import FIXTURE, written_in


@pytest.mark.parametrize("story", STORIES, ids=lambda story: story.__name__)
def test_a_task_writes_what_the_release_did(story, new_db, storage):
    released = json.loads(FIXTURE.read_text())[story.__name__]
    written = written_in(story, new_db("sqlite"), storage)
    assert list(written) == list(released)
    for moment, values in written.items():
        assert values == released[moment], moment
