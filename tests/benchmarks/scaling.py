"""Counts the bytes that a step sends between real processes, and from them estimates larger jobs.

accelerate launch --config_file accelerate_configs/two_cpu_processes.yaml -m tests.benchmarks.scaling
"""

import argparse
import tempfile
from collections import Counter
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from transformers import TrainerCallback

from tests.benchmarks.arithmetic import with_operations
from tests.benchmarks.full_size import caption_batch, full_size_blip
from tests.benchmarks.random_data import processor, random_records
from tests.benchmarks.steps import PASSES
from tests.tiny import trainer_for

CAPTIONS, GPUS = 5, 64
MEASURED_IMAGES = 2  # for each process; all but the gradient grows with them


def bytes_per_step():
    """What one process puts into each kind of collective, in the second step."""
    sent = Counter()

    def counting(name, position):
        def call(*arguments, real=getattr(dist, name), **options):  # noqa: B008
            sent[name] += arguments[position].nbytes
            return real(*arguments, **options)

        return patch.object(dist, name, call)

    def count_bucket(state, bucket):
        sent["gradient"] += bucket.buffer().nbytes
        sent["all_reduce"] -= bucket.buffer().nbytes
        return allreduce_hook(state, bucket)

    class Watch(TrainerCallback):
        def on_train_begin(self, *_, **__):
            trainer.model_wrapped.register_comm_hook(None, count_bucket)

        def on_step_end(self, args, state, *_, **__):
            if state.global_step == 1:
                sent.clear()

    settings = {
        "max_steps": 2,
        "per_device_train_batch_size": MEASURED_IMAGES,
        "monitor_steps": 0,
        "bf16": True,
    }
    objects = patch.object(dist.distributed_c10d, "all_gather", counting("all_gather", 1).new)
    with tempfile.TemporaryDirectory() as folder, counting("all_reduce", 0), objects:
        start = full_size_blip(), processor()
        trainer = trainer_for(folder, random_records(4 * MEASURED_IMAGES, CAPTIONS), start=start, **settings)
        assert trainer.args.world_size == 2
        trainer.add_callback(Watch)
        trainer.train()
    return sent, trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tflops", type=float, default=100, help="what one GPU sustains")
    parser.add_argument("--gigabits", type=float, nargs="+", default=[25, 100, 800], help="between machines")
    options = parser.parse_args()
    sent, trainer = bytes_per_step()
    if trainer.args.process_index:
        return
    assert sent["gradient"] and sent["all_reduce"] > 0 and sent["all_gather"], sent
    print(f"Bytes from each of 2 processes, with {MEASURED_IMAGES} images each: {dict(sent)}")
    with torch.no_grad():
        model, batch = full_size_blip(), caption_batch(MEASURED_IMAGES, CAPTIONS)
        per_image = PASSES * with_operations(lambda: model(**batch))[1] / MEASURED_IMAGES
    print(f"{per_image / 1e9:.0f} GFLOP for each image. On {GPUS} GPUs, an estimate without overlap:")
    rates = " | ".join(f"{one:g} Gbit/s" for one in options.gigabits)
    print(f"| Images per GPU and step | Other bytes | {rates} |")
    for images in (8, 32, 128):
        # A ring moves an all-reduce's bytes twice, and the measured table held two processes' rows.
        others = (sent["all_reduce"] + sent["all_gather"]) * GPUS * images / MEASURED_IMAGES
        moved, computing = 2 * sent["gradient"] + others, images * per_image / (options.tflops * 1e12)
        shares = (computing / (computing + 8 * moved / (rate * 1e9)) for rate in options.gigabits)
        print(f"| {images} | {others / 1e6:.0f} MB | {' | '.join(f'{share:.0%}' for share in shares)} |")


if __name__ == "__main__":
    main()
