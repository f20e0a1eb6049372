"""A linear layer that takes the faster of torch's two CPU matrix libraries."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# torch sends fp32 matrix products to MKL, which is slow on AMD processors, and convolutions to oneDNN.
# That detour pays only without a backward pass: in prediction, evaluation and frozen towers.
USE_ONEDNN = torch.backends.mkldnn.is_available() and "AMD" in torch.cpu.get_capabilities().get(
    "cpu_name", ""
)
# Below these sizes, packing the operands costs more than the faster kernel saves.
FEWEST_ROWS, FEWEST_WEIGHTS = 64, 256 * 256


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
        pixels = input.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)  # channels last: no copy
        output = F.conv2d(pixels, self.weight[:, :, None, None], bias)
        return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], self.out_features)

    def _suits_onednn(self, input: Tensor) -> bool:
        return (
            USE_ONEDNN
            and not (input.requires_grad or (torch.is_grad_enabled() and self.weight.requires_grad))
            and input.is_cpu
            and input.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
            and input.numel() >= FEWEST_ROWS * self.in_features
            and self.in_features * self.out_features >= FEWEST_WEIGHTS
        )
