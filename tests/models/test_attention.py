import pytest
import torch
import torch.nn.functional as F

from hf_multiloss.models import attention


@pytest.mark.parametrize("scores_at_once", [1, 2 * 3 * 7 * 11, 2**22])
def test_the_unfused_route_is_attention(scores_at_once, monkeypatch):
    monkeypatch.setattr(attention, "UNFUSED_ON_CPU", {torch.float64})
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", scores_at_once)
    torch.manual_seed(0)
    leaves = [torch.randn(5, 3, tokens, 8, dtype=torch.float64, requires_grad=True) for tokens in (7, 11, 11)]

    outputs = attention.attend(*leaves), F.scaled_dot_product_attention(*leaves)

    assert "Cat" in outputs[0].grad_fn.name()
    torch.testing.assert_close(*((one, *torch.autograd.grad(one.sin().sum(), leaves)) for one in outputs))
