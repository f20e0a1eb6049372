"""The official VQA layout: questions in one file, their answers in another, and COCO's images."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.cells import answers_in, as_text
from hf_multiloss.data.formats.text import json_entries, read_json
from hf_multiloss.data.rows import NoAnswersError, Row, StatedQuestion

_HALF = re.compile("questions|annotations", re.IGNORECASE)


def vqa_rows(file: Path, document: dict[str, Any]) -> Iterator[Row]:
    """Gives the same rows for either file of the pair."""
    questions = _entries_by_id(*_half("questions", file, document))
    annotations = _entries_by_id(*_half("annotations", file, document))
    subtype = as_text(document.get("data_subtype")) or "".join(re.findall(r"[a-z]+20\d\d", file.name)[:1])
    for key in questions | annotations:
        asked_at, asked = questions.get(key, ("", {}))
        answered_at, answered = annotations.get(key, ("", {}))
        number = _as_id(asked.get("image_id", answered.get("image_id")))
        answers = answers_in(answered.get("answers"))
        yield Row(
            " and ".join(filter(None, (asked_at, answered_at))),
            number and f"COCO_{subtype}_{number:0>12}.jpg",
            questions=[
                StatedQuestion(asked.get("question"), answers, answer_type=answered.get("answer_type"))
            ],
        )


def partner_of(file: Path) -> Path | None:
    """The file named as the other half: beside this one or, of `Questions/` and `Annotations/`, next door."""
    if file.suffix.lower() != ".json" or not _HALF.search(file.name):
        return None
    folders = [file.parent]
    if _HALF.fullmatch(file.parent.name):
        folders += sorted(path for path in file.parent.parent.iterdir() if _HALF.fullmatch(path.name))
    others = (other for folder in folders for other in sorted(folder.glob(f"*{file.suffix}")))
    return next((other for other in others if _are_halves(file, other)), None)


def _are_halves(*files: Path) -> bool:
    names = [file.name.lower().replace("openended_", "") for file in files]
    return len(set(names)) == 2 and len({_HALF.sub("*", name) for name in names}) == 1


def _half(key: str, file: Path, document: dict[str, Any]) -> tuple[Path, Any, str]:
    if key in document:
        return file, document, key
    if partner := partner_of(file):
        return partner, read_json(partner), key
    raise (NoAnswersError if key == "annotations" else InputError)(
        f"{file}: its VQA {key} file is missing. Put it beside this one, named alike, as in "
        "v2_OpenEnded_mscoco_val2014_questions.json and v2_mscoco_val2014_annotations.json."
    )


def _as_id(value: object) -> str:
    """A pass through pandas can turn the id 25 into 25.0."""
    return as_text(value).removesuffix(".0")


def _entries_by_id(file: Path, document: Any, key: str) -> dict[str, tuple[str, dict[str, Any]]]:
    entries: dict[str, tuple[str, dict[str, Any]]] = {}
    for place, entry in json_entries(file, document, key):
        question_id = _as_id(entry.get("question_id"))
        if question_id in entries:
            raise InputError(f'{place}: the question_id "{question_id}" is used twice. Give each its own.')
        entries[question_id] = place, entry
    return entries
