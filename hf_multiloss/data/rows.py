"""What every layout is read into, and how rows become one record per image."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hf_multiloss.data.cells import as_text, fault_of
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.questions import Question
from hf_multiloss.data.splits import split_called

MAX_LISTED = 10


class NotAnnotationsError(InputError):
    """A sound file in no known layout. The search of a folder passes over it."""


class NoAnswersError(NotAnnotationsError):
    """Questions without answers, as benchmarks publish their test sets."""


class Row(NamedTuple):
    """An image and its texts as the source states them, not yet checked. None: the source has no such."""

    place: str  # For messages: "metadata.csv, row 12".
    image: str
    captions: Sequence[object] | None = None
    split: str | None = None
    question: Question | None = None
    label: str | None = None


class Records:
    """Merges rows by split and image, and keeps every problem for one message."""

    def __init__(self) -> None:
        self._texts: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
        self._labels: dict[str, set[str]] = defaultdict(set)
        self._problems: list[str] = []

    def add(self, row: Row, image: str, default_split: str) -> None:
        """Files the row's texts under `image`, which is equal for equal images."""
        split = default_split if row.split is None else split_called(row.split)
        if split is None:
            self.report(row, f'the split "{row.split}" is not train, validation or test')
        texts = self._texts[split or default_split].setdefault(image, {})
        faults = []
        if row.captions is not None:
            faults += [fault for text in row.captions or [None] if (fault := fault_of(text, "caption"))]
            texts.setdefault("captions", []).extend(map(as_text, row.captions))
        if row.question is not None:
            faults += row.question.faults()
            if not faults:
                texts.setdefault("questions", []).append(row.question.tally())
        if row.label is not None:
            self._labels[image].add(row.label)
        for fault in faults:
            self.report(row, f'{fault} for "{row.image}"' if row.image else fault)

    def report(self, row: Row, problem: str) -> None:
        self._problems.append(f"{row.place}: {problem}")

    def texts_by_split(self, source: object) -> dict[str, dict[str, dict[str, Any]]]:
        """Returns split -> image -> its texts and label, or raises with all that was reported."""
        refuse(source, self._problems, "Add what is missing, or fix or remove these rows.")
        if not self._texts:
            raise InputError(f"{source}: no rows. Add one for each image, with its name and its text.")
        if self._labels:
            for images in self._texts.values():
                for image, texts in images.items():
                    # Left empty and not reported: only a task that uses labels should stop for them.
                    labels = self._labels[image] - {""}
                    texts["label"] = labels.pop() if len(labels) == 1 else ""
        return self._texts


def refuse(source: object, problems: Sequence[str], advice: str) -> None:
    """Raises one error for all the problems, if there are any."""
    if problems:
        count = f"{len(problems):,} problem{'s' * (len(problems) > 1)}"
        raise InputError(f"{source} has {count}:\n{listing(problems)}\n{advice}")


def listing(items: Iterable[object]) -> str:
    """The first few items, one a line, and a count of the rest."""
    items = list(items)
    lines = [f"  {item}" for item in items[:MAX_LISTED]]
    if len(items) > MAX_LISTED:
        lines.append(f"  ... and {len(items) - MAX_LISTED:,} more")
    return "\n".join(lines)
