"""One BERT layer with cross-attention, on packed tokens, under the stock weight names."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from transformers import BlipTextConfig
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_multiloss.models.attention import attend
from hf_multiloss.models.linear import Linear
from hf_multiloss.models.packing import Grid, Routing

KeysAndValues = tuple[Tensor, Tensor]  # each (groups, heads, columns, width / heads)
# By cross-attention, with a mask if some columns are padding. In place of keys and values that nothing else
# will look at, it may hold their source, (groups, columns, width), with no mask.
Seen = tuple[KeysAndValues | Tensor, Tensor | None]
ExtendCache = Callable[[Tensor, Tensor], KeysAndValues]

# Folding does the arithmetic of projecting when an image has as many queries as a head has features. Its
# narrow products are slower, so it is used up to this share of that.
FOLDING_SHARE = 0.375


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
        keys, values = self.self["key"](source), self.self["value"](source)
        return grid.spread(keys, self.heads), grid.spread(values, self.heads)

    def forward(
        self,
        tokens: Tensor,
        grid: Grid,
        seen: KeysAndValues | Tensor,
        mask: Tensor | None = None,
        causal: bool = False,
    ) -> Tensor:
        queries = grid.spread(self.self["query"](tokens), self.heads)
        dropout = self.dropout if self.training else 0.0
        if not isinstance(seen, Tensor):
            mixed = attend(queries, *seen, mask, dropout, causal)
        elif not dropout and self._can_fold and queries.shape[2] <= FOLDING_SHARE * queries.shape[3]:
            mixed = self._folded(queries, seen)
        else:
            mixed = attend(queries, *self.keys_and_values(seen.flatten(0, 1), Grid(len(seen))), None, dropout)
        return self.output(grid.pack(mixed), tokens)

    @property
    def _can_fold(self) -> bool:
        """Only a call of the module applies an adapter, or gathers a weight under ZeRO-3."""
        layers = self.self["key"], self.self["value"]
        return all(type(layer) is Linear and not hasattr(layer.weight, "ds_id") for layer in layers)

    def _folded(self, queries: Tensor, source: Tensor) -> Tensor:
        """Attention with no keys or values: their weights act on the queries and on the mixed source."""
        key, value = self.get_submodule("self.key"), self.get_submodule("self.value")
        to_keys, to_values, offsets, key_bias = (
            cast(Tensor, weight).unflatten(0, (self.heads, -1))
            for weight in (key.weight, value.weight, value.bias, key.bias)
        )
        probes = torch.einsum("ghqd,hdw->ghqw", queries * queries.shape[-1] ** -0.5, to_keys)
        mixed = (probes.flatten(1, 2) @ source.mT).softmax(-1) @ source
        values = torch.einsum("ghqw,hdw->ghqd", mixed.view_as(probes), to_values)
        # The keys' bias cancels in the softmax. It stays in the graph, since DDP waits for its gradient.
        return values + (offsets + 0 * key_bias)[:, None].to(values.dtype)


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
        text = self.attention.keys_and_values(tokens, routing.keys_by_text)
        if cache is not None:
            text = cache(*text)
        if routing.queries is not None:
            tokens = tokens.index_select(0, routing.queries)
        tokens = self.attention(tokens, routing.queries_by_text, text, routing.mask, routing.causal)
        if image is not None:
            tokens = self.crossattention(tokens, routing.queries_by_image, *image)
        return self.output(self.intermediate(tokens), tokens)
