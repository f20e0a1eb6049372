"""Scoring the ITM head: whether it tells an image's own text from another image's."""

import heapq
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from hf_multiloss.common.chance import CHANCE, ITM_AUROC
from hf_multiloss.common.chunks import batches_of
from hf_multiloss.data.batches.ids import tokenize
from hf_multiloss.evaluation.evaluators.base import Evaluator
from hf_multiloss.inference.embeddings import match_log_odds
from hf_multiloss.inference.revisits import Revisit, for_pairs
from hf_multiloss.models.layers.text import EncodedImages
from hf_multiloss.objective.step import Place

MOST_IMAGES, TEXTS_PER_IMAGE, IMAGES_AT_ONCE = 256, 2, 16
NEARLY_TIED = 0.01  # closer log-odds count in part, or rounding would decide a useless head's score
TRIES_FOR_A_SWAP = 8  # a drawn text may be one of the image's own


@dataclass
class MatchingEvaluator(Evaluator):
    """It takes the images with the lowest keys: a random sample that is the same in every set-up."""

    _states: dict[int, Tensor] = field(default_factory=dict)

    def metric_names(self) -> list[str]:
        return [ITM_AUROC] if self.model.is_trained("itm_head") else []

    def predict(self, batch: Mapping[str, Tensor], images: EncodedImages, place: Place) -> list[int]:
        keys = batch["image_keys"].tolist()
        found = self._states | dict(zip(keys, images.states, strict=True))
        lowest = heapq.nsmallest(MOST_IMAGES, found)
        self._states = {key: found[key].to("cpu", copy=key in keys) for key in lowest}
        return keys

    def finish(self, batches: Sequence[list[int]], revisit: Revisit) -> tuple[dict[str, float], list[str]]:
        texts_of_image: dict[int, list[str]] = {}
        for key, record in zip((key for keys in batches for key in keys), self.records, strict=True):
            texts_of_image.setdefault(key, []).extend(self._texts_of(record))
        all_texts = [text for texts in texts_of_image.values() for text in texts]
        rows = [
            (key, ids, is_own)
            for key in heapq.nsmallest(MOST_IMAGES, texts_of_image)
            for ids, is_own in self._draw(random.Random(key), texts_of_image[key], all_texts)
        ]
        keys, texts, are_own = zip(*rows, strict=True)
        work, own = partial(match_log_odds, self.model), torch.tensor(are_own)
        log_odds = for_pairs(work, torch.tensor(keys), texts, self._revisit, self.model.device)
        return {ITM_AUROC: auroc(log_odds[own], log_odds[~own]), CHANCE + ITM_AUROC: 0.5}, []

    def _draw(self, rng: random.Random, own: list[str], all_texts: list[str]) -> list[tuple[list[int], bool]]:
        """Some of an image's own texts, and as many of other images."""
        count, as_ids = min(len(own), TEXTS_PER_IMAGE), partial(tokenize, self.processor.tokenizer)
        right, others = as_ids(own), as_ids(rng.choices(all_texts, k=count * TRIES_FOR_A_SWAP))
        wrong = [ids for ids in others if ids not in right][:count]
        return [(ids, True) for ids in rng.sample(right, count)] + [(ids, False) for ids in wrong]

    def _revisit(self) -> Iterator[tuple[Tensor, Tensor]]:
        for keys in batches_of(self._states, IMAGES_AT_ONCE):
            yield torch.tensor(keys), torch.stack([self._states[key] for key in keys])


def auroc(right: Tensor, wrong: Tensor) -> float:
    """How often a right score is above a wrong one. A tie counts half, as does a NaN."""
    shares = (0.5 + (right[:, None] - wrong).double() / (2 * NEARLY_TIED)).clamp(0, 1)
    return float(shares.nan_to_num(0.5).mean().nan_to_num(0.5))
