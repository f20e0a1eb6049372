import pytest
import torch
import torch.nn.functional as F

from hf_multiloss.models import linear


@pytest.mark.parametrize("shape", [(70, 256), (3, 40, 256), (2, 256)])
def test_the_onednn_route_is_a_linear_layer(shape, monkeypatch):
    monkeypatch.setattr(linear, "USE_ONEDNN", True)
    torch.manual_seed(0)
    layer, tokens = linear.Linear(256, 300), torch.randn(shape, requires_grad=True)
    upstream = torch.randn(*shape[:-1], 300)

    outputs = layer(tokens), F.linear(tokens, layer.weight, layer.bias)

    torch.testing.assert_close(*outputs)
    found = [torch.autograd.grad(output, [tokens, *layer.parameters()], upstream) for output in outputs]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
