"""Tokens are kept packed, as (tokens, width) with no padding. Only attention lays them out in a grid."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grid:
    """Lays packed tokens out in `groups` rows: a row for each text, or for each image."""

    groups: int
    token_of_cell: Tensor | None = None  # None when the tokens fill the grid in order
    cell_of_token: Tensor | None = None

    @classmethod
    def by(cls, group_of_token: Tensor, groups: int) -> "Grid":
        """Tokens keep their order within a group. Empty cells repeat token 0; nothing reads their output."""
        sizes = group_of_token.bincount(minlength=groups)
        sorted_groups, order = group_of_token.sort(stable=True)
        tokens = torch.arange(len(order), device=order.device)
        columns = int(sizes.max())
        cells = sorted_groups * columns + tokens - (sizes.cumsum(0) - sizes)[sorted_groups]
        token_of_cell = order.new_zeros(groups * columns).scatter_(0, cells, order)
        return cls(groups, token_of_cell, torch.empty_like(order).scatter_(0, order, cells))

    def spread(self, tokens: Tensor, heads: int) -> Tensor:
        """(tokens, width) to (groups, heads, columns, width / heads)."""
        cells = tokens if self.token_of_cell is None else tokens.index_select(0, self.token_of_cell)
        return cells.view(self.groups, -1, heads, tokens.shape[-1] // heads).transpose(1, 2)

    def pack(self, grid: Tensor) -> Tensor:
        """The inverse of `spread`."""
        cells = grid.transpose(1, 2).flatten(2).flatten(0, 1)
        return cells if self.cell_of_token is None else cells.index_select(0, self.cell_of_token)


@dataclass(frozen=True)
class Routing:
    """Which tokens a layer updates, and what each of them attends to."""

    keys_by_text: Grid
    queries_by_text: Grid
    queries_by_image: Grid | None = None  # None when there is no image to look at
    mask: Tensor | None = None
    causal: bool = False
    queries: Tensor | None = None  # the tokens to update; None for all

    @classmethod
    def of(cls, mask: Tensor, causal: bool, image_of_text: Tensor | None, images: int) -> "Routing":
        """For right-padded texts. A causal token never looks as far as the padding, so needs no mask."""
        text_of_token = mask.nonzero()[:, 0]
        by_text = Grid.by(text_of_token, len(mask))
        by_image = None if image_of_text is None else Grid.by(image_of_text[text_of_token], images)
        key_mask = None if causal else mask[:, None, None, mask.any(0)]
        return cls(by_text, by_text, by_image, key_mask, causal)

    def first_tokens_only(self, mask: Tensor, image_of_text: Tensor | None, images: int) -> "Routing":
        lengths = mask.sum(1)
        return replace(
            self,
            queries=lengths.cumsum(0) - lengths,
            queries_by_text=Grid(len(mask)),
            queries_by_image=None if image_of_text is None else Grid.by(image_of_text, images),
        )
