"""What resuming needs besides `Trainer`'s own files, and whether a run may go on from a checkpoint."""

import inspect
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from torch import nn

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.run_files import FACTS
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


@dataclass
class RunFacts:
    """Only a checkpoint that can resume has them."""

    settings: dict[str, Any]  # those that the rest of the run must share
    new_parts: list[str]  # by now they are in the checkpoint, but they keep their rate and warm-up
    format: int = 1

    @classmethod
    def of(cls, model: Any, processor: Any, args: Any, records: int | str) -> Self:
        """Take them before DeepSpeed shards the weights."""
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
            **{name: getattr(args, name) for name in ("loss_schedule", "loss_balancing", "normalize_loss")},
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
            "ZeRO": f"stage {stage} on {args.world_size} processes" if stage else "off",
        }
        return cls(settings, sorted(model.new_parts))

    def public_settings(self) -> dict[str, Any]:
        return {name: self.settings[name] for name in PUBLIC_SETTINGS}

    def save(self, checkpoint: Path) -> None:
        (checkpoint / FACTS).write_text(json.dumps(asdict(self), indent=2) + "\n")

    def continue_from(self, checkpoint: Path, may_lose_records: bool) -> "RunFacts":
        """The checkpoint's facts, if this run can go on from them."""
        saved = RunFacts(**json.loads((checkpoint / FACTS).read_bytes()))
        for name, value in saved.settings.items():
            if may_lose_records and name == "training images":
                saved.settings[name] = self.settings[name]
            elif self.settings.get(name, value) != value:
                raise InputError(
                    f'"{checkpoint}" was trained with {name} = {value!r}, not {self.settings[name]!r}. '
                    "Resume with the run's own flags, or start anew from it with --model_name_or_path."
                )
        return saved


def _hash_of_frozen_layers(model: nn.Module) -> int:
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    return stable_key(
        *(layer.weight[0].cpu().numpy().tobytes() for layer in layers if not layer.weight.requires_grad)
    )
