"""From what the trainer is given to a model that is ready to train, and its plan."""

from collections.abc import Mapping
from typing import Any

from peft import LoraConfig

from hf_multiloss.common.errors import InputError
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.models.text_limits import limits_of
from hf_multiloss.objective.loss import Loss
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.arguments.unsupported import refuse_flags_of_other_tasks
from hf_multiloss.training.hardware.device import compile_layers
from hf_multiloss.training.hardware.model_handle import ModelHandle
from hf_multiloss.training.plan.losses import compared_texts
from hf_multiloss.training.plan.model import (
    attach_losses,
    choose_task,
    choose_what_trains,
    fit_to_texts,
    make_collator,
)
from hf_multiloss.training.plan.optimizer import check_optimizer
from hf_multiloss.training.plan.plan import RunPlan
from hf_multiloss.training.plan.records import RunData


def check_arguments(args: Any, processor: Any, options: Mapping[str, Any]) -> None:
    if not isinstance(args, MultiLossArguments):
        raise InputError("args must be MultiLossArguments, which takes every TrainingArguments option.")
    if processor is None:
        raise InputError("Pass processing_class=AutoProcessor.from_pretrained(name).")
    for name in ("compute_loss_func", "preprocess_logits_for_metrics"):
        if options.get(name) is not None:
            raise InputError(f"{name} would never be called. Subclass Loss, or use compute_metrics.")


def prepare_run(
    processor: Any,
    data: RunData,
    own_collator: Any,
    task_name: str | None,
    peft_config: LoraConfig | None,
    options: Mapping[str, Any],
    model: Any,
    losses: str | Mapping[str, Loss] | None,
    args: MultiLossArguments,
) -> tuple[ModelHandle, Any, RunPlan]:
    """Gives the model, the collator and the plan. `options` are the trainer's other arguments."""
    if hasattr(model, "peft_config"):
        raise InputError(
            "The model already has an adapter. Pass a plain model, and the config as peft_config."
        )
    if not isinstance(model, MultiLossModel):
        raise InputError("The model must come from MultiLossBlip.from_pretrained(name), or be a DualEncoder.")
    task = choose_task(task_name, model, losses, data.sets)
    refuse_flags_of_other_tasks(task, args)
    collator = make_collator(model, processor, task, args, own_collator)
    data.check(task.texts, limits_of(model, processor))
    losses = (model.losses.active or None) if losses is None else losses
    attach_losses(model, task, args, task if losses is None else losses, data)
    fit_to_texts(model, processor, args, data)
    handle = ModelHandle(model, choose_what_trains(model, args, peft_config), args)
    check_optimizer(handle.trained, options.get("optimizers", [None])[0])
    plan = RunPlan.of(handle, processor, collator, data, args, options, compared_texts(losses, args))
    if args.torch_compile:
        compile_layers(model, backend=args.torch_compile_backend or "inductor", mode=args.torch_compile_mode)
    return handle, collator, plan
