"""Opening any `AutoModel` as one tower of a dual encoder, and reading one vector from it."""

import inspect
import os
import re
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoTokenizer,
    PreTrainedModel,
    VisionTextDualEncoderProcessor,
)

from hf_multiloss.data.errors import InputError
from hf_multiloss.models.opening import check_nothing_is_missing, opening

Backbone = str | os.PathLike | PreTrainedModel

DEFAULT_VISION, DEFAULT_TEXT = "microsoft/resnet-50", "google-bert/bert-base-uncased"
ADVICE = f"Give the folder or Hub name of a model such as {DEFAULT_VISION}, or {DEFAULT_TEXT} for text."


def open_backbone(source: Backbone) -> tuple[Any, bool]:
    """The model, and whether it has a trained pooler, if it has one at all.

    One that is opened here has no dropout, which would make the result depend on the layout.
    """
    if isinstance(source, PreTrainedModel):
        return source, True
    with opening("backbone", source, ADVICE):
        config = AutoConfig.from_pretrained(source)
        rates = [name for name, value in config.to_dict().items() if isinstance(value, float)]
        config.update({name: 0.0 for name in rates if re.search("dropout|pdrop|drop_path|layerdrop", name)})
        model, report = AutoModel.from_pretrained(
            source, config=config, dtype=torch.float32, output_loading_info=True
        )
    # A checkpoint made for classification, such as ViT's, has no pooler.
    poolers = {name for name in report["missing_keys"] if name.startswith("pooler")}
    lacking = set(report["missing_keys"]) - poolers
    check_nothing_is_missing(source, [name for name in lacking if not name.endswith("num_batches_tracked")])
    return model, not poolers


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
    states = backbone(input_ids=input_ids, attention_mask=mask.long()).last_hidden_state
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@torch.no_grad()
def measure_widths(vision: Any, text: Any, use_pooler: bool) -> tuple[int, int]:
    """By a trial run, since configs have no common name for them."""
    side = getattr(vision.config, "image_size", None) or 224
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
                f"{role}s alone ({error}). {ADVICE}"
            ) from error
        backbone.train(was_training)
    return widths[0], widths[1]
