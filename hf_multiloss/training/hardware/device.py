"""What depends on the machine: precision, free memory, threads and the compiler."""

import os
from typing import Any

import psutil
import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_multiloss.common.errors import InputError

MOST_GRAPHS = 32  # a step calls layers in six ways, and a first pass in three more

GIB = 2**30
HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def choose_precision(fp16: bool | None, bf16: bool | None, launcher: str | None, use_cpu: bool) -> str:
    """One of fp16, bf16 and no: as the flags say, else as the launcher says, else the best that is safe."""
    if fp16 and bf16:
        raise InputError("Give --fp16 or --bf16, not both.")
    if fp16 is not None or bf16 is not None:
        precision = "fp16" if fp16 else "bf16" if bf16 else "no"
    elif launcher not in (None, "no"):
        precision = str(launcher)
    elif use_cpu or not torch.cuda.is_available():
        precision = "no"
    else:
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if precision not in ("no", *HALF_TYPES):
        raise InputError(f"The launcher asks for {precision}. Use fp16, bf16 or no.")
    if precision == "fp16" and use_cpu:
        raise InputError("fp16 has no effect on a CPU. Leave it out, or use --bf16 or --fp16 False.")
    return precision


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, HALF_TYPES.get(precision), enabled=precision in HALF_TYPES)


def free_device_bytes(device: torch.device) -> float | None:
    """What this process may hold on a GPU, with what it holds already. None for other devices."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(free + torch.cuda.memory_reserved(device), allowed)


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


def compile_layers(model: nn.Module, **options: Any) -> None:
    """In place. Only the layers, since the shapes around them depend on values. It sets the compiler up."""
    from torch._dynamo import config
    from torch.fx.experimental import _config as shapes

    config.recompile_limit = max(config.recompile_limit, MOST_GRAPHS)
    config.optimize_ddp = False  # it cuts a graph at DDP's buckets, and ours are single layers
    shapes.use_duck_shape = False  # or two lengths that happen to be equal would have to stay so
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.compile(dynamic=True, **options)
