"""A recipe's time and peak memory at ten times the records, validation images, batch and steps.

python -m tests.benchmarks.growth

The model is the demo's, so that the package's own work is not hidden behind the model's.
"""

import argparse
import io
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path

from hf_multiloss.experiment.demo import scenes

USUAL = {"records": 2000, "validation": 100, "batch": 16, "steps": 40}


def run(task, folder, records, validation, batch, steps):
    """Seconds and peak MB, both without the imports."""
    from hf_multiloss.experiment.demo.models import tiny_blip

    recipe, data = import_module(f"recipes.{task}"), folder / f"{records}-{validation}"
    if not data.exists():
        scenes.write_scenes(data, {"train": records, "validation": validation})
    for part in tiny_blip(scenes.WORDS, scenes.SIDE):
        part.save_pretrained(folder / "start")
    flags = {"dataset_name": data, "model_name_or_path": folder / "start", "output_dir": folder / "run"}
    flags |= {"per_device_train_batch_size": batch, "max_steps": steps, "eval_steps": steps}
    flags |= {"per_device_eval_batch_size": 32, "overwrite_output_dir": True}
    import resource  # here, since the tests import this module, and Windows lacks that one

    start, held = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        recipe.main([f"--{name}={value}" for name, value in flags.items()])
    return time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - held) / 1e3


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=["caption", "retrieval"])
    tasks = parser.parse_args(arguments).tasks
    print(f"| Task | {USUAL} | {' | '.join(f'10x {name}' for name in USUAL)} |")
    with tempfile.TemporaryDirectory() as folder:
        for task in tasks:
            cells = []
            for sizes in [USUAL, *(USUAL | {name: 10 * size} for name, size in USUAL.items())]:
                # A fresh process for each, so that the peak is its own.
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    cells.append(
                        "{:.0f} s, {:.0f} MB".format(*pool.submit(run, task, Path(folder), **sizes).result())
                    )
            print(f"| {task} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
