import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from hf_multiloss import InputError
from hf_multiloss.data.batches.pixels import load_pixels
from tests.benchmarks.photos import photo
from tests.tiny import records, tiny

PROCESSOR = tiny()[1]  # of 24 px


def stock(images):
    return PROCESSOR(images, return_tensors="pt")["pixel_values"]


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(("size", "decoded"), [((800, 600), (100, 75)), ((1001, 290), (126, 37))])
def test_a_large_jpeg_is_decoded_small_and_gives_nearly_the_same_pixels(tmp_path, size, decoded, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    photo(size, np.random.default_rng(0)).save(tmp_path / "a.jpg", exif=exif)

    values, [image] = load_pixels(PROCESSOR, [tmp_path / "a.jpg"])

    assert image.size == (decoded if orientation == 1 else decoded[::-1])
    whole = stock([ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg"))])
    assert (values - whole).abs().mean() < 0.15 * whole.std()


@pytest.mark.parametrize("count", [1, 2, 5, 17])
def test_other_images_give_exactly_the_processors_pixels_in_order(tmp_path, count):
    files = [tmp_path / f"{number}.{'jpg' if number % 2 else 'png'}" for number in range(count)]
    for file, record in zip(files, records(count), strict=True):
        record["image"].save(file)
    unloaded = Image.open(files[0])

    values = load_pixels(PROCESSOR, [unloaded, *files, unloaded]).values

    assert torch.equal(values, stock([Image.open(file) for file in (files[0], *files, files[0])]))


def test_the_first_broken_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"first\.jpg"):
        load_pixels(PROCESSOR, [records(1)[0]["image"], tmp_path / "first.jpg", tmp_path / "second.jpg"])
