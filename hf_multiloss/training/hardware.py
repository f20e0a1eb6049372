"""Defaults that depend on the machine."""

import os

import psutil
import torch


def best_precision(use_cpu: bool) -> str:
    """ "bf16", "fp16" or "no": the launcher's choice if it made one, else the best that is safe here."""
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launcher != "no":
        return launcher
    if use_cpu or not torch.cuda.is_available():
        return "no"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def cores_per_process() -> int:
    """The physical cores that this process may run on, shared among the processes of this machine."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def use_cpu_threads(threads: int | None) -> None:
    """`accelerate launch` sets OMP_NUM_THREADS=1 unless the user set it, which would leave cores idle."""
    limited_by_launcher = (
        "ACCELERATE_MIXED_PRECISION" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    )
    if threads or limited_by_launcher:
        torch.set_num_threads(threads or cores_per_process())
