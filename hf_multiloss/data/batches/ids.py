"""Texts as token ids, and labels as integers."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_multiloss.common.chunks import batches_of
from hf_multiloss.common.keys import stable_key
from hf_multiloss.data.records import Record, label_of

NO_LABEL = -1

TEXT_START, QUESTION_START, ANSWER_START = "[CLS]", "[ENC]", "[DEC]"

CUT, CUT_LENGTH = "\N{PARAGRAPH SEPARATOR}", 80  # a space to the tokenizer, and in no caption
_LONG_WORD = re.compile(r"(?<!\S)\S{101,}")
_WITHOUT_SPACES = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")  # Thai, Lao, Burmese and Khmer


def with_long_words_cut(text: str) -> str:
    """WordPiece makes `[UNK]` of a word over 100 characters, and a Thai sentence is one word."""

    def cut(word: re.Match[str]) -> str:
        pieces = map("".join, batches_of(word[0], CUT_LENGTH))
        return CUT.join(pieces) if _WITHOUT_SPACES.search(word[0]) else word[0]

    return text if text.isascii() else _LONG_WORD.sub(cut, text)


def tokenize(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """`[CLS] text [SEP]` for each text. A "[SEP]" typed in a text stays text."""
    rows = tokenizer(list(map(with_long_words_cut, texts)), split_special_tokens=True, verbose=False)[
        "input_ids"
    ]
    if tokenizer.cls_token == QUESTION_START:  # a VQA processor's, for stock code; ITC still needs [CLS]
        start = tokenizer.convert_tokens_to_ids(TEXT_START)
        return [[start, *row[1:]] for row in rows]
    return rows


def pad(rows: Sequence[Sequence[int]], value: int = 0) -> tuple[Tensor, Tensor]:
    """(texts, longest) ids, padded on the right, and a mask that is true at the real ones."""
    padded = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1)
    return padded.where(padded >= 0, value), padded >= 0


def text_key(token_ids: Sequence[int]) -> int:
    return stable_key(*token_ids)


def label_key(record: Record) -> int:
    label = label_of(record)
    return NO_LABEL if label is None else label if isinstance(label, int) else stable_key(label)


def class_numbers(label_keys: Tensor, classes: Sequence[str]) -> Tensor:
    """Each label's place among `classes`, or -1, on the host."""
    places = _places_of(tuple(classes))
    numbers = [key if key < len(classes) else places.get(key, NO_LABEL) for key in label_keys.tolist()]
    return torch.tensor(numbers)


@lru_cache(maxsize=4)
def _places_of(classes: tuple[str, ...]) -> dict[int, int]:
    return {stable_key(name): place for place, name in enumerate(classes)}
