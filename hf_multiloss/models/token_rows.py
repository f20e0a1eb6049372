"""The weights that have a row for each token. They change in place, which keeps their sharing."""

from typing import Any

import torch
from torch import nn

from hf_multiloss.models.layers.text import VocabularyHead
from hf_multiloss.objective.autograd import reshape_in_place

COSINE_OF_UNTRAINED_ROWS = 0.8  # with the mean row


def vocabulary_parameters(model: Any) -> list[nn.Parameter]:
    """Those with a row for each token."""
    return list(
        dict.fromkeys(weight for layer in _layers(model) for weight in layer.parameters(recurse=False))
    )


def _layers(model: Any) -> list[Any]:
    inputs = [module for name, module in model.named_modules() if name.endswith(".word_embeddings")]
    outputs = [module.decoder for module in model.modules() if isinstance(module, VocabularyHead)]
    return [model.get_input_embeddings(), *inputs, *outputs]


@torch.no_grad()
def add_rows(model: Any, count: int, foreign: list[int], seed: int) -> None:
    """New rows are random, as long as the old ones, and around zero.

    The mean row would be a poor centre: training pushes every token that never occurs towards it. For the
    same reason the `foreign` tokens that lie there are drawn anew. Most of BLIP's Chinese ones do.
    """
    generator = torch.Generator().manual_seed(seed)
    for weight in vocabulary_parameters(model):
        if weight.ndim == 1:
            reshape_in_place(weight, torch.cat([weight, weight.mean().expand(count)]))
            continue
        nearness = torch.cosine_similarity(weight[foreign], weight.mean(0, keepdim=True)).tolist()
        untrained = [
            row for row, one in zip(foreign, nearness, strict=True) if one > COSINE_OF_UNTRAINED_ROWS
        ]
        noise = torch.randn(count + len(untrained), weight.shape[1], generator=generator).to(weight)
        drawn = noise * weight.square().mean().sqrt()
        reshape_in_place(weight, torch.cat([weight, drawn[:count]]))
        weight[untrained] = drawn[count:]
    _note_size(model)
    model.new_tokens += count


def resize_vocabulary(model: Any, tokens: int, multiple: int | None) -> None:
    """Makes room for a tokenizer of that length. BLIP's has no `[DEC]` and `[ENC]`, so their rows move on."""
    rows, seed = model.get_input_embeddings().num_embeddings, int(torch.randint(2**62, ()))
    has_markers_last = model.task.stock_class and model.config.text_config.bos_token_id + 2 == rows
    needed = tokens + 2 if has_markers_last else max(rows, tokens)
    needed += -needed % (multiple or 1)
    add_rows(model, max(0, needed - rows), [], seed)
    if has_markers_last:
        move_markers(model, tokens)
    for weight in vocabulary_parameters(model):
        reshape_in_place(weight, weight.data[:needed].clone())
    _note_size(model)


@torch.no_grad()
def move_markers(model: Any, first: int) -> None:
    """Gives `[DEC]` and `[ENC]` the ids from `first` on. The tokens that take their place start anew."""
    text = model.config.text_config
    order = list(range(model.get_input_embeddings().num_embeddings))
    old, new = [text.bos_token_id, text.bos_token_id + 1], [first, first + 1]
    freed, displaced = (
        [one for one in these if one not in those] for these, those in ((old, new), (new, old))
    )
    for place, row in zip(new + freed, old + displaced, strict=True):
        order[place] = row
    for weight in vocabulary_parameters(model):
        reshape_in_place(weight, weight[order])
    text.bos_token_id = model.generation_config.bos_token_id = first


def _note_size(model: Any) -> None:
    for layer in _layers(model):
        setattr(
            layer, "num_embeddings" if isinstance(layer, nn.Embedding) else "out_features", len(layer.weight)
        )
    model.config.text_config.vocab_size = model.get_input_embeddings().num_embeddings
