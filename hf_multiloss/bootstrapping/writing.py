"""Writing captions, and filtering them, as in CapFilt (Li et al. 2022)."""

from collections.abc import Sequence
from typing import Any

import torch

from hf_multiloss.auditing.evidence import FEWEST_IMAGES, IMAGES_AT_ONCE, Reader, mixed_batches
from hf_multiloss.auditing.judge import Judge
from hf_multiloss.common.chunks import batches_of
from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.processes import progress_bar, share_out
from hf_multiloss.data.batches.pixels import load_pixels
from hf_multiloss.data.records import Record
from hf_multiloss.inference.captions import SAMPLING, write_captions

LEAST_SCORE = 1.28  # nine in ten shuffled pairs are below it


@torch.no_grad()
def sample_captions(model: Any, processor: Any, images: Sequence[str], seed: int) -> list[str]:
    """One for each image. Each batch has a seed of its own, so the number of processes changes nothing."""

    def write(rows: list[int]) -> list[str]:
        pixels = load_pixels(processor, [images[row] for row in rows]).values
        states = model.eval().image_states(pixels.to(model.device))
        torch.manual_seed(stable_key(seed, "writing", rows[0]))
        return [one.text for one in write_captions(model, processor, states, **SAMPLING)]

    with progress_bar("Writing captions", len(images)) as bar:
        written = share_out(write, list(batches_of(range(len(images)), IMAGES_AT_ONCE)), bar)
    return [text for batch in written for text in batch]


def judge_captions(
    judge: Judge, model: Any, processor: Any, written: Sequence[Record], others: Sequence[Record]
) -> list[float]:
    """The score of each record's one caption. `others` fill in if there are too few to compare."""
    filler = [one | {"captions": one["captions"][:1]} for one in map(dict, others[:FEWEST_IMAGES])]
    records = [*written, *filler][: max(len(written), FEWEST_IMAGES)]
    reader, batches = Reader(model, processor, records), mixed_batches(len(records))
    with progress_bar("Filtering them", len(records)) as bar:
        found = share_out(lambda batch: judge.scores(reader.evidence(batch))[:, 0].tolist(), batches, bar)
    scores = {row: score for one in zip(batches, found, strict=True) for row, score in zip(*one, strict=True)}
    return [round(scores[row], 3) for row in range(len(written))]
