"""Flags that would do nothing here, or harm. They are refused, not ignored."""

from dataclasses import MISSING, fields
from typing import Any

from hf_multiloss.common.errors import InputError
from hf_multiloss.tasks import TASKS, Task

_EVALUATION = "evaluation keeps only predictions and sums, so it has no logits to gather"
_ORDER = "the seed alone decides the order of the records"
_SHARDING = "use DeepSpeed ZeRO to shard the model"
REASONS = {
    "auto_find_batch_size": "micro-batches are already fitted to the memory, without changing the step",
    "average_tokens_across_devices": "every mean is over the whole step",
    "batch_eval_metrics": _EVALUATION,
    "bf16_full_eval": "evaluation has the precision of training",
    "dataloader_in_order": _ORDER,
    "ddp_static_graph": "the graph changes with the negatives that are drawn",
    "do_train": "a recipe always trains; to score a model only, use the trainer's `evaluate`",
    "enable_jit_checkpoint": "SIGTERM always saves a checkpoint",
    "eval_accumulation_steps": _EVALUATION,
    "fp16_full_eval": "evaluation has the precision of training",
    "fsdp": _SHARDING,
    "include_for_metrics": _EVALUATION,
    "label_names": "the targets come from the records",
    "neftune_noise_alpha": "the text towers have no padded embeddings to add it to",
    "parallelism_config": _SHARDING,
    "remove_unused_columns": "the collator reads whole records",
    "train_sampling_strategy": _ORDER,
    "use_liger_kernel": "Liger has no kernels for BLIP",
}


def refuse_unsupported(args: Any) -> None:
    defaults = {field.name: None if field.default is MISSING else field.default for field in fields(args)}
    for name, reason in REASONS.items():
        value = getattr(args, name)
        if value != defaults[name] and (value or defaults[name]):
            raise InputError(f"--{name} does not apply here: {reason}. Leave it out.")
    if not args.use_peft:
        for name in (name for name in defaults if name.startswith("lora_")):
            if getattr(args, name) != defaults[name]:
                raise InputError(f"--{name} has no effect without --use_peft.")


def refuse_flags_of_other_tasks(task: Task, args: Any) -> None:
    for flag in dict.fromkeys(flag for other in TASKS.values() for flag in other.flags):
        if flag not in task.flags and getattr(args, flag) not in (getattr(type(args), flag), ""):
            owners = " and ".join(other.name for other in TASKS.values() if flag in other.flags)
            raise InputError(f"--{flag} has no effect on {task}, only on {owners}. Leave it out.")
