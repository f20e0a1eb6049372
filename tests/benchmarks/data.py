"""Time and peak memory of loading annotations, and images per second by number of workers.

python -m tests.benchmarks.data
"""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

CAPTIONS_PER_IMAGE = 5
LINKS_PER_FILE = 50_000  # File systems allow about 65,000.
PHOTO_SIZE, MODEL_SIZE, BATCH_SIZE = (640, 480), 384, 16


def write_annotations(file: Path, rows: int) -> None:
    """The images are links to empty files, since loading decodes none."""
    (images := file.parent / "images").mkdir(exist_ok=True)
    for number in range(rows // CAPTIONS_PER_IMAGE):
        image, first = (f"{images}/{n:012}.jpg" for n in (number, number - number % LINKS_PER_FILE))
        if not os.access(image, os.F_OK):
            Path(image).touch() if image == first else os.link(first, image)
    with file.open("w") as out:
        out.write("file_name,text\n" * (file.suffix == ".csv"))
        for row in range(rows):
            name = f"images/{row // CAPTIONS_PER_IMAGE:012}.jpg"
            text = f"A brown dog runs across the green grass with ball number {row}"
            line = (
                f"{name},{text}" if file.suffix == ".csv" else json.dumps({"file_name": name, "text": text})
            )
            out.write(line + "\n")


def time_loading(file: Path) -> tuple[float, float]:
    """Seconds, less the imports, and the process's peak in GB."""
    from hf_multiloss.data.load import load_image_text

    start = time.perf_counter()
    load_image_text(file)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def time_images(folder: Path, count: int, workers: list[int]) -> None:
    import torch
    from torch.utils.data import DataLoader

    from hf_multiloss.data.batches.collator import ImageTextCollator
    from hf_multiloss.data.check import probe_images
    from hf_multiloss.data.load import load_image_text
    from hf_multiloss.experiment.demo.models import tiny_blip

    folder.mkdir()
    blobs = np.random.default_rng(0).integers(0, 256, (120, 160, 3), dtype=np.uint8)
    Image.fromarray(blobs).resize(PHOTO_SIZE, Image.Resampling.BICUBIC).save(folder / "0.jpg", quality=85)
    for number in range(1, count):
        os.link(folder / "0.jpg", folder / f"{number}.jpg")
    (folder / "m.csv").write_text("image,text\n" + "".join(f"{n}.jpg,a dog\n" for n in range(count)))
    data, collator = load_image_text(folder), ImageTextCollator(tiny_blip(["a", "dog"], MODEL_SIZE)[1])
    print(f"JPEG files of {PHOTO_SIZE}, {(folder / '0.jpg').stat().st_size / 1e3:.0f} kB, to {MODEL_SIZE} px")
    torch.set_num_threads(1)  # As in a worker.
    for number in workers:
        start = time.perf_counter()
        for _ in DataLoader(data["train"], BATCH_SIZE, collate_fn=collator, num_workers=number):
            pass
        print(f"{number} workers: {count / (time.perf_counter() - start):.0f} images/s")
    start = time.perf_counter()
    probe_images(data)
    print(f"the check: {count / (time.perf_counter() - start):.0f} images/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--images", type=int, default=800)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1, 2, 4])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in ("metadata.csv", "metadata.jsonl"):
            for rows in options.rows:
                write_annotations(Path(folder, name), rows)
                # A fresh process for each, so that the peak is its own.
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, peak = pool.submit(time_loading, Path(folder, name)).result()
                print(f"{name}, {rows:,} rows: {seconds:.1f} s, {peak:.2f} GB", flush=True)
        time_images(Path(folder, "photos"), options.images, options.workers)


if __name__ == "__main__":
    main()
