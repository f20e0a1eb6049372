"""A recipe's data: the user's or the demo's, cut to size and checked."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset

from hf_multiloss.common.errors import MAX_LISTED, InputError, counted, listing
from hf_multiloss.common.flags import listed
from hf_multiloss.common.folders import user_path
from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.processes import from_all_processes, on_first_process
from hf_multiloss.data.bad_records import describe, skip_or_refuse
from hf_multiloss.data.check import check, collecting_notices, probe_images
from hf_multiloss.data.fingerprint import Fingerprint
from hf_multiloss.data.formats.text import read_bytes
from hf_multiloss.data.joining import marked, read_joined
from hf_multiloss.data.labels import add_labels
from hf_multiloss.data.lengths import WITHOUT_A_MODEL, TextLimits
from hf_multiloss.data.load import Reading, read_source
from hf_multiloss.data.options import DataOptions, options_in
from hf_multiloss.data.records import entries_of
from hf_multiloss.data.sources.streams import hold_out_start, hold_out_start_by_position, start_of
from hf_multiloss.data.splits import MAX_HELD_OUT, hold_out, hold_out_by_position, sample, split_to_score
from hf_multiloss.experiment.demo import scenes
from hf_multiloss.experiment.demo.scenes import DEMO_FOLDER, DEMO_SCENES
from hf_multiloss.experiment.flags import RecipeArguments
from hf_multiloss.models.backbones import DEFAULT_TEXT
from hf_multiloss.models.config import Contents
from hf_multiloss.models.pretrained import read_config
from hf_multiloss.models.text_limits import open_text_limits
from hf_multiloss.tasks import TextKind
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.checkpoints.run_folder import RunFolder

SEE_ALL = "`hf-multiloss check` lists them all."

SHUFFLE_BUFFER = 1000
OTHER_SET = re.compile(r"set\d+")


class DemoSplits(dict[str, Any]):
    """The generated scenes."""


def load_splits(recipe: RecipeArguments, args: MultiLossArguments) -> dict[str, Any]:
    """`train`, `validation`, and `test` with `--do_predict`, cut to the sample limits and checked.

    Each `--eval_dataset_name` adds a set: `set1`, `set2` and so on. With `--streaming`, train is a stream and
    the others are lists.
    """
    folder = Path(args.output_dir)
    others = {f"set{number}": name for number, name in enumerate(listed(recipe.eval_dataset_name), 1)}
    files = [*recipe.sources, *others.values()]
    files += filter(None, (recipe.image_folder, recipe.labels_file, recipe.answers_file, recipe.config))
    wishes = args.resume_from_checkpoint, args.overwrite_output_dir, recipe.model_name_or_path, files
    # The trainer would refuse too, but only once the data is read and the model loaded.
    checkpoint = on_first_process(partial(RunFolder(folder).claim, *wishes)).checkpoint
    by_position = _holds_out_by_position(recipe, checkpoint)
    source = recipe.dataset_name
    if source is None:
        args.say("No --dataset_name was given, so this is the demo, on generated scenes.")
        source = str(folder / DEMO_FOLDER)
        with args.main_process_first(local=False):
            if args.process_index == 0:
                scenes.write_scenes(Path(source), DEMO_SCENES, recipe.task.answers)
    with collecting_notices() as notices:
        found = read_data(recipe, source)
        if isinstance(found, Reading):
            stream, reading = None, _cut_to_limits(found, recipe, args, by_position)
        else:
            stream, reading = _cut_streams(source, found, recipe, args, by_position)
        for name, other in others.items():
            reading = _with_other_set(reading, name, other, recipe, args)
    data = checked(reading, notices, recipe.task.texts, _text_limits(recipe, args), args)
    if recipe.labels_file is not None:
        data |= add_labels({split: data[split] for split in data if split not in others}, recipe.labels_file)
    if recipe.streaming:
        if stream is None:  # Files are often sorted by class, which a buffer would not undo.
            stream = data.pop("train").shuffle(args.sampling_seed, keep_in_memory=True).to_iterable_dataset()
        shuffled = stream.shuffle(args.sampling_seed, buffer_size=SHUFFLE_BUFFER)
        data = {"train": shuffled, **{split: list(records) for split, records in data.items()}}
    return DemoSplits(data) if recipe.dataset_name is None else data


def read_data(recipe: RecipeArguments, default: str = "") -> Any:
    """All of `--dataset_name`: a `Reading`, or streams."""
    if (sources := recipe.sources or [default])[1:]:
        return read_joined(sources, options_in(recipe))
    return read_source(sources[0], options_in(recipe), recipe.streaming)


def fingerprint_source(recipe: RecipeArguments) -> dict[str, Fingerprint]:
    """Of each whole split, or of a stream's start."""
    if recipe.dataset_name is None:
        return {}
    with collecting_notices():  # the run will tell them
        found = read_data(recipe)
    if not isinstance(found, Reading):
        splits = {split: list(islice(stream, MAX_HELD_OUT)) for split, stream in found.items()}
        return {split: Fingerprint.of(records) for split, records in splits.items()}
    prints = {split: Fingerprint.of(records) for split, records in found.data.items()}
    for file in filter(None, (recipe.labels_file, recipe.answers_file)):
        prints[file] = Fingerprint(0, stable_key(read_bytes(user_path(file))), [])
    return prints


def _holds_out_by_position(recipe: RecipeArguments, checkpoint: Path | None) -> bool:
    """As the run that made the starting weights did, or they would be scored on images that they know."""
    if recipe.hold_out_by_position is not None:
        return recipe.hold_out_by_position
    with suppress(InputError):  # loading the model will say what is wrong with it
        if start := checkpoint or recipe.model_name_or_path:
            return Contents(recipe.task).updated(read_config(start, {}).get("multiloss")).hold_out is None
    return False


def _cut_to_limits(
    reading: Reading, recipe: RecipeArguments, args: MultiLossArguments, by_position: bool
) -> Reading:
    data, seed = dict(reading.data), args.sampling_seed
    limits = _limits(recipe, args)
    try:
        _require_splits(reading.source, data, limits)
        if "validation" not in data:
            data["train"], data["validation"] = (
                hold_out_by_position(data["train"], seed) if by_position else hold_out(data["train"])
            )
            _say_held_out(data["validation"], args)
    except InputError:
        if reading.problems:  # The bad rows may be why so little is left.
            return reading._replace(data={})
        raise
    return reading._replace(data={split: sample(data[split], limit, seed) for split, limit in limits.items()})


def _with_other_set(
    reading: Reading, name: str, source: str, recipe: RecipeArguments, args: MultiLossArguments
) -> Reading:
    """The data options are those of the training data, so they do not apply."""
    other, data = marked(read_source(source, DataOptions()), name), dict(reading.data)
    if other.data and data:
        trains = len(listed([*recipe.sources, source])) == len(recipe.sources)
        split, records = split_to_score(
            source, other.data, "validation" * (trains and "test" not in other.data)
        )
        data[name] = sample(records, recipe.max_eval_samples, args.sampling_seed)
        args.say(f"{name} is the {split} split of {source}.")
    return Reading(reading.source, data, reading.problems + other.problems, reading.bad_rows + other.bad_rows)


def _cut_streams(
    source: str,
    streams: dict[str, IterableDataset],
    recipe: RecipeArguments,
    args: MultiLossArguments,
    by_position: bool,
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
            divide = hold_out_start_by_position if by_position else hold_out_start
            train, data[split] = divide(train, f"{source}, held out", limit or MAX_HELD_OUT)
            _say_held_out(data[split], args)
            if not by_position:
                args.say("They are the first of a tenth of the stream, none of which trains.")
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
                f'Choose one with --{split}_split, or rename a file or folder so that it says "{split}".'
            )


def _say_held_out(validation: Any, args: MultiLossArguments) -> None:
    held = "1 image is" if len(validation) == 1 else f"{len(validation):,} images are"
    args.say(f"The data has no validation split, so {held} held out.")


def _text_limits(recipe: RecipeArguments, args: MultiLossArguments) -> TextLimits:
    default = recipe.default_model if recipe.task.stock_class else DEFAULT_TEXT
    name = recipe.model_name_or_path or recipe.text_model_name_or_path or default
    if name and not recipe.starts_from_nothing:
        # Loading the model will say what is wrong with it. The data's problems need not wait for that.
        with suppress(InputError):
            return open_text_limits(name, args.prompt, args.extend_vocabulary and not args.freeze_text)
    return WITHOUT_A_MODEL


def checked(
    reading: Reading, notices: Sequence[str], kind: TextKind, limits: TextLimits, args: MultiLossArguments
) -> dict[str, Dataset]:
    """The processes share the work, and reach one verdict.

    Says what it finds. Gives the usable records, if there are no others or these may be skipped.
    """
    source, data = reading.source, reading.data
    if len(set(from_all_processes((len(reading.problems), *map(len, data.values()))))) > 1:
        raise InputError(f"{source} is not the same for all processes. Copy all of it to every machine.")
    for records in data.values():
        if len(records):  # These say which recipe suits the other kind of text.
            entries_of(records[0], kind)
    shares = from_all_processes(probe_images(data, args.process_index, args.world_size))
    findings = check(data, {key: probe for share in shares for key, probe in share.items()}, limits, [kind])
    if findings.summary:
        args.say(f"Checked {source}:\n{listing(findings.summary, None)}")
    if notices or findings.notices:
        args.say(f"Notices:\n{listing([*findings.notices, *notices])}")
    problems = reading.problems + findings.problems
    if problems:
        described = describe(source, problems) + f"\n{SEE_ALL}" * (len(problems) > MAX_LISTED)
        emptied = " and ".join(split for split, records in findings.data.items() if not len(records))
        too_little = None if data else "Too little is left to train on"
        skip_or_refuse(
            described,
            args.skip_bad_records,
            f"Nothing usable is left of {emptied}" if emptied else too_little,
        )
        lost = {
            "bad row": reading.bad_rows,
            "unreadable image": findings.bad_images,
            "long text": findings.long_texts,
        }
        skipped = ", ".join(counted(count, name) for name, count in lost.items() if count)
        args.say(f"{described}\nSkipped {skipped}.")
    return findings.data
