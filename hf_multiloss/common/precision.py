"""Choosing the precision, and computing in it. The weights stay in fp32."""

import torch

HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def best_precision(device_type: str) -> str:
    """One of bf16, fp16 and no. A T4 only emulates bf16, and on many CPUs it is slow."""
    if device_type != "cuda":
        return "no"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, HALF_TYPES.get(precision), enabled=precision in HALF_TYPES)


def computing_type(tensor: torch.Tensor) -> torch.dtype:
    """What a matrix product would turn it into."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
