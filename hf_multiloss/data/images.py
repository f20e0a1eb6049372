"""Finds image files and turns them into the RGB pixels that a viewer shows."""

import hashlib
import io
import os
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.folders import names_under

ImageSource = str | os.PathLike[str] | Image.Image | dict[str, Any]

MAX_PIXELS = 150_000_000
LARGE = 25_000_000  # pixels, of four bytes each
LARGEST_FACTOR = 32
IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg"),
    *(".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)

_READING_ERRORS = OSError, ValueError, SyntaxError, EOFError, MemoryError, Image.DecompressionBombError
_TURN_FOR_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(source: ImageSource, least_side: int | None = None) -> Image.Image:
    """Returns the image upright, in 8-bit RGB, over white where it is transparent.

    `source` is a path, a PIL image or the `{"bytes", "path"}` of an undecoded `datasets.Image`.
    An animation gives its first frame. A PIL image is never changed; one that needs nothing done
    is returned itself. With `least_side`, a JPEG is decoded at down to an eighth of its size, as far as both
    sides keep that length. That is faster, and finds the same faults. Any other image is shrunk so
    if it is very large.
    """
    if not isinstance(source, str | os.PathLike | Image.Image | dict):
        raise InputError(f"{source!r:.60} is not an image. Give a path or a PIL image.")
    try:
        if isinstance(source, Image.Image):
            return _as_shown(source)
        with _opened(source) as image:
            _refuse_huge(image)
            if least_side:
                image.draft(None, (least_side, least_side))
            if least_side and image.width * image.height > LARGE:
                return _thread_for_large_images(os.getpid()).submit(_shrunk, image, least_side).result()
            return _as_shown(image)
    except _READING_ERRORS as error:
        raise InputError(f"{_name_of(source)}: {_explain(error)}") from error


def content_id(source: ImageSource | None) -> str:
    """A hash of the file's bytes, since stored images have no name to rely on. Empty if there are none."""
    try:
        if isinstance(source, Image.Image):
            content = f"{source.mode}{source.size}".encode() + source.tobytes()
        else:
            file = _file_of(source or {})
            content = file.read_bytes() if isinstance(file, Path) else file.getvalue()
    except (OSError, TypeError, ValueError):
        return ""
    return hashlib.sha256(content).hexdigest()[:32] if content else ""


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Returns the files as given and, for each folder, the images anywhere under it, sorted."""
    return list(map(Path, image_names(paths)))


def image_names(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """The same as texts."""
    found = []
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder. Check the path.")
        found += _images_under(path) if path.is_dir() else [str(path)]
    return found


def _images_under(top: Path) -> list[str]:
    images = names_under(top, IMAGE_SUFFIXES)
    if not images:
        raise InputError(
            f"{top}: no images in this folder or under it (looked for {', '.join(IMAGE_SUFFIXES)}). "
            "Give another folder, or the files themselves."
        )
    return images


def _opened(source: str | os.PathLike[str] | dict[str, Any]) -> Image.Image:
    try:
        return Image.open(_file_of(source))
    except UnidentifiedImageError:  # the HEIC codecs are loaded only for those who need them
        from pillow_heif import register_heif_opener

        register_heif_opener()
        return Image.open(_file_of(source))


def _file_of(source: str | os.PathLike[str] | dict[str, Any]) -> Path | io.BytesIO:
    if not isinstance(source, dict):
        return Path(source)
    if source.get("bytes") is None and source.get("path"):
        return Path(source["path"])
    return io.BytesIO(source.get("bytes") or b"")


def _name_of(source: ImageSource) -> str:
    if isinstance(source, Image.Image):
        return getattr(source, "filename", "") or "An image in memory"
    if isinstance(source, dict):
        return source.get("path") or "An image in memory"
    return os.fspath(source)


def _explain(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "no such image file. Check the path."
    if isinstance(error, Image.DecompressionBombError):
        return f"the image has more than {MAX_PIXELS:,} pixels. Shrink it, or cut it into tiles."
    if isinstance(error, MemoryError):
        return "the image does not fit into memory. Shrink it."
    if isinstance(error, UnidentifiedImageError):
        return "not an image, or in a format that Pillow cannot read. Save it as JPEG or PNG, or remove it."
    return f"the image cannot be read ({error}). Replace the file, or remove it."


def _refuse_huge(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


@cache
def _thread_for_large_images(_process: int) -> ThreadPoolExecutor:
    """A batch of them would fill the memory. A lock is not enough, since each thread keeps what it frees."""
    return ThreadPoolExecutor(1)


def _shrunk(image: Image.Image, least_side: int) -> Image.Image:
    """In strips, since making an image RGB copies it several times."""
    image.load()
    factor = max(1, min(min(image.size) // least_side, LARGEST_FACTOR))
    turn = _TURN_FOR_ORIENTATION.get(_orientation_of(image))
    small = Image.new("RGB", tuple(-(-side // factor) for side in image.size))  # type: ignore[arg-type]
    rows = image.height if image.mode in ("I", "F") else factor * 16  # their white depends on all pixels
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        small.paste(_to_rgb(strip).reduce(factor), (0, top // factor))
    image.close()
    return small if turn is None else small.transpose(turn)


def _as_shown(image: Image.Image) -> Image.Image:
    _refuse_huge(image)
    image.load()  # Before the orientation is read: loading a TIFF already applies it.
    # Not `ImageOps.exif_transpose`: it copies upright images, and fails on EXIF that it cannot write back.
    turn = _TURN_FOR_ORIENTATION.get(_orientation_of(image))
    shown = _to_rgb(image if turn is None else image.transpose(turn))
    if shown is not image:
        shown.info = {}  # A leftover orientation would be applied a second time.
    return shown


def _orientation_of(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return 1  # Viewers show an image with broken EXIF as it is stored.


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep greyscale, which `convert` would clip to white."""
    levels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    # 32-bit modes do not say which level is white: take the smallest usual range that holds the image.
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    peak = levels.max()
    white = next((top for top in ranges if peak <= top), peak)
    if "transparency" in image.info:
        levels[levels == image.info["transparency"]] = white
    return Image.fromarray((levels.clip(0) * (255 / white)).round().astype(np.uint8))
