"""Images that are nearly the same, found without comparing each with each."""

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 12
LEAST_CORRELATION = 0.96
SORTINGS, PLANES, NEIGHBOURS = 24, 32, 3
ROWS_AT_ONCE = 65536


def signatures_of(pixel_values: Tensor) -> Tensor:
    """(images, cells) in fp16 on the CPU: tiny copies whose products are correlations. A blank one is 0."""
    cells = F.adaptive_avg_pool2d(pixel_values.float(), SIDE)
    return F.normalize((cells - cells.mean((2, 3), keepdim=True)).flatten(1), eps=1e-2).half().cpu()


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
        planes = torch.randn(signatures.shape[1], PLANES, generator=generator)
        sides = torch.cat([part.float() @ planes > 0 for part in signatures.split(ROWS_AT_ONCE)])
        order = (sides * 2 ** torch.arange(PLANES)).sum(1).argsort(stable=True)
        neighbours = [torch.stack([order[:-gap], order[gap:]], 1) for gap in range(1, NEIGHBOURS + 1)]
        for pairs in torch.cat(neighbours).split(ROWS_AT_ONCE):
            are_close = signatures[pairs].float().prod(1).sum(1) >= LEAST_CORRELATION
            for one, other in pairs[are_close].tolist():
                first[root(one)] = root(other)
    groups: dict[int, list[int]] = {}
    for row in range(len(first)):
        groups.setdefault(root(row), []).append(row)
    return [group for group in groups.values() if group[1:]]
