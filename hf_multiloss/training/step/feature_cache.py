"""A frozen vision tower gives an image the same features in every pass, epoch, evaluation and run."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from hf_multiloss.common.keys import stable_key
from hf_multiloss.objective.autograd import leaving_no_trace
from hf_multiloss.training.arguments.arguments import MultiLossArguments
from hf_multiloss.training.hardware.device import GIB, autocast
from hf_multiloss.training.hardware.zero import zero_stage


class FrozenVision:
    """Keeps features on the host, by a hash of the pixels, until `feature_cache_gb` is full.

    None is ever dropped for a newer one: epochs come round in a cycle, so it would be missed before its turn.
    Make one for each training or evaluation, since it looks at the tower's weights only once.
    """

    def __init__(self, model: Any, args: MultiLossArguments) -> None:
        self._model, self._args = model, args
        # Under ZeRO-3 every process must run the tower, whatever it has kept.
        self._is_usable = args.feature_cache_gb > 0 and zero_stage(args) < 3 and self._is_frozen
        self._kept = _features_of(self._identity()) if self._is_usable else {}
        self._suits_training: bool | None = None

    def states(self, pixel_values: Tensor) -> Tensor:
        """The tower's output on the model's device, computed anew unless it is kept."""
        if not self._is_usable:
            return self._encode(pixel_values)
        with ThreadPoolExecutor() as pool:  # in one thread, hashing would take as long as a fast GPU's pass
            keys = list(pool.map(_key_of, pixel_values))
        missing = {key: row for row, key in enumerate(keys) if key not in self._kept}
        found = {key: self._kept[key] for key in keys if key in self._kept}
        if missing:
            found.update(zip(missing, self._encode(pixel_values[list(missing.values())]), strict=True))
        for key in missing:
            if (len(self._kept) + 1) * found[key].nbytes <= self._args.feature_cache_gb * GIB:
                self._kept[key] = found[key].to("cpu", copy=True)
        return torch.stack([found[key].to(self._model.device) for key in keys])

    def supply(self, batches: Sequence[dict[str, Any]], repeats: bool, has_extra_pass: bool) -> None:
        """Gives a training step's micro-batches their `image_states`, if they will be needed twice.

        That is so with a first pass or a measurement, or if the next epoch `repeats` the pixels.
        """
        self._is_usable &= self._is_frozen  # a callback may have thawed it
        if not self._is_usable or not (repeats or has_extra_pass):
            return
        if self._suits_training is None:
            self._suits_training = self._is_same_in_training(batches[0]["pixel_values"][:1])
        for batch in batches if self._suits_training else ():
            states = (self.states if repeats else self._encode)(batch["pixel_values"])
            batch["image_states"] = states if len(batches) == 1 else states.cpu()

    @property
    def _is_frozen(self) -> bool:
        return not any(weight.requires_grad for weight in self._model.vision_model.parameters())

    @torch.no_grad()
    def _encode(self, pixel_values: Tensor) -> Tensor:
        with autocast(self._args.device, self._args.precision):
            return self._model.image_states(pixel_values.to(self._model.device))

    def _is_same_in_training(self, pixel_values: Tensor) -> bool:
        """False with dropout or live batch-norm statistics, which a backbone may have under any name."""
        with leaving_no_trace(self._model):
            self._model.eval()
            evaluated = self._encode(pixel_values)
            self._model.train()
            return torch.equal(evaluated, self._encode(pixel_values))

    def _identity(self) -> tuple[Any, ...]:
        config, values = self._model.config, self._model.vision_model.state_dict().values()
        # A sum of the bits rounds no change away, but wraps around where signs change.
        flat = [value.float().flatten() for value in values]
        bits = torch.stack([one.view(torch.int32).sum(dtype=torch.int32) for one in flat])
        sums = bits.tolist() + torch.stack([one.sum() for one in flat]).tolist()
        pooler = getattr(config, "use_vision_pooler", None)
        return config.vision_config.to_json_string(), pooler, self._args.precision, *sums


def forget_features() -> None:
    _features_of.cache_clear()


def _key_of(pixels: Tensor) -> int:
    return stable_key(str(pixels.shape), pixels.cpu().float().numpy().tobytes())


@lru_cache(maxsize=1)
def _features_of(tower: tuple[Any, ...]) -> dict[int, Tensor]:
    """They outlive a trainer, so that the runs of an ablation share them."""
    return {}
