"""Losses made from plain options, as a recipe's YAML file gives them."""

import inspect
import json
import pkgutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import hf_multiloss
from hf_multiloss.common.errors import InputError
from hf_multiloss.objective.loss import Loss

EXAMPLE = "losses: {itc: {temperature: 0.05}, mine: {class: my_module.MyLoss, weight: 0.2}}"


def read_options(given: Any) -> dict[str, dict[str, Any]]:
    """Each loss's options by its name, from a mapping or its JSON text."""
    with suppress(ValueError):
        given = json.loads(given) if isinstance(given, str) else given or {}
    if not isinstance(given, Mapping) or not all(isinstance(one, Mapping) for one in given.values()):
        raise InputError(f"--losses must give each loss's options by name. In YAML: {EXAMPLE}")
    return {name: dict(options) for name, options in given.items()}


def make_loss(name: str, kind: type[Loss] | None, options: Mapping[str, Any]) -> Loss:
    """`options` may name another class under `class`."""
    options = {key: _as_number(value) for key, value in options.items()}
    if "class" in options:
        kind = _find_class(name, str(options.pop("class")))
    if kind is None:
        raise InputError(f'The preset has no loss called "{name}". To add it, name its class: {EXAMPLE}')
    try:
        if "weight" in options:
            options["weight"] = float(options["weight"])
        return kind(**options)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        known = ", ".join(inspect.signature(kind).parameters)
        raise InputError(
            f'The loss "{name}" cannot take {options} ({error}). Its options are {known}.'
        ) from error


def _as_number(value: Any) -> Any:
    """YAML reads 1e-3 as text."""
    with suppress(ValueError):
        return float(value) if isinstance(value, str) and "e" in value.lower() else value
    return value


def _find_class(name: str, path: str) -> type[Loss]:
    sys.path.append("")  # a launched script has only its own folder there
    try:
        kind = pkgutil.resolve_name(path if "." in path else f"{hf_multiloss.__name__}:{path}")
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f'The loss "{name}": cannot import "{path}" ({error}). Write module.Class, with module.py in the '
            "current folder or installed."
        ) from error
    finally:
        sys.path.pop()
    if not (isinstance(kind, type) and issubclass(kind, Loss)):
        raise InputError(f'The loss "{name}": "{path}" is not a subclass of Loss.')
    return kind
