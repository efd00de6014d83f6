"""What a retry takes for an edit of the Dag, and what for the same Dag in another process."""

import enum
import functools
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import attrs
import pytest
from airflow.sdk import ObjectStoragePath
from pydantic import BaseModel
from pydantic_ai import FunctionToolset, Tool

from airflow_provider_agents.runtime.hashing import hash_of
from airflow_provider_agents.runtime.sources import instruction_makers, source_hash
from airflow_provider_agents.runtime.tool_names import portable

Size = enum.Enum("Size", "S M")


class Model(BaseModel):
    value: float


@dataclass
class Record:
    value: float


@attrs.define
class Attributes:
    value: float


class Client:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def nested(depth, value):
    return functools.reduce(lambda inner, _: [inner], range(depth), value)


HOLDERS = [
    *(lambda it, kind=kind: kind(value=it) for kind in (Model, Record, Attributes, SimpleNamespace, dict)),
    *(lambda it, kind=kind: kind([it]) for kind in (list, tuple, set)),
    *(lambda it, kind=kind: kind(str(it)) for kind in (Path, Decimal, ObjectStoragePath)),
    *(lambda it, kind=kind: kind(it) for kind in (float, bytes, timedelta, Size)),
    lambda it: {it: None},
    lambda it: UUID(int=it),
    lambda it: date(2026, 1, it),
    lambda it: datetime(2026, 1, 1, 0, it),
    lambda it: chr(0xD800) + str(it),
    lambda it: [None, Model, Record][it],
    lambda it: [None, Model, Record][it](value=1),
    lambda it: Client(port=it),
    lambda it: Client(tables=[str(it), 1]),
    lambda it: nested(20, it),
]


@pytest.mark.parametrize("hold", HOLDERS)
def test_a_value_counts_wherever_it_is_held(hold):
    assert hash_of(hold(1)) == hash_of(hold(1)) != hash_of(hold(2))


@pytest.mark.parametrize(
    "hold",
    [
        lambda it: {"API_KEY": it},
        lambda it: {"next_token": it},
        lambda it: SimpleNamespace(_private=it),
        lambda it: Client(opened_at=it / 3),
        lambda it: Client(pool=[object(), it]),
        lambda it: datetime(2026, 1, 1, 0, 0, it),
        lambda it: datetime(2026, 1, 1, 0, 0, 0, it),
        lambda it: {it * 8 % 16, (it + 1) * 8 % 16},
        lambda it: nested(21, it),
    ],
)
def test_what_differs_in_each_process_does_not(hold):
    assert hash_of(hold(1)) == hash_of(hold(2))


def test_times_and_positions_count_where_they_are_asked_for():
    assert hash_of(datetime(2026, 1, 1, 0, 0, 1), times=True) != hash_of(datetime(2026, 1, 1, 0, 0, 2), times=True)
    hashes = {name: len({hash_of({name: it}, positions=True) for it in "ab"}) for name in ("PageToken", "token")}
    assert hashes == {"PageToken": 2, "token": 1}


def test_a_value_may_hold_itself_or_one_part_twice():
    one, other = [1], [2]
    for it in one, other:
        it.append(it)
    assert hash_of(one) != hash_of(other)
    assert hash_of([part := [1], part]) == hash_of([[1], [1]])


MAKERS = [
    "maker = 'TEXT'",
    "def maker(): return 'TEXT'",
    "def maker(): return lambda: 'TEXT'",
    "def maker(rule='TEXT'): return rule",
    "RULE = 'TEXT'\ndef maker(): return RULE",
    "maker = (lambda rule: lambda: rule)('TEXT')",
    "maker = partial(lambda: 'TEXT')",
    "maker = partial(str, 'TEXT')",
    "maker = partial(dict, rule='TEXT', at=object())",
    "maker = cache(lambda: 'TEXT')",
    "class A:\n def rule(self): return 'TEXT'\nmaker = A().rule",
    "class A:\n def __call__(self): return 'TEXT'\nmaker = A()",
    "maker = Box(function=Box(instruction=Box(content='TEXT')))",
]


def source_of(code, text, max_tries=0, *, lines_above=0):
    names = {"partial": functools.partial, "cache": functools.cache, "Box": SimpleNamespace}
    exec("\n" * lines_above + code.replace("TEXT", text), names)
    return source_hash([names["maker"]], max_tries)


@pytest.mark.parametrize("code", MAKERS)
def test_the_source_of_an_instruction_changes_with_its_text_and_a_clear_and_not_with_its_line(code):
    assert source_of(code, "a") == source_of(code, "a", lines_above=9)
    assert len({source_of(code, "a"), source_of(code, "b"), source_of(code, "a", 1)}) == 3


@pytest.mark.parametrize(
    "code", ["def maker(ti): return ti.TEXT", "def maker(c): return c['TEXT']", "def maker(TEXT): pass"]
)
def test_one_that_names_the_try_has_none(code):
    assert source_of(code, "try_number") is None


def test_a_toolsets_own_instructions_count_and_not_a_librarys_code():
    class Own(FunctionToolset):
        async def get_instructions(self, ctx):
            return "Mine."

    found = list(
        instruction_makers([Own(), FunctionToolset(instructions="Given."), Tool(lambda: 1, name="a"), object()])
    )
    assert (found[1], "Given." in repr(found[2]), found[3:]) == (Own.get_instructions, True, [[]])


def test_a_tools_name_is_one_that_every_provider_takes():
    names = ["a-b_1", "a.b", "a/b", "1.b", "x" * 64, "x" * 65, "x" * 66]
    shortened = [portable(name) for name in names]
    assert [name[:-8] if name not in names else name for name in shortened] == [
        "a-b_1",
        "a_b_",
        "a_b_",
        "_1_b_",
        "x" * 64,
        *["x" * 55 + "_"] * 2,
    ]
    assert len(set(shortened)) == len(names)
