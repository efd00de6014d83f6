"""The faults of a run, and its record of events. Tasks and the harness share both through a folder."""

import json
import os
import random
from pathlib import Path

TASKS = {"agent": 5, "table": 4, "batch": 4}
SHORT_TASKS = {"agent": 2, "table": 2, "batch": 2}
"""The instances of each mapped task."""

PHASES = {
    "agent": {
        "start": 1,
        "model call": 13,
        "tool": 8,
        "checkpoint": 4,
        "journal write": 30,
        "waking": 4,
        "export": 1,
        "after execute": 1,
    },
    "table": {
        "start": 1,
        "model call": 12,
        "tool": 6,
        "journal write": 10,
        "table write": 4,
        "reuse write": 2,
        "waking": 1,
        "after execute": 1,
    },
    "batch": {
        "start": 1,
        "batch sent": 2,
        "batch made": 2,
        "batch poll": 2,
        "tool": 8,
        "journal write": 10,
        "table write": 2,
        "waking": 1,
        "after execute": 1,
    },
}
"""How often, at least, a task that meets no fault reaches each phase."""

ANYWHERE = ("SIGKILL", "SIGTERM", "old try")
_MODEL = ["killed worker", "restarted API server", "restarted database", "429", "500"]
_STORE = ["lost reply", "refused write"]
ONLY_IN = {
    "start": ["full disk"],
    "model call": _MODEL,
    "checkpoint": ["deleted sandbox", "full storage"],
    "export": ["full storage"],
    "reuse write": ["full storage"],
    "journal write": _STORE,
    "table write": ["restarted database"],
    "waking": ["changed tools"],
    "batch sent": ["lost reply", "500"],
    "batch made": ["lost reply", "500", "restarted triggerer", "killed worker"],
    "batch poll": ["lost reply", "500"],
}
LEFT_OUT = {
    # A request that is stuck for longer than the wait for its batch is sent again, as the docs say.
    ("batch", "batch sent", "old try"),
    # Other tools make other requests, so the batch that is under way would answer none of them.
    ("batch", "waking", "changed tools"),
    *((task, "start", action) for task in TASKS for action in ANYWHERE),
}
KINDS = [
    (task, phase, action)
    for task, phases in PHASES.items()
    for phase in phases
    for action in (*ANYWHERE, *ONLY_IN.get(phase, ()))
    if (task, phase, action) not in LEFT_OUT
]


def fault(victim, phase, at, action):
    return {"victim": victim, "phase": phase, "at": at, "action": action}


def plan(seed, tasks, *, short=False):
    """Deal out every kind of fault, or in the short form each action once, evenly among each task's instances."""
    chance = random.Random(seed)
    kinds = chance.sample(KINDS, len(KINDS))
    if short:
        kinds = list({kind[2]: kind for kind in kinds}.values())
    planned = []
    for task, phase, action in kinds:
        moments = [(f"{task} {n}", phase, at + 1) for n in range(tasks[task]) for at in range(PHASES[task][phase])]
        taken = [(it["victim"], it["phase"], it["at"]) for it in planned]
        free = [moment for moment in chance.sample(moments, len(moments)) if moment not in taken]
        moment = min(free, key=lambda moment: sum(victim == moment[0] for victim, _, _ in taken))
        planned.append(fault(*moment, action))
    return planned


class Board:
    """What is planned for one seed's tasks, and what they have done. A victim is a task id and a map index."""

    def __init__(self, name):
        self.name, self.folder = name, Path(os.environ["CHAOS_FOLDER"], name)

    def begin(self, faults):
        self.folder.mkdir()
        (self.folder / "events").touch()
        (self.folder / "plan").write_text(json.dumps(faults))

    @property
    def planned(self):
        return json.loads((self.folder / "plan").read_text())

    def note(self, victim, event, what=None):
        with (self.folder / "events").open("ab", buffering=0) as file:
            file.write(f"{json.dumps([victim, event, what])}\n".encode())

    def events(self):
        return [json.loads(line) for line in (self.folder / "events").read_text().split("\n")[:-1]]

    def noted(self, victim, event):
        return [what for *about, what in self.events() if about == [victim, event]]

    def pid(self, victim):
        return self.noted(victim, "process")[-1]

    def due(self, victim, phase):
        """Count one more arrival at a phase, and return the action that is to strike now."""
        with (self.folder / f"{victim} {phase}").open("ab", buffering=0) as tally:
            tally.write(b".")
            count = tally.tell()
        for it in self.planned:
            if (it["victim"], it["phase"], it["at"]) == (victim, phase, count):
                self.note(victim, "fault", it)
                return it["action"]
        return None
