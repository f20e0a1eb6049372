"""The weighted sum of a model's losses."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from hf_multiloss.common.errors import InputError
from hf_multiloss.objective.features import Features
from hf_multiloss.objective.loss import Loss, check_weights
from hf_multiloss.objective.step import Batch, Place, Step
from hf_multiloss.objective.towers import Towers


@dataclass
class MultiLossOutput(ModelOutput):
    """Under a trainer, `loss` and `losses` are parts that sum to the step's over its micro-batches."""

    loss: Tensor | None = None  # the weighted sum
    losses: dict[str, Tensor] | None = None  # unweighted, with gradient
    logs: dict[str, Tensor] | None = None  # what the losses log, such as `itm_accuracy`
    embeddings: dict[str, Tensor] | None = None  # of a first pass
    image_states: Tensor | None = None  # of each image's first token, if a loss asked for the images


class SavedState(nn.Module):
    """Holds a loss's tensors from a checkpoint while that loss is off, so that they are saved again."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for child, inner in _by_first_name(tensors).items():
            if "" in inner:
                self.register_buffer(child, inner[""].detach().clone())
            else:
                self.add_module(child, SavedState(inner))


class Objective(nn.ModuleDict):
    """A model's losses. They are its children, so that wrappers and optimizers see their parameters."""

    def __init__(self, saved: Mapping[str, Tensor]) -> None:
        super().__init__({name: SavedState(state) for name, state in _by_first_name(saved).items()})
        self._overruled: Mapping[str, float] = {}

    @property
    def weights(self) -> dict[str, float]:
        """Of the active losses. A run may overrule a loss's own, which stays as the user set it."""
        own = {name: loss.weight for name, loss in self.items() if isinstance(loss, Loss)}
        return {name: used for name in own if (used := self._overruled.get(name, own[name])) > 0}

    @property
    def active(self) -> dict[str, Loss]:
        return {name: cast(Loss, self[name]) for name in self.weights}

    @property
    def parts(self) -> set[str]:
        return {part for loss in self.active.values() for part in loss.parts}

    @property
    def looks_across_step(self) -> bool:
        return any(loss.whole_step for loss in self.active.values())

    def replace(
        self,
        losses: Mapping[str, Loss],
        embedding_width: int,
        records: Callable[[], Iterable],
        weights: Mapping[str, float],
    ) -> None:
        """Makes these the losses. Each takes up the state kept under its name; other state stays kept."""
        for name, loss in losses.items():
            if not isinstance(loss, Loss):
                raise InputError(f'The loss "{name}" is a {type(loss).__name__}, not an instance of Loss.')
            if not name.isidentifier() or (hasattr(self, name) and name not in self):
                raise InputError(f'"{name}" cannot name a loss. Choose another word, such as "my_loss".')
        check_weights(used := {name: weights.get(name, loss.weight) for name, loss in losses.items()})

        kept = _by_first_name(self.state_dict())
        previous = dict(self.items())
        self.clear()
        self._overruled = weights
        for name, loss in losses.items():
            if used[name] > 0:
                loss.set_up(embedding_width, records())
                if name in kept and loss is not previous[name]:
                    loss.restore(kept[name])
                self[name] = loss
        self.update({name: SavedState(state) for name, state in kept.items() if name not in self})

    def start_step(self, towers: Towers) -> None:
        for loss in self.active.values():
            loss.start_step(towers)

    @property
    def run_state(self) -> dict[str, Tensor]:
        states = {name: loss.run_state for name, loss in self.active.items()}
        return {f"{name}.{key}": value for name, state in states.items() for key, value in state.items()}

    def load_run_state(self, tensors: Mapping[str, Tensor]) -> None:
        states = _by_first_name(tensors)
        for name, loss in self.active.items():
            loss.run_state = states.get(name, {})

    def forward(
        self, towers: Towers, batch: Batch, place: Place | None, images: Any, first_pass: bool
    ) -> MultiLossOutput:
        """Without a place, the batch is a step of its own."""
        active = self.active
        if not active:
            raise InputError("The model has no losses. Call `model.set_losses({name: loss})` first.")
        if place is None:
            place = Step([batch], seed=int(torch.randint(2**62, ()))).places[0]
            if self.training:
                self.start_step(towers)
        features = Features(towers, batch, place, active, images)
        if first_pass:
            return MultiLossOutput(embeddings=features.pair_embeds | self._rows_for_step(features))
        if len(place.step.places) == 1:  # there was no first pass
            for name, rows in self._rows_for_step(features).items():
                place.step.share(name, [rows])
        tables = _by_first_name(place.step.embeddings)
        logs: dict[str, Tensor] = {}
        values, part_of_whole = {}, place.step.share_of_pairs / len(place.step.spans)
        for name, loss in active.items():
            features.for_whole_step = loss.whole_step
            features.step_tables = tables.get(name, {})
            features.logged = {}
            value, share = loss(features), part_of_whole if loss.whole_step else 1
            if not isinstance(value, Tensor) or value.ndim:
                raise InputError(
                    f'The loss "{name}" must return one number, such as `features.mean(values)`.'
                )
            values[name] = value * share
            logs |= {f"{name}_{key}": figure * share for key, figure in features.logged.items()}
        total = torch.stack([weight * values[name] for name, weight in self.weights.items()]).sum()
        return MultiLossOutput(loss=total, losses=values, logs=logs, image_states=features.first_tokens)

    @torch.no_grad()
    def _rows_for_step(self, features: Features) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": rows
            for name, loss in self.active.items()
            for key, rows in loss.rows_for_step(features).items()
        }


def _by_first_name(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        first, _, rest = key.partition(".")
        groups.setdefault(first, {})[rest] = tensor
    return groups
