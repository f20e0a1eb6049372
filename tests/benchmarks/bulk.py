"""The commands that follow training, on many images. The model is tiny, so that the package's own work shows.

python -m tests.benchmarks.bulk
"""

import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path

import torch

from hf_multiloss import Predictor, SearchIndex
from hf_multiloss.cli import main as command
from tests.tiny import captioned, three_losses, tiny

WIDTH, LINKS_PER_FILE = 256, 1000


def write_folder(folder, count):
    """Links to a few scenes, a thousand to a folder."""
    scenes = captioned(min(count, 100))
    folder.mkdir()
    with (folder / "metadata.jsonl").open("w") as lines:
        for number in range(count):
            file, scene = folder / f"{number // LINKS_PER_FILE}/{number}.png", number % len(scenes)
            file.parent.mkdir(exist_ok=True)
            if number < len(scenes):
                scenes[scene]["image"].save(file)
            else:
                os.link(folder / f"0/{scene}.png", file)
            print(json.dumps({"image": str(file), "captions": scenes[scene]["captions"]}), file=lines)
    return folder


def processor_seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def measured(words):
    """The peak is the process's."""
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        seconds = processor_seconds(lambda: command(words))
    return f"{seconds:.1f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"


def time_queries(model, folder, file):
    """The index is filled with random embeddings, since only the search is timed."""
    predictor = Predictor.from_pretrained(model)
    predictor.embed_images = lambda images, *_: torch.randn(len(images), WIDTH)
    SearchIndex(predictor, file).add(folder, batch_size=10_000)
    index = SearchIndex(predictor, file)
    for name, work in {
        "Opening the index": lambda: SearchIndex(predictor, file),
        "A query": lambda: index.search("a red circle"),
        "Looking for changed files": lambda: index.add(folder),
    }.items():
        print(f"{name}, {len(index):,} images: {processor_seconds(work):.2f} s", flush=True)
    for name, images in ("the index alone", []), ("the folder and the index", [str(folder)]):
        print(f"predict on {name}:", measured(["predict", model, *images, "--query=red", f"--index={file}"]))


def main():
    import_module("hf_multiloss.experiment.scoring.evaluate")  # so that no row counts the imports
    with tempfile.TemporaryDirectory() as name:
        home, (model, processor) = Path(name), tiny()
        model.config.image_text_hidden_size, model.generation_config.max_new_tokens = WIDTH, 4
        model.set_losses(three_losses())
        for part in (model, processor):
            part.save_pretrained(saved := str(home / "model"))
        for count in (1000, 10_000):
            folder = str(write_folder(home / str(count), count))
            for title, words in {
                "evaluate": ["evaluate", saved, folder],
                "predict --format csv": ["predict", saved, folder, "--format=csv"],
                "predict --index": ["predict", saved, folder, "--query=red", f"--index={folder}.index"],
                "predict --sidecar": ["predict", saved, folder, "--sidecar=txt"],
                "The same, with nothing left": ["predict", saved, folder, "--sidecar=txt"],
            }.items():
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                    print(f"{title}, {count:,} images:", pool.submit(measured, words).result(), flush=True)
        time_queries(saved, write_folder(home / "many", 100_000), home / "many.index")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
