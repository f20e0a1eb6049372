"""Choosing the task, and fitting the model, its processor and the collator to it and to the data."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

from peft import LoraConfig
from transformers import set_seed

from hf_multiloss.common.errors import InputError, counted
from hf_multiloss.data.batches.collator import ImageTextCollator
from hf_multiloss.data.records import Records, kind_of, without_images
from hf_multiloss.inference.captions import search_settings
from hf_multiloss.inference.spelling import learn_spelling
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.models.dual_encoder import DualEncoder
from hf_multiloss.models.lora import add_adapter
from hf_multiloss.models.text_limits import limits_of
from hf_multiloss.models.vocabulary import (
    can_be_extended,
    extend_vocabulary,
    fit_first_token,
    fit_special_tokens,
)
from hf_multiloss.objective.loss import Loss
from hf_multiloss.tasks import CAPTION, RETRIEVAL, SEARCH_FLAGS, VQA, Task, task_called
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.arguments.weight_syntax import check_scheduled
from hf_multiloss.training.plan.losses import choose_losses
from hf_multiloss.training.plan.records import RunData, find_classes


def choose_task(
    given: str | None, model: MultiLossModel, losses: str | Mapping[str, Loss] | None, sets: Sequence[Records]
) -> Task:
    """The one given, else the preset's, else the one that the records, the losses or the model suggest."""
    name = given or (losses if isinstance(losses, str) else None)
    named = task_called(name) if name else None
    if model.task.stock_class is None:
        return model.task
    if named:
        return named if named.stock_class else RETRIEVAL
    first = next(without_images(sets[0])) if sets else None
    first = first if isinstance(first, Mapping) else None  # the check will name it
    if first and kind_of(first) == "questions":
        return VQA
    if model.task.answers and (first is None or first.get("questions")):
        return VQA
    if chosen := losses or model.losses.active:
        parts = [getattr(loss, "parts", ()) for loss in dict(chosen).values()]  # type: ignore[arg-type]
        return CAPTION if any("text_decoder" in needed for needed in parts) else RETRIEVAL
    return CAPTION if model.task.writes else RETRIEVAL


def make_collator(
    model: MultiLossModel, processor: Any, task: Task, args: MultiLossArguments, given: Any
) -> Any:
    """It settles the prompt, which is saved with the model."""
    if given is not None:
        for name in ("prompt", "max_texts_per_image"):
            if getattr(args, name) not in (None, getattr(given, name, None)):
                raise InputError(f"{name} has no effect beside your own data_collator. Give it to that.")
    if task.stock_class:
        fit_special_tokens(cast(MultiLossBlip, model), processor.tokenizer, args.seed)
        fit_first_token(processor.tokenizer, model.config.text_config, task.answers)
    saved = "" if task.answers else model.contents.prompt
    prompt = saved if args.prompt is None else args.prompt
    collator = given or ImageTextCollator(
        processor, prompt, args.augment, args.max_texts_per_image, task.texts
    )
    model.contents.prompt = getattr(collator, "prompt", prompt)
    return collator


def attach_losses(
    model: MultiLossModel,
    task: Task,
    args: MultiLossArguments,
    losses: str | Task | Mapping[str, Loss],
    data: RunData,
) -> None:
    """Gives the model its losses, and the parts that they need."""
    set_seed(args.seed)  # before losses, heads and adapters are made
    chosen, weights = choose_losses(losses, args)
    used = [one for name, one in chosen.items() if isinstance(one, Loss) and weights.get(name, one.weight)]
    if data.records is not None and any("classifier" in loss.parts for loss in used):
        model.set_classes(find_classes(data.sets, model.classes))
    model.float()  # AdamW on half-precision weights gives NaN; autocast does the rest
    model.set_losses(chosen, task, data.records or (), weights)
    check_scheduled(args.weight_points, model.losses.active)


def fit_to_texts(model: Any, processor: Any, args: MultiLossArguments, data: RunData) -> None:
    """The vocabulary, and the search's settings, which are saved with the model."""
    tokenizer = processor.tokenizer
    # A frozen tower could not learn new tokens.
    if data.records is not None and args.extend_vocabulary and not args.freeze_text:
        accents = getattr(tokenizer, "strip_accents", None)
        if new := extend_vocabulary(
            model, tokenizer, {*data.surveys[0].texts, model.contents.prompt}, args.seed
        ):
            args.say(f"The training texts need {len(new):,} new tokens, such as {' '.join(new[-5:])}.")
            if args.use_peft:
                args.say("So the word embeddings train in full. --extend_vocabulary False avoids both.")
        if new or accents != getattr(tokenizer, "strip_accents", None):  # one [UNK] may now be many tokens
            data.check(model.task.texts, limits_of(model, processor))
    if data.records is not None and "text_decoder" in model.losses.parts:
        learns = can_be_extended(tokenizer) and not model.task.answers
        model.contents.spelling = (learn_spelling(tokenizer, data.surveys[0].texts) if learns else {}) or None
    if model.task.writes or "text_decoder" in model.losses.parts:
        settings = partial(search_settings, model, limits_of(model, processor).prompt_tokens)
        given = {name: getattr(args, name) for name in SEARCH_FLAGS}
        longest = max((length for one in data.surveys for length in one.target_lengths), default=0)
        if args.max_new_tokens is None:
            given["max_new_tokens"] = max(longest, settings()["max_new_tokens"])
        elif cut := sum(one.longer_than(args.max_new_tokens) for one in data.surveys):
            args.warn(
                f"--max_new_tokens {args.max_new_tokens} is too few for {counted(cut, 'text')} of the "
                f"data, so what the model writes is cut, and scores lower. Leave it out, or give {longest}."
            )
        model.generation_config.update(**settings(**given))


def choose_what_trains(
    model: MultiLossModel, args: MultiLossArguments, peft_config: LoraConfig | None
) -> Any:
    """Gives the model on its device, or a `PeftModel` around it."""
    frozen = ["vision_model"] * args.freeze_vision + ["text_encoder", "text_decoder"] * args.freeze_text
    for part in frozen:
        if (tower := getattr(model, part, None)) is not None:
            tower.requires_grad_(False)
    if not any(weight.requires_grad for weight in set(model.parameters()) - model.idle_parameters()):
        raise InputError("Every weight that the losses reach is frozen, so nothing would train.")
    if isinstance(model, DualEncoder) and not args.freeze_batch_norm:
        model.freeze_batch_norm = False
    if peft_config is None and args.use_peft:
        peft_config = _lora_config(args)
    trained = model if peft_config is None else add_adapter(model, peft_config, frozen)
    return trained.to(args.device)


def _lora_config(args: MultiLossArguments) -> LoraConfig:
    given = args.lora_target_modules or []
    targets = (given if isinstance(given, str) else " ".join(given)).replace(",", " ").split()
    return LoraConfig(
        r=args.lora_r,
        lora_alpha=args.lora_alpha,
        lora_dropout=args.lora_dropout,
        target_modules="all-linear" if targets == ["all-linear"] else targets or None,
    )
