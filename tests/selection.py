"""A pytest plugin: `--select` runs the tests that are in no slower tier.

`local` runs all their cases, and `quick` the first of each that is not `heavy`.
"""

import pytest

SLOWER = {"slow", "server", "cluster", "lint"}
LEFT_OUT = {"local": SLOWER, "quick": SLOWER | {"heavy"}}


def pytest_addoption(parser):
    parser.addoption("--select", choices=["local", "quick"], help="Run only a part of the tests.")
    parser.addoption("--all-databases", action="store_true", help="Use every database and object store.")


def skip_if_local(request):
    """For a fixture that starts a server program."""
    if request.config.getoption("select"):
        pytest.skip("Needs a server. Run: make test")


def skip_if_quick(request):
    """For a fixture that serves a vendor's API from a thread. The vendor's SDK takes seconds to import."""
    if request.config.getoption("select") == "quick":
        pytest.skip("Needs a server. Run: make test")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not (tier := config.getoption("select")):
        return
    kept = [item for item in items if LEFT_OUT[tier].isdisjoint(marker.name for marker in item.iter_markers())]
    if tier == "quick":
        first_cases = {}
        for item in kept:
            first_cases.setdefault((item.parent, item.originalname), item)
        kept = list(first_cases.values())
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept
