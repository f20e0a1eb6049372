"""The two terms of InfoNCE, `logsumexp(scores) - targets @ scores`, in blocks and within bounded memory."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_multiloss.losses.blocks import blocks_of

MOST_SCORES_KEPT = 2**26  # 256 MB, which is 8,192 pairs. The backward pass computes the rest again.


class Softmax(NamedTuple):
    """Of each query over all items."""

    log_total: Tensor  # the logarithm of the denominator, with gradient
    best: Tensor  # the item with the highest score


def softmax_both_ways(rows: Tensor, columns: Tensor) -> tuple[Softmax, Softmax]:
    """Of the rows of `rows @ columns.T`, and of its columns."""
    of_rows, of_columns, best_columns, best_rows = _LogTotals.apply(rows, columns)
    return Softmax(of_rows, best_columns), Softmax(of_columns, best_rows)


class Positives:
    """A query and item j are positives if some pair `(keys, partners)` joins the query with `partners[j]`."""

    def __init__(self, queries: Tensor, keys: Tensor, partners: Tensor, device: torch.device) -> None:
        """The keys of the `queries` must be among `keys`."""
        distinct, key_ids = keys.unique(return_inverse=True)
        partner_ids = partners.unique(return_inverse=True)[1]
        self._size = len(keys)
        self._links = (key_ids * self._size + partner_ids).unique().to(device)
        self._queries = torch.searchsorted(distinct, queries).to(device)
        self._partners = partner_ids.to(device)

    def mean_of(self, items: Tensor) -> Tensor:
        """(queries, dim): the mean of each query's positive items."""
        counted = torch.cat([items, items.new_ones(len(items), 1)], 1)
        by_partner = torch.zeros_like(counted).index_add(0, self._partners, counted)
        linked = by_partner.index_select(0, self._links % self._size)
        by_key = torch.zeros_like(counted).index_add(0, self._links // self._size, linked)
        sums = by_key.index_select(0, self._queries)
        return sums[:, :-1] / sums[:, -1:]

    def include(self, items: Tensor) -> Tensor:
        """(queries,) whether each query's given item is a positive."""
        return torch.isin(self._queries * self._size + self._partners[items], self._links)


class _LogTotals(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, columns: Tensor) -> tuple[Tensor, ...]:
        of_rows, best_columns = rows.new_empty(len(rows)), rows.new_empty(len(rows), dtype=torch.long)
        of_columns, highest = rows.new_full((2, len(columns)), -torch.inf)
        best_rows = rows.new_zeros(len(columns), dtype=torch.long)
        kept = []
        for span, scores in _blocks(rows, columns):
            if any(ctx.needs_input_grad) and span.stop * len(columns) <= MOST_SCORES_KEPT:
                kept.append(scores)
            top, best_columns[span] = scores.max(1)
            of_rows[span] = (scores - top[:, None]).exp_().sum(1).log_() + top
            top, place = scores.max(0)
            of_columns = of_columns.logaddexp((scores - top).exp_().sum(0).log_() + top)
            best_rows, highest = (place + span.start).where(top > highest, best_rows), highest.maximum(top)
        ctx.save_for_backward(rows, columns, of_rows, of_columns, *kept)
        ctx.mark_non_differentiable(best_columns, best_rows)
        return of_rows, of_columns, best_columns, best_rows

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, for_rows: Tensor, for_columns: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns, of_rows, of_columns, *kept = ctx.saved_tensors
        row_gradient, column_gradient = torch.zeros_like(rows), torch.zeros_like(columns)
        for span, scores in _blocks(rows, columns, kept):
            pull = (scores - of_rows[span, None]).exp_().mul_(for_rows[span, None])
            pull.addcmul_((scores - of_columns).exp_(), for_columns)
            row_gradient[span].addmm_(pull, columns)
            column_gradient.addmm_(pull.T, rows[span])
        return row_gradient, column_gradient


def _blocks(rows: Tensor, columns: Tensor, kept: Sequence[Tensor] = ()) -> Iterator[tuple[slice, Tensor]]:
    for number, span in enumerate(blocks_of(rows, len(columns))):
        with torch.autocast(rows.device.type, enabled=False):  # near 1, half-precision cosines round together
            scores = kept[number] if number < len(kept) else rows[span] @ columns.T
        yield span, scores
