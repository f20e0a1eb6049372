"""Fitting a WordPiece tokenizer, and the embeddings that go with it, to a run."""

import unicodedata
from collections.abc import Collection, Iterable
from typing import Any

from tokenizers.models import WordPiece
from tokenizers.processors import BertProcessing

from hf_multiloss.common.chunks import batches_of
from hf_multiloss.common.errors import InputError
from hf_multiloss.data.batches.ids import ANSWER_START, QUESTION_START, TEXT_START, with_long_words_cut
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.models.layers.text import TextEmbeddings
from hf_multiloss.models.token_rows import add_rows, move_markers

# Above an English set's odd "café", and far below any language that is written with accents or vowel signs.
SHARE_OF_TEXTS_WITH_MARKS = 0.05
WORDS_AT_ONCE = 10_000


def fit_special_tokens(model: MultiLossBlip, tokenizer: Any, seed: int) -> None:
    """Tells BLIP the tokenizer's ids for the end and for padding, and keeps its markers clear of any word."""
    text, ends = model.config.text_config, tokenizer("")["input_ids"]
    if len(ends) != 2:
        raise InputError(
            "BLIP needs a tokenizer that puts a token before and after each text, as BERT's does."
        )
    if len(tokenizer) > text.vocab_size:
        raise InputError(
            f"The tokenizer has {len(tokenizer):,} tokens, but the model only {text.vocab_size:,}. Use its "
            "own, or call model.resize_token_embeddings(len(tokenizer))."
        )
    if ends[1] != text.sep_token_id:
        text.sep_token_id = text.eos_token_id = model.generation_config.eos_token_id = ends[1]
    if tokenizer.pad_token_id not in (None, text.pad_token_id):
        text.pad_token_id = model.generation_config.pad_token_id = tokenizer.pad_token_id
        for module in model.modules():
            if isinstance(module, TextEmbeddings):
                module.word_embeddings.padding_idx = tokenizer.pad_token_id
    is_taken = text.bos_token_id < len(tokenizer) and text.bos_token_id != ends[0]
    first = tokenizer.get_vocab().get(ANSWER_START, len(tokenizer) if is_taken else text.bos_token_id)
    if first != text.bos_token_id:
        add_rows(model, max(0, first + 2 - text.vocab_size), [], seed)
        move_markers(model, first)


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
    add_rows(model, len(new), sorted(row for row in used if row < rows), seed)
    return new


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
    return any(
        len(unicodedata.normalize("NFD", one)) > 1 or unicodedata.category(one) == "Mn" for one in set(text)
    )


def _words_of(backend: Any, texts: Iterable[str]) -> set[str]:
    words: set[str] = set()
    for chunks in batches_of(
        {chunk for text in texts for chunk in with_long_words_cut(text).split()}, WORDS_AT_ONCE
    ):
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
