"""Embeddings and match scores. Evaluation and prediction both come here, so they give the same numbers."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.batches.ids import pad, tokenize
from hf_multiloss.data.lengths import length_fault
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.models.layers.text import EncodedImages

TEXTS_AT_ONCE = 128


def texts_to_ids(model: MultiLossModel, processor: Any, texts: Sequence[str]) -> list[list[int]]:
    """Refuses a text that the model cannot take whole."""
    for text in texts:
        if not isinstance(text, str):
            raise InputError(f"{text!r:.60} is not a text.")
    rows = tokenize(processor.tokenizer, texts) if len(texts) else []
    for text, row in zip(texts, rows, strict=True):
        if fault := length_fault(len(row), model.max_text_tokens, text):
            raise InputError(f"Too long: {fault}")
    return rows


def in_chunks(
    texts: Sequence[list[int]], image_of_text: Tensor, size: int = TEXTS_AT_ONCE
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Ids, mask and image rows."""
    for start in range(0, len(texts), size):
        ids, mask = pad(texts[start : start + size])
        yield ids, mask, image_of_text[start : start + size]


@torch.no_grad()
def embed_images(model: MultiLossModel, images: EncodedImages) -> Tensor:
    """(images, dim), of unit length, in fp32 on the CPU."""
    return F.normalize(model.project_images(images).float(), dim=-1).cpu()


@torch.no_grad()
def embed_texts(model: MultiLossModel, texts: Sequence[list[int]]) -> Tensor:
    """(texts, dim), of unit length, in fp32 on the CPU."""
    chunks = in_chunks(texts, torch.zeros(len(texts)))
    projected = [model.project_texts(ids, mask).float().cpu() for ids, mask, _ in chunks]
    return F.normalize(torch.cat(projected), dim=-1)


@torch.no_grad()
def match_log_odds(model: Any, images: EncodedImages, texts: Sequence[list[int]], rows: Tensor) -> Tensor:
    """(texts,) ITM's log-odds that text i matches image `rows[i]`, in fp32 on the CPU."""
    logits = torch.cat([model.match_logits(images, *chunk).float() for chunk in in_chunks(texts, rows)])
    return (logits[:, 1] - logits[:, 0]).cpu()
