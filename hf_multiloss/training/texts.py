"""Checking a run's records before it starts, and fitting the generation settings to their texts."""

import os
from pathlib import Path
from typing import Any

from hf_multiloss.data.errors import InputError
from hf_multiloss.data.records import captions_of, questions_of
from hf_multiloss.data.sampling import Records, without_images
from hf_multiloss.data.tokens import tokenize
from hf_multiloss.inference.generation import search_settings
from hf_multiloss.inference.scoring import texts_to_ids
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.training.arguments import MultiLossArguments


def check_records(model: MultiLossModel, processor: Any, records: Records) -> int:
    """Finds now what would stop the run later, without decoding any image.

    Gives the tokens of the longest caption or answer, with its `[SEP]`.
    """
    targets: set[str] = set()
    questions: set[str] = set()
    for index, record in enumerate(without_images(records)):
        if model.task == "vqa":
            for question in questions_of(record):
                questions.add(question.with_best_answer)
                targets.update(question.answers)
        else:
            targets.update(captions_of(record))
        if isinstance(path := record.get("image"), str | os.PathLike) and not Path(path).is_file():
            raise InputError(f'Record {index}: there is no image file "{path}".')
    texts_to_ids(model, processor, list(questions))
    return max(map(len, texts_to_ids(model, processor, list(targets), _prompt_tokens(model, processor)))) - 1


def fit_generation(model: Any, processor: Any, args: MultiLossArguments, longest: int) -> None:
    """The settings are saved with the model."""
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


def _prompt_tokens(model: MultiLossModel, processor: Any) -> int:
    prompt = model.config.multiloss["prompt"]
    return len(tokenize(processor, [prompt])[0]) - 2 if prompt else 0
