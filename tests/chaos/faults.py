"""The faults of a run, and its record of events. Tasks and the harness share both through a folder."""

import json
import os
import random
from pathlib import Path

# How often a task that nothing disturbs reaches each phase.
SIGNALLED = {
    "model call": 11,
    "tool": 6,
    "checkpoint": 4,
    "journal write": 24,
    "waking": 3,
    "export": 1,
    "after execute": 1,
}
OTHERS = {"killed worker": 11, "restarted API server": 11, "deleted sandbox": 4, "model 429": 11, "model 500": 11}


def plan(seed, rounds, tasks):
    """Deal out every kind of fault `rounds` times, so that no task gets two in one phase."""
    chance = random.Random(seed)
    kinds = [(phase, signal) for phase in SIGNALLED for signal in ["SIGKILL", "SIGTERM"] * rounds]
    kinds += [(phase, None) for phase in OTHERS for _ in range(rounds)]
    order = chance.sample(range(tasks), tasks)
    return [
        {
            "task": order[n % tasks],
            "phase": phase,
            "signal": signal,
            "at": chance.randint(1, (SIGNALLED | OTHERS)[phase]),
        }
        for n, (phase, signal) in enumerate(kinds)
    ]


class Board:
    def __init__(self, run_id):
        self.folder = Path(os.environ["CHAOS_FOLDER"], run_id)

    def begin(self, faults):
        self.folder.mkdir()
        (self.folder / "events").touch()
        (self.folder / "plan").write_text(json.dumps(faults))

    def note(self, task, event, what=None):
        with (self.folder / "events").open("a") as file:
            file.write(json.dumps([task, event, what]) + "\n")

    def events(self):
        return [json.loads(line) for line in (self.folder / "events").read_text().split("\n")[:-1]]

    def due(self, task, phase):
        """Count one more arrival at a phase, and return the fault that is to strike now."""
        with (self.folder / f"{task} {phase}").open("ab", buffering=0) as tally:
            tally.write(b".")
            count = tally.tell()
        for fault in json.loads((self.folder / "plan").read_text()):
            if (fault["task"], fault["phase"], fault["at"]) == (task, phase, count):
                self.note(task, "fault", fault)
                return fault
        return None
