"""What users pass to a `Predictor`: one image, a folder or many, one text or many."""

import os
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple, cast

from PIL import Image

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.images import IMAGE_SUFFIXES, ImageSource, image_names

Images = ImageSource | Iterable[ImageSource]
Texts = str | Iterable[str]


class ImageOfPairs(NamedTuple):
    image: ImageSource
    pairs: list[int]


def each_image(images: Images) -> Iterator[Any]:
    one = isinstance(images, str | os.PathLike | Image.Image | dict)
    for source in cast(Iterable, [images] if one else images):
        may_be_folder = isinstance(source, str | os.PathLike) and not str(source).lower().endswith(
            IMAGE_SUFFIXES
        )
        if may_be_folder and os.path.isdir(source):  # noqa: PTH112 (it never raises)
            yield from image_names([source])
        else:
            yield source


def each_text(texts: Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def pair_up(images: Images, texts: Texts) -> tuple[list[ImageOfPairs], list[str]]:
    """Each distinct image with the numbers of its pairs, and each pair's text.

    A single image or text goes with all of the other kind.
    """
    sources, texts = list(each_image(images)), each_text(texts)
    if len(sources) == 1:
        sources *= len(texts)
    elif len(texts) == 1:
        texts *= len(sources)
    if len(sources) != len(texts):
        raise InputError(
            f"There are {len(sources)} images and {len(texts)} texts. Give a text for each image, "
            "or a single image or text."
        )
    distinct: dict[Hashable, ImageOfPairs] = {}
    for pair, source in enumerate(sources):
        key = os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)
        distinct.setdefault(key, ImageOfPairs(source, [])).pairs.append(pair)
    return list(distinct.values()), texts
