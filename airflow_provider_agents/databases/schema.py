"""Tables' names and columns."""

from __future__ import annotations

import builtins
import re
from dataclasses import dataclass
from datetime import datetime
from typing import TypeAlias

TableName: TypeAlias = tuple[str, ...]
"""The parts of a name, from the catalog down, as the database keeps them: without quotes, and in their own case."""

_PART = re.compile(r'"((?:[^"]|"")+)"|`([^`]+)`|\[([^]]+)\]|([^.]+)')


class Naive(datetime):
    """The type of a time with no zone, which a column with one would shift."""


@dataclass(frozen=True)
class TableColumn:
    """A column of an existing table."""

    name: str
    type: str
    """As the database spells it."""
    kind: builtins.type | None
    """What it holds: `dict` for JSON, `list` for other nested values, and None for a type that is not known here."""
    nullable: bool = True
    has_default: bool = False

    @property
    def shown_type(self) -> str:
        """Its type in capitals, unless that would change a name or a value in it."""
        return self.type if re.search("['\"<]", self.type) else self.type.upper()


def parts_of(name: str) -> list[tuple[str, bool]]:
    """Split a name as SQL does, into each part and whether it was quoted."""
    return [
        (doubled.replace('""', '"') or ticked or bracketed or bare, not bare)
        for doubled, ticked, bracketed, bare in _PART.findall(name)
    ]
