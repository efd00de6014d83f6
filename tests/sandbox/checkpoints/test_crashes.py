"""A run that is killed at any write to either store ends with the files of one that never was."""

import itertools
from unittest import mock

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from airflow_provider_agents.storage.paths import write_whole
from airflow_provider_agents.testing import ScriptedModel, call
from airflow_provider_agents.testing.task import Instance
from tests.support.agents import DyingStore, agent, sandbox

NAMES = st.sampled_from(["a", "b", "d", "d/a", "'x y'"])
# Most give another tree if they are run twice.
VERBS = [
    "echo x >>{0}",
    "mkdir {0} || rmdir {0}",
    "mv {0} {1}",
    "ln -s {0} {1}",
    "chmod g=u,u=o {0}",
    "rm -r {0} || touch {0}",
]
OPERATIONS = st.builds(lambda verb, *names: verb.format(*names), st.sampled_from(VERBS), NAMES, NAMES)
COMMANDS = st.lists(OPERATIONS, min_size=1, max_size=4).map("; ".join)
TREE = "find . -mindepth 1 -printf '%y %m %P %l\\n' | sort; find . -type f -readable -exec sha256sum {} + | sort"


def play(commands, store):
    steps = [call("run_command", command=command) for command in (*commands, TREE)]
    model = ScriptedModel(*steps, lambda turn: f"Tree: {turn.results[-1]['stdout']}")
    writer = "airflow_provider_agents.storage.checkpoints.write_whole"
    with mock.patch(writer, lambda *args: store.write(write_whole, *args)):
        return Instance(agent(durable=True, toolsets=[sandbox(checkpoint=True)]), model, store).finish()


@settings(max_examples=2, phases=[Phase.explicit, Phase.generate])
@example(["mkdir d; echo x >>d/a; ln -s d/a b", "echo x >>b; mv d a; chmod 0 a"])
@given(st.lists(COMMANDS, min_size=2, max_size=3))
@pytest.mark.slow
def test_a_crash_at_any_write_ends_with_the_same_tree(commands):
    whole = play(commands, counter := DyingStore(0, True))
    for fatal, lands in itertools.product(range(1, counter.writes), (False, True)):
        run = play(commands, DyingStore(fatal, lands))
        assert (run.output, run.tries) == (whole.output, 2)
