"""A question as a source states it, and as a record holds it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from hf_multiloss.data.cells import as_category, as_text, fault_of
from hf_multiloss.data.records import tally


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


def _is_positive(weight: object) -> bool:
    try:
        return 0 < float(as_text(weight)) < math.inf
    except ValueError:
        return False
