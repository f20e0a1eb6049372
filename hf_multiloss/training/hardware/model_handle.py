"""Whole, ordinary copies of a model that is sharded or has adapters, to evaluate, merge or save."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hf_multiloss.common.processes import gathered


class ModelCopier:
    """Make it before DeepSpeed hooks into the model: it keeps the bare structure, without the weights."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._structure = self._copy(model, lambda name, value: value.detach().to("meta"))

    def copy(self, device: Any) -> Any:
        """Every process must call it. One that has no use for the copy can ask for it on "meta"."""
        values = _tensors(self._model)
        return self._copy(self._structure, lambda name, _: _whole(values[name], device))

    @staticmethod
    def _copy(model: Any, value_for: Callable[[str, Tensor], Tensor]) -> Any:
        settings = (model.config, getattr(model, "generation_config", None))
        replaced: dict[int, Any] = {id(shared): shared for shared in settings}
        for name, old in _tensors(model).items():
            new = value_for(name, old)
            replaced[id(old)] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
        return copy.deepcopy(model, replaced)


def _whole(weight: Tensor, device: Any) -> Tensor:
    with gathered(weight):
        return weight.detach().to(device, copy=True)


def _tensors(model: nn.Module) -> dict[str, Any]:
    return dict(model.named_parameters()) | dict(model.named_buffers())
