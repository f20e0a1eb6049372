"""A linear layer that takes the faster of torch's two CPU matrix libraries."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_multiloss.common.private_names import require_names
from hf_multiloss.common.processes import is_sharded

# torch sends fp32 matrix products to MKL, which has about half of oneDNN's speed on an AMD processor with
# AVX-512. On one without, MKL is the faster.
_IS_AMD = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
USE_ONEDNN = (
    _IS_AMD and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
)
if USE_ONEDNN:
    require_names(torch.ops.mkldnn, "_linear_pointwise")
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
            bias = _WithoutGradient.apply(bias, self.key_outputs)
        if not self._suits_onednn(input):
            return F.linear(input, self.weight, bias)
        rows = onednn_linear(input.reshape(-1, self.in_features), self.weight, bias)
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


def can_be_joined(layers: Sequence[nn.Module], input: Tensor) -> bool:
    """It pays on a GPU, where a small product takes less time than its launch. An adapter must be called."""
    return input.is_cuda and all(type(one) is Linear and not is_sharded(one.weight) for one in layers)


def joined(layers: Sequence[Any], input: Tensor) -> Tensor:
    """Their outputs side by side, by one product."""
    biases = []
    for one in layers:
        # The empty slice gives a key's bias the gradient zero. DDP would wait for one that it never gets.
        biases += [one.bias] if one.key_outputs is None else [one.bias.detach(), one.bias[:0]]
    return F.linear(input, torch.cat([one.weight for one in layers]), torch.cat(biases))


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on (rows, features), by an operator that has no derivative of its own.

    The inputs are saved first, as torch's own operators do, so that a checkpoint can stop before the product.
    """
    graph = _LinearGradient.apply(rows, weight, bias) if torch.is_grad_enabled() else None
    with torch.no_grad():
        value = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return value if graph is None else _Joined.apply(value, graph)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor, outputs: slice) -> Tensor:
        ctx.outputs = outputs
        return bias.view_as(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        gradient = gradient.clone()
        gradient[ctx.outputs].zero_()
        return gradient, None


class _LinearGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_rows, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(rows if for_weight else None, weight if for_rows else None)
        return rows.new_zeros(()).expand(len(rows), len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), gradient = ctx.saved_tensors, gradient.contiguous()
        return (
            None if weight is None else onednn_linear(gradient, weight.T),
            None if rows is None else onednn_linear(gradient.T, rows.T),
            gradient.sum(0) if ctx.needs_input_grad[2] else None,
        )


class _Joined(torch.autograd.Function):
    """`value` itself, with its gradient sent to `graph`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, graph: Tensor) -> Tensor:
        ctx.mark_dirty(value)
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
