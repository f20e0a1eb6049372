"""A shared weight has several names, and a checkpoint holds it under one."""

from torch import nn


def aliases(model: nn.Module, owner: str) -> dict[str, str]:
    """Maps each further name of a shared weight to the one it is saved under, which is `owner`'s if any."""
    names = sorted(
        model.named_parameters(remove_duplicate=False), key=lambda item: not item[0].startswith(owner)
    )
    saved_as: dict[int, str] = {}
    for name, parameter in names:
        saved_as.setdefault(id(parameter), name)
    return {name: saved_as[id(parameter)] for name, parameter in names if saved_as[id(parameter)] != name}
