"""Images to the model's input. Training and prediction both come here, so they see the same pixels."""

import os
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import get_worker_info

from hf_multiloss.common.chunks import batches_of
from hf_multiloss.data.images import ImageSource, open_image

SMALLEST_SIDE_SHARE = 0.9

# A JPEG is decoded this much larger than needed, so that the processor's own filter still makes the pixels.
SPARE_RESOLUTION = 1.5
MOST_THREADS = 8


class Pixels(NamedTuple):
    values: Tensor  # (images, 3, height, width), normalised
    images: list[Image.Image]  # as decoded, before any crop


def load_pixels(processor: Any, sources: Sequence[ImageSource], crops: Sequence[int | None] = ()) -> Pixels:
    """`crops` has a seed for each image that is to be cropped at random. Pillow's work runs in threads."""
    # Opened here, since one PIL image may stand twice and cannot be loaded by two threads.
    sources = [open_image(one) if isinstance(one, Image.Image) else one for one in sources]
    jobs = list(zip(sources, crops or [None] * len(sources), strict=True))
    # One that keeps the aspect ratio may pad to the largest image of a call, so it must see them all.
    images = processor.image_processor
    pads = getattr(images, "do_pad", False) and "height" not in dict(images.size)
    threads = 1 if pads or get_worker_info() else min(MOST_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        shares = batches_of(jobs, -(-len(jobs) // threads))
        parts = list(pool.map(partial(_load, images), shares))
    return Pixels(torch.cat([part.values for part in parts]), [one for part in parts for one in part.images])


def _load(processor: Any, jobs: Sequence[tuple[ImageSource, int | None]]) -> Pixels:
    side = round(SPARE_RESOLUTION * max(dict(processor.size).values())) if processor.do_resize else None
    images = [open_image(source, side) for source, _ in jobs]
    views = [
        image if seed is None else random_crop(image, seed)
        for image, (_, seed) in zip(images, jobs, strict=True)
    ]
    return Pixels(processor(views, return_tensors="pt")["pixel_values"], images)


def random_crop(image: Image.Image, seed: int) -> Image.Image:
    """Cuts up to a tenth off the width and the height, too little to lose what a caption names.

    It never flips or recolours: captions say "left" and "red".
    """
    rng = random.Random(seed)
    width, height = (round(side * rng.uniform(SMALLEST_SIDE_SHARE, 1)) for side in image.size)
    left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height))
