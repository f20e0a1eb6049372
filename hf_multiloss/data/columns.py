"""Recognises the columns of a table by their names, and reads its rows."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hf_multiloss.data.cells import answers_in, as_category, as_text, captions_in, weights_in
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.questions import Question
from hf_multiloss.data.rows import NoAnswersError, NotAnnotationsError, Row

# Names without case, spaces or punctuation. A later pattern counts only where no earlier one matches.
NAMES = {
    "image": ("(image)?filename", "(image|img|photo)(name|path|file)?|filepath", "file|path"),
    "caption": (
        r"(image)?(caption|text|sentence)s?\d*",
        r"(description|comment|prompt|alttext)s?\d*",
        "title",
    ),
    "question": ("questions?",),
    "answer": ("answers", "answer"),
    "weights": ("(answer)?weights",),
    "answer_type": ("answertype",),
    "label": ("labels?", "class(name|label)?", "category"),
    "split": ("split",),
}


class Columns(NamedTuple):
    image: str
    captions: list[str]
    others: dict[str, str]  # By their role in `NAMES`.

    @property
    def names(self) -> list[str]:
        return [self.image, *self.captions, *self.others.values()]

    def read(self, place: str, cells: Mapping[str, Any]) -> Row:
        others = {role: cells.get(column) for role, column in self.others.items()}
        return Row(
            place,
            as_text(cells.get(self.image)),
            self._captions(cells) if self.captions else None,
            as_text(others["split"]) if "split" in others else None,
            _question(others) if "question" in others else None,
            as_category(others["label"]) if "label" in others else None,
        )

    def _captions(self, cells: Mapping[str, Any]) -> list[object]:
        values = [cells.get(column) for column in self.captions]
        if len(values) > 1:  # Of numbered columns, an image with fewer captions leaves some empty.
            values = [value for value in values if as_text(value)]
        return [caption for value in values for caption in captions_in(value)]


def find_columns(source: object, names: Sequence[str], images: Sequence[str] = ()) -> Columns:
    """Picks the columns by their names. `images` are columns already known to hold images."""
    found = {role: columns_like(patterns, names) for role, patterns in NAMES.items()}
    image = only_column(source, "image", images or found["image"], names)
    captions, others, optional = found["caption"], {}, ["split"]
    asked = [found["question"], found["answer"]]
    if all(asked) or (any(asked) and not captions):
        others = {role: only_column(source, role, found[role], names) for role in ("question", "answer")}
        optional += ["weights", "answer_type"]
        # Beside questions, a comment or a title is a note, and may well be empty.
        captions = columns_like(NAMES["caption"][:1], names)
    if captions or not others:
        optional.append("label")
        if not _are_numbered(captions):
            only_column(source, "caption", captions, names)
    return Columns(image, captions, others | {role: found[role][0] for role in optional if found[role]})


def only_column(source: object, role: str, found: Sequence[str], names: Sequence[str]) -> str:
    """The one column `found` for a role that the table must have."""
    if not found:
        usual = "file_name" if role == "image" else role
        raise (NoAnswersError if role == "answer" else NotAnnotationsError)(
            f'{source}: no {role} column among {_quoted(names)}. Name the {role} column "{usual}".'
        )
    if len(found) > 1:
        raise InputError(
            f"{source}: the {role} column could be any of {_quoted(found)}. Rename or remove all but one."
        )
    return found[0]


def header_score(names: Sequence[str]) -> int:
    """How much a line looks like a header: the number of roles that it names."""
    return sum(bool(columns_like(patterns, names)) for patterns in NAMES.values())


def columns_like(patterns: Iterable[str], names: Sequence[str]) -> list[str]:
    """The names that match the first pattern which matches any."""
    for pattern in patterns:
        if found := [name for name in names if re.fullmatch(pattern, plain_name(name))]:
            return found
    return []


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _question(cells: Mapping[str, Any]) -> Question:
    answers, weights = answers_in(cells["answer"]), weights_in(cells.get("weights"))
    return Question(cells["question"], answers, weights, cells.get("answer_type"))


def _are_numbered(names: Sequence[str]) -> bool:
    stems = {plain_name(name).rstrip("0123456789") for name in names}
    return len(stems) == 1 and len(set(map(plain_name, names))) == len(names)


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name:.40}"' for name in names)
