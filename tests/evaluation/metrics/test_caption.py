import json
import math
import random
import subprocess
import sys
from pathlib import Path

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from hf_multiloss.common.errors import InputError
from hf_multiloss.evaluation.metrics.caption import caption_scores
from hf_multiloss.evaluation.metrics.evaluate_api import CaptionMetrics

COCO_NAMES = {
    "bleu1": "Bleu_1",
    "bleu2": "Bleu_2",
    "bleu3": "Bleu_3",
    "bleu4": "Bleu_4",
    "rouge_l": "ROUGE_L",
    "cider": "CIDEr",
}
PREDICTIONS = ["A dog runs on grass.", "Two cats sleep"]
REFERENCES = [["a dog runs on the grass", "A brown dog."], ["Two cats sleep indoors."]]


def scores_through_evaluate(predictions, references):
    return CaptionMetrics().compute(predictions=predictions, references=references)


@pytest.fixture(params=[caption_scores, scores_through_evaluate])
def score(request):
    return request.param


def test_raw_coco_predictions_get_their_published_scores(score, shared):
    def read(name):
        return json.loads((shared / "data/caption-metric-oracle" / name).read_text())

    results, references = read("captions_val2014_fakecap_results.json"), read("references_tokenized.json")
    published = read("expected_scores.json")
    scores = score([row["caption"] for row in results], [references[str(row["image_id"])] for row in results])
    assert scores == pytest.approx({ours: published[theirs] for ours, theirs in COCO_NAMES.items()}, abs=1e-3)


@pytest.mark.parametrize("seed", range(30))
def test_random_captions_score_as_in_pycocoevalcap(seed):
    rng = random.Random(seed)
    words = "abcdefgh"[: rng.randint(2, 8)]  # Few words, so that long n-grams match and repeat.

    def caption(shortest):
        return " ".join(rng.choices(words, k=rng.randint(shortest, 20)))

    predictions = [caption(shortest=0) for _ in range(rng.randint(1, 20))]
    references = [[caption(shortest=1) for _ in range(rng.randint(1, 5))] for _ in predictions]
    inputs = dict(enumerate(references)), {index: [text] for index, text in enumerate(predictions)}
    bleu, _ = Bleu().compute_score(*inputs, verbose=0)
    expected = [*bleu, Rouge().compute_score(*inputs)[0], Cider().compute_score(*inputs)[0]]

    # Where no n-gram of an order matches, pycocoevalcap's guard against dividing by 0 leaves a trace.
    tolerance = 1e-8 if bleu[-1] > 1e-3 else 1e-3
    scores = caption_scores(predictions, references)
    assert [scores[name] for name in COCO_NAMES] == pytest.approx(expected, abs=tolerance)


def test_exact_captions_get_full_marks_whatever_their_case_and_punctuation(score):
    scores = score(
        ["A dog runs, fast!", "two cats sleep indoors"], [["a dog runs fast"], ["Two cats sleep indoors."]]
    )
    assert scores == pytest.approx(dict.fromkeys(COCO_NAMES, 1.0) | {"cider": 10.0})


def test_bleu_clips_repeated_words_and_penalises_brevity():
    scores = caption_scores(["the the the cat"], [["the cat sat on the mat"]])
    brevity_penalty = math.exp(1 - 6 / 4)
    assert scores["bleu1"] == pytest.approx(brevity_penalty * 3 / 4)
    assert scores["bleu2"] == pytest.approx(brevity_penalty * math.sqrt(3 / 4 * 1 / 3))
    assert scores["bleu3"] == 0


def test_rouge_takes_precision_and_recall_from_different_references():
    precision, recall = 3 / 4, 2 / 2
    scores = caption_scores(["a b c d"], [["a x b x c x", "a d"]])
    assert scores["rouge_l"] == pytest.approx(2.44 * precision * recall / (recall + 1.44 * precision))


def test_cider_ignores_words_of_every_image_and_penalises_the_length_gap():
    # Only the first image scores, by its unigrams: "a" weighs nothing, so their cosine is 1.
    scores = caption_scores(["dog", "fish"], [["a dog"], ["a cat"]])
    assert scores["cider"] == pytest.approx(10 * math.exp(-1 / 72) / 4 / 2)


@pytest.mark.parametrize("references", [REFERENCES, [[""], ["?"]]])
def test_empty_predictions_score_zero(score, references):
    assert score(["", " . "], references) == dict.fromkeys(COCO_NAMES, 0.0)


def test_a_bare_string_is_one_reference(score):
    first, second = "a dog runs", "two cats"
    expected = caption_scores(PREDICTIONS, [[first], [second]])
    assert score(PREDICTIONS, [first, second]) == expected
    assert score(PREDICTIONS, [[first], second]) == expected


@pytest.mark.parametrize(
    ("predictions", "references", "message"),
    [
        (["a", "b"], [["a"]], "2 predictions but references for 1"),
        ([], [], "no predictions"),
        (["a", "b"], [["a"], []], r"references\[1\] is empty"),
        (["a", "b"], [["a"], None], r"references\[1\] is None"),
        (["a", "b"], [["a"], [["b"]]], r"references\[1\] is \[\['b'\]\]"),
        (["a"], [{"caption": "a"}], r"references\[0\] is \{"),
        (["a", None], [["a"], ["b"]], r"predictions\[1\] is None"),
        ("ab", [["a"], ["b"]], "predictions is a str"),
        (["a", "b"], "ab", "references is a str"),
        (["a"], None, "references is a NoneType"),
    ],
)
def test_inputs_that_cannot_be_scored_are_named(score, predictions, references, message):
    with pytest.raises(InputError, match=message):
        score(predictions, references)


def test_interleaved_metrics_keep_their_own_items_and_write_nothing(tmp_path):
    first, second = CaptionMetrics(cache_dir=str(tmp_path)), CaptionMetrics(cache_dir=str(tmp_path))
    for prediction, references in zip(PREDICTIONS, REFERENCES, strict=True):
        first.add(prediction=prediction, reference=references)
        second.add_batch(predictions=[""], references=[references])

    assert first.compute() == caption_scores(PREDICTIONS, REFERENCES)
    assert second.compute() == dict.fromkeys(COCO_NAMES, 0.0)
    assert list(tmp_path.iterdir()) == []


def test_a_metric_forgets_what_it_has_computed():
    metric = CaptionMetrics()
    metric.compute(predictions=PREDICTIONS, references=REFERENCES)
    assert metric.compute(predictions=["a dog"], references=[["a dog"]])["bleu1"] == 1


def test_the_scores_import_neither_evaluate_nor_datasets():
    script = "import sys, hf_multiloss.evaluation.metrics.caption; print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[3], text=True
    )
    assert not {"evaluate", "datasets"} & set(modules.split())
