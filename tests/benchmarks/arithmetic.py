"""How much arithmetic some work does, and how much this device can do."""

import math

import torch
from torch.utils.flop_counter import FlopCounterMode

from hf_multiloss.models.layers.linear import Linear
from tests.benchmarks.timing import DEVICE, on_this_device, seconds


def _attention(queries, keys, *_, **__):
    return 4 * math.prod(queries) * keys[2]


# From the operands' shapes, for the CPU kernels that torch's counter does not know.
CPU_KERNELS = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention}
if torch.backends.mkldnn.is_available():
    CPU_KERNELS[torch.ops.mkldnn._linear_pointwise] = lambda rows, weight, *_, **__: (
        2 * math.prod(rows) * weight[0]
    )


def with_operations(work):
    """What a forward pass gives, and the floating-point operations of its matrix products."""
    with FlopCounterMode(display=False, custom_mapping=CPU_KERNELS) as counter:
        result = work()
    return result, counter.get_total_flops()


@torch.no_grad()
def best_rate(dtype):
    """Operations per second of one large matrix product."""
    side = on_this_device(cpu=1536, gpu=8192)
    layer, rows = Linear(side, side).to(DEVICE, dtype), torch.randn(side, side).to(DEVICE, dtype)
    return 2 * side**3 / min(seconds(lambda: layer(rows)) for _ in range(10))
