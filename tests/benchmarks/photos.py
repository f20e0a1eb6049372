"""JPEG files to a batch, by the collator and by `BlipProcessor`."""

import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from hf_multiloss import ImageTextCollator
from hf_multiloss.data.batches import pixels
from tests.benchmarks.random_data import processor
from tests.benchmarks.timing import Row, in_turns

TARGETS = {(4032, 3024): 2.0, (640, 480): None}
FILES = 8
MOST_LEVELS_APART = 1.0  # of 255, on average


def photo(size, rng):
    """Detail at every scale, and a sensor's noise, so that the file is as large as a camera's."""
    levels = rng.normal(128, 3, (*size[::-1], 3)).astype(np.float32)
    for shrunk in (4, 16, 64, 256):
        coarse = rng.integers(0, 256, (size[1] // shrunk, size[0] // shrunk, 3), dtype=np.uint8)
        smooth = np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC), np.float32)
        levels += (smooth - 128) * 0.08 * shrunk**0.35
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def rows(options):
    texts = processor()
    for size, target in TARGETS.items():
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "photo.jpg")
            photo(size, np.random.default_rng(options.seed)).save(file, quality=90)
            records = [{"image": str(file), "captions": ["w1 w2"], "image_id": n} for n in range(FILES)]
            stock, ours = partial(_with_processor, texts, records), partial(ImageTextCollator(texts), records)
            apart = (stock()["pixel_values"] - ours()["pixel_values"]).abs().mean()
            levels = apart * 255 * np.mean(texts.image_processor.image_std)
            assert levels < MOST_LEVELS_APART
            notes = f"{file.stat().st_size / 1e6:.1f} MB each; {levels:.2f} of 255 levels apart"
            work = f"{FILES} JPEG files of {size[0]} x {size[1]} to a batch"
            with patch.object(pixels, "MOST_THREADS", 1):
                yield Row(f"{work}, one thread", *in_turns(stock, ours, options.rounds), target, notes=notes)
            yield Row("The same, with our threads", *in_turns(stock, ours, options.rounds))


def _with_processor(texts, records):
    images = [Image.open(record["image"]) for record in records]
    return texts(images, [record["captions"][0] for record in records], padding=True, return_tensors="pt")
