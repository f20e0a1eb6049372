"""The records that a trainer is given, made ready, and the classes that their labels name."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import Subset

from hf_multiloss.common.errors import InputError, listing
from hf_multiloss.data.bad_records import Survey, describe, skip_or_refuse
from hf_multiloss.data.batches.samplers import first_records, is_stream
from hf_multiloss.data.from_datasets import as_records
from hf_multiloss.data.lengths import TextLimits
from hf_multiloss.data.records import Records, label_of, name_of, without_images
from hf_multiloss.tasks import TextKind
from hf_multiloss.training.arguments import MultiLossArguments

MOST_CLASSES = 100_000


class RunData:
    """
    Attributes:
        records: The training records, or the first ones of the `stream`.
        evaluation: The evaluation sets by name. A single one has the name "".
        surveys: Of each of `sets`, once they are checked.
    """

    def __init__(self, training: Any, evaluation: Any, args: MultiLossArguments) -> None:
        self._args = args
        self.records: Records | None = as_records(training, args.skip_bad_records)
        self.stream: Any = None
        if is_stream(self.records):
            if args.max_steps <= 0:
                raise InputError("A stream has no length, so it has no epochs. Give --max_steps.")
            self.stream = self.records
            self.records = first_records(self.stream)
        if self.records is not None:
            _require_records(self.records, "training")
        named = evaluation if isinstance(evaluation, dict) else {} if evaluation is None else {"": evaluation}
        self.evaluation = {name: evaluation_records(one, args) for name, one in named.items()}
        self.surveys: list[Survey] = []

    @property
    def sets(self) -> list[Records]:
        return list(self.named.values())

    @property
    def named(self) -> dict[str, Records]:
        training = {} if self.records is None else {"training": self.records}
        return training | {f"{name} evaluation".strip(): one for name, one in self.evaluation.items()}

    @property
    def for_trainer(self) -> tuple[Any, Any]:
        """`train_dataset` and `eval_dataset`."""
        training = self.records if self.stream is None else self.stream
        return training, self.evaluation.get("", self.evaluation or None)

    def check(self, kind: TextKind, limits: TextLimits) -> None:
        """Finds now what would stop the run later, and leaves it out if that is allowed."""
        self.surveys = []
        if self.records is not None:
            survey = Survey.of(self.records, kind, limits, drawn=self._args.max_texts_per_image)
            self.records = self._sound(self.records, survey, "training")
        for name, records in self.evaluation.items():
            self.evaluation[name] = self._sound(records, Survey.of(records, kind, limits), "evaluation")

    def _sound(self, records: Any, survey: Survey, role: str) -> Records:
        self.surveys.append(survey)
        if not (bad := survey.problems):
            return records
        described = describe(f"The {role} data", list(bad.values()))
        nothing_left = "No record is usable" if len(bad) == len(records) else None
        skip_or_refuse(described, self._args.skip_bad_records, nothing_left)
        if self.stream is None or role != "training":  # a stream's are counted as they come
            self._args.say(f"{described}\nSkipped {len(bad):,} of {len(records):,} {role} records.")
        return Subset(records, [index for index in range(len(records)) if index not in bad])


def evaluation_records(dataset: Any, args: MultiLossArguments) -> Records:
    """A stream is read into memory, since scores are taken over the whole set."""
    records = as_records(dataset, args.skip_bad_records)
    return _require_records(list(records) if is_stream(records) else records, "evaluation")


def _require_records(records: Any, role: str) -> Records:
    if isinstance(records, dict) or not hasattr(records, "__len__"):
        raise InputError(f'The {role} data must be one list or Dataset of records, such as data["train"].')
    if len(records) == 0:
        raise InputError(f"The {role} data has no records.")
    return records


def find_classes(sets: Sequence[Records], known: list[str]) -> list[str]:
    """The known ones, if they cover the labels. Else names are sorted, and numbers keep their place."""
    labels: set[str | int] = set()
    unlabelled = []
    for record in (record for records in sets for record in without_images(records)):
        if (label := label_of(record)) is None:
            unlabelled.append(name_of(record))
        else:
            labels.add(label)
    if unlabelled:
        raise InputError(
            f"These images have no label, or several that differ:\n{listing(unlabelled)}\nGive the data a "
            '"label" column or a --labels_file, or leave the classification loss out of --loss_weights.'
        )
    numbers = [label for label in labels if isinstance(label, int)]
    if not numbers:
        return known if labels <= set(known) else sorted(map(str, labels))
    if len(numbers) < len(labels):
        raise InputError("Some labels are numbers and some are names. Make them all names.")
    if max(numbers) >= MOST_CLASSES:
        raise InputError(f"A label is {max(numbers)}. Number the classes from 0, or give the labels as text.")
    feature = (getattr(sets[0], "features", None) or {}).get("label")
    if names := getattr(feature, "names", None):  # a `datasets.ClassLabel`
        return list(names)
    numbered = [str(number) for number in range(max(numbers) + 1)]
    return known if known[: len(numbered)] == numbered else numbered
