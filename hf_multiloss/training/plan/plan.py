"""Bringing the model, the collator and the arguments into agreement before `Trainer` sees them."""

from collections.abc import Mapping
from typing import Any

from peft import LoraConfig
from transformers import set_seed

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.batches.collator import ImageTextCollator
from hf_multiloss.data.records import TextKind, without_images
from hf_multiloss.evaluation.evaluators.base import Evaluator
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.models.dual_encoder import DualEncoder
from hf_multiloss.models.lora import add_adapter
from hf_multiloss.models.vocabulary import fit_first_token
from hf_multiloss.objective.loss import Loss
from hf_multiloss.training.arguments.arguments import MultiLossArguments
from hf_multiloss.training.arguments.weight_syntax import check_scheduled
from hf_multiloss.training.hardware import zero
from hf_multiloss.training.hardware.device import use_cpu_threads
from hf_multiloss.training.plan.cadence import check_metric, plan_checkpoints
from hf_multiloss.training.plan.classes import find_classes
from hf_multiloss.training.plan.losses import choose_losses
from hf_multiloss.training.plan.memory import fit_to_memory
from hf_multiloss.training.plan.model import fit_generation, fit_vocabulary, longest_target, read_texts
from hf_multiloss.training.plan.records import RunData
from hf_multiloss.training.plan.task import WRITING, choose_task, refuse_flags_of_other_tasks
from hf_multiloss.training.step.bad_records import CarefulCollator
from hf_multiloss.training.step.loader import training_sampler
from hf_multiloss.training.validation.evaluation_pass import evaluator_for


def check_arguments(model: Any, args: Any, processor: Any, options: Mapping[str, Any]) -> None:
    if hasattr(model, "peft_config"):
        raise InputError(
            "The model already has an adapter. Pass a plain model, and the config as peft_config."
        )
    if not isinstance(model, MultiLossModel):
        raise InputError("The model must come from MultiLossBlip.from_pretrained(name), or be a DualEncoder.")
    if not isinstance(args, MultiLossArguments):
        raise InputError("args must be MultiLossArguments, which takes every TrainingArguments option.")
    if processor is None:
        raise InputError("Pass processing_class=AutoProcessor.from_pretrained(name).")
    for name in ("compute_loss_func", "preprocess_logits_for_metrics"):
        if options.get(name) is not None:
            raise InputError(f"{name} would never be called. Subclass Loss, or use compute_metrics.")


def attach_losses(
    model: MultiLossModel,
    processor: Any,
    args: MultiLossArguments,
    losses: str | Mapping[str, Loss] | None,
    task: str | None,
    data: RunData,
) -> None:
    """Settles the task, and gives the model its losses and the parts that they need."""
    task = choose_task(task, model, losses, data.sets[0] if data.sets else None)
    refuse_flags_of_other_tasks(task, args)
    if args.skip_bad_records:
        data.skip_bad_records(model, processor, task, args)
    chosen = choose_losses(model.losses.active or task if losses is None else losses, args)
    used = [loss for loss in chosen.values() if isinstance(loss, Loss) and loss.weight > 0]
    if data.records is not None and any("classifier" in loss.parts for loss in used):
        model.set_classes(find_classes(data.sets, model.classes))
    if args.device.type == "cpu":
        use_cpu_threads(args.cpu_threads)
    set_seed(args.seed)  # before heads and adapters are made
    model.float()  # AdamW on half-precision weights gives NaN; autocast does the rest
    model.set_losses(chosen, task, data.records or ())
    check_scheduled(args.weight_points, model.losses.active)


def choose_what_trains(
    model: MultiLossModel, args: MultiLossArguments, peft_config: LoraConfig | None
) -> Any:
    """Changes the model in place, and gives what to train: the model, or a `PeftModel` around it."""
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
    trained = model
    if (args.learning_rate, args.vision_learning_rate) == args.chosen_rates:  # or they were set since
        args.choose_learning_rates(peft_config is not None, model.task)
    if peft_config is not None:
        trained = add_adapter(model, peft_config, frozen)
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


def prepare_collator(model: MultiLossModel, args: MultiLossArguments, processor: Any, given: Any) -> Any:
    if given is not None:
        for name in ("prompt", "max_texts_per_image"):
            if getattr(args, name) not in (None, getattr(given, name, None)):
                raise InputError(f"{name} has no effect beside your own data_collator. Give it to that.")
    asks = model.task == "vqa"
    if not isinstance(model, DualEncoder):
        fit_first_token(processor.tokenizer, model.config.text_config, asks)
    saved = "" if asks else model.config.multiloss["prompt"]
    prompt = saved if args.prompt is None else args.prompt
    collator = given or ImageTextCollator(
        processor, prompt, args.augment, args.max_texts_per_image, _text_kind(model)
    )
    model.config.multiloss["prompt"] = getattr(collator, "prompt", prompt)
    return collator


def fit_to_texts(model: MultiLossModel, processor: Any, args: MultiLossArguments, data: RunData) -> None:
    longest = 0
    if data.records is not None:
        texts = [read_texts(without_images(one), model.task) for one in data.sets]
        fit_vocabulary(model, processor, args, texts[0])
        if args.skip_bad_records and model.new_tokens:  # a word that was one [UNK] is now many tokens
            data.skip_bad_records(model, processor, model.task, args)
            texts = [read_texts(without_images(one), model.task) for one in data.sets]
        longest, *_ = (longest_target(model, processor, one) for one in texts)
    if model.task in WRITING:
        fit_generation(model, processor, args, longest)


def plan_run(
    model: MultiLossModel,
    args: MultiLossArguments,
    processor: Any,
    collator: Any,
    data: RunData,
    has_own_metrics: bool,
) -> None:
    """Settles the arguments that depend on the data and the device."""
    if (records := data.records) is not None:
        # A stream has no epochs for evaluations to wait for.
        steps_per_epoch = len(training_sampler(records, args).rounds_per_step()) if data.stream is None else 1
        metrics = [
            f"{set_name}_{name}" if set_name else name
            for set_name, one in data.evaluation.items()
            for name in _metrics(evaluator_for(model, processor, one, args), args)
        ]
        plan_checkpoints(args, steps_per_epoch, metrics[0] if metrics else None)
        if metrics and not has_own_metrics:
            check_metric(args, metrics)
        if note := fit_to_memory(
            model,
            records,
            _text_kind(model),
            CarefulCollator.of(collator, model, records, keeps_places=True),
            args,
        ):
            args.say(note)
    if args.ddp_find_unused_parameters is None:
        args.ddp_find_unused_parameters = True  # a checkpoint may hold parts that no loss uses
    if args.ddp_broadcast_buffers is None and list(model.buffers()):
        args.ddp_broadcast_buffers = False  # it would overwrite a loss's state with that of process 0
    if args.deepspeed_plugin:
        zero.complete_config(args)


def _text_kind(model: MultiLossModel) -> TextKind:
    return "questions" if model.task == "vqa" else "captions"


def _metrics(evaluator: Evaluator, args: MultiLossArguments) -> list[str]:
    """What an evaluation gives. The first one chooses the best model."""
    names = ["loss", *(f"loss_{name}" for name in evaluator.model.losses.active)]
    names += [] if args.prediction_loss_only else evaluator.metric_names()
    best = evaluator.best_metric()
    return sorted(names, key=lambda name: name != best)


def _lora_config(args: MultiLossArguments) -> LoraConfig:
    given = args.lora_target_modules or []
    targets = (given if isinstance(given, str) else " ".join(given)).replace(",", " ").split()
    return LoraConfig(
        r=args.lora_r,
        lora_alpha=args.lora_alpha,
        lora_dropout=args.lora_dropout,
        target_modules="all-linear" if targets == ["all-linear"] else targets or None,
    )
