import pytest
import torch
import torch.nn.functional as F

from hf_multiloss.models.layers import attention


@pytest.mark.parametrize("scores_at_once", [1, 2 * 3 * 7 * 11, 2**22])
@pytest.mark.parametrize("hidden", ["nothing", "the future", "padding", "some for each query"])
def test_the_unfused_route_is_attention(scores_at_once, hidden, monkeypatch):
    monkeypatch.setattr(attention, "UNFUSED_ON_CPU", {torch.float64})
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", scores_at_once)
    torch.manual_seed(0)
    leaves = [torch.randn(5, 3, tokens, 8, dtype=torch.float64, requires_grad=True) for tokens in (7, 11, 11)]
    mask = {
        "padding": torch.arange(11) < torch.tensor([1, 11, 4, 7, 2]).view(5, 1, 1, 1),
        "some for each query": torch.ones(7, 11, dtype=torch.bool).tril(4),
    }.get(hidden)
    expected = F.scaled_dot_product_attention(*leaves, mask, is_causal=hidden == "the future")
    monkeypatch.delattr(F, "scaled_dot_product_attention")

    outputs = attention.attend(*leaves, mask, causal=hidden == "the future"), expected

    torch.testing.assert_close(*((one, *torch.autograd.grad(one.sin().sum(), leaves)) for one in outputs))
