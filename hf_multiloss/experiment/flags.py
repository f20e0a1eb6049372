"""A recipe's flags, from the command line and a YAML file."""

import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.flags import Parser, flag, listed
from hf_multiloss.data.formats.text import read_candidates
from hf_multiloss.data.options import DataOptions
from hf_multiloss.experiment.demo.scenes import DEMO_TRAINING
from hf_multiloss.experiment.help import help_by_topic
from hf_multiloss.objective.loss import Loss
from hf_multiloss.tasks import CAPTION, Task, task_called
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.arguments.unsupported import refuse_flags_of_other_tasks
from hf_multiloss.training.plan.losses import choose_losses


@dataclass
class RecipeArguments(DataOptions):
    """What to train, and on what."""

    dataset_name: str | None = flag(
        None, "Annotation file, folder or Hub name; may be repeated. Without it, the demo runs."
    )
    eval_dataset_name: str | None = flag(None, "Another set to score, before and after; may be repeated.")
    model_name_or_path: str | None = flag(None, "The checkpoint to start from: a folder or Hub name.")
    vision_model_name_or_path: str | None = flag(None, "A new dual encoder's image backbone.")
    text_model_name_or_path: str | None = flag(None, "A new dual encoder's text backbone.")
    labels_file: str | None = flag(None, "A table of image and label.")
    answers_file: str | None = flag(None, "The answer_candidates, one on each line or as a JSON list.")
    image_size: int | None = flag(None, "Side of the images in pixels. By default the checkpoint's.")
    max_train_samples: int | None = flag(None, "Train on a seeded random subset of this many images.")
    max_eval_samples: int | None = flag(None, "Evaluate on a seeded random subset of this many images.")
    hold_out_by_position: bool | None = flag(
        None, "Choose validation images as the first release did. By default if the starting model's run did."
    )
    streaming: bool = flag(False, "Read the training data as it is used. Needs --max_steps.")
    config: str | None = flag(None, "A YAML file of flags. The command line overrides it.")

    # No flags: `parse_flags` sets them.
    task: Task = field(default_factory=lambda: CAPTION, init=False)
    default_model: str | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        for name in ("max_train_samples", "max_eval_samples"):
            if (limit := getattr(self, name)) is not None and limit < 1:
                raise InputError(
                    f"--{name} is {limit}, which leaves no records. Give 1 or more, or no limit."
                )

    @property
    def sources(self) -> list[str]:
        return listed(self.dataset_name)

    @property
    def backbones(self) -> dict[str, str]:
        named = {"vision": self.vision_model_name_or_path, "text": self.text_model_name_or_path}
        return {role: name for role, name in named.items() if name is not None}

    @property
    def starts_from_nothing(self) -> bool:
        """True of the demo, unless it is given a model."""
        return not (self.dataset_name or self.model_name_or_path or self.backbones)


class _Parser(Parser, HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse would print the usage first, which runs to hundreds of lines.
        raise InputError(f"{message}. See --help.")


def parse_flags(
    arguments: Sequence[str] | None = None,
    task: str = "caption",
    default_model: str | None = None,
    demo: Mapping[str, Any] | None = None,
    losses: Mapping[str, Loss] | None = None,
) -> tuple[RecipeArguments, MultiLossArguments]:
    """Reads the flags, by default the command line's, and refuses any that do not suit the task.

    Args:
        default_model: The checkpoint to start from if the flags name data but no model.
        demo: Defaults for the demo, which runs when neither is named.
        losses: The recipe's own, if `--loss_weights` may name others than the preset's.
    """
    if wishes := {"-h", "--help", "--help_all"} & {*(sys.argv[1:] if arguments is None else arguments)}:
        print(
            _parser().format_help()
            if "--help_all" in wishes
            else help_by_topic(RecipeArguments, MultiLossArguments)
        )
        sys.exit(0)
    parser, from_file = _parser_with_config(arguments)
    named = vars(parser.parse_args(arguments))
    if RecipeArguments(**{name: named[name] for name in _flags_of(RecipeArguments)}).starts_from_nothing:
        parser.set_defaults(**{**DEMO_TRAINING, **(demo or {}), **from_file})
    try:
        recipe, args = parser.parse_args_into_dataclasses(arguments, look_for_args_file=False)
    except ValueError as error:  # how TrainingArguments reports flags that do not go together
        raise InputError(str(error)) from error
    # Trackers such as wandb upload the command line.
    sys.argv[:] = [word.replace(args.hub_token, "<token>") if args.hub_token else word for word in sys.argv]
    recipe.task, recipe.default_model = task_called(task), default_model
    if recipe.streaming and args.max_steps < 1:
        raise InputError("A stream has no length, so --streaming needs --max_steps.")
    if recipe.streaming and (recipe.sources[1:] or recipe.eval_dataset_name):
        raise InputError("--streaming reads one dataset. Leave it out, or give only one.")
    if recipe.hold_out_by_position and recipe.sources[1:]:
        raise InputError("--hold_out_by_position repeats a run on one dataset. Leave it out.")
    if recipe.answers_file is not None:
        args.answer_candidates = [*(args.answer_candidates or []), *read_candidates(recipe.answers_file)]
    # The trainer would refuse these too, but only once the data is read and the model loaded.
    refuse_flags_of_other_tasks(recipe.task, args)
    choose_losses(losses or task, args)
    return recipe, args


def given_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """Those that the command line or its YAML file names, even with their usual value."""
    parser, from_file = _parser_with_config(arguments)
    unset = Namespace(**dict.fromkeys(vars(parser.parse_args([])), MISSING))
    named = vars(parser.parse_args(arguments, unset))
    return from_file | {name: value for name, value in named.items() if value is not MISSING}


def _parser() -> _Parser:
    return _Parser([RecipeArguments, MultiLossArguments], allow_abbrev=False)  # type: ignore[list-item]


def _parser_with_config(arguments: Sequence[str] | None) -> tuple[_Parser, dict[str, Any]]:
    parser = _parser()
    config = parser.parse_args(arguments).config
    from_file = _read_config(Path(config)) if config else {}
    parser.set_defaults(**from_file)
    return parser, from_file


def _flags_of(kind: type) -> list[str]:
    return [one.name for one in fields(kind) if one.init]


def _read_config(path: Path) -> dict[str, Any]:
    try:
        values, as_typed = (
            yaml.load(path.read_bytes(), loader) for loader in (yaml.SafeLoader, yaml.BaseLoader)
        )
    except (OSError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"--config {path}: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f'{path} must hold lines such as "learning_rate: 2e-5".')
    known = {*_flags_of(RecipeArguments), *_flags_of(MultiLossArguments)}
    if unknown := [name for name in values if name not in known]:
        raise InputError(f'{path}: no flag is called "{unknown[0]}". See --help.')
    if isinstance(weights := values.get("loss_weights"), dict):
        values["loss_weights"] = as_typed["loss_weights"] = ",".join(
            f"{name}={weight}" for name, weight in weights.items()
        )
    # Single values go to argparse as they were typed. YAML would read `no` as false, and `007` as 7.
    return {
        name: value if isinstance(value, list | dict) else as_typed[name]
        for name, value in values.items()
        if value is not None
    }
