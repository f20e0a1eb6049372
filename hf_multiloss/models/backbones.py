"""Opening any `AutoModel` as one tower of a dual encoder, and reading one vector from it."""

import copy
import inspect
import os
import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import (
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForTextEncoding,
    AutoTokenizer,
    PreTrainedModel,
    VisionTextDualEncoderProcessor,
)

# From its own module: in transformers 5.17 the top-level name demands torchvision, which it does not need.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.transfers import upload
from hf_multiloss.models.pretrained import NO_HUB_CODE, check_nothing_is_missing, opening

Backbone = str | os.PathLike | PreTrainedModel

DEFAULT_VISION, DEFAULT_TEXT = "microsoft/resnet-50", "google-bert/bert-base-uncased"
ADVICE = f"Give the folder or Hub name of a model such as {DEFAULT_VISION}, or {DEFAULT_TEXT} for text."


def open_backbone(source: Backbone, role: str, keep_dropout: bool) -> tuple[Any, bool]:
    """The "vision" or "text" tower of a checkpoint, and whether any pooler that it has is trained."""
    if isinstance(source, PreTrainedModel):
        return source, True
    with opening("backbone", source, ADVICE):
        config = AutoConfig.from_pretrained(source)
        config = getattr(config, f"{role}_config", None) or config  # one half of a model such as CLIP
        if not keep_dropout:
            _remove_randomness(config)
        only_encoder = role == "text" and type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING  # T5's, for one
        model, report = (AutoModelForTextEncoding if only_encoder else AutoModel).from_pretrained(
            source, config=config, dtype=torch.float32, output_loading_info=True, **NO_HUB_CODE
        )
    # A checkpoint made for classification, such as ViT's, has no pooler.
    poolers = {name for name in report["missing_keys"] if name.startswith("pooler")}
    lacking = set(report["missing_keys"]) - poolers
    check_nothing_is_missing(source, [name for name in lacking if not name.endswith("num_batches_tracked")])
    return model, not poolers


def description_of(backbone: Any) -> dict[str, Any]:
    """What `rebuild` needs beside the config. A backbone that it would not give back is refused now."""
    description = {
        "class": type(backbone).__name__,
        "has_pooler": getattr(backbone, "pooler", None) is not None,
    }
    with torch.device("meta"):
        again = rebuild(copy.deepcopy(backbone.config), description)
    if differing := again.state_dict().keys() ^ backbone.state_dict().keys():
        raise InputError(
            f"This {description['class']} differs from what its config builds, in {min(differing)}, so it "
            "could not be opened again once saved. Give its folder or Hub name instead."
        )
    return description


def rebuild(config: Any, description: Mapping[str, Any]) -> Any:
    kind = getattr(transformers, description["class"], None)
    if not (isinstance(kind, type) and issubclass(kind, PreTrainedModel)):
        raise InputError(f"The backbone is a {description['class']}, which is not a model of `transformers`.")
    backbone: Any = kind(config)
    if hasattr(backbone, "pooler") and not description["has_pooler"]:
        backbone.pooler = None
    return backbone


def backbone_processor(vision: str | os.PathLike, text: str | os.PathLike) -> Any:
    with opening("image processor", vision, ADVICE):
        images = AutoImageProcessor.from_pretrained(vision)
    with opening("tokenizer", text, ADVICE):
        tokenizer = AutoTokenizer.from_pretrained(text)
    return VisionTextDualEncoderProcessor(images, tokenizer)


def pooled_images(backbone: Any, pixel_values: Tensor, use_pooler: bool) -> Tensor:
    """(images, width): the pooled output, else the first token, or the mean of a feature map."""
    resizes = "interpolate_pos_encoding" in inspect.signature(backbone.forward).parameters
    options = {"interpolate_pos_encoding": True} if resizes else {}
    output = backbone(pixel_values=pixel_values.to(backbone.dtype), **options)
    if use_pooler and output.get("pooler_output") is not None:
        return output.pooler_output.flatten(1)
    states = output.last_hidden_state
    return states[:, 0] if states.ndim == 3 else states.mean((2, 3))


def pooled_texts(backbone: Any, input_ids: Tensor, mask: Tensor) -> Tensor:
    """(texts, width): the mean of the real tokens' states, which also suits a model without `[CLS]`."""
    input_ids, mask = upload(input_ids, backbone.device), upload(mask, backbone.device)
    states = backbone(input_ids=input_ids, attention_mask=mask.long()).last_hidden_state
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@torch.no_grad()
def measure_widths(vision: Any, text: Any, use_pooler: bool, side: Any = None) -> tuple[int, int]:
    """By a trial run, since configs have no common name for them."""
    side = side or getattr(vision.config, "image_size", None) or 224
    pixels = torch.zeros(1, 3, *((side, side) if isinstance(side, int) else side), device=vision.device)
    ids = torch.ones(1, 2, dtype=torch.long, device=text.device)
    trials = {
        "image": (vision, lambda: pooled_images(vision, pixels, use_pooler)),
        "text": (text, lambda: pooled_texts(text, ids, ids.bool())),
    }
    widths = []
    for role, (backbone, run) in trials.items():
        was_training = backbone.training
        backbone.eval()
        try:
            widths.append(run().shape[1])
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"A {type(backbone).__name__} cannot be the {role} backbone: it does not run on "
                f"{role}s{f' of {side} pixels' * (role == 'image')} alone ({error}). {ADVICE}"
            ) from error
        backbone.train(was_training)
    return widths[0], widths[1]


def _remove_randomness(config: Any) -> None:
    """Dropout and its kin would make the result depend on the set-up."""
    for name, value in config.to_dict().items():
        if re.search("dropout|pdrop|drop_path|drop_connect|drop_rate|layerdrop|mask_ratio", name):
            if isinstance(value, float):
                setattr(config, name, 0.0)
            elif isinstance(value, list | tuple):
                setattr(config, name, [0.0] * len(value))
