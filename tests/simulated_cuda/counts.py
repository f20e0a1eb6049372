"""Counting the kernels that are launched, and the places where the host waits for the card."""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

_open_counts = []


@dataclass(eq=False)
class Counts:
    launches: Counter = field(default_factory=Counter)  # by operator
    waits: Counter = field(default_factory=Counter)  # by source line and kind
    attention: Counter = field(default_factory=Counter)  # by kernel and shape


@contextmanager
def counting():
    _open_counts.append(counts := Counts())
    try:
        yield counts
    finally:
        _open_counts.remove(counts)


def note_launch(operator, times=1):
    for counts in _open_counts:
        counts.launches[operator] += times


def note_wait(kind):
    for counts in _open_counts:
        counts.waits[_nearest_line(), kind] += 1


def note_attention(kernel, shape):
    for counts in _open_counts:
        counts.attention[kernel, shape] += 1


def _nearest_line():
    """Of the product, or of a library that it stands on."""
    frame = sys._getframe()
    while frame := frame.f_back:
        path = Path(frame.f_code.co_filename)
        if {"hf_multiloss", "transformers", "accelerate"} & set(path.parts):
            return f"{path.parent.name}/{path.name}:{frame.f_lineno}"
    return "elsewhere"
