"""How a task in another process tells a test what it did."""

import json
import os
from pathlib import Path


def note(name, value=None):
    """Add a fact, and return how many of that name there are now."""
    path = Path(os.environ["AIRFLOW_HOME"], "facts", name)
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        print(json.dumps(value), file=file)
    return len(path.read_text().splitlines())
