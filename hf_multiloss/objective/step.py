"""What every micro-batch knows about the whole optimizer step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_multiloss.common.processes import gather_rounds, sum_over_processes
from hf_multiloss.data.batches.ids import pad

Batch = Mapping[str, Any]


class Pair(NamedTuple):
    image_row: int  # within its micro-batch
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
        head_reach: The share of newly made heads' gradient that reaches the towers.
        within: With inexact accumulation, the real step of which this is one round of micro-batches.
    """

    def __init__(
        self,
        batches: Sequence[Batch],
        seed: int,
        process: int = 0,
        processes: int = 1,
        head_reach: float = 1.0,
        within: "Step | None" = None,
    ) -> None:
        self.seed = seed
        self.processes = processes
        self.head_reach = head_reach
        slots = [_pairs_of(batch) for batch in batches]
        if processes > 1:
            slots = gather_rounds(slots)
        self.places = [Place(self, slot) for slot in range(process, len(slots), processes)]
        ends = list(accumulate(map(len, slots)))
        self.spans = [slice(end - len(pairs), end) for pairs, end in zip(slots, ends, strict=True)]
        self._pairs = [pair for pairs in slots for pair in pairs]
        self.slot_of_pair = torch.tensor([slot for slot, pairs in enumerate(slots) for _ in pairs])
        self.image_rows = torch.tensor([pair.image_row for pair in self._pairs])
        self.image_keys = torch.tensor([pair.image_key for pair in self._pairs])
        self.text_keys = torch.tensor([pair.text_key for pair in self._pairs])
        self.counts: dict[str, int] = {
            "pairs": len(self._pairs),
            "images": sum(pairs[-1].image_row + 1 for pairs in slots if pairs),
            "tokens": sum(len(pair.token_ids) - 1 for pair in self._pairs),
        }
        self.share_of_pairs = 1.0 if within is None else len(self._pairs) / within.counts["pairs"]
        if within is not None:
            self.counts = within.counts
        self.embeddings: dict[str, Tensor] = {}

    @cached_property
    def positives(self) -> Tensor:
        """(pairs, pairs), true where the step holds pair j's text for pair i's image."""
        (images, first_images), (texts, first_texts) = map(number_distinct, (self.image_keys, self.text_keys))
        held = torch.zeros(len(first_images), len(first_texts), dtype=torch.bool)
        held[images, texts] = True
        return held[:, texts][images]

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


def _pairs_of(batch: Batch) -> list[Pair]:
    if batch["filler"]:
        return []
    image_keys = batch["image_keys"].tolist()
    columns = (batch[name].tolist() for name in ("image_of_text", "text_keys", "input_ids", "attention_mask"))
    return [
        Pair(row, image_keys[row], text_key, ids[: sum(mask)])
        for row, text_key, ids, mask in zip(*columns, strict=True)
    ]
