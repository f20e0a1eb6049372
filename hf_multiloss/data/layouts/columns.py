"""Recognises the columns of a table by their names, and reads its rows."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.cells import answers_in, as_category, as_text, captions_in, objects_in, weights_in
from hf_multiloss.data.images import IMAGE_SUFFIXES
from hf_multiloss.data.layouts.conversations import questions_in
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.rows import FAULT, NoAnswersError, NoColumnError, NoTextsError, Row, StatedQuestion

# Names without case, spaces or punctuation. A later pattern counts only where no earlier one matches.
NAMES = {
    "image": (
        "(image)?filename",
        "(image|img|photo)(name|path|file)?|filepath",
        "file|path|jpe?g|png|webp",
    ),
    "caption": (
        r"(image)?(caption|text|sentence)s?\d*",
        r"(description|comment|prompt|alttext|txt)s?\d*",
        "title",
    ),
    "question": ("questions?",),
    "answer": ("answers", r"answer\d*"),
    "weights": ("(answer)?weights",),
    "answer_type": ("answertype",),
    "label": ("labels?", "class(name|label)?|cls", "category"),
    "concepts": ("concepts?",),
    "split": ("split",),
}
# These count only in a table that cannot be read without them.
RARER_NAMES = {
    "image": ("(image|img|photo)(s|paths|files|names)|pictures?", "(image|img|photo)id"),
    "caption": ("captionstr|captiontext|caps?", "report"),
    "question": ("query|questiontext",),
    "answer": ("answertext",),
    "conversation": ("conversations?|messages",),
}
_MAY_BE_SEVERAL = ("caption", "answer")


class Columns(NamedTuple):
    image: str
    captions: list[str]
    answers: list[str]  # With a question column but none of these, its cells hold whole questions.
    others: dict[str, str]  # By their role in `NAMES`.
    extras: list[str]
    has_printed_lists: bool = False  # Whether every answer cell is one.

    @property
    def names(self) -> list[str]:
        return list(
            dict.fromkeys([self.image, *self.captions, *self.answers, *self.others.values(), *self.extras])
        )

    def __str__(self) -> str:
        roles = {"image": [self.image], "caption": self.captions, "answer": self.answers}
        roles |= {role: [column] for role, column in self.others.items()}
        return "; ".join(f"{role}: {_quoted(columns)}" for role, columns in roles.items() if columns)

    def read_each(self, place: str, cells: Mapping[str, Any]) -> list[Row]:
        """A row for each of the image files that the cells name."""
        row = self.read(place, cells)
        if not row.image.startswith("["):
            return [row]
        names = list(map(as_text, captions_in(cells.get(self.image)))) or [""]
        if names[1:] and row.questions is not None:
            return [row._replace(image="", fault="a question about several images")]
        return [row._replace(image=name) for name in names]

    def read(self, place: str, cells: Mapping[str, Any]) -> Row:
        others = {role: cells.get(column) for role, column in self.others.items()}
        image = cells.get(self.image)
        return Row(
            place,
            as_text(image.get("path") if isinstance(image, dict) else image),
            [text for cell in _filled(cells, self.captions) for text in captions_in(cell)]
            if self.captions
            else None,
            as_text(others["split"]) if "split" in others else None,
            self._questions(cells, others) if "question" in others or "conversation" in others else None,
            as_category(others["label"]) if "label" in others else None,
            cells.get(FAULT),
            _concepts_in(others["concepts"]) if "concepts" in others else None,
            {name: _extra_value(cells.get(name)) for name in self.extras} if self.extras else None,
        )

    def _questions(self, cells: Mapping[str, Any], others: Mapping[str, Any]) -> list[StatedQuestion]:
        if "conversation" in others:
            return questions_in(others["conversation"])
        if not self.answers:
            return list(map(_whole_question, objects_in(others["question"])))
        are_several = self.has_printed_lists or "weights" in others or self.answers[0].lower().endswith("s")
        answers = [one for cell in _filled(cells, self.answers) for one in answers_in(cell, are_several)]
        weights = weights_in(others.get("weights"))
        return [StatedQuestion(others["question"], answers, weights, others.get("answer_type"))]


def find_columns(
    source: object,
    names: Sequence[str],
    options: DataOptions,
    images: Sequence[str] = (),
    first: Mapping[str, Any] | None = None,
) -> Columns:
    """Picks the columns by their usual names, and failing that by rarer ones and by the `first` row.

    `images` are columns already known to hold images.
    """
    try:
        return usual_columns(source, names, options, images, first)
    except NoColumnError:
        return usual_columns(source, names, options, images, first, with_rarer=True)


def usual_columns(
    source: object,
    names: Sequence[str],
    options: DataOptions,
    images: Sequence[str] = (),
    first: Mapping[str, Any] | None = None,
    with_rarer: bool = False,
) -> Columns:
    named = {role: _named(source, role, names, options) for role in NAMES}
    free = [name for name in names if not any(name in columns for columns in named.values())]
    found = {role: named[role] or columns_like(patterns, free) for role, patterns in NAMES.items()}
    better = columns_like((*RARER_NAMES["caption"], *RARER_NAMES["conversation"]), free)
    if better and not named["caption"] and list(map(plain_name, found["caption"])) == ["title"]:
        found["caption"] = []
    if with_rarer:
        _add_rarer(found, free, first or {})
    among_images = [name for name in found["image"] if name in images] or images
    candidates = named["image"] or among_images or _fullest_name(found["image"], first or {})
    image = only_column(source, "image", candidates, names)

    def several(role: str, columns: list[str]) -> list[str]:
        return (
            columns if named[role] or _are_numbered(columns) else [only_column(source, role, columns, names)]
        )

    captions, answers, others, optional = found["caption"], [], {}, ["split", "concepts"]
    asked = [found["question"], found["answer"]]
    are_whole = not found["answer"] and list(map(plain_name, found["question"])) == ["questions"]
    if found.get("conversation") and not (captions or any(asked)):
        others = {"conversation": only_column(source, "conversation", found["conversation"], names, False)}
    elif all(asked) or are_whole or named["question"] or named["answer"] or (any(asked) and not captions):
        others = {"question": only_column(source, "question", found["question"], names)}
        answers = [] if are_whole else several("answer", found["answer"])
        optional += ["weights", "answer_type"]
        # Beside questions, a comment or a title is a note, and may well be empty.
        captions = named["caption"] or columns_like(NAMES["caption"][:1], free)
    if captions or not others:
        captions = several("caption", captions)
    if captions or are_whole or named["label"]:
        optional.append("label")
    others |= {role: found[role][0] for role in optional if found[role]}
    extras = [name.strip() for name in options.extra_columns.split(",")] if options.extra_columns else []
    if lacking := [name for name in extras if name not in names]:
        raise NoColumnError(f'{source}: --extra_columns "{lacking[0]}" is not among {_quoted(names)}.')
    return Columns(image, captions, answers, others, extras)


def _add_rarer(found: dict[str, list[str]], names: Sequence[str], first: Mapping[str, Any]) -> None:
    files = [name for name in names if as_text(first.get(name)).lower().endswith(IMAGE_SUFFIXES)]
    files = [name for name in files if not re.search("mask|seg|thumb|depth", name.lower())]
    local = [name for name in files if "://" not in as_text(first[name])]
    named, ids = (columns_like([pattern], names) for pattern in RARER_NAMES["image"])
    found["image"] = found["image"] or named or local or ids or files
    for role, patterns in RARER_NAMES.items():
        is_wanted = role in ("image", "caption") or not found["caption"]
        found[role] = found.get(role) or (columns_like(patterns, names) if is_wanted else [])
    if found["question"] and not (found["answer"] or found["caption"]):
        found["answer"] = found["label"]


def _fullest_name(columns: list[str], first: Mapping[str, Any]) -> list[str]:
    """Of an image's bare id and the path that ends with it, the path."""
    values = {name: as_text(first.get(name)) for name in columns}
    paths = [name for name in columns if values[name].lower().endswith(IMAGE_SUFFIXES)]
    ids = {values[name] for name in columns if name not in paths}
    return paths if len(paths) == 1 and ids == {PurePosixPath(values[paths[0]]).stem} else columns


def only_column(
    source: object, role: str, found: Sequence[str], names: Sequence[str], flag: bool = True
) -> str:
    """The one column `found` for a role that the table must have. `flag`: an option can name it."""
    with_flag = f", or name it with --{role}_column" * flag
    if not found:
        usual = "file_name" if role == "image" else role
        raise {"answer": NoAnswersError, "caption": NoTextsError}.get(role, NoColumnError)(
            f'{source}: no {role} column among {_quoted(names)}. Call the {role} column "{usual}"{with_flag}.'
        )
    if len(found) > 1:
        raise InputError(
            f"{source}: the {role} column could be any of {_quoted(found)}. Keep only one{with_flag}."
        )
    return found[0]


def header_score(names: Sequence[str], options: DataOptions) -> int:
    """How much a line looks like a header: the number of roles that it names."""
    return sum(
        bool(_spelled_like(options.column_for(role), role, names) or columns_like(patterns, names))
        for role, patterns in NAMES.items()
    )


def columns_like(patterns: Iterable[str], names: Sequence[str]) -> list[str]:
    """The names that match the first pattern which matches any."""
    for pattern in patterns:
        if found := [name for name in names if re.fullmatch(pattern, plain_name(name))]:
            return found
    return []


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _named(source: object, role: str, names: Sequence[str], options: DataOptions) -> list[str]:
    wanted = options.column_for(role)
    found = _spelled_like(wanted, role, names)
    if wanted is not None and not found:
        raise NoColumnError(f'{source}: --{role}_column "{wanted}" is not among {_quoted(names)}.')
    return found


def _spelled_like(wanted: str | None, role: str, names: Sequence[str]) -> list[str]:
    """The columns that an option names, or none if any of them is missing."""
    if wanted is None:
        return []
    parts = wanted.split(",") if role in _MAY_BE_SEVERAL and wanted not in names else [wanted]
    found = [
        part
        if part in names
        else next((name for name in names if plain_name(name) == plain_name(part)), None)
        for part in parts
    ]
    return [] if None in found else [name for name in found if name is not None]


def _filled(cells: Mapping[str, Any], columns: list[str]) -> list[object]:
    """Of numbered columns, an image with fewer texts leaves some empty."""
    values = [cells.get(column) for column in columns]
    return [value for value in values if as_text(value)] if len(values) > 1 else values


def _extra_value(cell: object) -> Any:
    """A number where it reads as one, a list of such values, a text, or None for an empty cell."""
    if isinstance(cell, list):
        return list(map(_extra_value, cell))
    try:
        return float(as_text(cell))
    except ValueError:
        return as_text(cell) or None


def _concepts_in(cell: object) -> list[str]:
    """A list, or names with commas, semicolons or bars between them."""
    items = captions_in(cell)
    names = items if isinstance(cell, list) or len(items) != 1 else re.split("[,;|]", as_text(items[0]))
    return [name for name in map(as_category, names) if name]


def _whole_question(entry: object) -> StatedQuestion:
    """From the form that a record holds it in."""
    cells = entry if isinstance(entry, dict) else {"question": entry}
    answers, weights = answers_in(cells.get("answers", cells.get("answer"))), weights_in(cells.get("weights"))
    return StatedQuestion(
        cells.get("question"), answers, weights, cells.get("answer_type"), cells.get("votes")
    )


def _are_numbered(names: Sequence[str]) -> bool:
    stems = {plain_name(name).rstrip("0123456789") for name in names}
    return len(stems) == 1 and len(set(map(plain_name, names))) == len(names)


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name:.40}"' for name in names)
