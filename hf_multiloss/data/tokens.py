"""Texts to token ids."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

TEXT_START, QUESTION_START, ANSWER_START = "[CLS]", "[ENC]", "[DEC]"


def tokenize(processor: Any, texts: Sequence[str]) -> list[list[int]]:
    """`[CLS] text [SEP]` for each text. A "[SEP]" typed in a text stays text."""
    tokenizer = processor.tokenizer
    rows = tokenizer(list(texts), split_special_tokens=True, verbose=False)["input_ids"]
    if tokenizer.cls_token == QUESTION_START:  # a VQA processor's, for stock code; ITC still needs [CLS]
        start = tokenizer.convert_tokens_to_ids(TEXT_START)
        return [[start, *row[1:]] for row in rows]
    return rows


def pad(rows: Sequence[Sequence[int]], value: int = 0, device: Any = None) -> tuple[Tensor, Tensor]:
    """(texts, longest) ids, padded on the right, and a mask that is true at the real ones."""
    padded = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=-1).to(device)
    return padded.where(padded >= 0, value), padded >= 0
