"""`TrainingArguments`, with the flags and defaults of this job."""

import copy
import os
import secrets
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from accelerate.utils import parse_flag_from_env
from tqdm import tqdm
from transformers import TrainingArguments

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.flags import flag, switch
from hf_multiloss.common.processes import from_all_processes
from hf_multiloss.data.cells import LONE_SURROGATE
from hf_multiloss.training.arguments.unsupported import refuse_accelerator_options, refuse_unsupported
from hf_multiloss.training.arguments.weight_syntax import Point, parse_schedule, parse_weights
from hf_multiloss.training.hardware import zero
from hf_multiloss.training.hardware.device import choose_precision, loading_workers

YES_OR_NO: dict[str, Any] = {"true": True, "false": None}
BALANCING = ("fixed", "gradient", "uncertainty")
# Where the user gave nothing, the base class would fill these in, or would not take `None`.
LEFT_OPEN = (
    "fp16",
    "bf16",
    "activation_checkpointing",
    "gradient_checkpointing",
    "torch_compile_backend",
    "eval_strategy",
    "eval_steps",
    "save_strategy",
    "save_steps",
    "load_best_model_at_end",
    "metric_for_best_model",
    "greater_is_better",
    "dataloader_num_workers",
)
BATCH_SIZES = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
POSITIVE = (
    "cpu_threads",
    "lora_r",
    "lora_alpha",
    "max_texts_per_image",
    "memory_limit_gb",
    "normalize_scale",
)
MOST_IMAGES_FOR_HEADS = 8192  # solving holds a table of images by texts
RATES = ("learning_rate", "encoder_learning_rate", "vision_learning_rate", "head_learning_rate")
NOT_NEGATIVE = (
    *RATES,
    "head_fit_images",
    "head_warmup_steps",
    "compared_texts_per_image",
    "rerank_top_k",
    "monitor_steps",
    "feature_cache_gb",
)


@dataclass
class MultiLossArguments(TrainingArguments):
    """Every `TrainingArguments` flag, and those below.

    They keep what the user gave. `None` means that the trainer chooses, and `trainer.args` has its choices.
    """

    output_dir: str = flag(None, "The run's folder. By default a fresh one under runs/.")

    loss_weights: str | None = flag(None, "Such as lm=1,itc=0.5,itm=0.5. A loss left out is off.")
    losses: dict | str | None = flag(None, "Any loss's options, or more losses: in YAML, or here as JSON.")
    loss_schedule: str | None = flag(None, "Weights to move towards by a step, such as itm=1@200,itc=0@80%%.")
    loss_balancing: str = flag(
        "fixed", "fixed, gradient (so that no loss dominates) or uncertainty (learned)."
    )
    monitor_steps: int | None = flag(None, "Steps between measurements of each loss's gradient. 0 for none.")
    normalize_loss: bool = flag(False, "Divide the gradient by the step's total loss.")
    normalize_scale: float = flag(0.1, "The total that normalize_loss scales to.")
    write_report: bool = flag(True, "Write report.html at the end of the run.")
    temperature: float | None = flag(None, "Of the preset's ITC or sigmoid loss.")
    learn_temperature: bool | None = switch(
        "Train the temperature. By default on, except for a dual encoder."
    )
    itc_direction: str | None = flag(None, "both, image_to_text or text_to_image.")
    itc_label_smoothing: float = flag(0.0, "Label smoothing of the preset's ITC. 0.1 gives CLIP's form.")
    itc_momentum: float | None = flag(None, "Turns ITC's teacher on, as the next three do. By default 0.995.")
    itc_queue_size: int = flag(0, "Earlier pairs that ITC also compares with. BLIP has 57600.")
    itc_alpha: float = flag(0.0, "The teacher's share of ITC's targets. BLIP has 0.4.")
    itc_alpha_warmup_steps: int = flag(0, "Steps over which that share grows from 0.")
    label_smoothing_factor: float = flag(0.1, "Label smoothing of the preset's LM.")

    learning_rate: float = flag(None, "Peak rate of the pretrained weights: 1e-4; VQA 5e-5; LoRA 5e-4.")
    encoder_learning_rate: float = flag(
        None, "Of the text encoder's weights that only new heads reach. By default a tenth of learning_rate."
    )
    vision_learning_rate: float = flag(
        None, "Of the vision tower. As learning_rate, but BLIP's is 1e-5 if neither is given."
    )
    head_learning_rate: float = flag(1e-3, "Peak rate of newly made heads and of the losses' parameters.")
    head_fit_images: int | None = flag(
        None,
        "Images on which new heads are solved for. By default it suits the run. 0 for none.",
    )
    head_warmup_steps: int | None = flag(
        None, "New heads' gradient reaches the towers only after these steps, and then in full."
    )
    warmup_steps: float = flag(0.1, "Steps of learning-rate warm-up, or below 1 their share of the run.")
    weight_decay: float = flag(0.05, "AdamW's decay of weight matrices.")
    freeze_vision: bool = flag(False, "Leave the vision tower as it is.")
    freeze_text: bool = flag(False, "Leave the text towers as they are.")
    freeze_batch_norm: bool = flag(True, "Keep batch-norm statistics, so that the set-up changes nothing.")
    extend_vocabulary: bool = flag(True, "Add the characters of the training texts that the tokenizer lacks.")
    skip_bad_records: bool = flag(False, "Leave out and count records that cannot be used, and do not stop.")
    augment: bool = flag(True, "Crop training images slightly, at random.")

    use_peft: bool = flag(False, "Train LoRA adapters and the heads, and nothing else.")
    lora_r: int = flag(16, "Rank of the adapters.")
    lora_alpha: int = flag(32, "An adapter's update is scaled by alpha / rank.")
    lora_dropout: float = flag(0.0, "Dropout before the adapters.")
    lora_target_modules: list[str] | None = flag(None, "By default every linear layer of both towers.")

    activation_checkpointing: bool | None = switch(
        "Recompute activations. By default only if memory is short."
    )
    gradient_checkpointing: bool | None = switch("The same as activation_checkpointing.")
    exact_accumulation: bool = flag(True, "ITC and ITM see the whole step, at the cost of a first pass.")
    max_texts_per_image: int | None = flag(None, "Draw at most this many of an image's texts in a step.")
    compared_texts_per_image: int | None = flag(
        None, "ITC and ITM get a draw of this many of an image's texts. 0 for all. A preset has 1."
    )
    feature_cache_gb: float = flag(2.0, "Host memory for reusing a frozen vision tower's output. 0 for none.")
    memory_limit_gb: float | None = flag(
        None, "Memory to fit the step into. By default what the GPU has free."
    )

    prompt: str | None = flag(None, "Text that comes before every caption. By default the checkpoint's.")
    num_beams: int | None = flag(None, "Beams of the search. By default the checkpoint's, or 3.")
    max_new_tokens: int | None = flag(None, "Longest text to write. By default it covers the data's.")
    repetition_penalty: float | None = flag(None, "Above 1, discourages repeated tokens.")
    answer_candidates: list[str] | None = flag(None, "Evaluation picks from these answers, and writes none.")
    rerank_top_k: int = flag(16, "Retrieval is also scored with this many reordered by ITM. 0 for off.")

    bf16: bool | None = switch("By default on where the GPU has it.")  # type: ignore[assignment]
    fp16: bool | None = switch("By default on for a GPU without bf16.")  # type: ignore[assignment]
    cpu_threads: int | None = flag(None, "Threads per process on a CPU. By default all cores are used.")
    dataloader_num_workers: int = flag(None, "Processes that load images. By default up to 4 for a GPU.")

    eval_strategy: str | None = flag(None, "no, steps or epoch. By default about five times a run.")  # type: ignore[assignment]
    save_strategy: str | None = flag(None, "no, steps, epoch or best. By default with each evaluation.")  # type: ignore[assignment]
    save_steps: float | None = flag(None, "Steps between checkpoints.")  # type: ignore[assignment]
    load_best_model_at_end: bool | None = switch("By default on when the run evaluates and saves.")  # type: ignore[assignment]
    save_total_limit: int | None = flag(2, "Checkpoints to keep. The best is always one of them.")
    hub_private_repo: bool | None = switch(
        "A new repository is private unless this is False. True also refuses a public one."
    )
    hub_strategy: str = flag(
        "end", "end, or also upload checkpoints: every_save, checkpoint or all_checkpoints."
    )
    overwrite_hub_model: bool = flag(False, "Replace another run's model in the repository.")
    push_any_result: bool = flag(
        False, "Also push a model that is unfinished, or worse than the starting one."
    )
    overwrite_output_dir: bool = flag(False, "Replace an earlier run in output_dir.")
    logging_steps: float = flag(10, "Steps between log lines.")
    logging_first_step: bool = flag(True, "Log the first step too.")
    logging_nan_inf_filter: bool = flag(False, "Hide non-finite losses from the logs.")
    ddp_find_unused_parameters: bool | None = flag(True, "A checkpoint may hold parts that no loss uses.")
    do_train: bool = flag(True, "Always on.")
    remove_unused_columns: bool = flag(False, "Always off: the collator reads whole records.")

    def __post_init__(self) -> None:
        self._check_values()
        refuse_unsupported(self)
        self.use_cpu = self.use_cpu or not torch.accelerator.is_available()
        resume = self.resume_from_checkpoint  # the flag takes a folder, so "true" arrives as text
        self.resume_from_checkpoint = YES_OR_NO.get(str(resume).lower(), resume)
        wants_fresh_folder = self.output_dir is None

        launcher = os.environ.get("ACCELERATE_MIXED_PRECISION")
        self.precision = choose_precision(self.fp16, self.bf16, launcher, self.use_cpu)
        if sharded := bool(self.deepspeed) or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
            zero.prepare_process(self.deepspeed)
        self._set_up_base_class("no" if sharded else self.precision)
        refuse_accelerator_options(self.accelerator_config)
        if sharded:
            in_config = zero.take_precision(self.deepspeed_plugin.deepspeed_config)
            self.precision = choose_precision(self.fp16, self.bf16, in_config or launcher, self.use_cpu)
            zero.check_config(self)

        if dict(self.gradient_checkpointing_kwargs or {}).get("use_reentrant"):  # type: ignore[arg-type]
            raise InputError(
                "use_reentrant would lose the gradient of the shared keys and values. Leave it out."
            )
        if wants_fresh_folder:
            fresh = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
            self.output_dir = from_all_processes(fresh)[0]

    @property
    def device(self) -> torch.device:
        """Accelerate gives "cpu:0" to several processes, where `torch.load` cannot put an optimizer."""
        return torch.device("cpu") if super().device.type == "cpu" else super().device

    def settled(self, choices: Mapping[str, Any]) -> Self:
        """A copy for `Trainer`, with the trainer's choices in it."""
        args: Any = copy.deepcopy(self, {id(self.distributed_state): self.distributed_state})
        vars(args).update(choices, dataloader_num_workers=self._workers())
        args.fp16, args.bf16 = (args.mixed_precision == half for half in ("fp16", "bf16"))
        args.gradient_checkpointing = args.activation_checkpointing
        if args.gradient_checkpointing_kwargs:  # the base class has made it the same under both names
            args.gradient_checkpointing_kwargs["use_reentrant"] = False
        # Trainer would compile all of `forward`, and break the graph at every loss.
        args.torch_compile_backend = args.torch_compile_mode = None
        if args.deepspeed_plugin:
            zero.complete_config(args)
        return args

    @property
    def checkpointing(self) -> bool | None:
        """Under either name."""
        either = self.activation_checkpointing, self.gradient_checkpointing
        return True if True in either else False if False in either else None

    @property
    def n_gpu(self) -> int:
        """At most one per process: `DataParallel` would cut images and their texts apart."""
        return min(1, super().n_gpu)

    @property
    def records_per_step(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size

    @property
    def sampling_seed(self) -> int:
        """Decides which records are used, their order and their augmentation."""
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def weight_points(self) -> dict[str, list[Point]]:
        return parse_schedule(self.loss_schedule)

    def say(self, message: str) -> None:
        """Prints once, however many processes there are."""
        if self.process_index == 0:
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # it may lack the data's characters
            print(message.encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def warn(self, message: str) -> None:
        """One line, above any progress bar."""
        if self.process_index == 0:
            tqdm.write(f"warning: {message}", file=sys.stderr)

    def _workers(self) -> int:
        if self.dataloader_num_workers is not None:
            return self.dataloader_num_workers
        images = max(self.per_device_train_batch_size, self.per_device_eval_batch_size)
        return 0 if self.use_cpu else loading_workers(images)

    def _check_values(self) -> None:
        if self.output_dir is not None and not (name := os.fspath(self.output_dir)).strip():
            raise InputError("--output_dir is empty. Name a folder, or leave it out for a fresh one.")
        if self.output_dir is not None and LONE_SURROGATE.search(name):
            raise InputError(f"--output_dir {name!a} is not UTF-8, which the model's files need. Rename it.")
        if self.loss_weights is not None:
            parse_weights(self.loss_weights)
        parse_schedule(self.loss_schedule)
        if self.loss_balancing not in BALANCING:
            raise InputError(
                f'--loss_balancing is "{self.loss_balancing}". Choose from {", ".join(BALANCING)}.'
            )
        if self.loss_balancing == "gradient" and self.monitor_steps == 0:
            raise InputError("--loss_balancing gradient needs the monitor. Leave --monitor_steps 0 out.")
        if self.loss_balancing == "uncertainty" and self.normalize_loss:
            raise InputError(
                "--normalize_loss would undo the scale that --loss_balancing uncertainty learns. Give one."
            )
        for name in BATCH_SIZES + POSITIVE:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"--{name} is {value}. Give a positive number.")
        if (self.head_fit_images or 0) > MOST_IMAGES_FOR_HEADS:
            raise InputError(
                f"--head_fit_images is {self.head_fit_images}. Give at most {MOST_IMAGES_FOR_HEADS:,}."
            )
        for name in NOT_NEGATIVE:
            if not (getattr(self, name) or 0) >= 0:
                raise InputError(f"--{name} is {getattr(self, name)}. It cannot be negative.")

    def _set_up_base_class(self, mixed_precision: str) -> None:
        """It sees valid stand-ins for what is left open."""
        given = {name: getattr(self, name) for name in LEFT_OPEN}
        self.fp16, self.bf16 = (mixed_precision == half for half in ("fp16", "bf16"))
        self.activation_checkpointing = self.gradient_checkpointing = self.load_best_model_at_end = False
        self.eval_strategy = self.eval_strategy or "no"
        self.save_strategy = self.save_strategy or "steps"
        self.save_steps = self.save_steps or 500
        self.dataloader_num_workers = self._workers()
        super().__post_init__()
        vars(self).update(given, mixed_precision=mixed_precision)
