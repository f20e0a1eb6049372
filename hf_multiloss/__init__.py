"""Fine-tune BLIP with weighted contrastive, matching and language-modelling losses."""

import ast
from importlib import import_module
from pathlib import Path
from typing import Any

# Imported on first use: `--help` should not wait for torch, nor the trainer need `datasets` or `evaluate`.
_STUB = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes())
_MODULES = {one.names[0].name: one.module for one in _STUB.body if isinstance(one, ast.ImportFrom)}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
