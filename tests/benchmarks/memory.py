"""Prints the memory table of docs/hardware.md, from real passes over models with random weights.

python -m tests.benchmarks.memory
python -m tests.simulated_cuda tests.benchmarks.memory  # without a GPU
"""

import argparse

import torch
from peft import LoraConfig

from hf_multiloss.models.layers import attention
from hf_multiloss.models.lora import add_adapter
from hf_multiloss.training.hardware.device import GIB
from hf_multiloss.training.plan.memory import activation_bytes, state_bytes
from tests.benchmarks.full_size import full_size_blip
from tests.benchmarks.random_data import random_batch

WORK = {"base": (32, 1), "large": (8, 5)}  # images, captions each
ZERO = {"ZeRO-1": (8, 1), "ZeRO-2": (8, 2), "ZeRO-3": (8, 3), "offload": (1, 2, True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(WORK), choices=list(WORK))
    parser.add_argument("--half", default="bf16", choices=["bf16", "fp16"])
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    attention.UNFUSED_ON_CPU.clear()  # so that a CPU keeps the tensors that a GPU would

    print(f"Peak GB of tensors, on {device}. The ZeRO columns are for each of 8 processes.")
    print(f"| Model | Trains | Precision | Checkpointing | Activations | One card | {' | '.join(ZERO)} |")
    for size in options.models:
        model, batch = full_size_blip(size).to(device), random_batch(*WORK[size])
        for trains in ("all", "LoRA"):
            if trains == "LoRA":
                add_adapter(model, LoraConfig(r=16))
            states = [state_bytes(model, *set_up) for set_up in [(), *ZERO.values()]]
            for precision in ["no", options.half] if trains == "all" else [options.half]:
                for checkpointing in (False, True):
                    activations = activation_bytes(model, batch, precision, checkpointing, compared_texts=1)
                    cells = [size, trains, precision.replace("no", "fp32"), "yes" if checkpointing else "no"]
                    cells += [f"{(state + activations) / GIB:.1f}" for state in [0, *states]]
                    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
