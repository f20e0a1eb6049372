"""What every layout is read into, and how rows become one record per image."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.cells import as_category, as_text, fault_of, one_spelling
from hf_multiloss.data.records import tally
from hf_multiloss.data.splits import split_for

FAULT = "__fault__"  # The cell in which a reader says why it could not take a row apart.
# Beside a record's texts, the place of each. Only the check sees them.
PLACES = {"captions": "caption_places", "questions": "question_places"}
NO_CAPTION_FILE = "no caption file"


class NotAnnotationsError(InputError):
    """A sound file in no known layout. The search of a folder passes over it."""


class NoColumnError(NotAnnotationsError):
    """A table that lacks a column."""


class NoTextsError(NoColumnError):
    """Images without captions, as benchmarks publish their test sets."""


class NoAnswersError(NoTextsError):
    """The same for questions without answers."""


class StatedQuestion(NamedTuple):
    text: object
    answers: Sequence[object]  # With repeats.
    weights: Sequence[object] = ()
    answer_type: object = None
    votes: object = None  # Of a saved record, whose weights are shares already.

    def faults(self) -> list[str]:
        faults = [fault_of(self.text, "question")]
        faults += [fault_of(answer, "answer") for answer in self.answers or [None]]
        if self.weights and len(self.weights) != len(self.answers):
            faults.append(f"{len(self.weights)} weight(s) beside {len(self.answers)} answer(s)")
        if not all(map(_is_positive, self.weights)):
            faults.append(f"weights that are not all positive numbers ({as_text(self.weights):.60})")
        return list(dict.fromkeys(filter(None, faults)))

    def for_record(self) -> dict[str, Any]:
        """The record's form of a question without faults: distinct answers, by falling share."""
        weights = [float(as_text(weight)) for weight in self.weights] or [1.0] * len(self.answers)
        totals, total = tally(map(as_text, self.answers), weights), sum(weights)
        are_counts = all(weight.is_integer() for weight in weights) and total < 2**63
        votes = int(total) if are_counts else len(weights)
        if (stated := as_text(self.votes)).isdecimal() and len(stated) < 19:
            votes = int(stated)
        if math.isclose(total, 1):
            total = 1  # Shares stay as they were saved, to the last digit.
        return {
            "question": as_text(self.text),
            "answers": list(totals),
            "weights": [weight / total for weight in totals.values()],
            "votes": votes,
            "answer_type": as_category(self.answer_type).lower(),
        }


class Row(NamedTuple):
    """An image and its texts as the source states them, not yet checked. None: the source has no such."""

    place: str  # For messages: "metadata.csv, row 12".
    image: str
    captions: Sequence[object] | None = None
    split: str | None = None
    questions: Sequence[StatedQuestion] | None = None
    label: str | None = None
    fault: str | None = None  # Why the row could not be taken apart.
    concepts: Sequence[str] | None = None
    extras: dict[str, Any] | None = None

    def faults(self) -> list[str]:
        """All that is wrong, apart from the image."""
        if self.fault:
            return [self.fault]
        faults = []
        if self.split is not None and (fault := fault_of(self.split, "split")):
            faults.append(fault)
        if self.captions is not None:
            faults += [fault for text in self.captions or [None] if (fault := fault_of(text, "caption"))]
        if self.questions is not None:
            faults += [fault for one in self.questions for fault in one.faults()]
            faults += ["empty question"] * (not self.questions)
        return [f'{fault} for "{self.image}"' if self.image else fault for fault in faults]

    def is_blank(self) -> bool:
        """Whether it was read, and has no caption or answer at all."""
        answers = (answer for question in self.questions or () for answer in question.answers)
        was_read = self.fault is None or self.fault.startswith(NO_CAPTION_FILE)
        return was_read and not any(map(as_text, [*(self.captions or ()), *answers]))

    def texts(self) -> dict[str, list[Any]]:
        """The texts of a row without faults, as a record holds them."""
        texts: dict[str, list[Any]] = {}
        if self.captions is not None:
            texts["captions"] = list(map(as_text, self.captions))
        if self.questions is not None:
            texts["questions"] = [question.for_record() for question in self.questions]
        return texts


class RowMerger:
    """Merges sound rows by split and image, and keeps every problem of the others."""

    def __init__(self) -> None:
        self._texts: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
        self._labels: dict[str, set[str]] = defaultdict(set)
        self._bad_images: set[tuple[str, str]] = set()
        self._blank_tests: list[tuple[Row, list[str], str | None]] = []
        self.problems: list[str] = []
        self.bad_rows = 0

    def add(self, row: Row, image: str, default_split: str, image_fault: str | None = None) -> None:
        """Files the row's texts under `image`, which is equal for equal images."""
        faults, split = row.faults(), split_for(row.split) if row.split else default_split
        if faults or image_fault:
            report = row, faults, None if row.fault else image_fault
            if split == "test" and row.is_blank():
                self._blank_tests.append(report)
            else:
                self._report(*report)
            return
        record = self._texts[split].setdefault(image, {})
        for kind, texts in row.texts().items():
            record.setdefault(kind, []).extend(texts)
            record.setdefault(PLACES[kind], []).extend([row.place] * len(texts))
        for name, value in (row.extras or {}).items():  # the first that an image's rows give
            record[name] = value if record.get(name) is None else record[name]
        if row.concepts is not None:
            record["concepts"] = list(dict.fromkeys([*record.get("concepts", ()), *row.concepts]))
        if row.label is not None:
            self._labels[image].add(row.label)

    def texts_by_split(self, source: object) -> dict[str, dict[str, dict[str, Any]]]:
        """Returns split -> image -> its texts, their places and its label."""
        if self._blank_tests and "test" not in self._texts and self._texts:
            warnings.warn(f"{source}: the test split has no texts, and is not used.", stacklevel=2)
        else:
            for report in self._blank_tests:
                self._report(*report)
        if not self._texts and not self.problems:
            raise InputError(f"{source}: no rows. Add one for each image, with its name and its text.")
        if self._labels:
            spelling = one_spelling(label for labels in self._labels.values() for label in labels)
            for images in self._texts.values():
                for image, texts in images.items():
                    # Left empty and not reported: only a task that uses labels should stop for them.
                    labels = {spelling.get(label, label) for label in self._labels[image]} - {""}
                    texts["label"] = labels.pop() if len(labels) == 1 else ""
        return self._texts

    def refuse_all(self, rows: int, problem: str) -> None:
        """For rows that all have the same fault."""
        self.problems.append(problem)
        self.bad_rows += rows

    def _report(self, row: Row, faults: list[str], image_fault: str | None) -> None:
        # A missing file is one problem, however many rows name it.
        if image_fault and not (row.image and (row.image, image_fault) in self._bad_images):
            self._bad_images.add((row.image, image_fault))
            faults = [image_fault, *faults]
        self.problems += [f"{row.place}: {fault}" for fault in faults]
        self.bad_rows += 1


def _is_positive(weight: object) -> bool:
    try:
        return 0 < float(as_text(weight)) < math.inf
    except ValueError:
        return False
