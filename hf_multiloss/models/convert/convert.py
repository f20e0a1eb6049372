"""Turns a checkpoint of the BLIP authors' code into one of ours."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor
from transformers import BertTokenizer, BlipImageProcessorPil, BlipProcessor
from transformers.initialization import no_init_weights

from hf_multiloss.common.errors import InputError, counted, listing
from hf_multiloss.common.folders import is_in_use
from hf_multiloss.common.staging import staged
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.models.config import CAPTION_PROMPT
from hf_multiloss.models.convert.config import (
    OUR_TEMPERATURE,
    THEIR_TEMPERATURE,
    VOCABULARY_HEAD,
    config_of,
    kind_of,
)
from hf_multiloss.models.convert.pth import ADVICE, authors_name, drop_disposable, read_file
from hf_multiloss.models.pretrained import opening
from hf_multiloss.models.vocabulary import fit_first_token

TOKENIZER = "google-bert/bert-base-uncased"


def convert(
    file: Path,
    folder: Path,
    tokenizer: str = TOKENIZER,
    prompt: str | None = None,
    vision_heads: int | None = None,
    text_heads: int | None = None,
) -> list[str]:
    """Writes the model and its processor to a new or empty folder, and gives lines that say what was done."""
    if is_in_use(folder):
        raise InputError(f'"{folder}" is already in use. Give a new or empty folder.')
    weights, settings = read_file(file)
    dropped, kind = drop_disposable(weights), kind_of(weights)
    with opening("tokenizer", tokenizer, "Give a folder with the vocabulary of BERT in --tokenizer."):
        words = BertTokenizer.from_pretrained(tokenizer, model_input_names=["input_ids", "attention_mask"])
    try:
        with no_init_weights():
            model = MultiLossBlip(config_of(weights, kind, words, vision_heads, text_heads))
        _fill(model, weights)
    except InputError as error:
        raise InputError(f'Cannot convert "{file}". {error}') from error
    if prompt is None:
        prompt = str(settings.get("prompt", CAPTION_PROMPT)) if kind == "captioning" else ""
    elif not model.task.captions:
        raise InputError(f'--prompt is for captions, but "{file}" is a {kind} checkpoint.')
    model.contents.prompt = prompt.strip()
    _save(folder, model, _processor(model, words))
    return [f'Converted a {kind} checkpoint to "{folder}".', *_summary(model, dropped)]


def _fill(model: MultiLossBlip, weights: Mapping[str, Tensor]) -> None:
    places = model.state_dict()
    ours = {authors_name(name): name for name in places}
    if ours.pop(f"losses.{OUR_TEMPERATURE}", None):
        ours[THEIR_TEMPERATURE] = f"losses.{OUR_TEMPERATURE}"
    faults = [f"{name} has no place in BLIP" for name in weights if name not in ours]
    for name, place in ours.items():
        if name not in weights:
            faults.append(f"{name} is missing")
        elif (shape := weights[name].shape) != places[place].shape:
            faults.append(f"{name} has shape {list(shape)}, not {list(places[place].shape)}")
    if faults:
        raise InputError(f"It has {counted(len(faults), 'problem')}:\n{listing(faults)}\n{ADVICE}")
    values = dict(weights)
    if THEIR_TEMPERATURE in values:
        if not 0 < (temperature := float(values[THEIR_TEMPERATURE])) < math.inf:
            raise InputError(f"Its temperature, {THEIR_TEMPERATURE}, is {temperature}: the run had diverged.")
        values[THEIR_TEMPERATURE] = values[THEIR_TEMPERATURE].float().log()
    if model.text_decoder is not None:  # one bias under two names, of which their code reads this one
        values[f"{VOCABULARY_HEAD}bias"] = values[f"{VOCABULARY_HEAD}decoder.bias"]
    model.load_state_dict({place: values[name] for name, place in ours.items()})


def _processor(model: MultiLossBlip, tokenizer: Any) -> Any:
    side = model.config.vision_config.image_size
    fit_first_token(tokenizer, model.config.text_config, asks_questions=model.task.answers)
    return BlipProcessor(BlipImageProcessorPil(size={"height": side, "width": side}), tokenizer)


def _save(folder: Path, model: MultiLossBlip, processor: Any) -> None:
    # A new folder appears whole. An existing one may be a mount point or the current one, so it is filled.
    home, inner = (folder, "") if folder.exists() else (folder.parent, folder.name)
    try:
        with staged(home, f".converting-{os.getpid()}") as stage:
            model.save_pretrained(stage / inner)
            processor.save_pretrained(stage / inner)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f'Cannot write to "{folder}" ({error}). Make room, or give another folder.'
        ) from error


def _summary(model: MultiLossBlip, dropped: list[str]) -> list[str]:
    contents = model.contents
    lines = [
        f"It opens as {model.task.stock_class}, for images of {model.config.vision_config.image_size} pixels."
    ]
    if model.itm_head is not None:
        temperature = model.losses.state_dict()[OUR_TEMPERATURE].exp()
        lines.append(f"Kept the ITC and ITM heads, and the temperature of {temperature:.4g}.")
    if model.task.captions and model.text_encoder is not None:
        shared = "all but self-attention" if contents.shared_text else "nothing, since the file's differ"
        lines.append(f"The text encoder and decoder share {shared}.")
    if contents.prompt:
        lines.append(f'Captions follow the prompt "{contents.prompt}".')
    if dropped:
        lines.append(f"Dropped: {', '.join(dropped)}.")
    return lines
