"""Python values as JSON, as people see them, and as XCom carries them."""

import enum
import json
import math
from collections import namedtuple
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal, NewType
from uuid import UUID, uuid4

import pytest
from airflow.providers.agents import AgentConfigError
from airflow.sdk import serde
from pydantic import BaseModel, Field, RootModel, SecretStr, computed_field, model_serializer
from pydantic_ai import NativeOutput, TextContent, TextOutput
from typing_extensions import TypeAliasType, TypedDict

from airflow_provider_agents.values import exact, xcom
from airflow_provider_agents.values.columns import Column, closed_set, layout_for, layout_of_items
from airflow_provider_agents.values.data import clip, masked, pack, size_of, unpack
from airflow_provider_agents.values.output_types import classes_in, hints_of, returned_type
from airflow_provider_agents.values.quotes import Quotable
from airflow_provider_agents.values.shown import as_json, restore_output
from airflow_provider_agents.values.steady import steady
from airflow_provider_agents.values.typed import is_as_typed
from airflow_provider_agents.values.vectors import Vector


def hide(text):
    return text.replace("KEY", "***")


class Opaque:
    def __str__(self):
        return "opaque"


class Size(enum.Enum):
    S = "s"


@pytest.mark.parametrize(
    ("value", "back"),
    [
        (-math.inf, -math.inf),
        (bytearray(b"KEY\xff"), b"KEY\xff"),
        ({"$": "bytes", "data": "KEY"}, {"$": "bytes", "data": "***"}),
        (("a\ud800", {"KEY": True, 1: None}), ["a?", {"***": True, "1": None}]),
        ({date(2026, 1, 31): Size.S, Opaque(): 1.5}, {"2026-01-31": "s", "opaque": 1.5}),
        (TextContent("KEY"), TextContent("***")),
        (
            {
                Fraction(1, 3),
            },
            ["1/3"],
        ),
    ],
    ids=range(7),
)
def test_a_packed_value_is_strict_json_and_comes_back_masked(value, back):
    assert unpack(json.loads(json.dumps(pack(value, hide), allow_nan=False))) == back


def test_an_object_with_no_form_as_data_comes_back_only_in_its_own_process():
    one, two, live = Opaque(), Opaque(), []
    value = [one, {"a": TextContent("t", metadata=two)}]
    packed = pack(value, hide, live)
    assert (unpack(packed, live), packed[0]["data"]) == (value, "(Opaque, not kept)")
    with pytest.raises(ValueError, match="Opaque"):
        pack(value, hide)


def test_masking_leaves_binary_content_and_a_models_own_words():
    kept = [{"kind": "binary", "media_type": "a/b", "data": "KEY"}, {"kind": "response", "parts": ["KEY"]}]
    assert masked([*kept, {"kind": "binary", "data": ["KEY", 1]}], hide) == [
        *kept,
        {"kind": "binary", "data": ["***", 1]},
    ]


@pytest.mark.parametrize(
    ("data", "size"),
    [
        ("é\ud800", 3),
        (["ab", "c"], 5),
        ({"ab": "é"}, 4),
        (pack(b"x" * 300, hide), 300),
        (Vector([1, 2]), 16),
        (1234, 4),
    ],
    ids=range(6),
)
def test_the_size_of_data_is_that_of_its_content(data, size):
    assert repr(size_of(data)) == repr(size)


def test_a_clipped_value_says_how_much_is_left_out():
    assert [clip(it, 3) for it in ("abc", "abcd", ["é", Decimal(1)])] == [
        "abc",
        "abc… (1 more characters)",
        '["é… (7 more characters)',
    ]
    assert len(clip("x" * 2001).partition("…")[0]) == 2000


@pytest.mark.parametrize(("numbers", "size"), [([0.5, -2.0, 8.0], 17), ([0.1, 1e-300, 8.0], 33)])
def test_a_vector_takes_four_bytes_a_number_unless_that_would_change_one(numbers, size):
    text = Vector(numbers).as_text()
    assert (list(Vector.from_text(text).numbers), len(text)) == (numbers, size)


def test_a_quote_is_the_first_passage_that_reads_so_wherever_blocks_end():
    text = " " * 1020 + "“Soft\xadly,\n” she said." + "x" * 2000 + '"Softly," she  said.'
    assert Quotable(lambda: ["other", text]).find("'Softly,' she") == "“Soft\xadly,\n” she"


class Line(BaseModel, extra="allow"):
    price: Decimal = Field(serialization_alias="Price")
    id: UUID = Field(default_factory=uuid4, serialization_alias="Id")
    tags: set[str] = Field(default_factory=set)

    @computed_field
    def double(self) -> Decimal:
        return 2 * self.price


@dataclass
class Stamp:
    note: str = ""
    at: list = field(default_factory=lambda: [datetime.now(UTC)])


Pair = namedtuple("Pair", "left right")
ID = UUID(int=7)


def test_a_person_sees_all_that_a_value_holds():
    line = Line(price="0.10", id=ID, tags={"b", "a"}, more=b"\xff")
    assert as_json(RootModel[list]([line, {1: math.nan, b"k": Opaque(), Opaque(): SecretStr("a")}])) == [
        {"Price": "0.10", "Id": str(ID), "tags": ["a", "b"], "more": "_w==", "double": "0.20"},
        {"1": "NaN", "aw==": "opaque", "opaque": "**********"},
    ]


@pytest.mark.parametrize(
    "hold", [lambda it: it, lambda it: {1: it}, lambda it: Pair(0, it), lambda it: RootModel[list]([it])]
)
@pytest.mark.parametrize("make", [lambda note: Line(price=note), Stamp])
def test_only_what_a_factory_made_is_put_back_as_it_was_seen(hold, make):
    seen = hold(make("1"))
    assert restore_output(hold(make("1")), as_json(seen)) == seen
    other = hold(make("2"))
    assert restore_output(other, as_json(seen)) is other


@pytest.mark.parametrize(
    ("value", "typed", "seen", "expected"),
    [
        (RootModel[dict]({"a": 1, "b": 2}), {"a": 1}, {"b": 2}, True),
        (RootModel[dict]({"a": 1, "b": 2}), {"a": 1}, {"b": 3}, False),
        ({"a": None}, {}, {}, True),
        ({"a": {"b": 1}}, {"a": {}}, {"a": {"b": 1}}, True),
        ([{"a": None}], [{}], [{"a": 1}], True),
        ([{"a": 1}], [{}], [{"a": 1}], False),
        ([1], [1, 2], None, False),
        ({2, 1}, [1, 2, 1], None, True),
        ({1}, [1, 2], None, False),
        (Line(price="19.90", id=ID), {"price": 19.9}, {"Id": str(ID), "tags": []}, True),
        (Line(price=1, id=ID, more=2), {"Price": 1, "more": 3}, {"Id": str(ID), "tags": []}, False),
        (SecretStr("a"), "a", None, True),
        (date(2026, 1, 31), "soon", None, False),
    ],
)
def test_an_edit_is_as_typed_if_the_rest_is_as_it_was_seen(value, typed, seen, expected):
    assert is_as_typed(value, typed, seen) is expected


class Basket(TypedDict, total=False):
    lines: list[Line]
    by_shop: dict[str, set[int]]
    order: list[int]


def test_two_outputs_are_compared_without_new_ids_and_with_their_sets_in_order():
    lines = [{"Price": 1, "Id": "new", "tags": ["b", "a"]}, {"price": 1, "id": "new", "tags": []}, {"id": "its own"}]
    assert steady(lines, list[Line]) == [{"Price": 1, "tags": ["a", "b"]}, {"price": 1, "tags": []}, {"id": "its own"}]
    assert steady({"by_shop": {"a": [2, 1]}}, Basket) == {"by_shop": {"a": [1, 2]}}
    assert steady([{"b": 1}, None, 3], set[int | None]) == [3, None, {"b": 1}]


@dataclass
class Ticket:
    steps: dict[str, list[int]]
    id: UUID = field(default_factory=uuid4)


def test_a_dataclass_loses_its_new_id_too_and_a_list_in_a_dict_keeps_its_order():
    assert steady({"steps": {"a": [2, 1]}, "id": "new"}, Ticket) == {"steps": {"a": [2, 1]}}


def parse(text: str) -> Stamp: ...


@pytest.mark.parametrize(
    ("output_type", "classes"),
    [
        (Literal[Size.S, 1], {Size, int}),
        (Annotated[date, Size], {date}),
        (NativeOutput([Stamp, dict[UUID, bytes]]), {Stamp, dict, UUID, bytes}),
        (TextOutput(parse), {Stamp}),
        (TypeAliasType("Sizes", list[Size]), {list, Size}),
        (NewType("Day", date), {date}),
    ],
)
def test_the_classes_of_an_output_are_found_behind_any_marker(output_type, classes):
    assert set(classes_in(output_type, nested=False)) == classes


def test_a_hint_that_cannot_be_resolved_is_passed_over_unless_columns_depend_on_it():
    def unknown(text) -> "Missing": ...  # noqa: F821

    assert (hints_of(unknown), list(hints_of(Line, own=True))) == ({}, ["price", "id", "tags"])
    assert returned_type([int, TextOutput(parse)]) == int | Stamp
    with pytest.raises(AgentConfigError, match="function unknown does not say what it returns"):
        returned_type(unknown)


class Mixed(BaseModel):
    size: Size | None
    is_new: bool
    count: int = 0
    kind: Literal["a"] | Literal[1] | int = 1


class Free(BaseModel):
    count: int

    @model_serializer
    def write(self) -> dict:
        return {"count": self.count}


def test_an_outputs_columns():
    layout = layout_for(Annotated[Mixed, "a mark"], ["id"])
    assert [closed_set(layout, name) for name in layout.columns] == [["s", None], [True, False], None, None]
    assert (layout.required, layout.columns["size"]) == ({"is_new"}, Column(str, True, str))
    assert layout_for(Annotated[Line, "a mark"], ["nr"]).columns["double"].is_computed
    assert (list(layout_for(Free, []).columns), list(layout_for(Mixed | Free, []).columns)) == (["count"], ["result"])


@pytest.mark.parametrize(
    ("output", "said"),
    [
        ({}, "it is no list"),
        ([{"count": 1}, 7], "it is not a record with count, as its type says"),
        ([{"count": 1, "b": 2, "a": 3}], "there is no column for its 'a'"),
        ([{"count": None}], "it has no value for count"),
    ],
)
def test_why_an_output_does_not_fit_them(output, said):
    assert layout_of_items(Annotated[list[Free], "a mark"], ["id"]).misfit(output).startswith(said)


@pytest.mark.parametrize(
    ("value", "is_plain"),
    [
        *((it, True) for it in ([2**63 - 1], [9.9e15], {"é": [None, True]})),
        *((it, False) for it in ([2**63], [-1e16], [["a\0"]], {"a\0": 1}, {"__classname__": 1}, {1: 1}, [math.inf])),
    ],
)
def test_xcom_has_a_value_as_it_is_only_if_every_database_keeps_that(value, is_plain):
    stored = xcom.encode(value, type(value))
    assert (stored == value, repr(serde.deserialize(stored)), repr(xcom.for_xcom(value))) == (
        is_plain,
        repr(value),
        repr(value),
    )


class Login(BaseModel):
    password: SecretStr = Field(alias="Password")


def test_plain_data_has_a_secrets_text_wherever_it_stands():
    value = {"a": [Login(Password="é"), "**********", (SecretStr("b"),)]}
    assert xcom.as_json(value) == {"a": [{"Password": "é"}, "**********", ["b"]]}
    assert xcom.as_json(value, by_alias=False)["a"][0] == {"password": "é"}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (Fraction(1, 3), Fraction(1, 2)),
        ({1}, {1.0}),
        ([1], [1, 1]),
        (Decimal("1.0"), Decimal(1)),
        (math.nan, 1.0),
        (Size.S, "s"),
    ],
)
def test_values_are_the_same_only_with_the_same_types_and_digits(one, other):
    assert (exact.same(one, one), exact.same(one, other)) == (True, False)


def test_what_has_no_exact_form_is_named_or_kept_as_text():
    assert [exact.from_data(exact.to_data(it)) for it in (memoryview(b"\xff"), Opaque())] == [b"\xff", "opaque"]
    exact.declare(Opaque)
    with pytest.raises(TypeError, match="it holds a Opaque, which has no form as data"):
        exact.dumps([Opaque()])


def test_a_record_gets_the_fields_that_its_class_has_gained_or_says_that_it_cannot():
    class Grown(BaseModel):
        first: int
        second: int = Field(default_factory=lambda data: data["first"] + 1)

    exact.declare(Grown)
    text = exact.dumps(Grown(first=1, second=5))
    assert exact.loads(text.replace(', ["second", 5]', "")).second == 2
    with pytest.raises(TypeError, match=r"has no Grown\.first"):
        exact.loads(text.replace('["first", 1], ', ""))
