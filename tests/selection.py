"""A pytest plugin: `--select` runs the tests that are in no slower tier.

`local` runs all their cases, and `quick` a few of each.
"""

from collections import defaultdict

import pytest

QUICK_CASES = 2
SLOWER = {"slow", "server", "cluster", "lint"}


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
    if not config.getoption("select"):
        return
    tests = defaultdict(list)
    for item in items:
        if SLOWER.isdisjoint(marker.name for marker in item.iter_markers()):
            tests[item.parent, item.originalname].append(item)
    kept = []
    for cases in tests.values():
        count = min(len(cases), QUICK_CASES) if config.getoption("select") == "quick" else len(cases)
        kept += [cases[place * len(cases) // count] for place in range(count)]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept
