"""LoRA through `peft`: where adapters go, what trains in full, and what an adapter's folder holds."""

import copy
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file

from hf_multiloss.common.errors import InputError
from hf_multiloss.models.base import HEADS, MultiLossModel
from hf_multiloss.models.token_rows import vocabulary_parameters

IN_FULL = (*HEADS, "losses")
# The vocabulary head is the word embedding too, so merging an adapter into one would change the other.
NEVER_ADAPTED = rf"({'|'.join(IN_FULL)})(\..*)?|text_decoder\.cls\..*|.*\.word_embeddings"
CHANGING_BUFFERS = r"\.losses\.|\.(running_mean|running_var|num_batches_tracked)$"
# Not beside the merged weights, where `from_pretrained` would find it and apply it a second time.
ADAPTER_FOLDER = "adapter"


def add_adapter(model: MultiLossModel, config: LoraConfig, frozen: Collection[str] = ()) -> Any:
    """Changes the model in place. Heads, the losses' parameters and an extended vocabulary train in full.

    `frozen` names the model's children that get no adapters.
    """
    if not isinstance(config, LoraConfig) or config.peft_type != "LORA" or config.task_type is not None:
        raise InputError(
            "Give a plain LoraConfig with no task_type. Other kinds, such as AdaLoRA, do not work here."
        )
    config = copy.deepcopy(config)
    excluded = [NEVER_ADAPTED, *_patterns(config.exclude_modules), *(rf"{name}\..*" for name in frozen)]
    config.exclude_modules = "|".join(excluded)
    usable = [name for name in model.adaptable_layers() if not re.fullmatch(config.exclude_modules, name)]
    if not usable:
        raise InputError("Both towers are frozen, so no layer can take an adapter. Leave --use_peft out.")
    _check_targets(model, config, usable)
    config.target_modules = config.target_modules or _short_names(model, usable)

    heads = [head for name in IN_FULL if (head := getattr(model, name, None)) is not None]
    in_full = [*model.new_parameters(), *(weight for head in heads for weight in head.parameters())]
    in_full += vocabulary_parameters(model) if model.new_tokens else []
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
    if model.contents.shared_text:  # `peft` saves a shared layer once, but expects it twice
        weights = {
            name.replace("text_decoder.bert.", "text_encoder."): weights[name] for name in weights
        } | weights
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    weights |= {
        name: value
        for name, value in model.state_dict().items()
        if (name in trained and f".{model.active_adapter}." not in name) or re.search(CHANGING_BUFFERS, name)
    }
    model.active_peft_config.save_pretrained(str(folder / ADAPTER_FOLDER))
    # Cloned, since the layers that encoder and decoder share stand twice.
    weights = {name: value.clone() for name, value in weights.items()}
    save_file(weights, folder / ADAPTER_FOLDER / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})


def has_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_FOLDER / SAFETENSORS_WEIGHTS_NAME).exists()


def load_adapter(model: PeftModel, folder: Path) -> None:
    set_peft_model_state_dict(model, load_file(folder / ADAPTER_FOLDER / SAFETENSORS_WEIGHTS_NAME))


def _endings(names: list[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[2] for name in names))


def _short_names(model: MultiLossModel, layers: list[str]) -> list[str]:
    """The last word of each layer's name, unless a module of another kind is called so too."""
    adaptable = set(model.adaptable_layers())
    taken = set(_endings([name for name, _ in model.named_modules() if name not in adaptable]))
    return [name for name in layers if name.rpartition(".")[2] in taken] + [
        ending for ending in _endings(layers) if ending not in taken
    ]


def _patterns(modules: Any) -> list[str]:
    """`peft` takes one regular expression, or the endings of names."""
    if isinstance(modules, str):
        return [modules]
    return [rf"(.*\.)?{re.escape(ending)}" for ending in modules or ()]


def _check_targets(model: MultiLossModel, config: Any, usable: list[str]) -> None:
    """`peft` objects only if no target at all is found."""
    if config.target_modules in ("all-linear", None):
        return
    names = [name for name, _ in model.named_modules() if not re.fullmatch(config.exclude_modules, name)]
    targets = config.target_modules
    for target in [targets] if isinstance(targets, str) else sorted(targets):
        [pattern] = _patterns(targets if isinstance(targets, str) else [target])
        if not any(re.fullmatch(pattern, name) for name in names):
            raise InputError(
                f'The LoRA target "{target}" names no layer that can take an adapter here. '
                f"Choose from {', '.join(_endings(usable))}."
            )
