"""BLIP's vision transformer, with fused attention, under the stock weight names."""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import BlipVisionConfig
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_multiloss.models.layers.attention import attend
from hf_multiloss.models.layers.linear import Linear


class VisionEmbeddings(nn.Module):
    def __init__(self, config: BlipVisionConfig) -> None:
        super().__init__()
        width, patch = config.hidden_size, cast(int, config.patch_size)
        patches = (cast(int, config.image_size) // patch) ** 2
        self.class_embedding = nn.Parameter(torch.empty(1, 1, width))
        self.position_embedding = nn.Parameter(torch.empty(1, 1 + patches, width))
        self.patch_embedding = nn.Conv2d(3, width, patch, stride=patch)

    def positions(self, rows: int, columns: int) -> Tensor:
        """The position table, interpolated to a grid of patches."""
        table = self.position_embedding
        side = math.isqrt(table.shape[1] - 1)
        if (rows, columns) == (side, side):
            return table
        grid = table[:, 1:].unflatten(1, (side, side)).permute(0, 3, 1, 2)
        resized = F.interpolate(grid.float(), (rows, columns), mode="bicubic").to(table.dtype)
        return torch.cat([table[:, :1], resized.flatten(2).mT], 1)

    def forward(self, pixel_values: Tensor) -> Tensor:
        patches = self.patch_embedding(pixel_values.to(self.patch_embedding.weight.dtype))
        tokens = torch.cat([self.class_embedding.repeat(len(patches), 1, 1), patches.flatten(2).mT], 1)
        return tokens + self.positions(*patches.shape[2:])


class VisionAttention(nn.Module):
    def __init__(self, config: BlipVisionConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.dropout = config.attention_dropout
        width = config.hidden_size
        self.qkv = Linear(width, 3 * width, key_outputs=slice(width, 2 * width))
        self.projection = Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        split = self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).unbind(2)
        queries, keys, values = (part.transpose(1, 2) for part in split)
        dropout = self.dropout if self.training else 0.0
        mixed = attend(queries, keys, values, dropout=dropout, shapes_repeat=True)
        return self.projection(mixed.transpose(1, 2).flatten(2))


class VisionMlp(nn.Module):
    def __init__(self, config: BlipVisionConfig) -> None:
        super().__init__()
        self.fc1 = Linear(config.hidden_size, config.intermediate_size)
        self.activation = ACT2FN[config.hidden_act]
        self.fc2 = Linear(config.intermediate_size, config.hidden_size)

    def forward(self, tokens: Tensor) -> Tensor:
        wide = self.fc1(tokens)
        # The activation's output is a quarter of what a layer keeps, and cheap to redo: a checkpoint stops
        # once `fc2` has its input back. With an adapter it would go on through the product.
        if wide.requires_grad and isinstance(self.fc2, Linear):
            return checkpoint(self._narrow, wide, use_reentrant=False, preserve_rng_state=False)
        return self._narrow(wide)

    def _narrow(self, wide: Tensor) -> Tensor:
        return self.fc2(self.activation(wide))


class VisionLayer(GradientCheckpointingLayer):
    def __init__(self, config: BlipVisionConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.layer_norm1 = nn.LayerNorm(width, config.layer_norm_eps)
        self.self_attn = VisionAttention(config)
        self.layer_norm2 = nn.LayerNorm(width, config.layer_norm_eps)
        self.mlp = VisionMlp(config)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.self_attn(self.layer_norm1(tokens))
        return tokens + self.mlp(self.layer_norm2(tokens))


class VisionTower(nn.Module):
    """(images, 3, height, width) to (images, 1 + patches, width), with `[CLS]` first."""

    def __init__(self, config: BlipVisionConfig) -> None:
        super().__init__()
        self.embeddings = VisionEmbeddings(config)
        layers = nn.Sequential(*(VisionLayer(config) for _ in range(config.num_hidden_layers)))
        self.encoder = nn.ModuleDict({"layers": layers})
        self.post_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.post_layernorm(self.encoder["layers"](self.embeddings(pixel_values)))
