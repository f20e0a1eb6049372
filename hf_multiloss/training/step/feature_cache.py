"""A frozen vision tower gives an image the same features in every pass, epoch and evaluation."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.precision import autocast
from hf_multiloss.common.transfers import upload
from hf_multiloss.objective.autograd import leaving_no_trace
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.hardware.device import GIB
from hf_multiloss.training.hardware.zero import zero_stage

Keeping = Literal["always", "once", "never"]


@torch.no_grad()
def encode(model: Any, args: MultiLossArguments, pixel_values: Tensor) -> Tensor:
    """The vision tower's output, on the model's device."""
    with autocast(args.device, args.precision):
        return model.image_states(upload(pixel_values, model.device))


class FeatureCache:
    """Keeps features on the host, by a hash of the pixels, until `feature_cache_gb` is full.

    None is ever dropped for a newer one: epochs come round in a cycle, so it would be missed before its turn.
    It lasts for one `train()`, since outside that the tower's weights may change.
    """

    def __init__(self, model: Any, args: MultiLossArguments) -> None:
        self._model, self._args = model, args
        self._encode = partial(encode, model, args)
        # Under ZeRO-3 every process must run the tower, whatever it has kept.
        self._is_usable = args.feature_cache_gb > 0 and zero_stage(args) < 3
        self._kept: dict[int, Tensor] = {}
        self._ahead: dict[int, Tensor] = {}  # each is used once
        self._was_tried = False

    def is_usable(self) -> bool:
        """No longer once the tower has been seen to train. A callback may thaw it."""
        self._is_usable &= not any(weight.requires_grad for weight in self._model.vision_model.parameters())
        return self._is_usable

    def states(self, pixel_values: Tensor, keep: Keeping = "always") -> Tensor:
        """As `encode`, but only of the images that are not kept."""
        if not self.is_usable():
            return self._encode(pixel_values)
        with ThreadPoolExecutor() as pool:  # in one thread, hashing would take as long as a fast GPU's pass
            keys = list(pool.map(_key_of, pixel_values))
        found = {key: self._kept[key] for key in keys if key in self._kept}
        found |= {key: self._ahead.pop(key) for key in set(keys) if key in self._ahead}
        if missing := {key: row for row, key in enumerate(keys) if key not in found}:
            found.update(zip(missing, self._encode(pixel_values[list(missing.values())]), strict=True))
        for key in [key for key in found if key not in self._kept and keep != "never"]:
            count = len(self._kept) + len(self._ahead) + 1
            if count * found[key].nbytes <= self._args.feature_cache_gb * GIB:
                (self._kept if keep == "always" else self._ahead)[key] = found[key].to("cpu", copy=True)
        return torch.stack([upload(found[key], self._model.device) for key in keys])

    def supply(self, batches: Sequence[dict[str, Any]], repeats: bool, has_extra_pass: bool) -> None:
        """Gives a training step's micro-batches their `image_states`, if they will be needed twice.

        That is so with a first pass or a measurement, if the next epoch `repeats` the pixels, or if the heads
        were solved on them.
        """
        if self.is_usable() and not self._was_tried:
            self._is_usable, self._was_tried = self._is_same_in_training(batches[0]["pixel_values"][:1]), True
        is_known = repeats or bool(self._ahead)
        for batch in batches if self._is_usable and (is_known or has_extra_pass) else ():
            pixels = batch["pixel_values"]
            states = (
                self.states(pixels, "always" if repeats else "never") if is_known else self._encode(pixels)
            )
            batch["image_states"] = states if len(batches) == 1 else states.cpu()

    def _is_same_in_training(self, pixel_values: Tensor) -> bool:
        """False with dropout or live batch-norm statistics, which a backbone may have under any name."""
        with leaving_no_trace(self._model):
            self._model.eval()
            evaluated = self._encode(pixel_values)
            self._model.train()
            return torch.equal(evaluated, self._encode(pixel_values))


def _key_of(pixels: Tensor) -> int:
    return stable_key(str(pixels.shape), pixels.cpu().float().numpy().tobytes())
