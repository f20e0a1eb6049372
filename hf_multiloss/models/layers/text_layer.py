"""One BERT layer with cross-attention, on packed tokens, under the stock weight names."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import BlipTextConfig
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_multiloss.models.layers.attention import attend
from hf_multiloss.models.layers.linear import Linear, can_be_joined, joined
from hf_multiloss.models.layers.packing import Grid, Routing

KeysAndValues = tuple[Tensor, Tensor]  # each (groups, heads, columns, width / heads)
Seen = tuple[KeysAndValues, Tensor | None]  # by cross-attention, with a mask if some columns are padding
ExtendCache = Callable[[Tensor, Tensor], KeysAndValues]


class Residual(nn.Module):
    """Projects an update, adds it to the tokens and normalises."""

    def __init__(self, config: BlipTextConfig, update_width: int) -> None:
        super().__init__()
        self.dense = Linear(update_width, config.hidden_size)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, update: Tensor, tokens: Tensor) -> Tensor:
        return self.LayerNorm(tokens + self.dropout(self.dense(update)))


class Attention(nn.Module):
    """Keys and values are a separate call, so that an image's can serve every text that looks at it."""

    def __init__(self, config: BlipTextConfig, source_width: int) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads
        self.dropout = config.attention_probs_dropout_prob
        self.self = nn.ModuleDict({"query": Linear(width, width)})
        self.self["key"] = Linear(source_width, width, key_outputs=slice(None))
        self.self["value"] = Linear(source_width, width)
        self.output = Residual(config, width)

    def keys_and_values(self, source: Tensor, grid: Grid) -> KeysAndValues:
        keys, values = self.project(source, grid, "key", "value")
        return keys, values

    def project(self, tokens: Tensor, grid: Grid, *names: str) -> list[Tensor]:
        layers = [self.self[name] for name in names]
        if layers[1:] and torch.is_grad_enabled() and can_be_joined(layers, tokens):
            return grid.spread_parts(joined(layers, tokens), self.heads, len(layers))
        return [grid.spread(layer(tokens), self.heads) for layer in layers]

    def forward(
        self,
        tokens: Tensor,
        grid: Grid,
        seen: KeysAndValues,
        mask: Tensor | None = None,
        causal: bool = False,
        queries: Tensor | None = None,
    ) -> Tensor:
        if queries is None:
            [queries] = self.project(tokens, grid, "query")
        mixed = attend(queries, *seen, mask, self.dropout if self.training else 0.0, causal)
        return self.output(grid.pack(mixed), tokens)


class TextLayer(GradientCheckpointingLayer):
    def __init__(self, config: BlipTextConfig) -> None:
        super().__init__()
        self.attention = Attention(config, config.hidden_size)
        self.crossattention = Attention(config, config.encoder_hidden_size)
        self.intermediate = nn.Sequential()
        self.intermediate.add_module("dense", Linear(config.hidden_size, config.intermediate_size))
        self.intermediate.add_module("activation", ACT2FN[config.hidden_act])
        self.output = Residual(config, config.intermediate_size)

    def forward(
        self, tokens: Tensor, routing: Routing, image: Seen | None, cache: ExtendCache | None = None
    ) -> Tensor:
        if routing.queries is None:
            queries, keys, values = self.attention.project(
                tokens, routing.keys_by_text, "query", "key", "value"
            )
        else:
            queries, (keys, values) = None, self.attention.keys_and_values(tokens, routing.keys_by_text)
            tokens = tokens.index_select(0, routing.queries)
        text = (keys, values) if cache is None else cache(keys, values)
        tokens = self.attention(tokens, routing.queries_by_text, text, routing.mask, routing.causal, queries)
        if image is not None:
            tokens = self.crossattention(tokens, routing.queries_by_image, *image)
        return self.output(self.intermediate(tokens), tokens)
