"""BLIP's text encoder and decoder, under the stock weight names."""

import copy
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor, nn
from transformers import BlipTextConfig, Cache
from transformers.activations import ACT2FN

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.precision import computing_type
from hf_multiloss.common.transfers import on_host, rows_of, upload
from hf_multiloss.data.lengths import length_fault
from hf_multiloss.models.layers.attention import for_many_looks
from hf_multiloss.models.layers.linear import Linear
from hf_multiloss.models.layers.packing import Grid, Prefixes, Routing, filled_up
from hf_multiloss.models.layers.text_layer import Attention, KeysAndValues, Seen, TextLayer


class EncodedImages:
    """Patch features, and their cross-attention keys and values once these have been asked for."""

    def __init__(self, states: Tensor) -> None:
        self.states = states  # (images, 1 + patches, width)
        self._projected: dict[Attention, KeysAndValues] = {}

    def seen_by(self, tower: "TextTower") -> list[Seen]:
        """One entry per layer. Towers that share their cross-attention share the entries."""
        attentions = [layer.crossattention for layer in tower.layers]
        if missing := [attention for attention in attentions if attention not in self._projected]:
            source = self.states.to(computing_type(self.states))  # or each projection would keep a copy
            for attention in missing:
                keys, values = attention.keys_and_values(source.flatten(0, 1), Grid(len(source)))
                self._projected[attention] = for_many_looks(keys), for_many_looks(values)
        return [(self._projected[attention], None) for attention in attentions]


class TextEmbeddings(nn.Module):
    def __init__(self, config: BlipTextConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, input_ids: Tensor, mask: Tensor | None = None, start: int = 0) -> Tensor:
        """(texts, length) ids to packed tokens."""
        end = start + input_ids.shape[1]
        if fault := length_fault(end, self.position_embeddings.num_embeddings):
            raise InputError(f"Too long: {fault}")
        positions = torch.arange(start, end, device=input_ids.device).expand_as(input_ids)
        both = torch.stack([input_ids, positions])
        ids, positions = upload(
            both.flatten(1) if mask is None else both[:, mask], self.LayerNorm.weight.device
        )
        return self.dropout(self.LayerNorm(self.word_embeddings(ids) + self.position_embeddings(positions)))


class TextTower(nn.Module):
    """Called, it is the encoder. The decoder runs the same layers causally."""

    pads_to_buckets = False  # in training

    def __init__(self, config: BlipTextConfig) -> None:
        super().__init__()
        self.embeddings = TextEmbeddings(config)
        layers = nn.ModuleList(TextLayer(config) for _ in range(config.num_hidden_layers))
        self.encoder = nn.ModuleDict({"layer": layers})

    @property
    def layers(self) -> list[TextLayer]:
        return list(self.encoder["layer"].children())  # type: ignore[arg-type]

    def sibling(self) -> "TextTower":
        """A tower that shares all of this one but self-attention, which starts as a copy.

        BLIP's pre-training relates its encoder and decoder so.
        """
        shared: list[nn.Module] = [self.embeddings]
        shared += [part for layer in self.layers for part in layer.children() if part is not layer.attention]
        return copy.deepcopy(self, memo={id(module): module for module in shared})

    def forward(
        self,
        input_ids: Tensor,
        mask: Tensor,
        images: Sequence[Seen] | None = None,
        image_of_text: Tensor | None = None,
        all_tokens: bool = False,
    ) -> Tensor:
        """(texts, width): the last state of each text's first token. Or those of all tokens, packed."""
        count = _count(images) if images else 0
        mask, image_of_text = on_host(mask), None if image_of_text is None else on_host(image_of_text)
        tokens, routing = self.embeddings(on_host(input_ids), mask), Routing.of(mask, image_of_text, count)
        layers = list(zip_longest(self.layers, images or ()))
        if all_tokens:
            return self.run(layers, tokens, routing)
        tokens = self.run(layers[:-1], tokens, routing)
        return self.run(layers[-1:], tokens, routing.first_tokens_only(mask, image_of_text, count))

    def run(
        self, layers: Iterable[tuple[TextLayer, Seen | None]], tokens: Tensor, routing: Routing
    ) -> Tensor:
        """Each layer with what it looks at. `routing` is on the host."""
        count = len(tokens if routing.queries is None else routing.queries)
        if pads := self.pads_to_buckets and self.training:
            tokens, routing = filled_up(tokens), routing.in_buckets()
        routing = routing.beside(tokens)
        for layer, image in layers:
            tokens = layer(tokens, routing, image)
        return tokens[:count] if pads else tokens


class VocabularyHead(nn.Module):
    def __init__(self, config: BlipTextConfig) -> None:
        super().__init__()
        self.transform = nn.Sequential()
        self.transform.add_module("dense", Linear(config.hidden_size, config.hidden_size))
        self.transform.add_module("activation", ACT2FN[config.hidden_act])
        self.transform.add_module("LayerNorm", nn.LayerNorm(config.hidden_size, config.layer_norm_eps))
        self.decoder = Linear(config.hidden_size, config.vocab_size)
        self.bias = self.decoder.bias  # the name under which stock checkpoints hold it

    def forward(self, tokens: Tensor) -> Tensor:
        return self.decoder(self.transform(tokens))


class TextDecoder(nn.Module):
    """What it looks at is called images here. For VQA, each is a question that has looked at its image."""

    def __init__(self, tower: TextTower, head: VocabularyHead, tie_head: bool) -> None:
        super().__init__()
        self.bert = tower
        self.cls = nn.ModuleDict({"predictions": head})
        if tie_head:
            head.decoder.weight = tower.embeddings.word_embeddings.weight

    def look_at_texts(self, tokens: Tensor, mask: Tensor) -> list[Seen]:
        """From the encoder's packed states of right-padded texts."""
        texts = Routing.of(on_host(mask), None, 0).beside(tokens)
        attentions = (layer.crossattention for layer in self.bert.layers)
        return [(one.keys_and_values(tokens, texts.keys_by_text), texts.mask) for one in attentions]

    def forward(
        self,
        input_ids: Tensor,
        mask: Tensor,
        images: Sequence[Seen],
        image_of_text: Tensor,
        skip: int = 0,
    ) -> Tensor:
        """(tokens, vocabulary): logits after each real token, but the first `skip` of every text."""
        input_ids, mask, image_of_text = map(on_host, (input_ids, mask, image_of_text))
        prefixes = Prefixes.of(input_ids, mask, image_of_text, _count(images))
        tokens = self.bert.embeddings(prefixes.input_ids, prefixes.mask)
        tokens = self.bert.run(zip(self.bert.layers, images, strict=True), tokens, prefixes.routing)
        needed, copies = prefixes.token_of_cell[:, skip:][mask[:, skip:]].unique(return_inverse=True)
        return rows_of(self.cls["predictions"](rows_of(tokens, needed)), copies)

    def next_logits(self, input_ids: Tensor, images: Sequence[Seen], cache: Cache | None) -> Tensor:
        """(texts, vocabulary) after the last token. The texts of one image, its beams, are adjacent."""
        texts, length = input_ids.shape
        past = 0 if cache is None else cache.get_seq_length()
        visible = torch.ones(length, past + length, dtype=torch.bool, device=input_ids.device).tril(past)
        routing = Routing(Grid(texts), Grid(texts), Grid(_count(images)), visible if length > 1 else None)
        tokens = self.bert.embeddings(input_ids, start=past)
        for index, (layer, image) in enumerate(zip(self.bert.layers, images, strict=True)):
            extend = None if cache is None else partial(cache.update, layer_idx=index)
            tokens = layer(tokens, routing, image, extend)
        return self.cls["predictions"](tokens[length - 1 :: length])


def _count(images: Sequence[Seen]) -> int:
    (keys, _), _ = images[0]
    return len(keys)
