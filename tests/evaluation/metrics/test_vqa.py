import random
import subprocess
import sys
from collections import Counter

import pytest

from hf_multiloss.evaluation.metrics.vqa import metric_names, normalize, question_accuracy, vqa_scores


@pytest.mark.parametrize(
    ("answer", "normalized"),
    [
        (" The\tRed\nBus. ", "red bus"),
        ("Two", "2"),
        ("none", "0"),
        ("eleven", "eleven"),
        ("an X-ray", "x ray"),
        ("t-shirt - red", "tshirt red"),
        ("black,white", "black white"),
        ("1,000", "1000"),
        ("1,000-2,000", "10002000"),
        ("3.5 p.m.", "3.5 pm"),
        ("10:30", "10:30"),
        ("50% & $5", "50% & $5"),
        ("Dont know!", "don't know"),
        ("couldnt've couldn'tve couldntve", "couldn't've couldn't've couldntve"),
        ("its well shed im", "its well shed im"),
        ("5 oclock", "5 o'clock"),
        ("a", ""),
    ],
)
def test_normalisation_follows_the_official_rules(answer, normalized):
    assert normalize(answer) == normalized


@pytest.mark.parametrize(("matches", "accuracy"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_ten_answers_give_the_official_steps(matches, accuracy):
    question = {"answers": ["2"] * matches + ["3"] * (10 - matches)}
    assert question_accuracy("Two.", question) == pytest.approx(accuracy)


def test_every_form_of_a_question_agrees_with_leaving_each_answer_out():
    meanings = {"2": 2, "two": 2, "Two.": 2, "dog": "dog", "a dog": "dog", "cat": "cat", "no": "no", "3": 3}
    for seed in range(200):
        rng = random.Random(seed)
        prediction, *given = rng.choices(list(meanings), k=11)
        hits = [meanings[answer] == meanings[prediction] for answer in given]
        expected = sum(min(1, sum(hits[:out] + hits[out + 1 :]) / 3) for out in range(10)) / 10
        counts = Counter(given)
        weighted = {"answers": list(counts), "weights": [count / 10 for count in counts.values()]}
        for question in ({"answers": given}, weighted, {**weighted, "votes": 10}):
            assert question_accuracy(prediction, question) == pytest.approx(expected), seed


@pytest.mark.parametrize(
    "extra",
    [{}, {"weights": None, "votes": None}, {"weights": [0.75, 0.25]}, {"weights": [0.8, 0.2], "votes": 5}],
)
def test_other_questions_take_any_exact_match(extra):
    question = {"answers": ["left", "The left lung"], **extra}
    assert [question_accuracy(text, question) for text in ("left lung", "LEFT", "lung")] == [1, 1, 0]


@pytest.mark.parametrize("votes", [1, 10])
def test_an_answer_that_normalises_to_nothing_matches_only_itself(votes):
    predictions = ["a", "A.", "(a)", "", "the", "?", "b"]
    assert [question_accuracy(text, {"answers": ["A"] * votes}) for text in predictions] == [
        1,
        1,
        1,
        0,
        0,
        0,
        0,
    ]
    assert [question_accuracy(text, {"answers": ["?"] * votes}) for text in ("?", "!", "")] == [1, 0, 0]


def test_scores_are_means_over_all_questions_and_over_each_type():
    questions = [
        {"answers": ["yes"], "answer_type": "yes/no"},
        {"answers": ["no"], "answer_type": "Yes / No"},
        {"answers": ["3", "2"], "weights": [0.8, 0.2], "answer_type": "number"},
        {"answers": ["red"]},
    ]
    expected = {"vqa_accuracy": 0.65, "vqa_accuracy_number": 0.6, "vqa_accuracy_yes_no": 0.5}
    assert vqa_scores(["yes", "yes", "two", "red"], questions) == pytest.approx(expected)
    assert metric_names(questions) == list(expected)


def test_each_question_needs_a_prediction():
    with pytest.raises(ValueError, match="longer"):
        vqa_scores([], [{"answers": ["yes"]}])


def test_scoring_needs_neither_torch_nor_datasets():
    code = f"import sys, {normalize.__module__}; assert not {{'torch', 'datasets'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
