"""With `model_init`, each `train()` starts from a new model, and each trial of a search has its own flags."""

import copy
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from transformers import set_seed

from hf_multiloss.common.errors import InputError
from hf_multiloss.training.arguments import MultiLossArguments


class FreshStarts:
    """Keeps what a run would change as it was given."""

    def __init__(
        self, args: MultiLossArguments, processor: Any, losses: Any, options: Mapping[str, Any]
    ) -> None:
        if args.deepspeed_plugin:
            raise InputError(
                "model_init does not work with DeepSpeed, which holds on to each model. Pass a model."
            )
        if any(options.get("optimizers", ())):
            raise InputError(
                "Each new model needs a new optimizer. Pass optimizer_cls_and_kwargs beside model_init."
            )
        self._args, self._processor = args, processor
        self._choices: Mapping[str, Any] = {}
        self._untouched = copy.deepcopy((vars(processor), losses))

    def note_edits(self, planned: MultiLossArguments, now: MultiLossArguments) -> None:
        """What the user has set in `trainer.args` counts as given, such as the best values of a search."""
        names = (one.name for one in fields(now) if one.init)
        edits = {name: getattr(now, name) for name in names if getattr(now, name) != getattr(planned, name)}
        self._args = replace(self._args, **edits) if edits else self._args
        self._choices = {name: value for name, value in self._choices.items() if name not in edits}

    def next(self, choices: Mapping[str, Any] | None = None) -> tuple[MultiLossArguments, Any]:
        """Puts the processor back, and gives the arguments and the losses. Then the seed is set.

        As in `Trainer`, the last trial's choices stay after a search.
        """
        if unknown := [name for name in choices or () if not hasattr(self._args, name)]:
            raise InputError(f'hp_space gives "{unknown[0]}", but no argument is called so.')
        self._choices = self._choices if choices is None else choices
        processor, losses = copy.deepcopy(self._untouched)
        vars(self._processor).update(processor)
        args = replace(self._args, **self._choices) if self._choices else self._args
        set_seed(args.seed)
        return args, losses
