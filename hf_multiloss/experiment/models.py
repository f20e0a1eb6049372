"""A recipe's starting model: the user's, or the demo's."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, set_seed

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.batches.ids import tokenize
from hf_multiloss.data.check import TextLimits
from hf_multiloss.experiment.demo import scenes
from hf_multiloss.experiment.demo.models import tiny_blip, tiny_dual_encoder
from hf_multiloss.experiment.flags import RecipeArguments
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.models.dual_encoder import DualEncoder
from hf_multiloss.models.pretrained import load_processor, opening
from hf_multiloss.models.vocabulary import can_be_extended
from hf_multiloss.training.arguments.arguments import MultiLossArguments


def load_blip(recipe: RecipeArguments, args: MultiLossArguments, default: str) -> tuple[MultiLossBlip, Any]:
    """The model and its processor, at `--image_size`. The demo's is tiny and untrained."""
    if recipe.backbones:
        raise InputError("Only recipes/dual_encoder.py takes backbones. Give --model_name_or_path.")
    set_seed(args.seed)
    if recipe.starts_from_nothing:
        return _resized(recipe, *tiny_blip(scenes.WORDS + scenes.QUESTION_WORDS, scenes.SIDE))
    name = recipe.model_name_or_path or default
    return _resized(recipe, MultiLossBlip.from_pretrained(name), load_processor(name))


def load_dual_encoder(recipe: RecipeArguments, args: MultiLossArguments) -> tuple[DualEncoder, Any]:
    """As `load_blip`: a saved model, or a new one over two backbones."""
    name, backbones = recipe.model_name_or_path, recipe.backbones
    if name and backbones:
        raise InputError("Give --model_name_or_path for a saved dual encoder, or backbones, but not both.")
    set_seed(args.seed)
    if recipe.starts_from_nothing:
        return _resized(recipe, *tiny_dual_encoder(scenes.WORDS, scenes.SIDE))
    if name:
        return _resized(recipe, DualEncoder.from_pretrained(name), load_processor(name))
    return _resized(recipe, DualEncoder.from_backbones(**backbones), DualEncoder.processor_for(**backbones))  # type: ignore[arg-type]


def _resized(recipe: RecipeArguments, model: Any, processor: Any) -> tuple[Any, Any]:
    if recipe.image_size is not None:
        model.set_image_size(recipe.image_size, processor)
    return model, processor


def open_text_limits(name: str, prompt: str | None = None, extend_vocabulary: bool = True) -> TextLimits:
    """`name` is a checkpoint or a text backbone. Without a `prompt`, the checkpoint's counts."""
    with opening("tokenizer", name):
        config = PreTrainedConfig.get_config_dict(name)[0]
        tokenizer = AutoTokenizer.from_pretrained(name)
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise InputError(f'"{name}" lacks its tokenizer. Save the processor there too.')
    to_ids = partial(tokenize, SimpleNamespace(tokenizer=tokenizer))
    positions = config.get("text_config", config).get("max_position_embeddings", tokenizer.model_max_length)
    prompt = config.get("multiloss", {}).get("prompt") if prompt is None else prompt
    return TextLimits(
        to_ids,
        positions,
        len(to_ids([prompt])[0]) - 2 if prompt else 0,
        tokenizer.unk_token_id,
        extend_vocabulary and can_be_extended(tokenizer),
    )
