"""Captions for one batch. Evaluation and prediction both come here, so they give the same text."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_multiloss.data.collator import tokenize
from hf_multiloss.data.errors import InputError
from hf_multiloss.inference.decoding import decode
from hf_multiloss.models.blip import MultiLossBlip

# For a checkpoint that was saved without settings of its own.
DEFAULT_SETTINGS = {"num_beams": 3, "max_new_tokens": 40}


class Caption(NamedTuple):
    text: str
    score: float  # the geometric mean of its tokens' probabilities, after any repetition penalty


def search_settings(model: MultiLossBlip, prompt_tokens: int, **given: Any) -> dict[str, Any]:
    """Options for `generate`: those given, else the model's, else ours. `None` counts as not given."""
    saved = {name: getattr(model.generation_config, name) for name in DEFAULT_SETTINGS}
    settings: dict[str, Any] = {}
    for source in (DEFAULT_SETTINGS, saved, given):
        settings |= {name: value for name, value in source.items() if value is not None}
    for name in ("num_beams", "max_new_tokens", "repetition_penalty"):
        if not 0 < settings.get(name, 1) < math.inf:
            raise InputError(f"{name} is {settings[name]}. Give a positive number.")
    room = model.config.text_config.max_position_embeddings - prompt_tokens - 1
    if room < 1:
        raise InputError(f"The prompt has {prompt_tokens} tokens, which leaves no room for a caption.")
    if "max_length" in settings:
        raise InputError("Give max_new_tokens in place of max_length, which would count the prompt too.")
    # Stock checkpoints set max_length, which would draw a warning at every batch.
    return settings | {"max_new_tokens": min(settings["max_new_tokens"], room), "max_length": None}


def write_captions(
    model: MultiLossBlip, processor: Any, image_states: Tensor, prompt: str | None = None, **options: Any
) -> list[Caption]:
    """Captions without their prompt, which by default is the one that the model was trained with."""
    [prompt_ids] = tokenize(processor, [model.config.multiloss["prompt"] if prompt is None else prompt])
    settings = search_settings(model, len(prompt_ids) - 2, **options)
    output = model.generate(
        image_states=image_states,
        input_ids=torch.tensor([prompt_ids]),
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )
    written = output.sequences[:, len(prompt_ids) - 1 :]
    scores = _mean_log_probabilities(output, written, model.config.text_config.sep_token_id).exp()
    return list(map(Caption, decode(processor.tokenizer, written), scores.tolist()))


def _mean_log_probabilities(output: Any, written: Tensor, end: int) -> Tensor:
    beams = getattr(output, "beam_indices", None)
    rows = torch.arange(len(written), device=written.device)
    chosen = []
    for position, tokens in enumerate(written.T):
        scores = output.scores[position]  # beam search has already taken the log-softmax
        chosen.append(
            scores.log_softmax(-1)[rows, tokens] if beams is None else scores[beams[:, position], tokens]
        )
    ends = written == end
    real = ends.cumsum(1) - ends.long() == 0
    return torch.stack(chosen, 1).where(real, 0).sum(1) / real.sum(1)
