"""Tables of figures in a terminal. Airflow's own would fold them to the terminal's width."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_provider_agents.hitl.questions import visible


def print_table(lines: Sequence[Sequence[str]]) -> None:
    """Print the first column to the left, and the others to the right."""
    cells = [list(map(visible, line)) for line in lines]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for name, *figures in cells:
        print("  ".join([name.ljust(first), *map(str.rjust, figures, widths)]).rstrip())
