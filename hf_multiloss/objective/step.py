"""What every micro-batch knows about the whole optimizer step."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.processes import gather_rounds, sum_over_processes
from hf_multiloss.data.batches.ids import pad

Batch = Mapping[str, Any]


class Pair(NamedTuple):
    image_row: int  # within its micro-batch, as is the next
    text_row: int
    image_key: int
    text_key: int
    token_ids: list[int]


class Step:
    """The ids and tokens of all the step's image-text pairs, over all micro-batches and processes.

    Pairs are numbered in the order of the step's records, which no set-up changes. The micro-batches are
    numbered in that order too, and that number is called a slot. Tables of ids stay on the CPU.

    Args:
        batches: This process's micro-batches.
        seed: Decides the step's negatives and dropout. The same in every process.
        texts_per_image: The pairs are a seeded draw of this many of each image's texts. The decoder still
            gets them all, and the others still count as positives.
        within: With inexact accumulation, the real step of which this is one round of micro-batches.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        seed: int,
        process: int = 0,
        processes: int = 1,
        texts_per_image: int | None = None,
        within: "Step | None" = None,
    ) -> None:
        self.seed = seed
        self.processes = processes
        held = [pairs_of(batch) for batch in batches]
        if processes > 1:
            held = gather_rounds(held)
        slots = [draw_pairs(pairs, texts_per_image, seed) for pairs in held]
        self.places = [Place(self, slot) for slot in range(process, len(slots), processes)]
        ends = list(accumulate(map(len, slots)))
        self.spans = [slice(end - len(pairs), end) for pairs, end in zip(slots, ends, strict=True)]
        self._pairs = [pair for pairs in slots for pair in pairs]
        self.slot_of_pair = torch.tensor([slot for slot, pairs in enumerate(slots) for _ in pairs])
        self.image_rows = torch.tensor([pair.image_row for pair in self._pairs])
        self.text_rows = torch.tensor([pair.text_row for pair in self._pairs])
        self.image_keys = torch.tensor([pair.image_key for pair in self._pairs])
        self.text_keys = torch.tensor([pair.text_key for pair in self._pairs])
        left_out = [pair for pairs, drawn in zip(held, slots, strict=True) for pair in _without(pairs, drawn)]
        self.undrawn_keys = {
            "images": torch.tensor([pair.image_key for pair in left_out], dtype=torch.long),
            "texts": torch.tensor([pair.text_key for pair in left_out], dtype=torch.long),
        }
        self.counts: dict[str, int] = {
            "pairs": len(self._pairs),
            "images": sum(pairs[-1].image_row + 1 for pairs in slots if pairs),
            "texts": sum(map(len, held)),
            "tokens": sum(len(pair.token_ids) - 1 for pairs in held for pair in pairs),
        }
        self.share_of_pairs = 1.0 if within is None else len(self._pairs) / within.counts["pairs"]
        if within is not None:
            self.counts = within.counts
        self.embeddings: dict[str, Tensor] = {}

    @cached_property
    def positives(self) -> Tensor:
        """(pairs, pairs), true where the step holds pair j's text for pair i's image."""
        images, first_images = number_distinct(torch.cat([self.image_keys, self.undrawn_keys["images"]]))
        texts, first_texts = number_distinct(torch.cat([self.text_keys, self.undrawn_keys["texts"]]))
        held = torch.zeros(len(first_images), len(first_texts), dtype=torch.bool)
        held[images, texts] = True
        return held[:, texts[: len(self._pairs)]][images[: len(self._pairs)]]

    def texts(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """The padded token ids and attention mask of the given pairs' texts."""
        return pad([self._pairs[pair].token_ids for pair in pairs.tolist()])

    def share(self, name: str, mine: Sequence[Tensor]) -> None:
        """Stores a (pairs, dim) table of the whole step, from this process's rows per micro-batch.

        Runs one all-reduce. Each process fills in its own rows, so their numbers may differ.
        """
        table = mine[0].new_zeros(len(self._pairs), mine[0].shape[1])
        for place, rows in zip(self.places, mine, strict=True):
            table[place.span] = rows.detach()[: place.pairs]
        self.embeddings[name] = sum_over_processes(table) if self.processes > 1 else table


@dataclass(frozen=True)
class Place:
    """One micro-batch's place in its step."""

    step: Step
    slot: int

    @property
    def span(self) -> slice:
        """Its pairs among the step's."""
        return self.step.spans[self.slot]

    @property
    def pairs(self) -> int:
        """Zero for filler."""
        return self.span.stop - self.span.start


def number_distinct(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's number among the distinct keys, and the first row of each of those."""
    distinct, numbers = keys.unique(return_inverse=True)
    rows = torch.arange(len(keys))
    return numbers, torch.empty_like(distinct).scatter_reduce(0, numbers, rows, "amin", include_self=False)


def pairs_of(batch: Batch) -> list[Pair]:
    if batch["filler"]:
        return []
    image_keys = batch["image_keys"].tolist()
    columns = (batch[name].tolist() for name in ("image_of_text", "text_keys", "input_ids", "attention_mask"))
    return [
        Pair(row, text_row, image_keys[row], text_key, ids[: sum(mask)])
        for text_row, (row, text_key, ids, mask) in enumerate(zip(*columns, strict=True))
    ]


def draw_pairs(pairs: list[Pair], most: int | None, seed: int) -> list[Pair]:
    """By the image and the seed, so that no set-up changes the draw. With 0 or None, all stay."""
    if not most:
        return pairs
    drawn = []
    for (_, key), group in groupby(pairs, lambda pair: (pair.image_row, pair.image_key)):
        texts = list(group)
        drawn += sorted(random.Random(stable_key(seed, key)).sample(texts, min(most, len(texts))))
    return drawn


def _without(pairs: list[Pair], drawn: list[Pair]) -> list[Pair]:
    rows = {pair.text_row for pair in drawn}
    return [pair for pair in pairs if pair.text_row not in rows]
