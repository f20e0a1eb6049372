"""What depends on the machine: precision, free memory, threads, workers and the compiler."""

import gc
import os
import shutil
import sys
from itertools import chain
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.precision import HALF_TYPES, best_precision
from hf_multiloss.models.layers.text import TextTower

MOST_GRAPHS = 32  # a step calls layers in six ways, and a first pass in three more
WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")

GIB = 2**30

MOST_WORKERS = 4
# Workers hand batches over in shared memory, of which a container may have only 64 MB.
SHARED_MEMORY, SHARED_BYTES_PER_IMAGE = Path("/dev/shm"), 16 * 2**20  # a few batches wait, at up to 512 px

# At torch's 2^16 the first steps overflow, and a short run would have few left.
FIRST_LOSS_SCALE, STEPS_TO_DOUBLE_THE_SCALE = 2.0**10, 200


def choose_precision(fp16: bool | None, bf16: bool | None, launcher: str | None, use_cpu: bool) -> str:
    """One of fp16, bf16 and no: as the flags say, else as the launcher says, else the best that is safe."""
    if fp16 and bf16:
        raise InputError("Give --fp16 or --bf16, not both.")
    if fp16 is not None or bf16 is not None:
        precision = "fp16" if fp16 else "bf16" if bf16 else "no"
    elif launcher not in (None, "no"):
        precision = str(launcher)
    else:
        precision = best_precision("cuda" if torch.cuda.is_available() and not use_cpu else "cpu")
    if precision not in ("no", *HALF_TYPES):
        raise InputError(f"The launcher asks for {precision}. Use fp16, bf16 or no.")
    if precision == "fp16" and use_cpu:
        raise InputError("fp16 has no effect on a CPU. Leave it out, or use --bf16 or --fp16 False.")
    return precision


def free_device_bytes(model: Any) -> float | None:
    """What a run may hold on the model's GPU, with the model itself. None for other devices."""
    if (device := model.device).type != "cuda":
        return None
    release_cached_memory()
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    gradients = (weight.grad for weight in model.parameters() if weight.grad is not None)
    own = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers(), gradients))
    others = torch.cuda.memory_allocated(device) - own  # such as another trainer's
    return min(free + torch.cuda.memory_reserved(device), allowed) - others


def release_cached_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def is_out_of_memory(error: RuntimeError) -> bool:
    """cuBLAS, cuDNN and NCCL allocate for themselves, and torch passes their failure on as a plain error."""
    signs = ("out of memory", "_ALLOC_FAILED", "Failed to CUDA calloc")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def loading_workers(images_per_batch: int) -> int:
    """So that images are decoded while a GPU computes. Only by fork, since a spawned one runs the script."""
    if not torch.cuda.is_available() or sys.platform != "linux" or not SHARED_MEMORY.is_dir():
        return 0
    each = images_per_batch * SHARED_BYTES_PER_IMAGE * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(MOST_WORKERS, cores_per_process(), shutil.disk_usage(SHARED_MEMORY).free // each)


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
        elif isinstance(module, TextTower):
            module.pads_to_buckets = options.get("mode") in WITH_CUDA_GRAPHS
