"""Training-time augmentation. It never flips or recolours: captions say "left" and "red"."""

import random

from PIL import Image

SMALLEST_SIDE_SHARE = 0.9


def random_crop(image: Image.Image, seed: int) -> Image.Image:
    """Cuts up to a tenth off the width and the height, too little to lose what a caption names."""
    rng = random.Random(seed)
    width, height = (round(side * rng.uniform(SMALLEST_SIDE_SHARE, 1)) for side in image.size)
    left, top = rng.randint(0, image.width - width), rng.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height))
