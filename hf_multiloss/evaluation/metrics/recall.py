"""Recall at k, with several right items for a query, and with ties counted at their chance."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_multiloss.inference.reranking import reranking_score

RANKS = (1, 5, 10)
SCORES_AT_ONCE = 2**22
AHEAD_OF_ANY_COSINE = 1e6


def hit_chances(scores: Tensor, right: Tensor) -> Tensor:
    """(queries, ranks): the chance that a right item is among the first k, if equal scores are shuffled.

    Both arguments are (queries, items). A NaN counts as the lowest score.
    """
    scores = scores.nan_to_num(-torch.inf)
    best = scores.where(right, -torch.inf).amax(1, keepdim=True)
    ahead, tied = (scores > best).sum(1, keepdim=True), scores == best
    tied_wrong, tied_all = (tied & ~right).sum(1, keepdim=True), tied.sum(1, keepdim=True)
    taken = (torch.arange(max(RANKS)) - ahead).double()  # of the tied items, before each place
    wrong_here = (tied_wrong - taken).clamp(min=0) / (tied_all - taken).clamp(min=1)
    return 1 - wrong_here.where(taken >= 0, 1).cumprod(1)[:, [rank - 1 for rank in RANKS]]


@dataclass
class Ranking:
    """One direction of retrieval. It holds only a block of the score table at a time.

    Attributes:
        queries, items: Embeddings of unit length.
        right: (pairs, 2) a query and an item that is right for it.
        weights: (queries,) how often each counts.
    """

    queries: Tensor
    items: Tensor
    right: Tensor
    weights: Tensor

    def best_items(self) -> list[int]:
        return torch.cat([scores.argmax(1) for _, scores in self._blocks()]).tolist()

    def shortlist(self, size: int) -> Tensor:
        """(pairs, 2) each query with its `size` best items, less any that tie with one that is left out."""
        pairs = []
        for start, scores in self._blocks():
            cut = scores.topk(size + 1).values[:, -1:] if size < len(self.items) else -torch.inf
            pairs.append((scores > cut).nonzero() + torch.tensor([start, 0]))
        return torch.cat(pairs)

    def recall(self, shortlist: Tensor | None = None, evidence: Tensor | None = None) -> list[float]:
        """At each of `RANKS`. A shortlist goes ahead of all other items, reordered by a re-ranker."""
        return self.mean(self.hits(shortlist, evidence)).tolist()

    def hits(self, shortlist: Tensor | None = None, evidence: Tensor | None = None) -> Tensor:
        """(queries, ranks): the same for each query."""
        chances = []
        for start, scores in self._blocks():
            if shortlist is not None and evidence is not None:
                inside, cells = _in_block(shortlist, start, len(scores))
                scores[cells] = AHEAD_OF_ANY_COSINE + reranking_score(evidence[inside], scores[cells])
            chances.append(hit_chances(scores, self._is_right(start, scores)))
        return torch.cat(chances)

    def chance(self) -> list[float]:
        """The recalls of a random order."""
        right, taken = self.right.unique(dim=0)[:, 0].bincount()[:, None], torch.arange(max(RANKS)).double()
        wrong_here = (len(self.items) - right - taken).clamp(min=0) / (len(self.items) - taken).clamp(min=1)
        return self.mean(1 - wrong_here.cumprod(1)[:, [rank - 1 for rank in RANKS]]).tolist()

    def auroc(self) -> float:
        """How often a query's right item is ahead of a wrong one. A tie counts half."""
        shares = []
        for start, scores in self._blocks():
            scores, right = scores.nan_to_num(-2), self._is_right(start, scores)
            wrong = scores.where(~right, torch.inf).sort(1).values
            beaten = sum(torch.searchsorted(wrong, scores, side=side) for side in ("left", "right")) / 2
            shares.append(((beaten * right).sum(1) / right.sum(1) / (~right).sum(1)).nan_to_num(0.5))
        return float(self.mean(torch.cat(shares).double()))

    def mean(self, of_queries: Tensor) -> Tensor:
        return self.weights.double() @ of_queries / self.weights.sum()

    def _is_right(self, start: int, scores: Tensor) -> Tensor:
        right = torch.zeros(scores.shape, dtype=torch.bool)
        right[_in_block(self.right, start, len(scores))[1]] = True
        return right

    def _blocks(self) -> Iterator[tuple[int, Tensor]]:
        rows, items = max(1, SCORES_AT_ONCE // len(self.items)), self.items.double().T
        for start in range(0, len(self.queries), rows):
            # Rounded, so that equal embeddings tie wherever they stand in the product.
            yield start, (self.queries[start : start + rows].double() @ items).float().double()


def _in_block(pairs: Tensor, start: int, rows: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    inside = (pairs[:, 0] >= start) & (pairs[:, 0] < start + rows)
    return inside, (pairs[inside, 0] - start, pairs[inside, 1])
