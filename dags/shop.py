"""A toolset that a team file can name, since it is importable and takes JSON arguments."""

import csv
from pathlib import Path

from pydantic_ai import FunctionToolset


class Orders(FunctionToolset):
    def __init__(self, file: str):
        super().__init__([self.revenue])
        self.path = Path(__file__).parent / "data" / file

    def revenue(self, region: str) -> float:
        """Return the total of a region's orders."""
        with self.path.open() as file:
            return round(sum(float(order["amount"]) for order in csv.DictReader(file) if order["region"] == region), 2)
