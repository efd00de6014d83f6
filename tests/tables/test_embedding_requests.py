"""Which texts an embedding task puts in one request, and which it never sends."""

from collections import Counter

import pytest
from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai import ModelHTTPError

from airflow_provider_agents.errors import SourceError
from airflow_provider_agents.tables.sinks.shape import UnknownDimensions
from airflow_provider_agents.tables.sinks.sql.staged import StagedSink
from airflow_provider_agents.testing import ScriptedEmbedder, run_task
from airflow_provider_agents.testing.task import Instance
from tests.support.tables import embedding, notes, small_archive, too_long


class Embedder(ScriptedEmbedder):
    """One of another provider, or with limits of its own."""

    system = base_url = None

    def __init__(self, system="function", *, longest=None, most_texts=999, status=400, base_url=None):
        super().__init__(lambda text: too_long() if "bad" in text else [len(text), 1])
        self.system, self.longest, self.most_texts, self.status, self.base_url = (
            system,
            longest,
            most_texts,
            status,
            base_url,
        )

    async def max_input_tokens(self):
        return self.longest

    async def embed(self, inputs, **options):
        if len(inputs) > self.most_texts:
            self.requests.append(inputs)
            raise ModelHTTPError(self.status, "m")
        return await super().embed(inputs, **options)


@pytest.fixture
def lite(new_db, storage):
    return new_db("sqlite")


def sizes(db, bodies, model, **arguments):
    notes(db, bodies)
    model.requests.clear()
    run_task(embedding(**{"concurrency": 1, **arguments}), model)
    return list(map(len, model.requests))


def of_tokens(count, tokens):
    return [f"{n:03}" + "x" * (3 * tokens - 4) for n in range(count)]


@pytest.mark.parametrize(
    ("system", "bodies", "expected"),
    [
        ("cohere", of_tokens(193, 2), [96, 96, 1]),
        ("cohere", [*of_tokens(95, 2), "000xx", "last"], [95, 1]),
        ("google-cloud", of_tokens(19, 2000), [9, 9, 1]),
        ("google-cloud", of_tokens(5, 10_000), [2, 2, 1]),
        ("google-cloud", of_tokens(3, 10_001), [1, 1, 1]),
    ],
    ids=range(5),
)
def test_a_request_is_sent_once_it_is_nearly_as_full_as_the_provider_allows(lite, system, bodies, expected):
    assert sizes(lite, bodies, Embedder(system)) == expected


def test_the_parts_of_one_row_fill_as_many_requests_as_they_need(lite):
    body = "\n\n".join(f"Paragraph {n:03} " + "x" * 45 for n in range(200))
    found = sizes(lite, [body], Embedder("cohere"), split="body", max_prompt_tokens=25)
    assert (found[:2], sum(found)) == ([96, 96], lite("SELECT count(*) FROM vectors")[0][0])


@pytest.mark.parametrize("status", [400, 413, 422])
def test_a_request_of_too_many_is_halved_and_the_next_are_as_small(lite, status):
    found = sizes(lite, of_tokens(96 + 50, 2), Embedder("cohere", most_texts=30, status=status))
    assert found == [96, 48, 24, 24, 48, 24, 24, 24, 24, 2]


def test_a_bad_text_is_found_by_halves_and_makes_no_later_request_smaller(lite):
    bodies = ["bad", *of_tokens(95 + 96, 2)]
    found = sizes(lite, bodies, Embedder("cohere"), on_row_error="record")
    assert found == [96, 48, 24, 12, 6, 3, 2, 1, 1, 1, 3, 6, 12, 24, 48, 96]
    assert lite("SELECT id FROM vectors WHERE embedding IS NULL") == [(0,)]


@pytest.mark.parametrize(("status", "most_texts", "sent"), [(401, 1, [4]), (400, 0, [4, 2, 1])])
def test_a_refusal_that_is_no_texts_fault_fails_the_try(lite, status, most_texts, sent):
    model = Embedder(most_texts=most_texts, status=status)
    with pytest.raises((ModelHTTPError, AirflowFailException), match=str(status)):
        sizes(lite, "abcd", model, on_row_error="record")
    assert list(map(len, model.requests)) == sent


def test_a_row_that_cannot_be_embedded_has_its_error_and_is_not_sent(lite):
    prompts = {"a": "1 2 3", "b": "1 2 3 4", "c": ["parts"], "d": None, "e": "1234", "f": "fine"}
    arguments = {"row_prompt": lambda row: prompts[row["body"]], "on_row_error": "record"}
    sizes(lite, prompts, model := Embedder(longest=3), **arguments)
    errors = [error for (error,) in lite("SELECT row_error FROM vectors WHERE row_error > '' ORDER BY id")]
    said = "has 4 words, and the model reads 3 tokens", "must give text alone", "the prompt is a NoneType"
    assert [it in error for it, error in zip(said, errors, strict=True)] == [True] * 3
    assert model.requests == [["1 2 3", "1234", "fine"]]


def test_reuse_is_by_server_and_length_and_counts_only_what_was_not_bought(lite):
    notes(lite, "abb")

    def night(model, **arguments):
        return run_task(embedding(reuse=True, **arguments), model).output["reused"], model.requests

    assert night(Embedder()) == night(Embedder(base_url="http://127.0.0.1:9")) == (1, [["a", "b"]])
    assert (night(Embedder(), dimensions=2), night(Embedder())) == ((1, [["a", "b"]]), (3, []))
    with pytest.raises(SourceError, match="scripted/3 gave a vector of 2 numbers, where 3 are due"):
        night(Embedder(), dimensions=3)


@pytest.mark.parametrize("bodies", [["bad", "a", "b"], ["bad"] * 25 + ["a"] * 25])
def test_a_column_that_needs_a_length_is_made_after_one_text_which_is_not_bought_again(lite, monkeypatch, bodies):
    def vector_type(sink, database):
        if sink._shape.dimensions is None:
            raise UnknownDimensions
        return f"TEXT({sink._shape.dimensions})"

    monkeypatch.setattr(StagedSink, "_vector_type", vector_type)
    sizes(lite, bodies, model := Embedder(), on_row_error="record", reuse=True)
    assert Counter(text for texts in model.requests for text in texts)["a"] == 1
    assert f"TEXT({2 * (len(bodies) == 3)})" in lite("SELECT sql FROM sqlite_master WHERE name = 'vectors'")[0][0]


def test_rows_that_left_the_source_are_deleted_whatever_their_model(lite):
    sizes(lite, "abc", Embedder())
    lite("UPDATE vectors SET row_model = 'another'", "DELETE FROM notes WHERE id = 2")
    with pytest.raises(AirflowFailException, match="1 rows of vectors have vectors whose row_model is not 'scripted'"):
        run_task(embedding(), Embedder())
    assert run_task(embedding(delete_missing=True), Embedder()).output["deleted"] == 1


def test_a_limit_that_is_spent_fails_the_task_for_good(lite):
    with pytest.raises(AirflowFailException, match="A retry would stop at the same limit"):
        sizes(lite, of_tokens(97, 2), Embedder("cohere"), usage_limits={"request_limit": 1})


@pytest.mark.parametrize(("count", "has_an_archive"), [(1, False), (16, True)])
def test_shards_divide_what_a_table_may_leave_in_the_database(lite, count, has_an_archive):
    notes(lite, [*"abcdefgh"] * 5)
    with small_archive(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("airflow_provider_agents.journal.archive.AID_BYTES", 10**6)
        patch.setattr("airflow_provider_agents.journal.archive.FIRST_BYTES", 4000)
        (instance := Instance(embedding(shard=(0, count)), Embedder())).finish()
    assert ("agents/archive" in instance.store.values) == has_an_archive
