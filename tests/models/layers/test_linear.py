import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode
from transformers import BlipVisionConfig

from hf_multiloss.models.layers import linear
from hf_multiloss.models.layers.vision import VisionMlp
from tests.benchmarks.arithmetic import CPU_KERNELS

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@needs_onednn
@pytest.mark.parametrize("shape", [(70, 256), (3, 40, 256), (2, 256)])
@torch.no_grad()
def test_the_onednn_route_is_a_linear_layer(shape, monkeypatch):
    monkeypatch.setattr(linear, "USE_ONEDNN", True)
    torch.manual_seed(0)
    layer, tokens = linear.Linear(256, 300), torch.randn(shape)
    torch.testing.assert_close(layer(tokens), F.linear(tokens, layer.weight, layer.bias))


@needs_onednn
@pytest.mark.parametrize("frozen", [(), ("weight",), ("weight", "bias"), ("tokens",)], ids=str)
@pytest.mark.parametrize("shape", [(70, 256), (3, 40, 256), (1, 256), (0, 256)], ids=str)
def test_the_onednn_route_has_the_values_and_gradients_of_a_linear_layer(shape, frozen, monkeypatch):
    monkeypatch.setattr(linear, "USE_ONEDNN", True)
    torch.manual_seed(0)
    layer, tokens = linear.Linear(256, 300), torch.randn(*shape[:-1], 512)[..., ::2]
    named = {"tokens": tokens, **dict(layer.named_parameters())}
    leaves = [
        value for name, value in named.items() if value.requires_grad_(name not in frozen).requires_grad
    ]

    found = [
        (output, *torch.autograd.grad(output.sin().sum(), leaves))
        for output in (layer(tokens), F.linear(tokens, layer.weight, layer.bias))
    ]

    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("onednn", [False, pytest.param(True, marks=needs_onednn)])
def test_the_vision_mlp_keeps_one_wide_tensor_and_repeats_no_product(onednn, monkeypatch):
    monkeypatch.setattr(linear, "USE_ONEDNN", onednn)
    mlp = VisionMlp(BlipVisionConfig(hidden_size=128, intermediate_size=512, num_attention_heads=2))
    tokens, wide = torch.randn(7, 128, requires_grad=True), set()

    def note(saved):
        wide.update([saved.data_ptr()] * (saved.shape == (7, 512)))
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        output = mlp(tokens)
    with FlopCounterMode(display=False, custom_mapping=CPU_KERNELS) as counter:
        output.sum().backward()

    assert len(wide) == 1
    assert counter.get_total_flops() == 4 * 2 * 7 * 128 * 512  # two gradients for each of two layers


def test_only_the_bias_of_the_keys_gets_no_gradient():
    layer = linear.Linear(2, 3, key_outputs=slice(1, 2))
    layer(torch.ones(5, 2)).sum().backward()
    assert layer.bias.grad.tolist() == [5, 0, 5]
    assert layer.weight.grad.tolist() == [[5, 5]] * 3
