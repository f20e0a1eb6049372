"""Checking a run's records before it starts, and fitting the vocabulary and the search to their texts."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import Subset

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.batches.ids import tokenize
from hf_multiloss.data.records import Record, Records, captions_of, questions_of, without_images
from hf_multiloss.inference.captions import search_settings
from hf_multiloss.inference.embeddings import texts_to_ids
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.models.vocabulary import extend_vocabulary
from hf_multiloss.training.arguments.arguments import MultiLossArguments


class Texts(NamedTuple):
    targets: set[str]  # captions or answers
    questions: set[str]  # each with its best answer


def read_texts(records: Iterable[Record], task: str, check_files: bool = True) -> Texts:
    """Finds now what would stop the run later, without decoding any image."""
    texts = Texts(set(), set())
    for index, record in enumerate(records):
        if task == "vqa":
            for question in questions_of(record):
                texts.questions.add(question.with_best_answer)
                texts.targets.update(question.answers)
        else:
            texts.targets.update(captions_of(record))
        path = record.get("image")
        if check_files and isinstance(path, str | os.PathLike) and not Path(path).is_file():
            raise InputError(f'Record {index}: there is no image file "{path}".')
    return texts


def longest_target(model: MultiLossModel, processor: Any, texts: Texts) -> int:
    """In tokens, with its `[SEP]`. A text that the model cannot take is an error."""
    texts_to_ids(model, processor, sorted(texts.questions))
    targets = texts_to_ids(model, processor, sorted(texts.targets), _prompt_tokens(model, processor))
    return max(map(len, targets)) - 1


def without_bad_records(model: MultiLossModel, processor: Any, task: str, records: Records) -> Records:
    """The records themselves if all are good."""

    def are_good(some: Iterable[Record]) -> bool:
        try:
            longest_target(model, processor, read_texts(some, task))
        except InputError:
            return False
        return True

    if are_good(without_images(records)):
        return records
    good = [index for index, record in enumerate(without_images(records)) if are_good([record])]
    return Subset(records, good) if good else records  # type: ignore[arg-type]  # with none, the cause is shown


def fit_vocabulary(model: MultiLossModel, processor: Any, args: MultiLossArguments, texts: Texts) -> None:
    if args.extend_vocabulary and not args.freeze_text:  # a frozen tower could not learn new tokens
        needed = {*texts.targets, *texts.questions, model.config.multiloss["prompt"]}
        if new := extend_vocabulary(model, processor.tokenizer, needed, args.seed):
            args.say(f"The training texts need {len(new):,} new tokens, such as {' '.join(new[-5:])}.")
            if args.use_peft:
                args.say("So the word embeddings train in full. --extend_vocabulary False avoids both.")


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
