"""Reading a `.pth` file of the BLIP authors' code, and what its weights are called here."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_multiloss.common.errors import InputError

# Nothing trained is in these, or only a moving average of what is kept.
DISPOSABLE = {
    "momentum copies": r"(visual_encoder|text_encoder|vision_proj|text_proj)_m\..+",
    "queues": r"(image|text|idx|ptr)_queue|queue_ptr",
    "position ids": r"text_(encoder|decoder\.bert)\.embeddings\.position_ids",
}
# Ours to theirs, applied in order. The text towers and the heads have the same names in both.
VISION_NAMES = {
    "vision_model.": "visual_encoder.",
    "embeddings.class_embedding": "cls_token",
    "embeddings.position_embedding": "pos_embed",
    "embeddings.patch_embedding.": "patch_embed.proj.",
    "encoder.layers.": "blocks.",
    "self_attn.projection.": "attn.proj.",
    "self_attn.": "attn.",
    "layer_norm": "norm",
    "post_layernorm.": "norm.",
}
ADVICE = "Give a pre-training, captioning, retrieval or VQA checkpoint of salesforce/BLIP."
OLD_FORMAT = (
    " The format from before PyTorch 1.6 cannot be read safely. If it is that and you trust the file, load "
    "it yourself and save it again."
)


def authors_name(ours: str) -> str:
    if ours.startswith("vision_model."):
        for piece, theirs in VISION_NAMES.items():
            ours = ours.replace(piece, theirs)
    return ours


def read_file(path: Path) -> tuple[dict[str, Tensor], Mapping[str, Any]]:
    """The weights, and the settings that the authors' training scripts save beside them."""
    saved = _load(path)
    settings = {}
    if isinstance(saved, Mapping) and "model" in saved:
        saved, settings = saved["model"], saved.get("config", {})
    if not isinstance(saved, Mapping) or not saved:
        raise InputError(f'"{path}" holds no named weights. {ADVICE}')
    for name, value in saved.items():
        if not isinstance(value, Tensor):
            raise InputError(
                f'"{path}" has no "model" entry of weights alone: "{name}" is no tensor. {ADVICE}'
            )
    prefix = "module." if all(str(name).startswith("module.") for name in saved) else ""
    weights = {str(name).removeprefix(prefix): value for name, value in saved.items()}
    return weights, settings if isinstance(settings, Mapping) else {}


def drop_disposable(weights: dict[str, Tensor]) -> list[str]:
    """Removes them in place, and gives the kinds that there were."""
    kinds = []
    for kind, pattern in DISPOSABLE.items():
        if names := [name for name in weights if re.fullmatch(pattern, name)]:
            kinds.append(kind)
        for name in names:
            del weights[name]
    return kinds


def _load(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f'There is no file "{path}". {ADVICE}')
    try:
        # Mapped, so that the optimizer's state and the momentum copies are never read.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise nearly anything
        if isinstance(error, pickle.UnpicklingError) and (needed := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f'"{path}" holds a Python object ({needed[1]}), and loading that could run any code. If you '
                'trust the file, load it yourself, save its "model" entry alone, and convert that.'
            ) from error
        cause = error.strerror if isinstance(error, OSError) and error.filename else None
        old = "" if cause or zipfile.is_zipfile(path) else OLD_FORMAT
        raise InputError(
            f'Cannot read "{path}": {cause or "it is damaged, or no PyTorch checkpoint"}. {ADVICE}{old}'
        ) from error
