"""Times a training step with and without a measurement of the monitor, and checks its sketch and its memory.

python -m tests.benchmarks.monitor
"""

import argparse
import statistics
import tempfile

import torch

from hf_multiloss.objective.step import Step
from hf_multiloss.training.hardware.device import GIB
from hf_multiloss.training.plan.memory import PeakMemory, activation_bytes, state_bytes
from hf_multiloss.training.weights import sketch
from hf_multiloss.training.weights.monitor import WATCHING, measure
from tests.benchmarks.full_size import full_size_blip
from tests.benchmarks.random_data import processor, random_batch, random_records
from tests.benchmarks.timing import Clock
from tests.tiny import trainer_for

IMAGES = 4


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model, clock = full_size_blip(layers=options.layers), Clock()
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": 2 * options.rounds + 1, "monitor_steps": 2, "head_warmup_steps": 0}
        settings |= {"per_device_train_batch_size": IMAGES, "use_cpu": not torch.cuda.is_available()}
        trainer = trainer_for(folder, random_records(IMAGES, 1), start=(model, processor()), **settings)
        trainer.add_callback(clock)
        trainer.train()
    seconds = clock.step_seconds()
    measured, plain = statistics.median(seconds[::2]), statistics.median(seconds[1::2])
    cost = measured / plain - 1
    print(f"A step takes {plain:.2f} s, and {measured:.2f} s when measured: {cost:.2f} steps more.")
    print(f"That is {cost / WATCHING[1]:.1%} of a run of {WATCHING[0] * WATCHING[1]} steps or more.")

    batch = random_batch(IMAGES, 1)
    placed, args = [batch | {"place": Step([batch], seed=0).places[0]}], trainer.args
    with PeakMemory() as memory:
        sketched = measure(model, placed, args)
    step = state_bytes(model) / 4 + activation_bytes(model, batch, args.precision, False)
    print(f"Beside the state, a step holds {step / GIB:.2f} GB, a measurement {memory.peak / GIB:.2f}.")
    sketch.SKETCH_SIZE = 2**40
    exact = measure(model, placed, args)
    lengths = exact.diagonal().sqrt()
    error = ((sketched - exact) / lengths.outer(lengths)).abs().max()
    print(f"The sketch is off by at most {error:.2%} of the product of two norms.")


if __name__ == "__main__":
    main()
