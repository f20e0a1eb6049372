"""Fitting the model's generation settings to the run, so that they are saved with it."""

from typing import Any

from hf_multiloss.data.collator import captions_of, tokenize
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.sampling import Records, without_images
from hf_multiloss.inference.captioning import search_settings
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.training.arguments import MultiLossArguments


def longest_caption(model: MultiLossBlip, processor: Any, records: Records) -> int:
    """In tokens, with its `[SEP]`. One that the model cannot take is an error now, not in mid-run."""
    captions = list({caption for record in without_images(records) for caption in captions_of(record)})
    length, caption = max(zip(map(len, tokenize(processor, captions)), captions, strict=True))
    limit = model.config.text_config.max_position_embeddings - _prompt_tokens(model, processor)
    if length > limit:
        raise InputError(
            f'The caption "{caption[:60]}..." has {length} tokens, but this model takes at most {limit} '
            "after the prompt. Shorten it."
        )
    return length - 1


def fit_generation(model: MultiLossBlip, processor: Any, args: MultiLossArguments, longest: int) -> None:
    prompt_tokens = _prompt_tokens(model, processor)
    covering = max(longest, search_settings(model, prompt_tokens)["max_new_tokens"])
    settings = search_settings(
        model,
        prompt_tokens,
        num_beams=args.num_beams,
        max_new_tokens=covering if args.max_new_tokens is None else args.max_new_tokens,
        repetition_penalty=args.repetition_penalty,
    )
    model.generation_config.update(**settings)


def _prompt_tokens(model: MultiLossBlip, processor: Any) -> int:
    return len(tokenize(processor, [model.config.multiloss["prompt"]])[0]) - 2
