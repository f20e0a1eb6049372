"""A recipe's starting model: the user's, or the demo's."""

from typing import Any

from transformers import set_seed

from hf_multiloss.common.errors import InputError
from hf_multiloss.experiment.demo import scenes
from hf_multiloss.experiment.demo.models import tiny_blip, tiny_dual_encoder
from hf_multiloss.experiment.flags import RecipeArguments
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.models.config import BY_CONTENT
from hf_multiloss.models.dual_encoder import DualEncoder
from hf_multiloss.models.pretrained import load_processor
from hf_multiloss.training.arguments import MultiLossArguments


def load_model(recipe: RecipeArguments, args: MultiLossArguments) -> tuple[Any, Any]:
    """The model and its processor, at `--image_size`. The demo's is tiny and untrained."""
    set_seed(args.seed)
    model, processor = (_load_blip if recipe.task.stock_class else _load_dual_encoder)(recipe)
    if recipe.image_size is not None:
        model.set_image_size(recipe.image_size, processor)
    if recipe.hold_out_by_position is not None:
        model.contents.hold_out = None if recipe.hold_out_by_position else BY_CONTENT
    return model, processor


def _load_blip(recipe: RecipeArguments) -> tuple[Any, Any]:
    if recipe.backbones:
        raise InputError("Only recipes/dual_encoder.py takes backbones. Give --model_name_or_path.")
    if recipe.starts_from_nothing:
        return tiny_blip(scenes.WORDS + scenes.QUESTION_WORDS, scenes.SIDE)
    if not (name := recipe.model_name_or_path or recipe.default_model):
        raise InputError("This recipe has no default model. Give --model_name_or_path.")
    return MultiLossBlip.from_pretrained(name), load_processor(name)


def _load_dual_encoder(recipe: RecipeArguments) -> tuple[Any, Any]:
    """A saved one, or a new one over two backbones."""
    backbones: Any = recipe.backbones
    if recipe.model_name_or_path and backbones:
        raise InputError("Give --model_name_or_path for a saved dual encoder, or backbones, but not both.")
    if recipe.starts_from_nothing:
        return tiny_dual_encoder(scenes.WORDS, scenes.SIDE)
    if not backbones and (name := recipe.model_name_or_path or recipe.default_model):
        return DualEncoder.from_pretrained(name), load_processor(name)
    return DualEncoder.from_backbones(**backbones), DualEncoder.processor_for(**backbones)
