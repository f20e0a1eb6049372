"""A recipe's data and starting model: the user's, or the demo's."""

from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import set_seed

from hf_multiloss.data import scenes
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.labels import add_labels
from hf_multiloss.data.loading import load_image_text
from hf_multiloss.data.splits import hold_out, sample
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.models.dual_encoder import DualEncoder
from hf_multiloss.models.opening import load_processor
from hf_multiloss.models.scratch import tiny_blip, tiny_dual_encoder
from hf_multiloss.training import run_folder
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.command_line import RecipeArguments

DEMO_SCENES = {"train": 2000, "validation": 100, "test": 100}
DEMO_FOLDER = "_scenes"


def load_splits(
    recipe: RecipeArguments, args: MultiLossArguments, questions: bool = False
) -> dict[str, Dataset]:
    """`train`, `validation`, and `test` with `--do_predict`, cut to the sample limits.

    The demo's scenes have captions and labels, or `questions`.
    """
    folder = Path(args.output_dir)
    run_folder.claim(folder, args.resume_from_checkpoint, args.overwrite_output_dir)
    source = recipe.dataset_name
    if source is None:
        args.say("No --dataset_name was given, so this is the demo, on generated scenes.")
        source = str(folder / DEMO_FOLDER)
        with args.main_process_first(local=False):
            if args.process_index == 0:
                scenes.write_scenes(Path(source), DEMO_SCENES, questions)
    data = dict(load_image_text(source))

    for split in ("train", "test") if args.do_predict else ("train",):
        if split not in data:
            raise InputError(f'"{source}" has no {split} split, only {", ".join(data)}.')
    seed = args.sampling_seed
    if "validation" not in data:
        data["train"], data["validation"] = hold_out(data["train"], seed)
        args.say(f"The data has no validation split, so {len(data['validation'])} images are held out.")
    limits = {"train": recipe.max_train_samples, "validation": recipe.max_eval_samples}
    if args.do_predict:
        limits["test"] = recipe.max_eval_samples
    data = {split: sample(data[split], limit, seed) for split, limit in limits.items()}
    if recipe.labels_file is not None:
        data = add_labels(data, recipe.labels_file)
    args.say("Images: " + ", ".join(f"{len(records)} {split}" for split, records in data.items()))
    return data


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
