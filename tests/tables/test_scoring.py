"""How an expected value is read and compared, and what a check says of its rows."""

from collections import Counter
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Literal, NotRequired

import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr, computed_field
from scipy.stats import binomtest
from typing_extensions import TypedDict

from airflow_provider_agents.tables.checks.expected import ColumnType, is_empty
from airflow_provider_agents.tables.checks.figures import ColumnShare, Share
from airflow_provider_agents.tables.checks.scoring import score_accuracy, score_spot_check
from airflow_provider_agents.tables.outcome import Outcome, State
from airflow_provider_agents.tables.row import Row
from airflow_provider_agents.values.columns import layout_for, layout_of_items

Team = Literal["Größe", "billing"]


class Line(BaseModel):
    model_config = ConfigDict(strict=True)
    team: Team = Field(alias="Team")
    count: int = 1
    tags: set[str] = set()


class Open(BaseModel, extra="allow"):
    pass


class Computed(BaseModel):
    count: int

    @computed_field
    def double(self) -> int:
        return 2 * self.count


class Typed(TypedDict):
    team: NotRequired[Team]


@dataclass
class Plain:
    team: Team


def column(kind, name="result", make=layout_for):
    return ColumnType(kind, make(kind, ["id"]), name)


@pytest.mark.parametrize(
    ("make", "cell", "right", "wrong"),
    [
        (partial(column, str), " e\u0301\r\nb ", "é\nb ", "é b"),
        (partial(column, str), 7.0, "7", "7.0"),
        (partial(column, str), Decimal("7.5"), "7.5", "7"),
        (partial(column, str | None), "NULL", None, ""),
        (partial(column, str | None), "null", "Null", "nil"),
        (partial(column, Literal["null", "a"] | None), "null", "null", None),
        (partial(column, Literal["null", "a"] | None), "NULL", None, "null"),
        (partial(column, int), " 7 ", 7, 8),
        (partial(column, float), "1.000", 1, 1000),
        (partial(column, Decimal), 19.9, "19.90", "19.91"),
        (partial(column, date), date(2026, 1, 31), "2026-01-31", "2026-01-30"),
        (partial(column, Team), "GRÖSSE", "Größe", "billing"),
        (partial(column, Literal["only"]), "Only", "only", "other"),
        (partial(column, Literal[1, 2]), "2", 2, 1),
        (partial(column, Literal[1, "a"]), Decimal("1.0"), 1, "a"),
        (partial(column, Literal[1, 2]), Decimal(1), 1, 2),
        (partial(column, bool), Decimal("1.00"), True, False),
        (partial(column, Literal[0.5, 1.0]), "0.50", 0.5, 1.0),
        (partial(column, Literal[0.5, 1.0]), "1", 1.0, 0.5),
        (partial(column, Literal[1, 10]), "10.0", 10, 1),
        (partial(column, Literal["1", 2]), "1", "1", 2),
        (partial(column, set[int]), "[2, 1]", [1, 2], [1]),
        (partial(column, list[int]), "[2, 1]", [2, 1], [1, 2]),
        (
            partial(column, list[Line]),
            '[{"team": "BILLING", "count": "2", "tags": ["b", "a"]}]',
            [{"team": "billing", "count": 2, "tags": ["a", "b"]}],
            [{"team": "billing"}],
        ),
        (partial(column, list[Line]), [{"Team": "BILLING"}], [{"team": "billing", "count": 1}], "no list"),
        (partial(column, list[Open]), '[{"any": 1}]', [{"any": 1}], [{"any": 2}]),
        (partial(column, list[Computed]), '[{"count": 1, "double": 2}]', [{"count": 1}], [{"count": 2}]),
        (partial(column, Computed, "double"), "4", 4, 2),
        (partial(column, Annotated[Line, "a mark"], "team"), "Billing", "billing", "Größe"),
        (partial(column, Typed, "team"), "Billing", "billing", "Größe"),
        (partial(column, Plain, "team"), "Billing", "billing", "Größe"),
        (partial(column, list[Line], "team", layout_of_items), '["Billing"]', ["billing"], []),
    ],
)
def test_a_cell_stands_for_one_value_of_the_columns_type(make, cell, right, wrong):
    of = make()
    assert (of.are_equal(of.read(cell), right), of.are_equal(of.read(cell), wrong)) == (True, False)


@pytest.mark.parametrize(
    ("make", "cell", "said"),
    [
        (partial(column, int), "1.000", "its point could part thousands or a fraction"),
        (partial(column, Literal[1, 1000]), "1.000", "its point could part thousands or a fraction"),
        (partial(column, Literal[1, 2]), "sNaN", "1 or 2"),
        (partial(column, date), 46053, "a number is no date"),
        (partial(column, date), " 46053 ", "a number is no date"),
        (partial(column, str), ["a"], "valid string"),
        (partial(column, Literal["ab", "aB"]), "AB", "'ab' or 'aB'"),
        (partial(column, list[Line]), '[{"team": "billing", "cuont": 2}]', "cuont"),
        (partial(column, list[int]), "[1", "valid list"),
        (partial(column, list[int]), "[" * 9999, "valid list"),
        (partial(column, Typed, "team"), "other", "'billing'"),
        (partial(column, Plain, "team"), "other", "'billing'"),
    ],
    ids=range(12),
)
def test_one_that_could_be_another_or_is_none_is_refused(make, cell, said):
    with pytest.raises(ValueError, match=said):
        make().read(cell)


def test_what_counts_as_an_empty_cell():
    assert [is_empty(it) for it in (None, " ", float("nan"), 0.0, 0, "a", [])] == [True] * 3 + [False] * 4


def test_equal_values_are_shown_alike_and_a_secret_not_at_all():
    cases = [(bool, "yes"), (int, "7"), (int, "many"), (list[str], ["é"]), (list[SecretStr], ["a"])]
    assert [column(kind).shown(data) for kind, data in cases] == ["true", "7", "many", '["é"]', "(a secret)"]


@pytest.mark.parametrize(("right", "rows"), [(0, 1), (7, 7), (3, 10), (8996, 10_000)])
def test_the_interval_is_wilsons(right, rows):
    interval = binomtest(right, rows).proportion_ci(method="wilson")
    assert Share.of(right, rows).interval == [round(interval.low, 4), round(interval.high, 4)]


def test_a_share_is_never_rounded_up_and_has_its_twenty_most_frequent_mistakes():
    assert str(Share.of(8996, 10_000)) == "8,996 of 10,000 rows, 89.9% (95% interval 89.4% to 90.5%)"
    assert ", 29% (" in str(Share.of(29, 100))
    share = ColumnShare.counted(0, Counter({("z", "a"): 2} | {("a", f"{n:02}"): 1 for n in reversed(range(30))}))
    assert [(it.expected, it.got) for it in share.confusions] == [("z", "a"), *(("a", f"{n:02}") for n in range(19))]


class Ticket(BaseModel):
    team: str
    size: int
    note: str = ""


def test_the_worst_rows_have_most_wrong_columns_and_then_the_most_frequent_mistake():
    got = [("a", 1), ("x" * 81, 1), ("c", 1), ("KEY", 1), ("KEY", 1), ("d", 2), ("e", 1), None]
    outcomes = [
        Outcome(
            Row({"id": n}, expected={"team": "a", "size": "1"}).asked_by("check"),
            State.WRITTEN,
            {"team": it[0], "size": it[1]},
        )
        if it
        else Outcome(Row({"id": n}, expected={"team": "a"}), State.FAILED, error="Refused.")
        for n, it in enumerate(got)
    ]
    table = SimpleNamespace(output_type=Ticket, layout=layout_for(Ticket, ["id"]))
    finding, worst = score_accuracy(outcomes, table, lambda text: text.replace("KEY", "***"))
    assert worst == [
        "  id=5: team is 'd', not 'a'; size is '2', not '1'",
        "  id=3: team is '***', not 'a'",
        "  id=4: team is '***', not 'a'",
        f"  id=1: team is '{'x' * 80}… (1 more characters)', not 'a'",
        "  id=2: team is 'c', not 'a'",
    ]
    assert str(finding.judged_by(0.126)).splitlines() == [
        "Accuracy(at_least=0.126) failed.",
        f"team is right in {Share.of(1, 8)}.",
        f"size is right in {Share.of(6, 7)}.",
        "Rows with an error, which count as wrong: 1.",
        "  team: 'a' was taken for '***' in 2 rows",
        *(f"  team: 'a' was taken for {it!r} in 1 row" for it in ("(an error)", "c", "d", "e")),
        "  size: '1' was taken for '2' in 1 row",
    ]
    assert finding.judged_by(0.125).passed


def test_a_spot_check_counts_edits_rejections_and_errors_apart():
    facts = (
        [{}] * 4
        + [{"is_edited": True}]
        + [{"state": State.REJECTED, "error": "No."}] * 2
        + [{"state": State.FAILED}] * 3
    )
    finding, worst = score_spot_check(
        [Outcome(Row({"id": n}), output="é", **it) for n, it in enumerate(facts)], "monday"
    )
    counts = "Edited: 1. Rejected: 2. With an error: 3."
    assert finding.lines() == [f"Approved as they were in the run monday: {Share.of(4, 10)}. {counts}"]
    assert (worst[:2], len(worst)) == (['  id=4: edited to "é"', "  id=5: No."], 5)
