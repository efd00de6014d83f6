import pytest

from tests.support.teams import EVENTS


@pytest.fixture(autouse=True)
def _no_events():
    EVENTS.clear()
