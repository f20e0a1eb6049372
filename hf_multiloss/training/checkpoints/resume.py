"""What resuming needs besides `Trainer`'s own files, and whether a run may go on from a checkpoint."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.run_files import FACTS, read_object
from hf_multiloss.common.staging import CONFIG
from hf_multiloss.data.fingerprint import Fingerprint
from hf_multiloss.data.records import Records
from hf_multiloss.losses.contrastive import ContrastiveLoss
from hf_multiloss.models.config import CAPTION_PROMPT
from hf_multiloss.training.arguments import RATES
from hf_multiloss.training.hardware.zero import zero_stage

PUBLIC_SETTINGS = (
    "training images",
    "images per step",
    "image_size",
    "seed",
    "LoRA",
    "loss_balancing",
    "loss_schedule",
)

FORMAT = 2
CHOOSING = ("metric_for_best_model", "greater_is_better")
OF_HEADS = ("head_fit_images", "compared_texts_per_image")
WARMUP_OF_FORMAT_1 = 200
# A checkpoint's optimizer would overrule the first of these, and its best score was taken by the last.
KEPT = (
    *RATES,
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "optim_args",
    "dataloader_drop_last",
    *CHOOSING,
)
ADVICE = (
    "Resume with the run's own {}, or start anew from it with --model_name_or_path and another --output_dir."
)


@dataclass
class RunFacts:
    """Only a checkpoint that can resume has them."""

    settings: dict[str, Any]  # those that the rest of the run must share
    new_parts: list[str]  # by now they are in the checkpoint, but they keep their rate and warm-up
    data: dict[str, Fingerprint] = field(default_factory=dict)  # of each set of records
    format: int = FORMAT

    @classmethod
    def of(
        cls,
        model: Any,
        processor: Any,
        args: Any,
        records: int | str,
        sets: Mapping[str, Records],
        own_optimizer: str | None,
    ) -> Self:
        """Take them before DeepSpeed shards the weights. `args` have the trainer's choices."""
        stage, lora = zero_stage(args), getattr(model, "active_peft_config", None)
        settings = {
            "images per step": args.records_per_step,
            "training images": records,
            "seed": args.seed,
            "data_seed": args.data_seed,
            "losses": model.losses.weights,
            **{
                f"the {option} of {name}": value
                for name, loss in model.losses.active.items()
                for option, value in (vars(loss) | {"weight": model.losses.weights[name]}).items()
                if option in inspect.signature(type(loss)).parameters and isinstance(value, str | int | float)
            },
            **{
                name: getattr(args, name)
                for name in ("loss_schedule", "loss_balancing", "normalize_loss", *OF_HEADS)
            },
            "prompt": model.contents.prompt,
            "task": model.task.name,
            "the classes' hash": stable_key(*model.classes),
            "image_size": max(dict(processor.image_processor.size).values()),
            "LoRA": f"rank {lora.r}, alpha {lora.lora_alpha}" if lora else "off",
            "trained parameters": sum(
                weight.numel() for weight in model.parameters() if weight.requires_grad
            ),
            # An adapter resumes onto the starting model, which the checkpoint holds only merged.
            "the starting weights' hash": _hash_of_frozen_layers(model) if lora else None,
            **{name: getattr(args, name) for name in KEPT},
            "optim": args.optim.removesuffix("_fused"),
            "an optimizer of your own": own_optimizer,
            "ZeRO": f"stage {stage} on {args.world_size} processes" if stage else "off",
        }
        return cls(
            settings, sorted(model.new_parts), {name: Fingerprint.of(one) for name, one in sets.items()}
        )

    def public_settings(self) -> dict[str, Any]:
        return {name: self.settings[name] for name in PUBLIC_SETTINGS}

    def save(self, checkpoint: Path) -> None:
        (checkpoint / FACTS).write_text(json.dumps(asdict(self), indent=2) + "\n")

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        saved = read_object(checkpoint / FACTS)
        if saved.get("format", FORMAT) > FORMAT:
            raise InputError(f'"{checkpoint}" was saved by a later release. Upgrade hf_multiloss.')
        saved["data"] = {name: Fingerprint(*one) for name, one in saved.get("data", {}).items()}
        return cls(**saved)

    def continue_from(self, checkpoint: Path, model: Any, collator: Any, args: Any) -> "RunFacts":
        """The checkpoint's facts, if this run can go on from them."""
        saved, settings = RunFacts.read(checkpoint), dict(self.settings)
        if saved.format == 1:
            settings |= _keep_training_of_format_1(model, args)
            saved.settings |= _optimizer_of_format_1(checkpoint, settings)
            settings["prompt"] = _keep_defaults_of_format_1(checkpoint, model, collator, args)
        elif saved.new_parts != self.new_parts and args.encoder_learning_rate == args.learning_rate:
            # The model was opened from the checkpoint, so its heads did not look new when rates were chosen.
            args.encoder_learning_rate = saved.settings.get("encoder_learning_rate", args.learning_rate)
            settings["encoder_learning_rate"] = args.encoder_learning_rate
        if args.skip_bad_records:
            saved.settings["training images"] = settings["training images"]
        if None in (saved.settings.get("metric_for_best_model"), settings["metric_for_best_model"]):
            saved.settings |= {name: settings[name] for name in CHOOSING}  # one of the runs picks no best
        for name, value in saved.settings.items():
            if settings.get(name, value) != value:
                raise InputError(
                    f'"{checkpoint}" was trained with {name} = {value!r}, not {settings[name]!r}. '
                    + ADVICE.format("flags")
                )
        for name in saved.data.keys() & self.data.keys():
            if not self.data[name].matches(saved.data[name], args.skip_bad_records):
                raise InputError(
                    f'"{checkpoint}" had other {name} data, or had it in another order. '
                    + ADVICE.format("data")
                )
        model.new_parts = set(saved.new_parts)
        model.contents.hold_out = read_object(checkpoint / CONFIG)["multiloss"].get("hold_out")
        return saved


def saved_prompt_and_beams(model: Path) -> tuple[str | None, int | None]:
    """Of the model in this folder. None for what it does not record."""
    prompt = read_object(model / CONFIG).get("multiloss", {}).get("prompt")
    return prompt, read_object(model / "generation_config.json").get("num_beams")


def _optimizer_of_format_1(checkpoint: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """It recorded no rates or decay, but its optimizer did. Gives those that the flags now contradict."""
    if settings["an optimizer of your own"] or not (file := checkpoint / "optimizer.pt").exists():
        return {}
    groups = torch.load(file, "cpu", weights_only=True, mmap=True)["param_groups"]
    rates = {group["initial_lr"] for group in groups if "initial_lr" in group}
    found = {} if rates <= {settings[name] for name in RATES} else {"learning_rate": sorted(rates)}
    return found | {"weight_decay": max(group.get("weight_decay", 0) for group in groups)}


def _keep_training_of_format_1(model: Any, args: Any) -> dict[str, Any]:
    """It had random heads behind a warm-up, all texts compared, one rate for text, and the authors' queue."""
    kept = {**dict.fromkeys(OF_HEADS, 0), "encoder_learning_rate": args.learning_rate}
    vars(args).update(kept)
    if args.head_warmup_steps is None:
        args.head_warmup_steps = WARMUP_OF_FORMAT_1
    for loss in model.losses.active.values():
        if isinstance(loss, ContrastiveLoss):
            loss.recentre_queue = False
    return kept


def _keep_defaults_of_format_1(checkpoint: Path, model: Any, collator: Any, args: Any) -> str:
    """Salesforce's checkpoints then had no prompt and one beam. Gives the prompt."""
    prompt, beams = saved_prompt_and_beams(checkpoint)
    if not prompt and args.prompt is None and model.contents.prompt == CAPTION_PROMPT:
        model.contents.prompt = collator.prompt = ""
    if model.task.writes and args.num_beams is None:
        model.generation_config.num_beams = beams
    return model.contents.prompt


def _hash_of_frozen_layers(model: nn.Module) -> int:
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    return stable_key(
        *(layer.weight[0].cpu().numpy().tobytes() for layer in layers if not layer.weight.requires_grad)
    )
