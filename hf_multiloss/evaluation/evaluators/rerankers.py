"""Trying each way of re-ranking a search, so that a model keeps only one that helps it."""

import random
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from hf_multiloss.evaluation.evaluators.retrieval import RetrievalEvaluator, Seen
from hf_multiloss.inference.reranking import NO_RERANKER, rerankers
from hf_multiloss.inference.revisits import Revisit
from hf_multiloss.models.layers.text import EncodedImages

TRIAL_IMAGES, QUERIES, SHORTLIST = 128, 128, 8


class RerankerTrial(RetrievalEvaluator):
    """Its metrics are the mean text-to-image recall without a re-ranker, and then with each, by its name."""

    @property
    def revisits_images(self) -> bool:
        return True

    def metric_names(self) -> list[str]:
        names = list(rerankers(self.model, self.processor))
        return [NO_RERANKER, *names] if names and self._ranks else []

    def finish(self, batches: Sequence[Seen], revisit: Revisit) -> tuple[dict[str, float], list[str]]:
        items = self._items(Seen(*map(torch.cat, zip(*batches, strict=True))))
        queries = random.Random(0).sample(range(len(items.texts)), min(QUERIES, len(items.texts)))
        ranking, works = items.to_image, rerankers(self.model, self.processor)
        ranking.weights = ranking.weights * torch.isin(torch.arange(len(items.texts)), torch.tensor(queries))
        shortlist = ranking.shortlist(SHORTLIST)
        shortlist = shortlist[ranking.weights[shortlist[:, 0]] > 0]

        def by_each(images: EncodedImages, texts: Sequence[list[int]], rows: Tensor) -> Tensor:
            return torch.stack([work(images, texts, rows) for work in works.values()], 1)

        evidence = self._evidence(by_each, shortlist.flip(1), items, revisit).view(-1, len(works)).T
        recalls = {name: ranking.recall(shortlist, one) for name, one in zip(works, evidence, strict=True)}
        return {name: fmean(one) for name, one in ({NO_RERANKER: ranking.recall()} | recalls).items()}, []
