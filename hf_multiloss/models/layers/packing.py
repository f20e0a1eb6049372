"""Tokens are kept packed, as (tokens, width) with no padding. Only attention lays them out in a grid.

The layouts are worked out on the host, and then sent to the device.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_multiloss.common.transfers import upload
from hf_multiloss.models.layers.attention import key_bias

SMALLEST_BUCKET = 32


def bucket(size: int) -> int:
    """A CUDA graph serves one shape, so sizes are rounded up to a few."""
    return max(SMALLEST_BUCKET, 1 << (size - 1).bit_length())


def filled_up(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows.new_zeros(bucket(len(rows)) - len(rows), *rows.shape[1:])])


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
        tokens = torch.arange(len(order))
        columns = int(sizes.max())
        cells = sorted_groups * columns + tokens - (sizes.cumsum(0) - sizes)[sorted_groups]
        token_of_cell = order.new_zeros(groups * columns).scatter_(0, cells, order)
        return cls(groups, token_of_cell, torch.empty_like(order).scatter_(0, order, cells))

    def in_buckets(self, groups: int) -> "Grid":
        """For tokens that are `filled_up`, and with more groups if wanted."""
        if self.token_of_cell is None or self.cell_of_token is None:
            return Grid(groups)
        columns = len(self.token_of_cell) // self.groups
        added = (0, bucket(columns) - columns, 0, groups - self.groups)
        cells = self.cell_of_token // columns * bucket(columns) + self.cell_of_token % columns
        return Grid(groups, F.pad(self.token_of_cell.view(-1, columns), added).flatten(), filled_up(cells))

    def to(self, device: torch.device) -> "Grid":
        tables = (self.token_of_cell, self.cell_of_token)
        return Grid(self.groups, *(None if table is None else upload(table, device) for table in tables))

    def spread(self, tokens: Tensor, heads: int) -> Tensor:
        """(tokens, width) to (groups, heads, columns, width / heads)."""
        return self._cells(tokens).view(self.groups, -1, heads, tokens.shape[-1] // heads).transpose(1, 2)

    def spread_parts(self, tokens: Tensor, heads: int, parts: int) -> list[Tensor]:
        """The same for each of the parts that lie side by side in `tokens`."""
        cells = self._cells(tokens).view(self.groups, -1, parts, heads, tokens.shape[-1] // parts // heads)
        return [part.transpose(1, 2) for part in cells.unbind(2)]

    def pack(self, grid: Tensor) -> Tensor:
        """The inverse of `spread`."""
        cells = grid.transpose(1, 2).flatten(2).flatten(0, 1)
        return cells if self.cell_of_token is None else cells.index_select(0, self.cell_of_token)

    def _cells(self, tokens: Tensor) -> Tensor:
        return tokens if self.token_of_cell is None else tokens.index_select(0, self.token_of_cell)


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
    def of(cls, mask: Tensor, image_of_text: Tensor | None, images: int) -> "Routing":
        """For right-padded texts, in which every token sees all of its text."""
        text_of_token = mask.nonzero()[:, 0]
        by_text = Grid.by(text_of_token, len(mask))
        by_image = None if image_of_text is None else Grid.by(image_of_text[text_of_token], images)
        return cls(by_text, by_text, by_image, mask[:, mask.any(0)])

    def first_tokens_only(self, mask: Tensor, image_of_text: Tensor | None, images: int) -> "Routing":
        lengths = mask.sum(1)
        return replace(
            self,
            queries=lengths.cumsum(0) - lengths,
            queries_by_text=Grid(len(mask)),
            queries_by_image=None if image_of_text is None else Grid.by(image_of_text, images),
        )

    def in_buckets(self) -> "Routing":
        texts, by_image, mask = bucket(self.keys_by_text.groups), self.queries_by_image, self.mask
        if mask is not None:  # an added text sees something, or its softmax would be NaN
            mask = filled_up(filled_up(mask.T).T).index_fill(1, torch.tensor(0), True)
        return Routing(
            self.keys_by_text.in_buckets(texts),
            self.queries_by_text.in_buckets(texts),
            by_image and by_image.in_buckets(by_image.groups),
            mask,
            self.causal,
            None if self.queries is None else filled_up(self.queries),
        )

    def beside(self, tokens: Tensor) -> "Routing":
        """From the host to their device, in the form that a layer takes."""
        by_text, device = self.keys_by_text.to(tokens.device), tokens.device
        return Routing(
            by_text,
            by_text if self.queries is None else self.queries_by_text.to(device),
            self.queries_by_image and self.queries_by_image.to(device),
            None if self.mask is None else key_bias(self.mask, tokens),
            self.causal,
            None if self.queries is None else upload(self.queries, device),
        )


@dataclass(frozen=True)
class Prefixes:
    """A decoder's state depends on the image and the text so far, so texts that begin alike share tokens."""

    input_ids: Tensor  # (distinct texts, length)
    mask: Tensor  # of those, the cells that end a prefix which no earlier row has: the packed tokens
    routing: Routing
    token_of_cell: Tensor  # (texts, length), for the texts as they were given

    @classmethod
    def of(cls, input_ids: Tensor, mask: Tensor, image_of_text: Tensor, images: int) -> "Prefixes":
        """For right-padded texts. A causal token never looks as far as the padding, so needs no mask."""
        table = torch.cat([image_of_text[:, None], input_ids.where(mask, -1)], 1)
        # Sorted, so that like beginnings are adjacent.
        rows, row_of_text = table.unique(dim=0, return_inverse=True)
        has_parted = F.pad(rows.diff(dim=0) != 0, (0, 0, 1, 0), value=True).cumsum(1) > 0
        ids = rows[:, 1:]
        is_new = has_parted[:, 1:] & (ids >= 0)
        # Tokens are numbered row by row, so a shared cell's is the highest one above it.
        token_of_cell = ((is_new.flatten().cumsum(0).view_as(ids) - 1) * is_new).cummax(0).values
        cell_of_token = is_new.flatten().nonzero().squeeze(1)
        by_text = Grid(len(rows), token_of_cell.flatten(), cell_of_token)
        by_image = Grid.by(rows[cell_of_token // ids.shape[1], 0], images)
        return cls(ids, is_new, Routing(by_text, by_text, by_image, causal=True), token_of_cell[row_of_text])
