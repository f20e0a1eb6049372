"""Inner products of the losses' gradients, without holding a gradient for each loss."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from hf_multiloss.common.processes import sum_over_processes

# 16 MB for each loss. Up to this many weights the result is exact, and beyond it off by about 0.1%.
SKETCH_SIZE = 2**22


class GradientSketches:
    """A count sketch (Charikar et al. 2002) of each loss's gradient over all the given weights.

    The gradient is folded into a short vector with random signs. That keeps inner products, and it is
    linear, so micro-batches and processes simply add up.
    """

    def __init__(self, losses: Iterable[str], weights: Sequence[Tensor]) -> None:
        self._size = min(SKETCH_SIZE, sum(weight.numel() for weight in weights))
        self._rows = {name: row for row, name in enumerate(losses)}
        self._sketches = weights[0].new_zeros(len(self._rows), self._size)
        generator = torch.Generator().manual_seed(0)
        self._signs = (
            torch.randint(2, (2 * self._size,), generator=generator).mul_(2).sub_(1).to(self._sketches)
        )
        self._weights = weights

    def add(self, loss: str, gradients: Sequence[Tensor | None]) -> None:
        """`gradients` has one for each weight, or None where the loss does not reach it."""
        sketch, position = self._sketches[self._rows[loss]], 0
        for weight, gradient in zip(self._weights, gradients, strict=True):
            done = 0
            while gradient is not None and done < weight.numel():
                lap, start = divmod(position + done, self._size)
                piece = gradient.reshape(-1)[done : done + self._size - start]
                shifted = start + lap % self._size  # so that each lap has signs of its own
                sketch[start : start + len(piece)].addcmul_(
                    piece, self._signs[shifted : shifted + len(piece)]
                )
                done += len(piece)
            position += weight.numel()

    def gram(self) -> Tensor:
        """(losses, losses) on the CPU, of the sums over all processes. One all-reduce."""
        sketches = sum_over_processes(self._sketches).cpu().double()
        return sketches @ sketches.T


def shared_by(losses: Mapping[str, Tensor], weights: Iterable[Tensor]) -> list[Tensor]:
    """The weights that two or more of the losses depend on."""
    users = Counter(leaf for value in losses.values() for leaf in _leaves(value))
    return [weight for weight in weights if users[weight] > 1]


def _leaves(value: Tensor) -> set[Tensor]:
    seen, waiting = set(), [value.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
