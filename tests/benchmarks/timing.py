"""Timing two sides in turns, and a row of the table for the result."""

import statistics
import time
from typing import NamedTuple

import torch
from transformers import TrainerCallback

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HEADER = "| Work | Peer | Ours | Ratio (range) | Target | | Notes |\n|---|---|---|---|---|---|---|"


class Row(NamedTuple):
    """`peer` and `ours` have a figure for each round. Less is better, and the ratio is peer / ours."""

    work: str
    peer: list[float]
    ours: list[float]
    target: float | None = None
    unit: str = "s"
    notes: str = ""

    def __str__(self):
        ratios = [peer / ours for peer, ours in zip(self.peer, self.ours, strict=True)]
        ratio = statistics.median(ratios)
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)
        sides = [
            f"{float(f'{statistics.median(side):.3g}'):g} {self.unit}" for side in (self.peer, self.ours)
        ]
        verdict = ["", ""]
        if self.target is not None:
            verdict = [f"{self.target:.3g}x", "met" if ratio >= self.target else "**missed**"]
        return f"| {' | '.join([self.work, *sides, f'{ratio:.2f}x{spread}', *verdict, self.notes])} |"


class Clock(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(now())

    def step_seconds(self):
        """Of each step but the first."""
        return torch.tensor(self.times, dtype=torch.float64).diff().tolist()


class StepTimer(Clock):
    """Times rounds of steps, since a wait for the GPU after every step would slow them."""

    def __init__(self, warm_up, steps):
        super().__init__()
        self._warm_up, self._steps = warm_up, steps

    def on_step_end(self, args, state, *_, **__):
        if state.global_step >= self._warm_up and (state.global_step - self._warm_up) % self._steps == 0:
            self.times.append(now())

    def step_seconds(self):
        return [one / self._steps for one in super().step_seconds()]


def now():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work):
    start = now()
    work()
    return now() - start


def in_turns(peer, ours, rounds):
    """Each side's seconds. They take turns, so that a busy spell slows both alike. Warm them up first."""
    times = [(seconds(peer), seconds(ours)) for _ in range(rounds)]
    return [first for first, _ in times], [second for _, second in times]


def on_this_device(cpu, gpu):
    return gpu if DEVICE.type == "cuda" else cpu
