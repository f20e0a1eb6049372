"""A linear layer that takes the faster of torch's two CPU matrix libraries."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# torch sends fp32 matrix products to MKL, which runs at about half of oneDNN's speed on AMD processors.
USE_ONEDNN = torch.backends.mkldnn.is_available() and "AMD" in torch.cpu.get_capabilities().get(
    "cpu_name", ""
)
FEWEST_WEIGHTS = 256 * 256  # in a smaller layer, the call costs more than the faster kernel saves


class Linear(nn.Linear):
    """`key_outputs` marks the outputs that are attention keys.

    A bias on the keys cancels in the softmax, so its computed gradient is rounding noise. Adam would scale
    that up to real steps, different ones on each machine. It gets its true gradient, zero.
    """

    def __init__(self, in_features: int, out_features: int, key_outputs: slice | None = None) -> None:
        super().__init__(in_features, out_features)
        self.key_outputs = key_outputs

    def forward(self, input: Tensor) -> Tensor:
        bias: Tensor = self.bias
        if self.key_outputs is not None and torch.is_grad_enabled():
            bias = bias.clone()
            bias[self.key_outputs] = self.bias.detach()[self.key_outputs]
        if not self._suits_onednn(input):
            return F.linear(input, self.weight, bias)
        rows = OneDnnLinear.apply(input.reshape(-1, self.in_features), self.weight, bias)
        return rows.view(*input.shape[:-1], self.out_features)

    def _suits_onednn(self, input: Tensor) -> bool:
        return (
            USE_ONEDNN
            and input.is_cpu
            and input.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
            and not torch.compiler.is_compiling()
            and self.in_features * self.out_features >= FEWEST_WEIGHTS
            and input.numel() > 0
        )


class OneDnnLinear(torch.autograd.Function):
    """`F.linear` on (rows, features). The operator has no derivative of its own."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_rows, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(rows if for_weight else None, weight if for_rows else None)
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (rows, weight), gradient = ctx.saved_tensors, gradient.contiguous()
        return (
            None if weight is None else OneDnnLinear.apply(gradient, weight.T, None),
            None if rows is None else OneDnnLinear.apply(gradient.T, rows.T, None),
            gradient.sum(0) if ctx.needs_input_grad[2] else None,
        )
