"""The records that a trainer is given, made ready."""

from dataclasses import dataclass
from typing import Any, Self

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.batches.streams import is_stream, start_of
from hf_multiloss.data.from_datasets import as_records
from hf_multiloss.data.records import Records
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.training.arguments.arguments import MultiLossArguments
from hf_multiloss.training.plan.model import without_bad_records
from hf_multiloss.training.step.loader import count_records


@dataclass
class RunData:
    """
    Attributes:
        records: The training records, or the first ones of the `stream`.
        evaluation: The evaluation sets by name. A single one has the name "".
    """

    records: Records | None
    stream: Any
    evaluation: dict[str, Records]

    @classmethod
    def of(cls, training: Any, evaluation: Any, args: MultiLossArguments) -> Self:
        records, stream = as_records(training, args.skip_bad_records), None
        if is_stream(records):
            if args.max_steps <= 0:
                raise InputError("A stream has no length, so it has no epochs. Give --max_steps.")
            records, stream = start_of(records), records
        if records is not None:
            count_records(records, "training")
        named = evaluation if isinstance(evaluation, dict) else {} if evaluation is None else {"": evaluation}
        return cls(records, stream, {name: evaluation_records(one, args) for name, one in named.items()})

    @property
    def sets(self) -> list[Records]:
        return [*([] if self.records is None else [self.records]), *self.evaluation.values()]

    @property
    def for_trainer(self) -> tuple[Any, Any]:
        """`train_dataset` and `eval_dataset`."""
        training = self.records if self.stream is None else self.stream
        return training, self.evaluation.get("", self.evaluation or None)

    def skip_bad_records(
        self, model: MultiLossModel, processor: Any, task: str, args: MultiLossArguments
    ) -> None:
        def good(records: Records, role: str | None) -> Records:
            kept = without_bad_records(model, processor, task, records)
            if role and len(kept) < len(records):
                args.say(f"Skipped {len(records) - len(kept):,} of {len(records):,} {role} records as bad.")
            return kept

        if self.records is not None:  # a stream's are counted as they come
            self.records = good(self.records, "training" if self.stream is None else None)
        self.evaluation = {name: good(one, "evaluation") for name, one in self.evaluation.items()}


def evaluation_records(dataset: Any, args: MultiLossArguments) -> Records:
    """A stream is read into memory, since scores are taken over the whole set."""
    records = as_records(dataset, args.skip_bad_records)
    records = list(records) if is_stream(records) else records
    count_records(records, "evaluation")
    return records
