"""VQA accuracy (Antol et al., 2015), as the official `vqaEval.py` computes it.

It reads Chinese by character, and differs from that script in three more ways. Both sides are always
normalised, where the script compares the raw texts if all ten people gave the same answer. An answer that
normalises to nothing, such as the choice "A", matches only itself, where the script equates it with every
other such answer. And every period is handled, where the script stops after 32.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from hf_multiloss.common.cjk import space_characters

METRIC = "vqa_accuracy"
OFFICIAL_VOTES = 10
VOTES_FOR_FULL_CREDIT = 3

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_ARTICLES = {"a", "an", "the"}
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_STEMS_BY_ENDING = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "n't've": "could had might should would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who y'all you",
    "'ll": "how it somebody someone something they what who why y'all you",
    "'re": "there they what why you",
    "'s": "he how somebody someone that there what when where who why",
    "": "ma'am o'clock 'ow's'at 'twas y'all",
}
_CONTRACTIONS = [stem + ending for ending, stems in _STEMS_BY_ENDING.items() for stem in stems.split()]
_SPELLINGS = {
    # A contraction is restored if it lacks exactly one apostrophe.
    **{
        word[:at] + word[at + 1 :]: word
        for word in _CONTRACTIONS
        for at in range(len(word))
        if word[at] == "'"
    },
    "somebody'd": "somebodyd",  # The official script has this one backwards.
    **{word: str(number) for number, word in enumerate(_NUMBER_WORDS)},
    "none": "0",
}


def normalize(answer: str) -> str:
    """Lower case, no punctuation or articles, digits for "zero" to "ten", and contractions spelled alike."""
    return " ".join(word for word in _words(answer) if word not in _ARTICLES)


def question_accuracy(prediction: str, question: Mapping[str, Any]) -> float:
    """With ten votes, min(1, matches / 3) averaged over the ten ways to leave one out; else any match.

    Without `weights`, each listed answer is one vote. Without `votes`, whole tenths count as ten votes.
    """
    answers, weights = question["answers"], question.get("weights")
    shares = [weight / sum(weights) for weight in weights] if weights else [1 / len(answers)] * len(answers)
    votes = (question.get("votes") or _votes_behind(shares)) if weights else len(answers)
    key = _key(prediction)
    share = sum(share for answer, share in zip(answers, shares, strict=True) if key and _key(answer) == key)
    if votes != OFFICIAL_VOTES:
        return float(share > 0)
    matches = round(share * votes)
    return fmean(
        min(1, (matches - (left_out < matches)) / VOTES_FOR_FULL_CREDIT) for left_out in range(votes)
    )


def vqa_scores(predictions: Sequence[str], questions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The mean accuracy, as a fraction, of all questions and of each answer type."""
    scores = defaultdict(list)
    for prediction, question in zip(predictions, questions, strict=True):
        accuracy = question_accuracy(prediction, question)
        for name in metric_names([question]):
            scores[name].append(accuracy)
    return {name: fmean(scores[name]) for name in metric_names(questions)}


def metric_names(questions: Iterable[Mapping[str, Any]]) -> list[str]:
    """The keys of `vqa_scores`: `vqa_accuracy`, then one such as `vqa_accuracy_yes_no` for each type."""
    types = {str(question.get("answer_type") or "").strip().lower() for question in questions} - {""}
    identifiers = {"_".join(re.findall(r"[^\W_]+", name)) or "unnamed" for name in types}
    return [METRIC, *(f"{METRIC}_{identifier}" for identifier in sorted(identifiers))]


def _words(answer: str) -> list[str]:
    text = re.sub("[\n\t]", " ", space_characters(answer)).strip()
    # A mark splits words, unless it is ever beside a space or the text has a number such as 1,000.
    has_digit_comma = re.search(r"\d,\d", text)
    replacements = {
        ord(mark): "" if has_digit_comma or f"{mark} " in text or f" {mark}" in text else " "
        for mark in _PUNCTUATION
    }
    text = re.sub(r"\.(?!\d)", "", text.translate(replacements))
    return [_SPELLINGS.get(word, word) for word in text.lower().split()]


def _key(answer: str) -> str:
    """What is compared: the most normalised form that leaves something."""
    return normalize(answer) or " ".join(_words(answer)) or answer.strip()


def _votes_behind(shares: Sequence[float]) -> int:
    counts = [share * OFFICIAL_VOTES for share in shares]
    # The tolerance admits shares that were stored in single precision.
    whole = all(math.isclose(count, round(count), abs_tol=1e-4) for count in counts)
    return OFFICIAL_VOTES if whole else len(shares)
