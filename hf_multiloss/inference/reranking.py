"""The ways to reorder a search's best hits, each by a look at the image and the text together."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hf_multiloss.data.batches.ids import tokenize
from hf_multiloss.inference.embeddings import in_chunks, match_log_odds
from hf_multiloss.inference.revisits import PairWork
from hf_multiloss.models.layers.text import EncodedImages

ITM, LIKELIHOOD, NO_RERANKER = "itm", "likelihood", "none"

TEXTS_AT_ONCE = 32  # each has a row of logits over the vocabulary for each of its tokens


def rerankers(model: Any, processor: Any) -> dict[str, PairWork]:
    """Those that the model has the parts for. Each gives a logarithm, which is higher for a better fit."""
    found: dict[str, PairWork] = {}
    if model.is_trained("itm_head"):
        found[ITM] = partial(match_log_odds, model)
    if model.is_trained("text_decoder") and not model.task.answers:
        [prompt] = tokenize(processor.tokenizer, [model.contents.prompt])
        found[LIKELIHOOD] = partial(log_likelihoods, model, prompt[1:-1])
    return found


def chosen_reranker(model: Any) -> str:
    """The one that validation favoured. A model that was never tried has BLIP's."""
    return model.contents.reranker or ITM


def reranking_score(evidence: Tensor, similarities: Tensor) -> Tensor:
    """BLIP's rule. ITM's log-odds stand for its match logit, whose offset no training ever sets."""
    return evidence + similarities


@torch.no_grad()
def log_likelihoods(
    model: Any, prompt: list[int], images: EncodedImages, texts: Sequence[list[int]], rows: Tensor
) -> Tensor:
    """(texts,) the log-probability that the decoder writes text i for image `rows[i]`, on the CPU."""
    seen, prompt_ids = images.seen_by(model.text_decoder.bert), rows.new_tensor(prompt)
    # A text that fits the encoder may be too long behind the prompt.
    fitting = [text[: model.max_text_tokens - len(prompt)] for text in texts]
    chunks = in_chunks(fitting, rows, TEXTS_AT_ONCE)
    return torch.cat([model.log_likelihoods(seen, *chunk, prompt_ids) for chunk in chunks])
