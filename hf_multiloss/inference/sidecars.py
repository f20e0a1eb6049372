"""Captions as text files beside their images, which `--dataset_name` reads as they are."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from hf_multiloss.common.chunks import batches_of
from hf_multiloss.common.errors import InputError
from hf_multiloss.common.staging import write_whole
from hf_multiloss.data.images import IMAGE_SUFFIXES
from hf_multiloss.inference.captions import Prediction
from hf_multiloss.inference.pairs import Images, each_image
from hf_multiloss.inference.predictor import BATCH_SIZE, Predictor
from hf_multiloss.inference.readable import OnBroken, readable

SIDECARS = ("txt", "caption")

Captioned = tuple[str, list[Prediction]]


def captioned(
    predictor: Predictor, files: Iterable[str], batch_size: int, samples: int | None = None, **options: Any
) -> Iterator[Captioned]:
    """Each file with its best caption, or with its `samples`."""
    if samples is None and "seed" in options:
        raise InputError("A seed has an effect only on samples. Ask for some, or leave it out.")
    for batch in batches_of(files, batch_size):
        if samples is None:
            found = [[one] for one in predictor.caption(batch, batch_size, **options)]
        else:
            found = predictor.sample_captions(batch, samples, batch_size=batch_size, **options)
        yield from zip(batch, found, strict=True)


def write_sidecars(
    predictor: Predictor,
    images: Images,
    suffix: str = "txt",
    overwrite: bool = False,
    on_broken: OnBroken | None = None,
    batch_size: int = BATCH_SIZE,
    **options: Any,
) -> list[Path]:
    """Writes `a.txt` beside each `a.jpg` that has none, and gives the files that it wrote.

    Args:
        on_broken: Gets the error of each image that cannot be read, which is then passed over.
        options: Those of `caption`, or `samples` and those of `sample_captions`. Each caption has a line.
    """
    files = map(str, each_image(images))
    return [
        file
        for file, _ in each_sidecar(predictor, files, suffix, overwrite, on_broken, batch_size, **options)
    ]


def each_sidecar(
    predictor: Predictor,
    files: Iterable[str],
    suffix: str,
    overwrite: bool,
    on_broken: OnBroken | None,
    batch_size: int,
    **options: Any,
) -> Iterator[tuple[Path, Captioned]]:
    """As each is written."""
    if suffix not in SIDECARS:
        raise InputError(f'A caption file ends in {" or ".join(SIDECARS)}, and not in "{suffix}".')
    names_in = lru_cache(maxsize=16)(_names_in)

    def has_captions(image: Path) -> bool:
        """In any file that training would read, so that no written caption joins a person's."""
        names, _ = names_in(image.parent)
        return any(
            f"{start}.{end}".casefold() in names for start in (image.stem, image.name) for end in SIDECARS
        )

    def target_of(image: Path) -> Path:
        # "a.jpg" and "a.png" cannot share "a.txt".
        long, short = image.with_name(f"{image.name}.{suffix}"), image.with_suffix(f".{suffix}")
        is_shared = names_in(image.parent)[1][image.stem.casefold()] > 1
        return long if is_shared or os.path.exists(long) else short  # noqa: PTH110 (the name may be too long)

    waiting = (file for file in files if overwrite or not has_captions(Path(file)))
    for file, captions in captioned(predictor, readable(waiting, on_broken), batch_size, **options):
        target = target_of(Path(file))
        try:
            if overwrite or not target.exists():
                write_whole(target, "".join(f"{' '.join(one.text.splitlines())}\n" for one in captions))
                yield target, (file, captions)
        except OSError as error:
            raise InputError(
                f'Cannot write "{target}" ({error.strerror}). Check the folder and the disk.'
            ) from error


def _names_in(folder: Path) -> tuple[set[str], Counter[str]]:
    """All its names in lower case, and how many images have each stem."""
    names = [one.name.casefold() for one in folder.iterdir()] if folder.is_dir() else []
    return set(names), Counter(name.rpartition(".")[0] for name in names if name.endswith(IMAGE_SUFFIXES))
