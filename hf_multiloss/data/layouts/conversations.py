"""Conversations about an image, in the forms of LLaVA and ShareGPT, as questions and answers."""

import re
from itertools import zip_longest

from hf_multiloss.data.cells import as_text, objects_in
from hf_multiloss.data.rows import StatedQuestion

ASKERS, ANSWERERS = ("human", "user"), ("gpt", "assistant")
_IMAGE_MARK = re.compile(r"\s*<image>\s*")


def questions_in(cell: object) -> list[StatedQuestion]:
    """A turn that lacks its partner gives an empty question or answer, which is a problem of its row."""
    turns = [turn for turn in map(_turn, objects_in(cell)) if turn[0] != "system"]
    return [
        StatedQuestion(question if asker in ASKERS else None, [answer if answerer in ANSWERERS else None])
        for (asker, question), (answerer, answer) in zip_longest(
            turns[::2], turns[1::2], fillvalue=("", None)
        )
    ]


def _turn(entry: object) -> tuple[str, object]:
    cells = entry if isinstance(entry, dict) else {}
    said = cells.get("value", cells.get("content"))
    if isinstance(said, list):  # in parts, of which the image is one
        said = " ".join(as_text(part.get("text")) for part in said if isinstance(part, dict))
    speaker = as_text(cells.get("from", cells.get("role"))).lower()
    return speaker, _IMAGE_MARK.sub(" ", said) if isinstance(said, str) else said
