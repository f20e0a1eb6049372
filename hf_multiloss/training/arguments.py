"""`TrainingArguments`, with the flags and defaults of this job."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import DistributedType
from transformers import TrainingArguments

from hf_multiloss.data.errors import InputError
from hf_multiloss.objective.processes import from_first_process
from hf_multiloss.training.hardware import best_precision
from hf_multiloss.training.presets import parse_weights


def flag(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def switch(help: str) -> Any:
    """True, false or left open. Like any boolean flag, it means true when it has no value."""
    return field(default=None, metadata={"help": help, "nargs": "?", "const": True})


@dataclass
class MultiLossArguments(TrainingArguments):
    """Every `TrainingArguments` flag, and those below. `None` means that the trainer chooses."""

    output_dir: str = flag(None, "The run's folder. By default a fresh one under runs/.")

    loss_weights: str | None = flag(None, "Such as lm=1,itc=0.5,itm=0.5. A loss left out is off.")
    temperature: float | None = flag(None, "Of the preset's ITC. By default the checkpoint's, or 0.07.")
    learn_temperature: bool = flag(True, "Train the temperature of the preset's ITC.")
    itc_direction: str = flag("both", "both, image_to_text or text_to_image.")
    itc_label_smoothing: float = flag(0.0, "Label smoothing of the preset's ITC.")
    label_smoothing_factor: float = flag(0.1, "Label smoothing of the preset's LM.")

    learning_rate: float = flag(5e-5, "Peak rate of the pretrained weights.")
    head_learning_rate: float = flag(1e-3, "Peak rate of newly made heads and of the losses' parameters.")
    head_warmup_steps: int | None = flag(None, "Steps until new heads' gradient reaches the towers in full.")
    warmup_steps: float = flag(0.1, "Steps of learning-rate warm-up, or below 1 their share of the run.")
    weight_decay: float = flag(0.05, "AdamW's decay of weight matrices.")
    freeze_vision: bool = flag(False, "Leave the vision tower as it is.")
    augment: bool = flag(True, "Crop training images slightly, at random.")

    prompt: str | None = flag(None, "Text that comes before every caption. By default the checkpoint's.")
    num_beams: int | None = flag(None, "Beams of the caption search. By default the checkpoint's, or 3.")
    max_new_tokens: int | None = flag(
        None, "Longest caption to write. By default it covers the training set."
    )
    repetition_penalty: float | None = flag(None, "Above 1, discourages repeated tokens.")

    bf16: bool | None = switch("By default on where the GPU has it.")  # type: ignore[assignment]
    fp16: bool | None = switch("By default on for a GPU without bf16.")  # type: ignore[assignment]
    cpu_threads: int | None = flag(None, "Threads per process on a CPU. By default all cores are used.")

    eval_strategy: str | None = flag(None, "no, steps or epoch. By default about five times a run.")  # type: ignore[assignment]
    save_strategy: str | None = flag(None, "no, steps, epoch or best. By default with each evaluation.")  # type: ignore[assignment]
    save_steps: float | None = flag(None, "Steps between checkpoints.")  # type: ignore[assignment]
    load_best_model_at_end: bool | None = switch("By default on when the run evaluates and saves.")  # type: ignore[assignment]
    save_total_limit: int | None = flag(2, "Checkpoints to keep. The best is always one of them.")
    overwrite_output_dir: bool = flag(False, "Replace an earlier run in output_dir.")
    logging_steps: float = flag(10, "Steps between log lines.")
    logging_first_step: bool = flag(True, "Log the first step too.")
    logging_nan_inf_filter: bool = flag(False, "Hide non-finite losses from the logs.")
    remove_unused_columns: bool = flag(False, "Has no effect: the collator reads whole records.")

    def __post_init__(self) -> None:
        if self.loss_weights is not None:
            parse_weights(self.loss_weights)
        for name in (
            "per_device_train_batch_size",
            "per_device_eval_batch_size",
            "gradient_accumulation_steps",
        ):
            if getattr(self, name) < 1:
                raise InputError(f"--{name} is {getattr(self, name)}. Give at least 1.")
        for name in ("head_learning_rate", "learning_rate", "head_warmup_steps", "cpu_threads"):
            if (getattr(self, name) or 0) < 0:
                raise InputError(f"--{name} is {getattr(self, name)}. It cannot be negative.")
        self.use_cpu = self.use_cpu or not torch.accelerator.is_available()
        self.dataloader_pin_memory = self.dataloader_pin_memory and not self.use_cpu
        self._choose_precision()
        self._leave_schedule_open()
        wants_fresh_folder = self.output_dir is None
        super().__post_init__()
        if wants_fresh_folder:
            self.output_dir = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
            if self.distributed_state.distributed_type != DistributedType.NO:
                self.output_dir = from_first_process(self.output_dir)

    @property
    def n_gpu(self) -> int:
        """At most one per process: `DataParallel` would cut images and their texts apart."""
        return min(1, super().n_gpu)

    def __getstate__(self) -> dict[str, Any]:
        # Trainer pickles the arguments into every saved model.
        return self.__dict__ | {"hub_token": None}

    def _choose_precision(self) -> None:
        if self.fp16 and self.use_cpu:
            raise InputError("--fp16 has no effect on a CPU. Leave it out, or use --bf16.")
        if self.bf16 is None and self.fp16 is None:
            best = best_precision(self.use_cpu)
            self.bf16, self.fp16 = best == "bf16", best == "fp16"
        self.bf16, self.fp16 = bool(self.bf16), bool(self.fp16)

    def _leave_schedule_open(self) -> None:
        """Gives the base class valid stand-ins for what only the trainer, which sees the data, can choose."""
        names = ("eval_strategy", "eval_steps", "save_strategy", "save_steps", "load_best_model_at_end")
        self.requested_schedule = {name: getattr(self, name) for name in (*names, "metric_for_best_model")}
        self.eval_strategy = self.eval_strategy or "no"
        self.save_strategy = self.save_strategy or "steps"
        self.save_steps = self.save_steps or 500
        self.load_best_model_at_end = False
