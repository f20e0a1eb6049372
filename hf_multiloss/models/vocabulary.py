"""Fitting a WordPiece tokenizer, and the embeddings that go with it, to a run."""

import unicodedata
from collections.abc import Collection, Iterable
from typing import Any

import torch
from tokenizers.models import WordPiece
from tokenizers.processors import BertProcessing
from torch import nn

from hf_multiloss.common.chunks import batches_of
from hf_multiloss.common.errors import InputError
from hf_multiloss.data.batches.ids import ANSWER_START, QUESTION_START, TEXT_START
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.models.layers.text import VocabularyHead

# Above an English set's odd "café", and far below any language that is written with accents or vowel signs.
SHARE_OF_TEXTS_WITH_MARKS = 0.05
WORDS_AT_ONCE = 10_000
COSINE_OF_UNTRAINED_ROWS = 0.8  # with the mean row


def fit_first_token(tokenizer: Any, text_config: Any, asks_questions: bool) -> None:
    """Makes a VQA model's tokenizer start texts with `[ENC]`, as the authors do, and any other's `[CLS]`.

    The stock classes use the first token as it comes, so this is what gives them our answers.
    """
    if asks_questions == (tokenizer.cls_token == QUESTION_START):
        return
    _reserve_markers(tokenizer, text_config)
    tokenizer.cls_token = QUESTION_START if asks_questions else TEXT_START
    tokenizer.backend_tokenizer.post_processor = BertProcessing(
        (tokenizer.sep_token, tokenizer.sep_token_id), (tokenizer.cls_token, tokenizer.cls_token_id)
    )


def can_be_extended(tokenizer: Any) -> bool:
    return isinstance(getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None), WordPiece)


def extend_vocabulary(model: Any, tokenizer: Any, texts: Collection[str], seed: int) -> list[str]:
    """Adds the characters that the texts' unknown words need to both, and gives the new tokens.

    They join the WordPiece vocabulary itself: an "added token" would cut the word around it in two.
    """
    if not can_be_extended(tokenizer):
        return []
    backend = tokenizer.backend_tokenizer
    most_with_marks = SHARE_OF_TEXTS_WITH_MARKS * len(texts)
    if _strips_marks(backend.normalizer) and sum(map(_has_marks, texts)) > most_with_marks:
        backend.normalizer.strip_accents = tokenizer.strip_accents = False
        tokenizer.init_kwargs["strip_accents"] = False
    words = _words_of(backend, texts)
    if not (new := _missing_tokens(backend.model, words)):
        return []
    if isinstance(model, MultiLossBlip):
        _reserve_markers(tokenizer, model.config.text_config)
    rows = model.get_input_embeddings().num_embeddings
    known = {index: token for token, index in tokenizer.get_vocab().items()}
    if max(known) >= rows:
        raise InputError(f"The tokenizer has {max(known) + 1} ids, but the model only {rows}. Use its own.")
    tokens = [*(known.get(index, f"[spare{index}]") for index in range(rows)), *new]
    backend.model = WordPiece(
        {token: index for index, token in enumerate(tokens)},
        unk_token=backend.model.unk_token,
        continuing_subword_prefix=backend.model.continuing_subword_prefix,
    )
    used = {token.id for word in words for token in backend.model.tokenize(word) if not token.value.isascii()}
    _add_rows(model, len(new), sorted(row for row in used if row < rows), seed)
    return new


def vocabulary_parameters(model: Any) -> list[nn.Parameter]:
    """Those with a row for each token."""
    return list(
        dict.fromkeys(weight for layer in _layers(model) for weight in layer.parameters(recurse=False))
    )


def _reserve_markers(tokenizer: Any, text_config: Any) -> None:
    """BLIP's embedding has rows for `[DEC]` and `[ENC]`, which its tokenizer would give to new tokens."""
    markers = [ANSWER_START, QUESTION_START]
    tokenizer.add_special_tokens({"extra_special_tokens": [TEXT_START, *markers]}, False)
    expected = [text_config.bos_token_id, text_config.bos_token_id + 1]
    if (found := tokenizer.convert_tokens_to_ids(markers)) != expected:
        raise InputError(
            f"The model has {' and '.join(markers)} at the ids {expected}, but the tokenizer would give them "
            f"{found}. Use the checkpoint's own processor, and add those two before any other token."
        )


def _strips_marks(normalizer: Any) -> bool:
    return hasattr(normalizer, "strip_accents") and normalizer.normalize_str("é") != "é"


def _has_marks(text: str) -> bool:
    """Or anything else that the same step takes apart, such as Korean syllables."""
    if text.isascii():
        return False
    apart = unicodedata.normalize("NFD", text)
    return len(apart) > len(text) or any(unicodedata.category(one) == "Mn" for one in apart)


def _words_of(backend: Any, texts: Iterable[str]) -> set[str]:
    words: set[str] = set()
    for chunks in batches_of({chunk for text in texts for chunk in text.split()}, WORDS_AT_ONCE):
        plain = backend.normalizer.normalize_str(" ".join(chunks))
        words |= {word for word, _ in backend.pre_tokenizer.pre_tokenize_str(plain)}
    return words


def _missing_tokens(model: WordPiece, words: set[str]) -> list[str]:
    needed = {
        (model.continuing_subword_prefix if place else "") + character
        for word in words
        if model.tokenize(word)[0].value == model.unk_token
        for place, character in enumerate(word)
    }
    return sorted(token for token in needed if model.token_to_id(token) is None)


def _layers(model: Any) -> list[Any]:
    inputs = [module for name, module in model.named_modules() if name.endswith(".word_embeddings")]
    outputs = [module.decoder for module in model.modules() if isinstance(module, VocabularyHead)]
    return [model.get_input_embeddings(), *inputs, *outputs]


@torch.no_grad()
def _add_rows(model: Any, count: int, foreign: list[int], seed: int) -> None:
    """In place, which keeps the sharing. New rows are random, as long as the old ones, and around zero.

    The mean row would be a poor centre: training pushes every token that never occurs towards it. For the
    same reason the `foreign` tokens that lie there are drawn anew. Most of BLIP's Chinese ones do.
    """
    generator = torch.Generator().manual_seed(seed)
    for weight in vocabulary_parameters(model):
        if weight.ndim == 1:
            weight.data = torch.cat([weight, weight.mean().expand(count)])
            continue
        nearness = torch.cosine_similarity(weight[foreign], weight.mean(0, keepdim=True)).tolist()
        untrained = [
            row for row, one in zip(foreign, nearness, strict=True) if one > COSINE_OF_UNTRAINED_ROWS
        ]
        noise = torch.randn(count + len(untrained), weight.shape[1], generator=generator).to(weight)
        drawn = noise * weight.square().mean().sqrt()
        weight.data = torch.cat([weight, drawn[:count]])
        weight[untrained] = drawn[count:]
    for layer in _layers(model):
        setattr(
            layer, "num_embeddings" if isinstance(layer, nn.Embedding) else "out_features", len(layer.weight)
        )
    model.config.text_config.vocab_size += count
    model.new_tokens += count
