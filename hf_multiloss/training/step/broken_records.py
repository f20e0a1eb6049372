"""Records that turn out to be unusable in mid-run. One process finds them, and all act alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from PIL import Image

from hf_multiloss.common.errors import InputError, TrainingStopped
from hf_multiloss.common.processes import from_all_processes
from hf_multiloss.data.bad_records import describe, skip_or_refuse
from hf_multiloss.data.batches.ids import NO_LABEL, class_numbers
from hf_multiloss.data.lengths import TextLimits
from hf_multiloss.data.records import Record, Records, name_of, without_images
from hf_multiloss.models.text_limits import limits_of

MOST_SKIPS_SHOWN = 20
MOST_EMPTY_STEPS_IN_A_ROW = 100


class BrokenRecords(TrainingStopped):
    """Raised in every process at once."""


@dataclass
class CarefulCollator:
    """Puts what went wrong under `faults`. An error in one process would leave the others waiting.

    Attributes:
        sound: A record whose texts are known to be good, for filler.
    """

    collate: Callable[..., Any]
    limits: TextLimits
    sound: Record
    classes: Sequence[str]  # those that every label must be among, if any

    @classmethod
    def of(
        cls, collate: Callable[..., Any], model: Any, processor: Any, checked: Records, trains: bool
    ) -> Self:
        classes = model.classes if "classifier" in model.losses.parts and trains else ()
        return cls(collate, limits_of(model, processor), next(without_images(checked)), classes)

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
                faults.append((record.get("drawn_from"), str(error)))
        return {**(self._collate(kept) if kept else self._filler()), "faults": faults}

    def _collate(self, records: Sequence[Record]) -> dict[str, Any]:
        batch = self.collate(records)
        if self.classes and (class_numbers(batch["label_keys"], self.classes) == NO_LABEL).any():
            raise InputError(
                f"{name_of(records[0])} has the label {records[0].get('label')!r}, which is not a class. A "
                "stream's classes are those of its start and of the validation set, so shuffle it well."
            )
        lengths = (batch[name].shape[1] for name in ("input_ids", "answer_ids") if name in batch)
        if fault := self.limits.fault(max(lengths)):
            raise InputError(f"{name_of(records[0])}: {fault}")
        return {**batch, "drawn_from": [record.get("drawn_from") for record in records]}

    def _filler(self) -> dict[str, Any]:
        return self.collate([{**self.sound, "image": Image.new("RGB", (32, 32), "grey"), "filler": True}])


class BadRecords:
    """Counts them if they may be skipped, and otherwise stops the run.

    `watched_token` is `[UNK]` for a stream, whose start settles the vocabulary: no check reads the rest.
    """

    def __init__(self, args: Any, watched_token: int | None = None) -> None:
        self._args, self._watched_token = args, watched_token
        self.skipped = self._empty_steps = 0
        self.indices: set[int | None] = set()  # of the skipped records

    def settle(self, batches: Sequence[dict[str, Any]]) -> bool:
        """Takes the faults out of a step's batches, and tells whether any record is left. One gather."""
        mine = [fault for batch in batches for fault in batch.pop("faults", ())]
        reports = from_all_processes((mine, any(not batch["filler"] for batch in batches)))
        met = [one for found, _ in reports for one in found]
        faults, has_records = [fault for _, fault in met], any(has for _, has in reports)
        self.indices.update(index for index, _ in met)
        self._empty_steps = 0 if has_records else self._empty_steps + 1
        if faults:
            is_hopeless = self._empty_steps >= MOST_EMPTY_STEPS_IN_A_ROW
            nothing_left = f"{self._empty_steps} steps in a row had only bad records" * is_hopeless
            skip_or_refuse(
                describe("The data", faults), self._args.skip_bad_records, nothing_left, BrokenRecords
            )
        for fault in faults[: max(0, MOST_SKIPS_SHOWN - self.skipped)]:
            self._args.say(f"Skipped: {fault}")
        self.skipped += len(faults)
        if self._watched_token and any((one["input_ids"] == self._watched_token).any() for one in batches):
            self._watched_token = None
            self._args.warn("The stream has characters that its start lacked. They are trained as [UNK].")
        return has_records
