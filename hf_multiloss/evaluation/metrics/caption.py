"""BLEU, ROUGE-L and CIDEr-D as the COCO caption evaluation defines them (Chen et al., 2015)."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from statistics import fmean

from hf_multiloss.common.errors import InputError
from hf_multiloss.evaluation.metrics.coco_tokens import tokenize
from hf_multiloss.evaluation.metrics.tallies import Tally

METRICS = ("bleu1", "bleu2", "bleu3", "bleu4", "rouge_l", "cider")

_MAX_ORDER = 4
_ROUGE_BETA = 1.2
_CIDER_SIGMA = 6.0
_CIDER_SCALE = 10.0

_Ngram = tuple[str, ...]


class _Caption:
    """A text's tokens, and in `ngrams[order]` the counts of its runs of `order + 1` tokens."""

    def __init__(self, text: str) -> None:
        self.tokens = tokenize(text)
        self.length = len(self.tokens)
        shifted = [self.tokens[start:] for start in range(_MAX_ORDER)]
        self.ngrams: list[Counter[_Ngram]] = [
            Counter(zip(*shifted[: order + 1], strict=False)) for order in range(_MAX_ORDER)
        ]


_Item = tuple[_Caption, list[_Caption]]  # A prediction and its references.


def caption_scores(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Scores raw captions: `bleu1` to `bleu4` and `rouge_l` from 0 to 1, and `cider` from 0 to 10.

    `references[i]` holds the references of `predictions[i]`; a bare string is one reference. CIDEr weighs
    an n-gram by its rarity among these references, so score a whole split at once: one image alone gets 0.
    """
    tallies = caption_tallies(predictions, references)
    return {
        name: one.score(list(map(math.fsum, zip(*one.rows, strict=True)))) for name, one in tallies.items()
    }


def caption_tallies(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, Tally]:
    """The same, image by image."""
    items = [
        (_Caption(prediction), [_Caption(text) for text in texts])
        for prediction, texts in zip(predictions, checked_references(predictions, references), strict=True)
    ]
    counts = [_bleu_counts(*item) for item in items]
    return {f"bleu{order}": Tally(counts, partial(_bleu, order)) for order in range(1, _MAX_ORDER + 1)} | {
        "rouge_l": Tally([(_rouge_l(*item), 1) for item in items]),
        "cider": Tally([(score, 1) for score in _cider(items)]),
    }


def checked_references(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> list[list[str]]:
    """One list of references per prediction. Raises `InputError` for inputs that cannot be scored."""
    for name, column in (("predictions", predictions), ("references", references)):
        if column is None or isinstance(column, str | dict):
            raise InputError(f"{name} is a {type(column).__name__}. Pass a list with one entry per image.")
    if len(predictions) != len(references):
        raise InputError(
            f"Got {len(predictions)} predictions but references for {len(references)} images. "
            "Pass one prediction and one list of references per image."
        )
    if len(predictions) == 0:
        raise InputError("There are no predictions to score. Pass at least one, with its references.")

    checked = []
    for index, (prediction, given) in enumerate(zip(predictions, references, strict=True)):
        if not isinstance(prediction, str):
            raise InputError(f"predictions[{index}] is {prediction!r}. Pass one string per image.")
        texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str | dict) else [given]
        if not texts:
            raise InputError(f"references[{index}] is empty. Give that image a reference, or leave it out.")
        if not all(isinstance(text, str) for text in texts):
            raise InputError(f"references[{index}] is {given!r}. Pass a list of strings per image.")
        checked.append(texts)
    return checked


def _bleu_counts(prediction: _Caption, references: list[_Caption]) -> list[int]:
    """The references' length, and then for each order the n-grams that match and all that it has."""
    # The closest length counts, and of two equally close the shorter.
    found = [min((abs(r.length - prediction.length), r.length) for r in references)[1]]
    for order, counts in enumerate(prediction.ngrams):
        allowed = (
            min(count, max(r.ngrams[order].get(ngram, 0) for r in references))
            for ngram, count in counts.items()
        )
        found += [sum(allowed), counts.total()]
    return found


def _bleu(order: int, sums: Sequence[float]) -> float:
    """Corpus-level BLEU (Papineni et al., 2002), without smoothing."""
    reference_length, matched, proposed = sums[0], sums[1::2], sums[2::2]
    brevity_penalty = math.exp(min(0, 1 - reference_length / max(proposed[0], 1)))
    precisions = [hits / max(total, 1) for hits, total in zip(matched, proposed, strict=True)]
    return brevity_penalty * math.prod(precisions[:order]) ** (1 / order)


def _rouge_l(prediction: _Caption, references: list[_Caption]) -> float:
    """F-measure of the best precision and the best recall, which may come from different references."""
    common = [_common_subsequence_length(prediction.tokens, r.tokens) for r in references]
    if not any(common):
        return 0.0
    precision = max(common) / prediction.length
    recall = max(length / r.length for length, r in zip(common, references, strict=True) if length)
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def _common_subsequence_length(first: list[str], second: list[str]) -> int:
    """The usual table, one row per integer: a zero bit marks a column where the row's value rises."""
    columns: dict[str, int] = {}
    for column, token in enumerate(first):
        columns[token] = columns.get(token, 0) | 1 << column
    row = all_columns = (1 << len(first)) - 1
    for token in second:
        matches = row & columns.get(token, 0)
        row = ((row + matches) | (row - matches)) & all_columns
    return len(first) - row.bit_count()


def _cider(items: list[_Item]) -> list[float]:
    """CIDEr-D (Vedantam et al., 2015): clipped TF-IDF cosines, with a penalty on the gap in length."""
    by_order = (_cider_of_order(items, order) for order in range(_MAX_ORDER))
    return [_CIDER_SCALE * fmean(scores) for scores in zip(*by_order, strict=True)]


def _cider_of_order(items: list[_Item], order: int) -> list[float]:
    images_with: Counter[_Ngram] = Counter()
    for _, references in items:
        images_with.update({ngram for r in references for ngram in r.ngrams[order]})
    idf = {ngram: math.log(len(items) / count) for ngram, count in images_with.items()}
    unseen_idf = math.log(len(items))

    def tf_idf(caption: _Caption) -> dict[_Ngram, float]:
        return {ngram: count * idf.get(ngram, unseen_idf) for ngram, count in caption.ngrams[order].items()}

    scores = []
    for prediction, references in items:
        predicted = tf_idf(prediction)
        scores.append(
            fmean(
                _clipped_cosine(predicted, tf_idf(r))
                * math.exp(-((prediction.length - r.length) ** 2) / (2 * _CIDER_SIGMA**2))
                for r in references
            )
        )
    return scores


def _clipped_cosine(predicted: dict[_Ngram, float], reference: dict[_Ngram, float]) -> float:
    """Clipping at the reference's weight keeps a caption from gaining by repeating a rare word."""
    overlap = sum(
        min(predicted[ngram], weight) * weight for ngram, weight in reference.items() if ngram in predicted
    )
    return overlap / (math.hypot(*predicted.values()) * math.hypot(*reference.values())) if overlap else 0.0
