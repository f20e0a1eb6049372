import pytest
import torch
import torch.nn.functional as F

from hf_multiloss.models import linear


@pytest.mark.parametrize("shape", [(70, 256), (3, 40, 256), (2, 256)])
@torch.no_grad()
def test_the_onednn_route_is_a_linear_layer(shape, monkeypatch):
    monkeypatch.setattr(linear, "USE_ONEDNN", True)
    torch.manual_seed(0)
    layer, tokens = linear.Linear(256, 300), torch.randn(shape)
    torch.testing.assert_close(layer(tokens), F.linear(tokens, layer.weight, layer.bias))


def test_only_the_bias_of_the_keys_gets_no_gradient():
    layer = linear.Linear(2, 3, key_outputs=slice(1, 2))
    layer(torch.ones(5, 2)).sum().backward()
    assert layer.bias.grad.tolist() == [5, 0, 5]
    assert layer.weight.grad.tolist() == [[5, 5]] * 3
