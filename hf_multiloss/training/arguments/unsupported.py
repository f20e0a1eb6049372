"""Flags that would do nothing here, or harm. They are refused, not ignored."""

from dataclasses import MISSING, fields
from typing import Any

from accelerate.utils import parse_flag_from_env

from hf_multiloss.common.errors import InputError
from hf_multiloss.tasks import TASKS, Task

_EVALUATION = "evaluation keeps only predictions and sums, so it has no logits to gather"
_ORDER = "the seed alone decides the order of the records"
_SHARDING = "use DeepSpeed ZeRO to shard the model"
_LIGER = "Liger has no kernels for BLIP"
LAUNCHER_MODES = {"FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM", "PARALLELISM_CONFIG": "a parallelism config"}
REASONS = {
    "auto_find_batch_size": "micro-batches are already fitted to the memory, without changing the step",
    "average_tokens_across_devices": "every mean is over the whole step",
    "batch_eval_metrics": _EVALUATION,
    "bf16_full_eval": "evaluation has the precision of training",
    "dataloader_in_order": _ORDER,
    "debug": "its hooks cannot read our layers' masks; a loss that is not finite is named anyway",
    "ddp_static_graph": "the graph changes with the negatives that are drawn",
    "do_train": "a recipe always trains; to score a model only, use the trainer's `evaluate`",
    "enable_jit_checkpoint": "SIGTERM always saves a checkpoint",
    "eval_accumulation_steps": _EVALUATION,
    "eval_do_concat_batches": _EVALUATION,
    "fp16_full_eval": "evaluation has the precision of training",
    "fsdp": _SHARDING,
    "fsdp_config": _SHARDING,
    "include_for_metrics": _EVALUATION,
    "include_num_input_tokens_seen": "it would count pixels as tokens",
    "label_names": "the targets come from the records",
    "length_column_name": _ORDER,
    "liger_kernel_config": _LIGER,
    "neftune_noise_alpha": "the text towers have no padded embeddings to add it to",
    "optim_target_modules": "its optimizers make their own groups, which would lose the heads' rate",
    "parallelism_config": _SHARDING,
    "remove_unused_columns": "the collator reads whole records",
    "train_sampling_strategy": _ORDER,
    "use_cache": "training keeps no cache, and writing texts always does",
    "use_liger_kernel": _LIGER,
}


def refuse_unsupported(args: Any) -> None:
    defaults = {field.name: None if field.default is MISSING else field.default for field in fields(args)}
    for name, reason in REASONS.items():
        value = getattr(args, name)
        if value != defaults[name] and any(one and one != "no" for one in (value, defaults[name])):
            raise InputError(f"--{name} does not apply here: {reason}. Leave it out.")
    for variable, mode in LAUNCHER_MODES.items():
        if parse_flag_from_env(f"ACCELERATE_USE_{variable}"):
            raise InputError(f"The launcher's config asks for {mode}, which does not work here: {_SHARDING}.")
    if not args.use_peft:
        for name in (name for name in defaults if name.startswith("lora_")):
            if getattr(args, name) != defaults[name]:
                raise InputError(f"--{name} has no effect without --use_peft.")


def refuse_accelerator_options(config: Any) -> None:
    """Our sampler deals the records to processes and micro-batches, so Accelerate must not."""
    asked = {
        "split_batches": config.split_batches,
        "dispatch_batches": config.dispatch_batches,
        "num_steps": (config.gradient_accumulation_kwargs or {}).get("num_steps", 1) != 1,
    }
    for name in filter(asked.get, asked):
        raise InputError(
            f'"{name}" in --accelerator_config does not apply here. Set a step\'s size with '
            "--per_device_train_batch_size and --gradient_accumulation_steps."
        )


def refuse_flags_of_other_tasks(task: Task, args: Any) -> None:
    for flag in dict.fromkeys(flag for other in TASKS.values() for flag in other.flags):
        if flag not in task.flags and getattr(args, flag) not in (getattr(type(args), flag), ""):
            owners = " and ".join(other.name for other in TASKS.values() if flag in other.flags)
            raise InputError(f"--{flag} has no effect on {task}, only on {owners}. Leave it out.")
