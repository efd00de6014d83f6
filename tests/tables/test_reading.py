"""From a source's values to rows."""

from contextlib import nullcontext
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial
from types import SimpleNamespace

import pytest
from airflow.providers.agents import AgentConfigError, AgentTableOperator
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_agents.tables.kept_values import KeptValues
from airflow_provider_agents.tables.placeholders import as_text
from airflow_provider_agents.tables.prompts import Prompter
from airflow_provider_agents.tables.row import Part, Row
from airflow_provider_agents.tables.shapes.options import Shaping
from airflow_provider_agents.tables.sources import Rows, RowSource
from airflow_provider_agents.testing import ScriptedModel, run_task

COLUMNS = Rows(["ID", "Body", "api_key", "tags"], ())


def hide(text):
    return text.replace("KEY", "***")


def prompter(given, rows=COLUMNS):
    return Prompter(given, rows, str, hide)


@dataclass
class Given(RowSource):
    columns: list
    values: list

    def read(self):
        return nullcontext(Rows(self.columns, self.values, "the list"))


@pytest.mark.parametrize(
    ("columns", "values", "arguments", "said"),
    [
        ("id body body", [], {}, "the list has two columns named 'body'"),
        ("id body", [(1, "a"), (2,)], {}, "row 2 of the list has 1 values for 2 columns"),
        ("id body", [(1, "a"), ("1", "b")], {}, "row 2 of the list repeats the key id=1"),
        ("id body", [(None, "a")], {}, "row 1 of the list has NULL in its key id=None"),
        ("id body", [], {"key": "nr"}, "key names 'nr', and the list has only: id, body"),
        ("id body", [], {"group_by": "nr"}, "group_by names 'nr'"),
        ("id body", [], {"group_by": "body", "key": "nr"}, "key names 'nr'"),
        ("id body", [], {"split": "nr"}, "split names 'nr'"),
        ("id body", [], {"split": "id"}, r"split names id, which row_prompt does not use. Add \{id\}"),
        (
            "id body",
            [],
            {"group_by": "id", "combine_prompt": "{body}"},
            "combine_prompt names 'body', and a group has only: id",
        ),
        ("id body", [], {"row_prompt": "Hello."}, r"uses no column.*Add \{body\}"),
        ("id body", [], {"row_prompt": "{id} and {BODY\n"}, r"has \{BODY with no closing brace. Write \{body\}"),
        ("id body", [(7, "a")], {"row_prompt": "{body:.2f}"}, r"in row id=7, row_prompt has \{body:.2f\}.* for a str"),
        ("id body", [(7, [b"\xff"])], {}, "in row id=7, body holds bytes that are not UTF-8"),
        ("id body", [(7, b"\xff")], {"split": "body"}, "in row id=7, body holds bytes that are not UTF-8"),
        ("id body", [(7, "a")], {"split": "body", "row_prompt": lambda row: ["a"]}, "must give text alone"),
        ("id body", [(7, "x" * 300)], {"group_by": "id"}, "member id=7 has about 100 tokens by itself"),
    ],
)
def test_what_is_wrong_with_a_source_is_named_before_any_request(tmp_path, columns, values, arguments, said):
    if arguments.keys() & {"split", "combine_prompt"} or "member" in said:
        arguments = {"max_prompt_tokens": 99, "output_type": list[str], **arguments}
    given = {"key": "id", "row_prompt": "{body}", "output_path": f"{tmp_path}/out.jsonl", **arguments}
    with pytest.raises(AirflowFailException, match=said):
        run_task(AgentTableOperator(task_id="t", source=Given(columns.split(), values), **given), ScriptedModel())


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"é": [b"\xc3\xa9", date(2026, 1, 31), None]}, '{"é": ["é", "2026-01-31", null]}'),
        (Decimal("1E+3"), "1000"),
        (memoryview(b"a"), "a"),
        (None, ""),
    ],
)
def test_a_value_is_spelled_as_its_source_would(value, text):
    assert as_text(value, "", "c") == text


@pytest.mark.parametrize(
    ("text", "is_a_slip"), [("{bo dy}", True), ("{bo dxy}", True), ("{bo dxyz}", False), ("{unit cost}", True)]
)
def test_words_in_braces_are_text_unless_they_are_close_to_a_column(text, is_a_slip):
    with pytest.raises(AgentConfigError, match="row_prompt names") if is_a_slip else nullcontext():
        assert prompter("{body}" + text, Rows(["body", "Unit price"], ())).make({"body": "a"}) == "a" + text


def test_a_function_finds_a_column_in_any_letter_case_and_the_exact_one_first():
    def prompt(row):
        with pytest.raises(KeyError, match="other"):
            row["other"]
        return repr(
            [
                row["body"],
                row["A"],
                row.get("A"),
                row.get("BODY"),
                row.get("other", 0),
                "BODY" in row,
                "a" in row,
                "x" in row,
            ]
        )

    assert prompter(prompt).make({"Body": "é", "a": 1, "A": 2}) == "['é', 2, 2, 'é', 0, True, True, False]"


VALUES = {"ID": 1, "Body": "a KEY", "api_key": "k", "tags": {"é": ["one\ntwo"]}}


@pytest.mark.parametrize(
    ("given", "texts"),
    [
        ("Read {body} {tags}", ["a ***", '{"é": ["one\\ntwo"]}', "one\ntwo"]),
        (lambda row: ["Read", row["body"]], ["Read", "a ***"]),
    ],
)
def test_a_quote_may_come_from_the_rows_own_texts(given, texts):
    assert prompter(given).own_texts(VALUES) == texts


@pytest.mark.parametrize("given", ["{body}", lambda row: f"{row['body']}", lambda row: row["body"].upper()])
def test_a_prompt_depends_only_on_the_columns_that_it_reads(given):
    assert [prompter(given).uses_any(changed, VALUES) for changed in ([], ["tags"], ["tags", "Body"])] == [
        False,
        False,
        True,
    ]


def kept(given, rows=COLUMNS, key=("id",), also=(), **options):
    table = SimpleNamespace(key=key, shaping=Shaping(None, (), None, None, False), row_prompt=given)
    return KeptValues(rows, table, prompter(given, rows), hide, also, **{"of_all": False, **options})


@pytest.mark.parametrize(
    ("make", "columns"),
    [
        (partial(kept, "{body}"), ["ID", "Body"]),
        (partial(kept, "{api_key}", also=["tags"]), ["ID", "api_key", "tags"]),
        (partial(kept, str), ["ID", "Body", "tags"]),
        (partial(kept, str, key=["api_key"]), list(VALUES)),
    ],
)
def test_a_recording_keeps_the_values_that_a_prompt_may_use_and_no_secret_it_may_not(make, columns):
    found = make().of(0, VALUES)["values"]
    assert (list(found), found.get("Body", "a ***")) == (columns, "a ***")


def test_it_keeps_a_files_place_and_no_row_that_is_very_large():
    files = Rows(["path", "name"], (), file_of=lambda row: f"file://{row['path']}")
    assert kept("Read.", files, ["path"]).of(0, row := {"path": "/a", "name": "a"}) == {
        "values": row,
        "file": "file:///a",
    }
    assert [bool(kept("{body}").of(0, VALUES | {"Body": "x" * size})) for size in (49_987, 49_988)] == [True, False]


@pytest.mark.parametrize(("count", "stride"), [(100, 1), (101, 2), (800, 8), (801, 16)])
def test_it_keeps_at_most_a_hundred_rows_from_all_over_the_table(count, stride):
    sample, every = kept("{body}"), kept("{body}", of_all=True)
    positions = {at for at in range(count) if sample.of(at, VALUES)}
    assert (sample.stride, positions >= set(range(0, count, stride)), len(positions) < 300) == (stride, True, True)
    assert all(every.of(at, VALUES) for at in range(count))


def test_a_row_comes_back_from_storage_as_it_was():
    key = {"at": datetime(2026, 1, 31, tzinfo=UTC), "price": Decimal("0.10")}
    row = Row(
        key, 3, ["é", b"\xff"], "hash", parts=[Part("a"), Part("b", "c")], texts=["t"], check=1, expected={"a": 1}
    )
    assert Row.from_data(row.to_data()) == row
