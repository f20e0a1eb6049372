"""LoRA through `peft`: where adapters go, what trains in full, and what an adapter's folder holds."""

import copy
import re
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file

from hf_multiloss.data.errors import InputError
from hf_multiloss.models.blip import MultiLossBlip

# Every linear layer inside the vision and text towers.
DEFAULT_TARGETS = ["qkv", "projection", "fc1", "fc2", "query", "key", "value", "dense"]
HEADS = ("vision_proj", "text_proj", "itm_head", "losses")
# The vocabulary head is the word embedding too, so merging an adapter into one would change the other.
NEVER_ADAPTED = rf"({'|'.join(HEADS)})(\..*)?|text_decoder\.cls\..*|.*\.word_embeddings"
# Not beside the merged weights, where `from_pretrained` would find it and apply it a second time.
ADAPTER_FOLDER = "adapter"


def add_adapter(model: MultiLossBlip, config: LoraConfig, freeze_vision: bool) -> Any:
    """Changes the model in place. The heads and the losses' parameters train in full."""
    if not isinstance(config, LoraConfig) or config.task_type is not None:
        raise InputError("Give a LoraConfig with no task_type.")
    config = copy.deepcopy(config)
    config.target_modules = config.target_modules or list(DEFAULT_TARGETS)
    excluded = [NEVER_ADAPTED, *_patterns(config.exclude_modules), *[r"vision_model\..*"] * freeze_vision]
    config.exclude_modules = "|".join(excluded)
    _check_targets(model, config)

    heads = [head for name in HEADS if (head := getattr(model, name)) is not None]
    in_full = [*model.new_parameters(), *(weight for head in heads for weight in head.parameters())]
    in_full = [weight for weight in in_full if weight.requires_grad]
    adapted = get_peft_model(model, config)
    for weight in in_full:
        weight.requires_grad_(True)
    if Path(config.base_model_name_or_path or "").exists():
        config.base_model_name_or_path = None  # a local path must not travel with the adapter
    return adapted


def save_adapter(model: PeftModel, folder: Path) -> None:
    """Writes `peft`'s two files. The weights include the parts that trained in full."""
    weights = get_peft_model_state_dict(model, save_embedding_layers=False)
    if model.config.multiloss["shared_text"]:  # `peft` saves a shared layer once, but expects it twice
        weights = {
            name.replace("text_decoder.bert.", "text_encoder."): weights[name] for name in weights
        } | weights
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    weights |= {
        name: value
        for name, value in model.state_dict().items()
        if (name in trained and f".{model.active_adapter}." not in name) or ".losses." in name
    }
    model.active_peft_config.save_pretrained(str(folder / ADAPTER_FOLDER))
    # Cloned, since the layers that encoder and decoder share stand twice.
    weights = {name: value.clone() for name, value in weights.items()}
    save_file(weights, folder / ADAPTER_FOLDER / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})


def has_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_FOLDER / SAFETENSORS_WEIGHTS_NAME).exists()


def load_adapter(model: PeftModel, folder: Path) -> None:
    set_peft_model_state_dict(model, load_file(folder / ADAPTER_FOLDER / SAFETENSORS_WEIGHTS_NAME))


def _patterns(modules: Any) -> list[str]:
    """`peft` takes one regular expression, or the endings of names."""
    if isinstance(modules, str):
        return [modules]
    return [rf"(.*\.)?{re.escape(ending)}" for ending in modules or ()]


def _check_targets(model: MultiLossBlip, config: Any) -> None:
    """`peft` objects only if no target at all is found."""
    if config.target_modules in ("all-linear", DEFAULT_TARGETS):
        return
    names = [name for name, _ in model.named_modules() if not re.fullmatch(config.exclude_modules, name)]
    targets = config.target_modules
    for target in [targets] if isinstance(targets, str) else sorted(targets):
        [pattern] = _patterns(targets if isinstance(targets, str) else [target])
        if not any(re.fullmatch(pattern, name) for name in names):
            raise InputError(
                f'The LoRA target "{target}" names no layer that can take an adapter here. '
                f"Choose from {', '.join(DEFAULT_TARGETS)}."
            )
