"""Records: their texts and labels, checked, and sets of them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol

from hf_multiloss.common.errors import InputError
from hf_multiloss.tasks import TextKind

Record = Mapping[str, Any]

MODEL_WRITTEN = "model_written"  # a record's list of those of its captions that a model wrote
EXAMPLES = {
    "captions": '{"image": "cat.jpg", "captions": ["a cat"]}',
    "questions": '{"image": "cat.jpg", "questions": [{"question": "what is it?", "answers": ["a cat"]}]}',
}


class Question(NamedTuple):
    text: str
    answers: dict[str, float]  # each with its weight, the best first

    @property
    def with_best_answer(self) -> str:
        return f"{self.text} {next(iter(self.answers))}"


def kind_of(record: Record) -> TextKind:
    return "questions" if record.get("questions") and not record.get("captions") else "captions"


def captions_of(record: Record) -> Sequence[str]:
    if not _is_list_of(record.get("captions"), str):
        raise _malformed(record, "captions", record.get("captions"))
    return record["captions"]


def questions_of(record: Record) -> list[Question]:
    """Without weights, each listed answer is one vote. Weights that sum to over 1 are counts of votes."""
    if not _is_list_of(record.get("questions"), Mapping):
        raise _malformed(record, "questions", record.get("questions"))
    return [_question(record, entry) for entry in record["questions"]]


def tally(answers: Iterable[str], weights: Iterable[float]) -> dict[str, float]:
    """Each distinct answer with the sum of its weights, the best first. Equals keep their order."""
    totals: dict[str, float] = {}
    for answer, weight in zip(answers, weights, strict=True):
        totals[answer] = totals.get(answer, 0) + weight
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def label_of(record: Record) -> str | int | None:
    """A class's name, or its number."""
    label = record.get("label")
    if isinstance(label, Integral) and not isinstance(label, bool):
        return int(label) if int(label) >= 0 else None  # `datasets` marks a missing label with -1
    return None if label is None or label == "" else str(label)


def name_of(record: Record) -> str:
    image = record.get("image")
    return image if isinstance(image, str) else str(record.get("image_id") or "an image")


def _question(record: Record, entry: Mapping[str, Any]) -> Question:
    text, answers, weights = entry.get("question"), entry.get("answers"), entry.get("weights")
    if not isinstance(text, str) or answers is None or not _is_list_of(answers, str):
        raise _malformed(record, "questions", entry)
    if weights is None:
        weights = [1 / len(answers)] * len(answers)
    if not (
        _is_list_of(weights, Real)
        and len(weights) == len(answers)
        and min(weights) >= 0
        and 0 < sum(weights) < math.inf
    ):
        raise InputError(
            f'The question "{text}" of {name_of(record)} has the weights {weights} for {len(answers)} '
            "answers. Give each answer a weight of 0 or more, not all 0, or leave the weights out."
        )
    return Question(text, tally(answers, (float(weight) / max(1, sum(weights)) for weight in weights)))


def _is_list_of(value: Any, kind: type) -> bool:
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    return is_list and len(value) > 0 and all(isinstance(item, kind) for item in value)


def _malformed(record: Record, kind: TextKind, found: object) -> InputError:
    if record.get("problem"):  # a stream's reader says why it found no texts
        return InputError(record["problem"])
    other = "questions" if kind == "captions" else "captions"
    if found is None and record.get(other):
        recipe = "vqa.py" if other == "questions" else "caption.py or retrieval.py"
        return InputError(f"The record of {name_of(record)} has {other}, but no {kind}. Use {recipe}.")
    return InputError(
        f'The record of {name_of(record)} has "{kind}": {found!r:.200}. A record looks like {EXAMPLES[kind]}.'
    )


class Records(Protocol):
    """A list of records, a `datasets.Dataset`, or anything else with a length and an index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Record: ...


def without_images(records: Records) -> Iterator[Record]:
    """All records in order, sparing a `datasets.Dataset` the work of reading each image."""
    dataset: Any = records
    # A transform may need the image.
    if "image" in getattr(dataset, "column_names", ()) and dataset.format["type"] != "custom":
        return iter(dataset if has_image_paths(dataset) else dataset.remove_columns("image"))
    return (records[index] for index in range(len(records)))


def has_image_paths(records: Any) -> bool:
    return getattr(records.features.get("image"), "dtype", None) in ("string", "large_string")


def entries_of(record: Record, kind: TextKind) -> Sequence[Any]:
    return questions_of(record) if kind == "questions" else captions_of(record)


def texts_in(entry: str | Question) -> list[tuple[str, bool]]:
    """What the model sees of a caption or a question, and whether each is a target that it writes."""
    if isinstance(entry, str):
        return [(entry, True)]
    return [(entry.with_best_answer, False), *((answer, True) for answer in entry.answers)]


def image_of(record: Record) -> Any:
    if record.get("image") is None:
        raise InputError(
            f'A record has no "image", only {list(record)}. One looks like {EXAMPLES["captions"]}.'
        )
    return record["image"]
