"""Records that turn out to be unusable in mid-run. One process finds them, and all act alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from PIL import Image

from hf_multiloss.common.errors import InputError, TrainingStopped, listing
from hf_multiloss.common.processes import from_all_processes
from hf_multiloss.data.batches.ids import NO_LABEL, class_numbers
from hf_multiloss.data.records import Record, Records, name_of, without_images

MOST_SKIPS_SHOWN = 20
MOST_EMPTY_STEPS_IN_A_ROW = 100


class BrokenRecords(TrainingStopped):
    """Raised in every process at once."""


@dataclass
class CarefulCollator:
    """Puts what went wrong under `faults`. An error in one process would leave the others waiting.

    Attributes:
        sound: A record whose texts are known to be good, for filler.
        keeps_places: Show a blank in place of a broken image, so that predictions and records stay aligned.
    """

    collate: Callable[..., Any]
    max_tokens: int
    sound: Record
    keeps_places: bool
    classes: Sequence[str]  # those that every label must be among, if any

    @classmethod
    def of(cls, collate: Callable[..., Any], model: Any, checked: Records, keeps_places: bool) -> Self:
        classes = model.classes if "classifier" in model.losses.parts and not keeps_places else ()
        return cls(collate, model.max_text_tokens, next(without_images(checked)), keeps_places, classes)

    def __call__(self, records: Sequence[Record]) -> dict[str, Any]:
        if any(record.get("filler") for record in records):
            return self._filler()
        try:
            return self._collate(records)
        except InputError:
            pass
        kept, faults = [], []
        for record in records:
            try:
                self._collate([record])
                kept.append(record)
            except InputError as error:
                faults.append(str(error))
                kept += [_blanked(record)] * self.keeps_places
        return {**(self._collate(kept) if kept else self._filler()), "faults": faults}

    def _collate(self, records: Sequence[Record]) -> dict[str, Any]:
        batch = self.collate(records)
        if self.classes and (class_numbers(batch["label_keys"], self.classes) == NO_LABEL).any():
            raise InputError(
                f"{name_of(records[0])} has the label {records[0].get('label')!r}, which is not a class. A "
                "stream's classes are those of its start and of the validation set, so shuffle it well."
            )
        lengths = (batch[name].shape[1] for name in ("input_ids", "answer_ids") if name in batch)
        if (length := max(lengths) + len(batch["prompt_ids"])) > self.max_tokens:
            raise InputError(
                f"{name_of(records[0])} has a text of {length} tokens, but this model takes at most "
                f"{self.max_tokens}. Shorten it."
            )
        return batch

    def _filler(self) -> dict[str, Any]:
        return self.collate([{**_blanked(self.sound), "filler": True}])


class BadRecords:
    """Counts them if they may be skipped, and otherwise stops the run."""

    def __init__(self, args: Any) -> None:
        self._args = args
        self.skipped = self._empty_steps = 0
        self._has_met_unknown = False

    def settle(self, batches: Sequence[dict[str, Any]]) -> bool:
        """Takes the faults out of a step's batches, and tells whether any record is left. One gather."""
        mine = [fault for batch in batches for fault in batch.pop("faults", ())]
        reports = from_all_processes((mine, any(not batch["filler"] for batch in batches)))
        faults, has_records = [one for found, _ in reports for one in found], any(has for _, has in reports)
        self._empty_steps = 0 if has_records else self._empty_steps + 1
        if faults and not self._args.skip_bad_records:
            raise BrokenRecords(
                f"A record cannot be used:\n{listing(faults)}\nFix it, or pass --skip_bad_records."
            )
        if self._empty_steps >= MOST_EMPTY_STEPS_IN_A_ROW:
            raise BrokenRecords(
                f"{self._empty_steps} steps in a row had only bad records:\n{listing(faults)}"
            )
        for fault in faults[: max(0, MOST_SKIPS_SHOWN - self.skipped)]:
            self._args.say(f"Skipped: {fault}")
        self.skipped += len(faults)
        return has_records

    def watch_for_unknown(self, batches: Sequence[dict[str, Any]], unknown: int | None) -> None:
        """A stream's vocabulary is settled by its start, and no check reads the rest."""
        if (
            not self._has_met_unknown
            and unknown
            and any((one["input_ids"] == unknown).any() for one in batches)
        ):
            self._has_met_unknown = True
            self._args.warn("The stream has characters that its start lacked. They are trained as [UNK].")


def _blanked(record: Record) -> Record:
    return {**record, "image": Image.new("RGB", (32, 32), "grey")}
