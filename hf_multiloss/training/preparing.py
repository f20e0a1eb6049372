"""Bringing the model, the collator and the arguments into agreement before `Trainer` sees them."""

from collections.abc import Mapping
from typing import Any

from peft import LoraConfig
from transformers import set_seed

from hf_multiloss.data.collator import ImageTextCollator
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.sampling import Records
from hf_multiloss.evaluation.caption_scores import METRICS
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.models.lora import add_adapter
from hf_multiloss.objective.loss import Loss
from hf_multiloss.training import sharding
from hf_multiloss.training.arguments import LEARNING_RATE, MultiLossArguments
from hf_multiloss.training.batches import check_records, count_records, training_sampler
from hf_multiloss.training.captions import fit_generation, longest_caption
from hf_multiloss.training.hardware import use_cpu_threads
from hf_multiloss.training.memory import fit_to_memory
from hf_multiloss.training.presets import choose_losses
from hf_multiloss.training.schedule import check_metric, plan_checkpoints

FEWEST_IMAGES_FOR_CIDER = 10  # it weighs words by their rarity in the set, and is always 0 for one image


def check_arguments(model: Any, args: Any, processor: Any, options: Mapping[str, Any]) -> None:
    if hasattr(model, "peft_config"):
        raise InputError(
            "The model already has an adapter. Pass a plain model, and the config as peft_config."
        )
    if not isinstance(model, MultiLossBlip):
        raise InputError("The model must come from MultiLossBlip.from_pretrained(name).")
    if not isinstance(args, MultiLossArguments):
        raise InputError("args must be MultiLossArguments, which takes every TrainingArguments option.")
    if processor is None:
        raise InputError("Pass processing_class=AutoProcessor.from_pretrained(name).")
    for name in ("compute_loss_func", "preprocess_logits_for_metrics"):
        if options.get(name) is not None:
            raise InputError(f"{name} would never be called. Subclass Loss, or use compute_metrics.")


def prepare_model(
    model: MultiLossBlip,
    args: MultiLossArguments,
    losses: str | Mapping[str, Loss] | None,
    peft_config: LoraConfig | None,
) -> Any:
    """Changes the model in place, and gives what to train: the model, or a `PeftModel` around it."""
    if args.device.type == "cpu":
        use_cpu_threads(args.cpu_threads)
    set_seed(args.seed)  # before heads and adapters are made
    model.float()  # AdamW on half-precision weights gives NaN; autocast does the rest
    model.set_losses(choose_losses(model.losses.active or "caption" if losses is None else losses, args))
    if args.freeze_vision:
        model.vision_model.requires_grad_(False)
    if peft_config is None and args.use_peft:
        peft_config = _lora_config(args)
    trained = model
    if peft_config is not None:
        if args.learning_rate == LEARNING_RATE:  # or it was set after the arguments were made
            args.choose_learning_rates(with_lora=True)
        trained = add_adapter(model, peft_config, args.freeze_vision)
    return trained.to(args.device)


def check_optimizer(model: Any, optimizer: Any) -> None:
    if optimizer is not None:
        held = {weight for group in optimizer.param_groups for weight in group["params"]}
        if lacking := [
            name for name, one in model.named_parameters() if one.requires_grad and one not in held
        ]:
            raise InputError(
                f"The optimizer lacks {len(lacking)} weights that should train, such as {lacking[0]}. Pass "
                "optimizer_cls_and_kwargs instead, or call model.set_losses(...) before making the optimizer."
            )


def prepare_collator(model: MultiLossBlip, args: MultiLossArguments, processor: Any, given: Any) -> Any:
    if given is not None:
        for name in ("prompt", "max_texts_per_image"):
            if getattr(args, name) not in (None, getattr(given, name, None)):
                raise InputError(f"{name} has no effect beside your own data_collator. Give it to that.")
    prompt = model.config.multiloss["prompt"] if args.prompt is None else args.prompt
    collator = given or ImageTextCollator(processor, prompt, args.augment, args.max_texts_per_image)
    model.config.multiloss["prompt"] = getattr(collator, "prompt", prompt)
    return collator


def plan_run(
    model: MultiLossBlip,
    args: MultiLossArguments,
    processor: Any,
    collator: Any,
    records: Records | None,
    evaluation: Any,
    has_own_metrics: bool,
) -> None:
    """Settles the arguments that depend on the data and the device."""
    longest = 0
    if records is not None:
        steps_per_epoch = len(training_sampler(records, args).rounds_per_step())
        sets: dict[str, Records] = {} if evaluation is None else {"": evaluation}
        if isinstance(evaluation, dict):
            sets = {f"{name}_": one for name, one in evaluation.items()}
        for one in (records, *sets.values()):
            check_records(one)
        metrics = [
            prefix + name
            for prefix, one in sets.items()
            for name in _metrics(model, args, count_records(one, "evaluation"))
        ]
        plan_checkpoints(args, steps_per_epoch, metrics[0] if metrics else None)
        if metrics and not has_own_metrics:
            check_metric(args, metrics)
        longest = longest_caption(model, processor, records)
        if note := fit_to_memory(model, records, collator, args):
            args.say(note)
    fit_generation(model, processor, args, longest)
    if args.ddp_find_unused_parameters is None:
        args.ddp_find_unused_parameters = True  # a checkpoint may hold parts that no loss uses
    if args.ddp_broadcast_buffers is None and list(model.buffers()):
        args.ddp_broadcast_buffers = False  # it would overwrite a loss's state with that of process 0
    if args.deepspeed_plugin:
        sharding.complete_config(args)


def _metrics(model: MultiLossBlip, args: MultiLossArguments, images: int) -> list[str]:
    """What an evaluation gives. The first one chooses the best model."""
    losses = model.losses.active
    writes = model.text_decoder is not None and not args.prediction_loss_only
    captioning = [name for name, loss in losses.items() if "text_decoder" in loss.parts]
    best = "loss"
    if captioning:
        best = "cider" if writes and images >= FEWEST_IMAGES_FOR_CIDER else f"loss_{captioning[0]}"
    return list(
        dict.fromkeys([best, "loss", *(f"loss_{name}" for name in losses), *(METRICS if writes else ())])
    )


def _lora_config(args: MultiLossArguments) -> LoraConfig:
    given = args.lora_target_modules or []
    targets = (given if isinstance(given, str) else " ".join(given)).replace(",", " ").split()
    return LoraConfig(
        r=args.lora_r,
        lora_alpha=args.lora_alpha,
        lora_dropout=args.lora_dropout,
        target_modules="all-linear" if targets == ["all-linear"] else targets or None,
    )
