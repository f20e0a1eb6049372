"""Images that are nearly the same, found without comparing each with each."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

SIDE = 12
LEAST_CORRELATION = 0.96
SORTINGS, PLANES, NEIGHBOURS = 24, 32, 3
ROWS_AT_ONCE = 8192


def signatures_of(images: Iterable[Image.Image]) -> Tensor:
    """(images, cells, 3) bytes: a tiny copy of each RGB image."""
    small = [np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BOX)) for image in images]
    return torch.from_numpy(np.array(small, np.uint8).reshape(-1, SIDE * SIDE, 3))


def lookalikes(signatures: Tensor) -> list[list[int]]:
    """Groups of rows, each in order.

    Sorted by the sides of random planes that they lie on, close signatures become neighbours (Charikar 2002).
    """
    first, generator = list(range(len(signatures))), torch.Generator().manual_seed(0)

    def root(row: int) -> int:
        while first[row] != row:
            first[row] = first[first[row]]
            row = first[row]
        return row

    for _ in range(SORTINGS):
        planes = torch.randn(SIDE * SIDE * 3, PLANES, generator=generator)
        sides = torch.cat([_patterns(part) @ planes > 0 for part in signatures.split(ROWS_AT_ONCE)])
        order = (sides * 2 ** torch.arange(PLANES)).sum(1).argsort(stable=True)
        neighbours = [torch.stack([order[:-gap], order[gap:]], 1) for gap in range(1, NEIGHBOURS + 1)]
        for pairs in torch.cat(neighbours).split(ROWS_AT_ONCE):
            are_close = _patterns(signatures[pairs]).prod(1).sum(1) >= LEAST_CORRELATION
            for one, other in pairs[are_close].tolist():
                first[root(one)] = root(other)
    groups: dict[int, list[int]] = {}
    for row in range(len(first)):
        groups.setdefault(root(row), []).append(row)
    return [group for group in groups.values() if group[1:]]


def _patterns(signatures: Tensor) -> Tensor:
    """Vectors whose products are correlations. A blank image's is 0."""
    cells = signatures.float()
    return F.normalize((cells - cells.mean(-2, keepdim=True)).flatten(-2), dim=-1)
