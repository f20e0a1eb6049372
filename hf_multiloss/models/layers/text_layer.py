"""One BERT layer with cross-attention, on packed tokens, under the stock weight names."""

from collections.abc import Callable

from torch import Tensor, nn
from transformers import BlipTextConfig
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_multiloss.models.layers.attention import attend
from hf_multiloss.models.layers.linear import Linear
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
        keys, values = self.self["key"](source), self.self["value"](source)
        return grid.spread(keys, self.heads), grid.spread(values, self.heads)

    def forward(
        self,
        tokens: Tensor,
        grid: Grid,
        seen: KeysAndValues,
        mask: Tensor | None = None,
        causal: bool = False,
    ) -> Tensor:
        queries = grid.spread(self.self["query"](tokens), self.heads)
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
        text = self.attention.keys_and_values(tokens, routing.keys_by_text)
        if cache is not None:
            text = cache(*text)
        if routing.queries is not None:
            tokens = tokens.index_select(0, routing.queries)
        tokens = self.attention(tokens, routing.queries_by_text, text, routing.mask, routing.causal)
        if image is not None:
            tokens = self.crossattention(tokens, routing.queries_by_image, *image)
        return self.output(self.intermediate(tokens), tokens)
