"""Captions for one batch, and the search settings and scores that answers share with them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.batches.ids import tokenize
from hf_multiloss.inference.spelling import decode
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.tasks import CAPTION, SEARCH_FLAGS

BEAMS = 3  # for a checkpoint that was saved without settings of its own
# Label smoothing spreads a tenth of the probability over all words, and a nucleus alone would reach those.
SAMPLING: dict[str, Any] = {"do_sample": True, "num_beams": 1, "top_p": 0.9, "top_k": 50}
WITH_SCORES: dict[str, Any] = {"return_dict_in_generate": True, "output_scores": True}


class Prediction(NamedTuple):
    """A caption, an answer or a class."""

    text: str
    score: float


def search_settings(model: MultiLossBlip, prompt_tokens: int = 0, **given: Any) -> dict[str, Any]:
    """Options for `generate`: those given, else the model's, else ours. `None` counts as not given."""
    ours = {"num_beams": BEAMS, "max_new_tokens": model.task.max_new_tokens or CAPTION.max_new_tokens}
    saved = {name: getattr(model.generation_config, name) for name in ours}
    settings: dict[str, Any] = {}
    for source in (ours, saved, given):
        settings |= {name: value for name, value in source.items() if value is not None}
    for name in SEARCH_FLAGS:
        if not 0 < settings.get(name, 1) < math.inf:
            raise InputError(f"{name} is {settings[name]}. Give a positive number.")
    room = model.max_text_tokens - prompt_tokens - 1
    if room < 1:
        raise InputError(f"The prompt has {prompt_tokens} tokens, which leaves no room for a caption.")
    if settings.get("num_return_sequences", 1) != 1:
        raise InputError("There is one text for each input. For several, call `sample_captions`.")
    if "max_length" in settings:
        raise InputError("Give max_new_tokens in place of max_length, which would count the prompt too.")
    # Stock checkpoints set max_length, which would draw a warning at every batch.
    return settings | {"max_new_tokens": min(settings["max_new_tokens"], room), "max_length": None}


def write_captions(
    model: MultiLossBlip, processor: Any, image_states: Tensor, prompt: str | None = None, **options: Any
) -> list[Prediction]:
    """Captions without their prompt, which by default is the one that the model was trained with.

    The score is the geometric mean of the tokens' probabilities, after any repetition penalty.
    """
    [prompt_ids] = tokenize(processor.tokenizer, [model.contents.prompt if prompt is None else prompt])
    settings = search_settings(model, len(prompt_ids) - 2, **options) | WITH_SCORES
    output = model.generate(image_states=image_states, input_ids=torch.tensor([prompt_ids]), **settings)
    texts, log_probabilities, lengths = read_output(model, processor, output, len(prompt_ids) - 1)
    return list(map(Prediction, texts, (log_probabilities / lengths).exp().tolist()))


def read_output(
    model: MultiLossBlip, processor: Any, output: Any, start: int
) -> tuple[list[str], Tensor, Tensor]:
    """Each text from token `start` on, with its log-probability and its number of tokens."""
    written, beams = output.sequences[:, start:], getattr(output, "beam_indices", None)
    rows = torch.arange(len(written), device=written.device)
    chosen = []
    for position, tokens in enumerate(written.T):
        scores = output.scores[position]  # beam search has already taken the log-softmax
        chosen.append(
            scores.log_softmax(-1)[rows, tokens] if beams is None else scores[beams[:, position], tokens]
        )
    ends = written == model.config.text_config.sep_token_id
    real = ends.cumsum(1) - ends.long() == 0
    texts = decode(processor.tokenizer, written, model.contents.spelling)
    return texts, torch.stack(chosen, 1).where(real, 0).sum(1), real.sum(1)
