"""The trainer's steps with exact accumulation, beside those with the inexact form."""

import math
import tempfile

import pytest
from transformers import TrainerCallback

from tests.benchmarks.full_size import full_size_blip
from tests.benchmarks.random_data import processor, random_records
from tests.benchmarks.timing import DEVICE, Clock, Row, on_this_device
from tests.tiny import trainer_for

MICRO_BATCHES, MOST_TIME = 3, 1.35


class TakeTurns(TrainerCallback):
    def on_step_end(self, args, *_, **__):
        args.exact_accumulation = not args.exact_accumulation


def rows(options):
    layers, images = options.layers or on_this_device(cpu=4, gpu=12), on_this_device(cpu=3, gpu=8)
    settings = {"per_device_train_batch_size": images, "gradient_accumulation_steps": MICRO_BATCHES}
    settings |= {"max_steps": 2 * options.rounds + 1, "monitor_steps": 0, "use_cpu": DEVICE.type == "cpu"}
    # Nothing changes from step to step, so both forms must give one LM loss.
    settings |= {"learning_rate": 0.0, "head_learning_rate": 0.0, "augment": False, "logging_steps": 1}
    start, clock = (full_size_blip("base", layers), processor()), Clock()
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(folder, random_records(images * MICRO_BATCHES, 1), start=start, **settings)
        trainer.add_callback(clock)
        trainer.add_callback(TakeTurns)
        trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss_lm" in entry]
    first, *later = (entry["loss_lm"] for entry in logs)
    # An untrained ITC is at the logarithm of the number of pairs that it compares.
    compared = [images if step % 2 else images * MICRO_BATCHES for step in range(len(logs))]
    assert [entry["loss_itc"] for entry in logs] == pytest.approx(list(map(math.log, compared)), abs=0.4)
    assert later == pytest.approx([first] * len(later), rel=1e-2)
    times = clock.step_seconds()
    work = f"Exact accumulation against inexact, {layers} layers, {MICRO_BATCHES} x {images} x 1"
    yield Row(work, times[::2], times[1::2], 1 / MOST_TIME, notes="with the optimizer")
