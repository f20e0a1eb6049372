"""Work on chosen image-text pairs, done by the process that holds each image's states."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from hf_multiloss.common.processes import from_all_processes
from hf_multiloss.models.layers.text import EncodedImages

# Gives the image keys and image states of this process's batches once more.
Revisit = Callable[[], Iterable[tuple[Tensor, Tensor]]]
# Gives a row on the CPU for each text, from images, texts' ids and the row of each text's image.
PairWork = Callable[[EncodedImages, Sequence[list[int]], Tensor], Tensor]

PAIRS_AT_ONCE = 64


def for_pairs(
    work: PairWork,
    image_keys: Tensor,
    texts: Sequence[list[int]],
    revisit: Revisit,
    device: torch.device,
) -> Tensor:
    """Row i is of the image with the key `image_keys[i]` and `texts[i]`. Every process gets all rows."""
    waiting: dict[int, list[int]] = {}
    for pair, key in enumerate(image_keys.tolist()):
        waiting.setdefault(key, []).append(pair)
    found = []
    for keys, states in revisit():
        groups = {row: waiting.pop(key) for row, key in enumerate(keys.tolist()) if key in waiting}
        while groups:
            # Few images at a time, since attention pads each one's texts to those of the busiest.
            taken: dict[int, list[int]] = {}
            while groups and sum(map(len, taken.values())) < PAIRS_AT_ONCE:
                taken.update([groups.popitem()])
            pairs = [pair for group in taken.values() for pair in group]
            rows = torch.tensor([row for row, group in enumerate(taken.values()) for _ in group])
            images = EncodedImages(states[list(taken)].to(device))
            found.append((pairs, work(images, [texts[pair] for pair in pairs], rows)))
    # An image that two processes hold has its rows twice.
    by_pair = {
        pair: row
        for part in from_all_processes(found)
        for one in part
        for pair, row in zip(*one, strict=True)
    }
    return torch.stack([by_pair[pair] for pair in range(len(texts))]) if texts else torch.empty(0)
