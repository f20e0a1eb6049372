import pytest
import torch
import torch.nn.functional as F

from hf_multiloss.losses import blocks
from hf_multiloss.losses.cross_entropy import token_losses
from hf_multiloss.training.plan.memory import PeakMemory


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("scores_at_once", [1, 4 * 37, 2**20])
def test_any_block_size_gives_torchs_loss_and_gradient(dtype, smoothing, scores_at_once, monkeypatch):
    monkeypatch.setattr(blocks, "SCORES_AT_ONCE_ON_CPU", scores_at_once)
    torch.manual_seed(scores_at_once)
    logits = (8 * torch.randn(11, 37)).to(dtype).requires_grad_()
    targets, weights = torch.randint(37, (11,)), torch.randn(11)

    with torch.autocast("cpu"):
        mine = token_losses(logits, targets, smoothing)
    theirs = F.cross_entropy(logits.float(), targets, reduction="none", label_smoothing=smoothing)

    torch.testing.assert_close(*((one, *torch.autograd.grad(one, logits, weights)) for one in (mine, theirs)))


def test_it_holds_little_beside_the_gradient(monkeypatch):
    monkeypatch.setattr(blocks, "SCORES_AT_ONCE_ON_CPU", 1000)
    logits = torch.randn(200, 1000, dtype=torch.bfloat16, requires_grad=True)
    with PeakMemory() as memory:
        torch.autograd.grad(token_losses(logits, torch.arange(200), 0.1).sum(), logits)
    assert logits.nbytes < memory.peak < 1.1 * logits.nbytes
