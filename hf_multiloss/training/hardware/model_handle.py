"""The model as the user gave it, as it trains, and as a whole copy to evaluate, merge or save."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hf_multiloss.common.processes import gathered
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.training.hardware.zero import zero_stage


class ModelHandle:
    """Make it before DeepSpeed hooks into the model: it keeps the bare structure, without the weights.

    Attributes:
        plain: Without any adapter's or launcher's wrapper.
        trained: `plain`, or a `PeftModel` around it.
    """

    def __init__(self, plain: MultiLossModel, trained: Any, args: Any) -> None:
        self.plain, self.trained = plain, trained
        self._zero_stage, self._device = zero_stage(args), args.device
        needs_copies = self.has_adapter or self._zero_stage > 0
        self._structure = _copy(trained, lambda _, value: value.detach().to("meta")) if needs_copies else None

    @property
    def has_adapter(self) -> bool:
        return self.trained is not self.plain

    def whole(self, device: Any) -> Any:
        """`trained`, or an ordinary copy if that is sharded or has an adapter to merge.

        Every process must call it. One that has no use for the copy can ask for it on "meta".
        """
        if self._structure is None:
            return self.trained
        values = _tensors(self.trained)
        return _copy(self._structure, lambda name, _: _whole(values[name], device))

    def unsharded(self) -> Any:
        """`plain`, or under ZeRO-3 a whole copy of it. Every process must call it."""
        model = self.plain
        if self._zero_stage < 3:
            return model
        whole = self.whole(self._device)
        whole = whole.get_base_model() if self.has_adapter else whole
        whole.new_parts, whole.head_reach = model.new_parts, model.head_reach
        whole.losses.load_run_state(model.losses.run_state)
        if model.is_activation_checkpointing:
            whole.activation_checkpointing_enable()
        return whole.train(model.training)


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
