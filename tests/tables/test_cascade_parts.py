"""A cascade's choices, given guesses that a test has set, and what its guesses are made from."""

import json
import math
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
from sklearn.feature_extraction.text import CountVectorizer

from airflow_provider_agents.tables.cascade import classifier
from airflow_provider_agents.tables.cascade.audit import Audit
from airflow_provider_agents.tables.cascade.chooser import Chooser, Promise
from airflow_provider_agents.tables.cascade.classifier import Features
from airflow_provider_agents.tables.cascade.guesser import NONE, Guesser, Guesses, Outputs
from airflow_provider_agents.tables.cascade.labels import LabelTally
from airflow_provider_agents.tables.cascade.rounds import Round
from airflow_provider_agents.tables.cascade.texts import Texts

A, B, C = '"a"', '"b"', '"c"'


def test_the_classifier_reads_no_template_and_both_ends_of_a_long_text():
    long = "a" * 3000 + "b" + "c" * 1000
    prompts = [f"Label: {body}. Thanks!" for body in ("one", "on time", "é\ud800", long, long[1:])]
    texts = Texts([*prompts, ["Label: two", {"a": "file"}, "lines. Thanks!"]])
    assert list(map(texts.of, prompts)) == ["one", "on time", "é?", "a" * 3000 + " " + "c" * 1000, long[1:]]
    assert (texts.of(["Label: two", {}, "lines"]), Texts([]).of("as it is")) == ("two\nlines", "as it is")


TEXTS = ["Größe zu klein", "größe größe 配送", "a bill, a bill, a late bill", "late", "zu"]


def test_features_are_the_tf_idf_of_words_and_runs_of_letters(monkeypatch):
    """No two of these few share a hash, but a word is the same feature as the run of its letters."""
    monkeypatch.setattr(classifier, "_CHUNK_ROWS", 2)
    letters = CountVectorizer(analyzer="char", ngram_range=(1, 4)).build_analyzer()
    words = CountVectorizer(token_pattern=r"\w+", ngram_range=(1, 2)).build_analyzer()
    counts = [Counter(letters(text) + words(text)) for text in TEXTS]
    found = {}
    for place, chunk in (features := Features(TEXTS)).chunks(rows := np.array([0, 1, 4])):
        found |= {row: sorted(chunk[number].data) for number, row in enumerate(rows[place])}
    for row in rows:
        weights = [
            (1 + math.log(n)) * math.sqrt(math.log(6 / (1 + sum(term in it for it in counts))))
            for term, n in counts[row].items()
        ]
        assert found[row] == pytest.approx(sorted(np.array(weights) / np.linalg.norm(weights)), rel=1e-4)
    monkeypatch.setattr(classifier, "_MOST_TRAINING_VALUES", len(counts[4]) + len(counts[0]) + 1)
    assert features.most_of(np.array([4, 0, 3])) == 2


def test_outputs_are_numbered_field_by_field_and_values_never_given_together_are_none():
    outputs = Outputs(
        json.dumps({"team": team, "urgent": urgent}) for team, urgent in [("é", True), ("a", False), ("é", False)]
    )
    assert outputs.labels == [['team="a"', 'team="é"'], ["urgent=false", "urgent=true"]]
    numbers = outputs.with_codes(np.array([[0, 0], [1, 1], [0, 1]]))
    assert (outputs.codes[numbers[:2]].tolist(), numbers[2]) == ([[0, 0], [1, 1]], NONE)
    assert (Outputs([B, None, A]).labels, Outputs([B, A]).numbers([B, None, C]).tolist()) == ([[A, B]], [1, NONE, NONE])


class Scores:
    """A classifier that gives these scores to the values of each field."""

    def __init__(self, *fields):
        self.fields = fields

    def scores(self, rows, widths):
        yield slice(None), [np.array(field, float) for field in self.fields]


def guessed(guesser, scores, outputs, ties):
    guesses = guesser.guess(scores, outputs, np.arange(len(ties)), np.array(ties))
    return list(zip(guesses.rows.tolist(), guesses.outputs.tolist(), guesses.margins.tolist(), strict=True))


def test_a_guess_is_as_sure_as_its_least_lead_and_the_surest_come_first():
    outputs = Outputs(json.dumps({"x": x, "y": y}) for x, y in ("aa", "ab", "ba"))
    scores = Scores([[3, 1], [-2, 1], [0, 9], [9, -np.inf], [1, 0]], [[2, 2.5], [1, -2], [0, 9], [9, 0], [5, 2]])
    assert guessed(Guesser(list, None), scores, outputs, [0] * 5) == [
        (3, 0, 4),
        (1, 2, 3),
        (4, 0, 1),
        (0, 1, 0.5),
        (2, NONE, -4),
    ]


def test_a_cheaper_models_answer_is_the_guess_and_the_classifier_says_how_sure():
    scores = Scores([[1, 3], [1, 3], [1, 3], [1, 3], [3, -np.inf]])
    found = guessed(Guesser(list, [A, B, B, None, B]), scores, Outputs([A, B]), [0, 0.9, 0.1, 0.2, 0.1])
    assert found == [(2, 1, 2), (1, 1, 2), (0, 0, -2), (4, 1, -4), (3, NONE, -4)]


def test_the_classifier_learns_how_a_cheaper_models_answers_go_with_the_right_ones():
    cheap, answers = [A, B, None] * 10, [B, C, A] * 9
    guesser, outputs = Guesser(lambda: ["same"] * 30, cheap), Outputs([A, B, C])
    ((_, (scores,)),) = guesser.learn(answers, outputs, np.arange(27)).scores(np.arange(27, 30), [3])
    assert scores.argmax(axis=1).tolist() == [1, 2, 0]


@pytest.mark.parametrize("labels", [[A, B], [A, B, C]])
def test_a_text_that_tells_nothing_gets_the_most_frequent_label_and_one_never_seen_is_least_likely(labels):
    for frequent in labels:
        answers = [frequent] * 20 + labels * 2
        guesser = Guesser(lambda: [*map(chr, range(0x4E00, 0x4E00 + len(answers))), "z"], None)  # noqa: B023
        outputs, last = Outputs([*labels, '"d"']), np.array([len(answers)])
        learned = guesser.learn(answers, outputs, np.arange(len(answers)))
        near = guesser.closeness(learned, outputs, last, [(0, value) for value in range(len(labels) + 1)])[:, 0]
        assert (outputs.texts[near.argmax()], near[-1]) == (frequent, -np.inf)


def test_the_likely_cost_of_an_audit_is_that_of_many_played_ones():
    audit, draw = Audit(rows=4000, size=400, allowed=120, risk=0.05), np.random.default_rng(0)
    chances = np.linspace(0, 0.2, 4000)
    samples = ((draw.random(4000) < chances) & (draw.random(4000) < 0.1) for _ in range(100))
    asked = [4000 - audit.cut(np.flatnonzero(errors))[0] * 0.9 for errors in samples]
    assert audit.likely_to_ask(np.cumsum(chances)) == pytest.approx(np.mean(asked), rel=0.04)
    assert (small := Audit(4000, 5, 120, 0.05)).likely_to_ask(chances) == 4000
    assert small.cut(np.array([])) == (0, 0)


def test_all_audits_together_take_the_promised_risk_and_few_rows_are_no_licence_to_guess():
    promise = Promise(agreement=0.9, risk=0.05, rows=1000)
    assert sum(promise.audit(900, 50, earlier).risk for earlier in range(3)) == pytest.approx(0.05)
    assert [promise.audit(unasked, 50, 0).allowed for unasked in (900, 200)] == [100, 60]
    assert [promise.is_worth_beginning(unasked) for unasked in (149, 150)] == [False, True]
    assert [Promise(0.99, 0.05, 9999).is_worth_trying(unasked, 0) for unasked in (200, 400)] == [False, True]


def tally(known, inferred, audited=(), asked_since=(), at_random=""):
    """Each letter is a row's label. Of a pair, the first is the guess and the second is the model's answer."""
    outputs = Outputs(f'"{letter}"' for letter in "abcdefgh")

    def numbers(letters):
        return outputs.numbers(f'"{letter}"' for letter in letters)

    def guesses(letters):
        return Guesses(np.arange(len(letters)), numbers(letters), np.zeros(len(letters)))

    pairs = [*(audited or ["aa"]), *asked_since, *(f"{letter}?" for letter in inferred)]
    is_sampled = np.arange(len(pairs)) < max(len(audited), 1)
    sure, answers = guesses([it[0] for it in pairs]), numbers(it[1] for it in pairs)
    return LabelTally(
        outputs, numbers(known), numbers(at_random), guesses(inferred), sure, answers, is_sampled
    ), guesses(inferred)


def sought(labels):
    return "".join("abcdefgh"[value] for _, value in labels[0].to_seek(None, []))


def test_labels_are_sought_that_have_few_examples_or_are_rare_or_often_missed():
    assert sought(tally("a" * 50 + "b" * 10 + "c" * 9, "a" * 31 + "b" * 50 + "c" * 50)) == "c"
    assert [sought(tally("a" * 100 + "b" * 10, "a" * inferred + "b")) for inferred in (109, 110)] == ["", "b"]
    assert sought(tally("a" * 900 + "".join(it * (20 - n) for n, it in enumerate("bcdefgh")), "a")) == "hgfed"
    audited = ["aa"] * 9 + ["ab"]
    assert [sought(tally("a" * 50 + "b" * known, "a" * 80 + "b" * 20, audited)) for known in (19, 20)] == ["b", ""]
    assert sought(tally("a" * 50 + "b" * 19, "a" * 79 + "b" * 20, audited, ["ab"])) == ""


@pytest.mark.parametrize(
    ("found", "asked", "next_search"),
    [(0, 20, None), (1, 20, None), (2, 20, 20), (10, 20, 40), (11, 20, 100), (30, 40, 120)],
)
def test_a_search_goes_on_while_a_tenth_of_its_rows_have_the_label(found, asked, next_search):
    labels, _ = tally("ab", "a" * 1000, ["aa"] * 9 + ["ab"])
    answers = [A] * 5 + [B] * found + [None] + [A] * asked
    last = Round(kind="search", rows=list(range(5 + asked)), sought=[(C, 5), (B, asked)])
    assert labels.to_seek(last, answers) == ({(0, 1): next_search} if next_search else {})


@pytest.mark.parametrize(
    ("make", "dropped"),
    [
        (partial(tally, "b" * 19, "a" * 60 + "c" * 40, ["aa"] * 7 + ["ac", "cb", "cb"]), "c"),
        (partial(tally, "b" * 20, "a" * 60 + "c" * 40, ["aa"] * 7 + ["ac", "cb", "cb"]), ""),
        (partial(tally, "b", "a" * 60 + "c" * 40, ["aa"] * 9 + ["cb"]), ""),
        (partial(tally, "a" * 10 + "b" * 10, "a" * 10 + "c" * 71, at_random="aaaaaaaabb?"), "c"),
        (partial(tally, "a" * 10 + "b" * 10, "a" * 10 + "c" * 70, at_random="aaaaaaaabb"), ""),
        (partial(tally, "a" * 10 + "b", "a" * 10 + "c" * 70, at_random="aab"), ""),
        (partial(tally, "a" * 10 + "bb", "ab" + "c" * 70, at_random="abb"), ""),
    ],
)
def test_guesses_do_not_stand_that_would_hide_most_rows_of_a_label(make, dropped):
    labels, inferred = make()
    is_kept, notes = labels.without_lost_labels(inferred)
    assert {"abc"[number] for number in inferred.outputs[~is_kept]} == set(dropped)
    assert notes == ['Most rows with "b" would be lost, so those that may have it are asked.'] * len(dropped)


def test_the_log_has_each_labels_agreement_with_the_worst_first():
    labels, _ = tally("aab", "accc", ["aa", "aa", "ba", "ab", "cc", "dd", "dd"], ["ac"])
    assert labels.agreement_by_label().splitlines()[:5] == [
        "Agreement by label, the worst first:",
        '"b": 0 of 1 audited rows agree; 1 asked, 0 inferred',
        '"a": 2 of 3 audited rows agree; 2 asked, 1 inferred',
        '"d": 2 of 2 audited rows agree; 0 asked, 0 inferred',
        '"c": 1 of 1 audited rows agree; 0 asked, 3 inferred',
    ]


class Played:
    """A cascade whose guesser is surer of each row than of the next, and is wrong on the rows that it is told."""

    cheap = None

    def __init__(
        self, rows, is_wrong=lambda row: False, *, known=0, earlier=0, is_slow=False, truth=lambda row: [A, B][row % 2]
    ):
        self.rows, self.is_wrong, self.truth, self.learned_from = rows, is_wrong, truth, []
        self.answers = [None] * rows + [A, B] * (earlier // 2)
        self.chooser = Chooser(Promise(0.95, 0.05, rows), self, self.answers, 0, is_slow=is_slow)
        self.rounds = []
        self.take(Round(kind="known", rows=list(range(known))))

    def take(self, it):
        assert not any(self.answers[row] for row in it.rows)
        for row in it.rows:
            self.answers[row] = self.truth(row)
        self.rounds.append(it)
        return it

    def next(self):
        return self.take(self.chooser.after(self.rounds))

    def to_the_end(self):
        while self.next().kind != "last":
            pass
        return [(it.kind, len(it.rows)) for it in self.rounds[1:]]

    def learn(self, answers, outputs, order):
        self.learned_from.append(order.tolist())

    def guess(self, classifier, outputs, rows, ties):
        numbers = outputs.numbers([A, B][(row + self.is_wrong(row)) % 2] for row in rows)
        return Guesses(rows, numbers, 4 - 4 * rows / self.rows)

    def closeness(self, classifier, outputs, rows, labels):
        return np.array([[self.truth(row) == outputs.labels[0][value] for row in rows] for _, value in labels], float)

    @property
    def inferred(self):
        return [row for row, guess in enumerate(self.rounds[-1].guesses) if guess >= 0]


@pytest.mark.parametrize(("rows", "seed", "second"), [(1000, 50, 50), (5000, 150, 72), (20_000, 500, 250)])
def test_a_random_seed_comes_first_and_then_the_least_sure_rows_with_some_probes(rows, seed, second):
    first, following = (played := Played(rows)).next(), played.next()
    assert (len(first.rows), len(following.rows), played.learned_from) == (seed, second, [first.rows])
    assert 0.4 < np.mean(first.rows) / rows < 0.6
    probes = max(second // 5, 25)
    unasked = sorted(set(range(rows)) - set(first.rows))
    assert following.rows[probes:] == unasked[probes - second :]
    assert 0.55 < np.mean(following.rows[:probes]) / rows < 0.85
    assert following.margins == [round(4 - 4 * row / rows, 3) for row in following.rows]


def test_earlier_answers_take_the_seeds_place_and_are_learned_from_last():
    played = Played(1000, known=20, earlier=30)
    assert played.next().margins
    played.next()
    assert played.learned_from[1] == [*played.rounds[1].rows, *range(20), *range(1000, 1030)]
    assert not Played(1000, known=19, earlier=30).next().margins


def test_good_guesses_are_audited_once_as_they_were_frozen():
    played = Played(5000)
    kinds = [kind for kind, _ in played.to_the_end()]
    assert (kinds, len(played.learned_from)) == (["training", "training", "audit", "last"], 2)
    audit, last = played.rounds[-2:]
    assert last.notes[0] == f"In the audit, {len(audit.rows)} of {len(audit.rows)} guesses were the model's answer."
    assert (len(played.inferred), 0.95 <= last.agreement < 0.99) == (played.answers.count(None), True)
    assert len(audit.rows) < 500
    anew = Chooser(Promise(0.95, 0.05, 5000), played, played.answers, 0, is_slow=False)
    assert anew.after(played.rounds[:-1]) == last


@pytest.mark.parametrize("is_slow", [False, True])
def test_rounds_grow_while_many_guesses_are_wrong_and_faster_where_each_takes_a_day(is_slow):
    draw = random.Random(0)
    wrong = {row for row in range(6000, 10_000) if draw.random() < 0.5}
    played = Played(10_000, wrong.__contains__, is_slow=is_slow)
    sizes = [len(played.next().rows) for _ in range(5)]
    growth = 1 if is_slow else 0.4
    assert sizes[2:4] == [int(sum(sizes[:2]) * growth), int(sum(sizes[:3]) * growth)]
    played.to_the_end()
    assert len(wrong.intersection(played.inferred)) <= 10_000 * (1 - played.rounds[-1].agreement) <= 500.001
    assert len(played.inferred) > 5500


def test_guesses_that_never_get_better_are_given_up_before_the_last_fifth_of_the_rows():
    played = Played(2000, lambda row: row % 3 == 0)
    assert {kind for kind, _ in played.to_the_end()} == {"training", "last"}
    assert played.rounds[-1].notes[0].endswith("the guesses did not become good enough.")
    assert 200 <= played.answers.count(None) < 400


def test_after_an_audit_that_fails_training_goes_on_and_the_third_is_the_last():
    played = Played(5000, lambda row: True)
    played.next()
    for number in range(3):
        unasked = [row for row, answer in enumerate(played.answers) if answer is None]
        played.take(Round(kind="audit", rows=unasked[::40][:100]))
        played.chooser = Chooser(Promise(0.95, 0.05, 5000), played, played.answers, 0, is_slow=False)
        assert played.next().kind == ("last" if number == 2 else "training")
    assert played.rounds[-1].notes[0].endswith("100 of the 100 guesses that were audited were wrong.")


def test_a_label_that_the_seed_met_is_sought_until_no_more_are_found():
    rare = set(range(0, 5000, 100))
    played = Played(5000, known=1, truth=lambda row: C if row in rare else [A, B][row % 2])
    played.to_the_end()
    searches = [it for it in played.rounds if it.kind == "search"]
    assert [it.sought for it in searches[:2]] == [[(C, 20)], [(C, 80)]]
    assert (set(searches[0].rows) <= rare, rare.intersection(played.inferred), len(searches)) == (True, set(), 3)


@pytest.mark.parametrize(
    ("rows", "cheap", "why"),
    [(149, None, "149 rows to ask are too few to gain by it"), (999, [None], "the cheaper model gave no answers")],
)
def test_the_log_says_why_every_row_is_asked(rows, cheap, why):
    (played := Played(rows)).cheap = cheap
    assert played.next().notes == [f"The cascade asks the model about every row: {why}."]
