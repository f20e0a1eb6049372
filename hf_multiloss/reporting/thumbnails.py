"""Small copies of the gallery's images. The run keeps them: its data may move, or have no paths at all."""

import base64
import io
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from hf_multiloss.common import run_files
from hf_multiloss.common.errors import InputError
from hf_multiloss.common.staging import write_whole
from hf_multiloss.data.images import ImageSource, open_image
from hf_multiloss.reporting.cases import Case, read_cases
from hf_multiloss.reporting.runs import read_runs

SIDE = 320


def keep_thumbnails(folder: Path, image_of_row: Callable[[int], ImageSource]) -> None:
    """For the rows of the run's predictions that its report will show."""
    cases = read_cases(read_runs([folder])[0])
    shown = [cases.scored[place] for group in cases.picks().values() for place in group]
    kept = {_key(case): _shrunk(image_of_row(case.row)) for case in shown}
    write_whole(folder / run_files.THUMBNAILS, json.dumps(kept))


def thumbnail(case: Case, kept: Mapping[str, str | None]) -> str | None:
    """A JPEG in base 64, or None if the image is gone."""
    return kept.get(_key(case)) or (_shrunk(case.path) if case.path else None)


def _key(case: Case) -> str:
    return f"{case.row} {case.name}"


def _shrunk(source: ImageSource) -> str | None:
    try:
        image = open_image(source, least_side=2 * SIDE)
    except InputError:
        return None
    if max(image.size) > SIDE:
        image = image.copy()  # it may be the record's own
        image.thumbnail((SIDE, SIDE))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=85, subsampling=0, comment=b"")  # Pillow would copy the comment
    return base64.b64encode(jpeg.getvalue()).decode()
