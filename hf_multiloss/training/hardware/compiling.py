"""`torch.compile` for a model's transformer layers. The code around them has shapes that depend on values."""

from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

MOST_GRAPHS = 32  # a step calls layers in six ways, and a first pass in three more


def compile_layers(model: nn.Module, **options: Any) -> None:
    """In place. Equal layers and lengths of text share graphs. It changes the compiler's settings."""
    from torch._dynamo import config
    from torch.fx.experimental import _config as shapes

    config.recompile_limit = max(config.recompile_limit, MOST_GRAPHS)
    config.optimize_ddp = False  # it cuts a graph at DDP's buckets, and ours are single layers
    shapes.use_duck_shape = False  # or two lengths that happen to be equal would have to stay so
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.compile(dynamic=True, **options)
