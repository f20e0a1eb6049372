"""Prints the table of docs/speed.md. Each row first checks that both sides compute the same thing.

python -m tests.benchmarks.speed --ucm path/to/ucm-captions  # all rows
python -m tests.benchmarks.speed steps search                # needs only torch, transformers and accelerate
"""

import argparse
import gc
import sys
from contextlib import redirect_stdout
from importlib import import_module
from importlib.metadata import version

import torch

from tests.benchmarks.timing import DEVICE, HEADER, on_this_device

RANDOM_WEIGHTS = (
    "steps",
    "trainers",
    "search",
    "answers",
    "retrieval",
    "accumulation",
    "contrastive",
    "photos",
)
PRETRAINED = ("command", "recipe")


def hardware():
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
    libraries = ", ".join(f"{one} {version(one)}" for one in ("torch", "transformers"))
    return f"{name}, {torch.get_num_threads()} threads, {libraries}"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "groups", nargs="*", help=f"of {', '.join(RANDOM_WEIGHTS + PRETRAINED)}; by default all"
    )
    parser.add_argument("--ucm", help="the folder of the UCM captions, for the rows on pretrained weights")
    parser.add_argument("--rounds", type=int, default=on_this_device(cpu=3, gpu=10))
    parser.add_argument("--seed", type=int, default=0, help="chooses the inputs")
    parser.add_argument("--layers", type=int, help="for each tower, in place of each row's own")
    parser.add_argument("--compile", action="store_true", help="compile our layers in the steps")
    parser.add_argument("--peak_tflops", type=float, help="by default that of one large matrix product")
    options = parser.parse_args(arguments)
    if unknown := set(options.groups) - {*RANDOM_WEIGHTS, *PRETRAINED}:
        parser.error(f"no group is called {min(unknown)}")

    table, left_out = sys.stdout, []
    print(f"{hardware()}\n\n{HEADER}", flush=True)
    for group in options.groups or RANDOM_WEIGHTS + PRETRAINED:
        if group in PRETRAINED and not options.ucm:
            left_out.append(f"{group} needs --ucm")
            continue
        try:
            with redirect_stdout(sys.stderr):
                for row in import_module(f"tests.benchmarks.{group}").rows(options):
                    print(row, file=table, flush=True)
        except ModuleNotFoundError as error:
            left_out.append(f"{group} needs {error.name}")
        gc.collect()
    if left_out:
        print(f"\nNot run: {'; '.join(left_out)}.")


if __name__ == "__main__":
    main()
