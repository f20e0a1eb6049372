"""The config of a checkpoint of the BLIP authors, read off its weights."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hf_multiloss.common.errors import InputError
from hf_multiloss.models.config import MultiLossConfig
from hf_multiloss.tasks import CAPTION, RETRIEVAL, VQA

HEAD_WIDTH = 64  # in every tower of theirs, base or large; no shape shows it
VISION_EPSILON, TEXT_EPSILON = 1e-6, 1e-12
THEIR_TEMPERATURE, OUR_TEMPERATURE = "temp", "itc.temperature.log"
ENCODER, DECODER = "text_encoder.", "text_decoder.bert."
WORDS = "embeddings.word_embeddings.weight"
VOCABULARY_HEAD = "text_decoder.cls.predictions."

TASK_OF_KIND = {"pre-training": CAPTION, "captioning": CAPTION, "retrieval": RETRIEVAL, "VQA": VQA}


def kind_of(weights: Mapping[str, Tensor]) -> str:
    """Any trace of a part counts, so that a file which lost some weights is not taken for another kind."""
    parts = {name.partition(".")[0] for name in weights}
    if "text_decoder" not in parts:
        return "retrieval"
    if parts & {"vision_proj", "text_proj", "itm_head", THEIR_TEMPERATURE}:
        return "pre-training"
    return "VQA" if "text_encoder" in parts else "captioning"


def config_of(
    weights: Mapping[str, Tensor], kind: str, tokenizer: Any, vision_heads: int | None, text_heads: int | None
) -> MultiLossConfig:
    task = TASK_OF_KIND[kind]
    record: dict[str, Any] = {"parts": list(task.stock_parts)}
    if kind == "pre-training":
        record = {
            "parts": [*task.stock_parts, *RETRIEVAL.stock_parts],
            "shared_text": _towers_are_tied(weights),
        }
    sizes: dict[str, Any] = {}
    if "itm_head" in record["parts"]:
        record["loss_state"] = {OUR_TEMPERATURE: {"shape": [], "dtype": "float32"}}
        sizes["image_text_hidden_size"] = _shape(weights, "vision_proj.weight", 2)[0]
    vision = _vision(weights)
    text = _text(weights, DECODER if task.writes else ENCODER, tokenizer)
    vision["num_attention_heads"] = _heads(vision["hidden_size"], vision_heads, "--vision_heads")
    text["num_attention_heads"] = _heads(text["hidden_size"], text_heads, "--text_heads")
    if task.answers and vision["hidden_size"] != text["hidden_size"]:
        raise InputError(
            f"Its image states have width {vision['hidden_size']} and its text states {text['hidden_size']}, "
            "but a VQA model in transformers needs them equal. Use one with the base vision tower."
        )
    head = weights.get(f"{VOCABULARY_HEAD}decoder.weight")
    options: dict[str, Any] = {
        "architectures": [task.stock_class],
        "multiloss": record,
        "tie_word_embeddings": head is None or torch.equal(head, weights[DECODER + WORDS]),
    }
    return MultiLossConfig(vision_config=vision, text_config=text, **sizes, **options)


def _vision(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    width, _, patch, _ = _shape(weights, "visual_encoder.patch_embed.proj.weight", 4)
    patches = max(_shape(weights, "visual_encoder.pos_embed", 3)[1] - 1, 1)
    return _tower(weights, "visual_encoder.blocks.", "mlp.fc1.weight", width) | {
        "patch_size": patch,
        "image_size": patch * math.isqrt(patches),
        "layer_norm_eps": VISION_EPSILON,
    }


def _text(weights: Mapping[str, Tensor], tower: str, tokenizer: Any) -> dict[str, Any]:
    rows, width = _shape(weights, tower + WORDS, 2)
    if tokenizer.vocab_size + 2 != rows:
        raise InputError(
            f"It has {rows} tokens, which fits a vocabulary of {rows - 2} with [DEC] and [ENC], but the "
            f"tokenizer's has {tokenizer.vocab_size}. Name the one it was trained with in --tokenizer."
        )
    return _tower(weights, f"{tower}encoder.layer.", "intermediate.dense.weight", width) | {
        "vocab_size": rows,
        "max_position_embeddings": _shape(weights, f"{tower}embeddings.position_embeddings.weight", 2)[0],
        "layer_norm_eps": TEXT_EPSILON,
        "bos_token_id": tokenizer.vocab_size,
        "sep_token_id": tokenizer.sep_token_id,
        "eos_token_id": tokenizer.sep_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }


def _tower(weights: Mapping[str, Tensor], layers: str, widening: str, width: int) -> dict[str, Any]:
    numbers = {found[1] for name in weights if (found := re.match(rf"{re.escape(layers)}(\d+)\.", name))}
    return {
        "hidden_size": width,
        "intermediate_size": _shape(weights, f"{layers}0.{widening}", 2)[0],
        "num_hidden_layers": len(numbers),
    }


def _heads(width: int, given: int | None, flag: str) -> int:
    if given is None and width % HEAD_WIDTH == 0:
        return width // HEAD_WIDTH
    if given is None or given < 1 or width % given:
        raise InputError(f"A tower has width {width}. Give {flag}, its number of heads, which divides that.")
    return given


def _towers_are_tied(weights: Mapping[str, Tensor]) -> bool:
    """Whether encoder and decoder are equal in all but self-attention, as pre-training keeps them."""
    return all(
        (twin := weights.get(DECODER + name.removeprefix(ENCODER))) is not None and torch.equal(weight, twin)
        for name, weight in weights.items()
        if name.startswith(ENCODER) and ".attention." not in name
    )


def _shape(weights: Mapping[str, Tensor], name: str, dimensions: int) -> torch.Size:
    if name not in weights:
        raise InputError(f"It lacks {name}. Is it a whole checkpoint of salesforce/BLIP?")
    if weights[name].ndim != dimensions:
        raise InputError(f"{name} has shape {list(weights[name].shape)}, not {dimensions} dimensions.")
    return weights[name].shape
