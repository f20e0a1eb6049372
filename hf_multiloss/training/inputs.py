"""A recipe's data and starting model: the user's, or the demo's."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from datasets import IterableDataset
from transformers import set_seed

from hf_multiloss.data import scenes
from hf_multiloss.data.checking import WITHOUT_A_MODEL, TextLimits, collecting_notices
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.labels import add_labels
from hf_multiloss.data.loading import Reading, read_source
from hf_multiloss.data.options import options_in
from hf_multiloss.data.splits import MAX_HELD_OUT, hold_out, sample
from hf_multiloss.data.streaming import hold_out_start, start_of
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.models.dual_encoder import DualEncoder
from hf_multiloss.models.opening import load_processor
from hf_multiloss.models.scratch import tiny_blip, tiny_dual_encoder
from hf_multiloss.training import run_folder
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.command_line import RecipeArguments
from hf_multiloss.training.text_limits import open_text_limits
from hf_multiloss.training.vetting import vet

DEMO_SCENES = {"train": 2000, "validation": 100, "test": 100}
# The demo's model is tiny and starts from nothing.
DEMO_TRAINING = {
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 16,
    "per_device_eval_batch_size": 32,
    "logging_steps": 100,
}
DEMO_FOLDER = "_scenes"
SHUFFLE_BUFFER = 1000


def load_splits(
    recipe: RecipeArguments, args: MultiLossArguments, default: str | None = None, questions: bool = False
) -> dict[str, Any]:
    """`train`, `validation`, and `test` with `--do_predict`, cut to the sample limits and checked.

    `default` names the model whose tokenizer counts if the flags name none. The run uses captions, or
    `questions`. With `--streaming`, train is a stream and the others are lists.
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
    with collecting_notices() as notices:
        found = read_source(source, options_in(recipe), recipe.streaming)
        if isinstance(found, Reading):
            stream, reading = None, _cut_to_limits(found, recipe, args)
        else:
            stream, reading = _cut_streams(source, found, recipe, args)
    kind: Any = "questions" if questions else "captions"
    data = vet(reading, notices, kind, _text_limits(recipe, args, default), args)
    if recipe.labels_file is not None:
        data = add_labels(data, recipe.labels_file)
    if not recipe.streaming:
        return data
    if stream is None:  # Files are often sorted by class, which a buffer would not undo.
        stream = data.pop("train").shuffle(args.sampling_seed, keep_in_memory=True).to_iterable_dataset()
    shuffled = stream.shuffle(args.sampling_seed, buffer_size=SHUFFLE_BUFFER)
    return {"train": shuffled, **{split: list(records) for split, records in data.items()}}


def _cut_to_limits(reading: Reading, recipe: RecipeArguments, args: MultiLossArguments) -> Reading:
    data, seed = dict(reading.data), args.sampling_seed
    limits = _limits(recipe, args)
    try:
        _require_splits(reading.source, data, limits)
        if "validation" not in data:
            data["train"], data["validation"] = hold_out(data["train"], seed)
            _say_held_out(data["validation"], args)
    except InputError:
        if reading.problems:  # The bad rows may be why so little is left.
            return reading._replace(data={})
        raise
    return reading._replace(data={split: sample(data[split], limit, seed) for split, limit in limits.items()})


def _cut_streams(
    source: str, streams: dict[str, IterableDataset], recipe: RecipeArguments, args: MultiLossArguments
) -> tuple[IterableDataset, Reading]:
    """The training stream, and the start of the others in memory."""
    if recipe.labels_file is not None:
        raise InputError(
            "--labels_file cannot label a stream. Give the data a label column, or drop --streaming."
        )
    limits = _limits(recipe, args)
    _require_splits(source, streams, limits)
    train, most = streams["train"], limits.pop("train")
    data, problems = {}, []
    for split, limit in limits.items():
        data[split], faults = start_of(streams.get(split, ()), f"{source}, {split}", limit or MAX_HELD_OUT)
        problems += faults
        if split == "validation" and not (len(data[split]) or faults):
            train, data[split] = hold_out_start(train, f"{source}, held out", limit or MAX_HELD_OUT)
            _say_held_out(data[split], args)
        elif not (len(data[split]) or faults):
            raise InputError(f'"{source}" has no {split} split.')
    return train if most is None else train.take(most), Reading(source, data, problems, len(problems))


def _limits(recipe: RecipeArguments, args: MultiLossArguments) -> dict[str, int | None]:
    evaluated = ("validation", "test") if args.do_predict else ("validation",)
    return {"train": recipe.max_train_samples, **dict.fromkeys(evaluated, recipe.max_eval_samples)}


def _require_splits(source: object, data: dict[str, Any], wanted: dict[str, Any]) -> None:
    for split in wanted:
        if split not in data and split != "validation":
            raise InputError(
                f'"{source}" has no {split} split, only {", ".join(data)}. '
                f'Add one, or rename a file or folder so that it says "{split}".'
            )


def _say_held_out(validation: Any, args: MultiLossArguments) -> None:
    args.say(f"The data has no validation split, so {len(validation)} images are held out.")


def _text_limits(recipe: RecipeArguments, args: MultiLossArguments, default: str | None) -> TextLimits:
    name = recipe.model_name_or_path or recipe.text_model_name_or_path or default
    if name and not recipe.starts_from_nothing:
        # Loading the model will say what is wrong with it. The data's problems need not wait for that.
        with suppress(InputError):
            return open_text_limits(name, args.prompt, args.extend_vocabulary and not args.freeze_text)
    return WITHOUT_A_MODEL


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
