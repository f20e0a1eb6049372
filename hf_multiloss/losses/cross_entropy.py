"""Cross-entropy over a vocabulary, in fp32, with no fp32 table of all the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_multiloss.losses.blocks import blocks_of


def token_losses(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """(targets,) from (targets, vocabulary) logits of any precision."""
    return _TokenLosses.apply(logits, targets, smoothing)


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        losses = logits.new_empty(len(logits), dtype=torch.float32)
        for span in blocks_of(logits, logits.shape[1]):
            losses[span] = F.cross_entropy(
                logits[span].float(), targets[span], reduction="none", label_smoothing=smoothing
            )
        ctx.save_for_backward(logits, targets)
        ctx.smoothing = smoothing
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, for_losses: Tensor) -> tuple[Tensor, None, None]:
        """The softmax, less the smoothed target."""
        logits, targets = ctx.saved_tensors
        gradient, vocabulary = torch.empty_like(logits), logits.shape[1]
        for span in blocks_of(logits, vocabulary):
            excess = logits[span].softmax(1, dtype=torch.float32).sub_(ctx.smoothing / vocabulary)
            excess.scatter_add_(1, targets[span, None], excess.new_full((len(excess), 1), ctx.smoothing - 1))
            gradient[span] = excess.mul_(for_losses[span, None])
        return gradient, None, None
