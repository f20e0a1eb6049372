"""What the trainer needs to score a task."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hf_multiloss.data.records import Record, captions_of, questions_of
from hf_multiloss.evaluation.metrics.tallies import Tally
from hf_multiloss.inference.revisits import Revisit
from hf_multiloss.models.layers.text import EncodedImages
from hf_multiloss.objective.step import Place


@dataclass
class Evaluator:
    """Scores one set of records, given in order and without their images.

    Attributes:
        rerank_top_k: The number of each query's best items that are reordered.
        candidates: The answers to choose from, in place of writing them.
        predictions: Those of the last pass.
    """

    model: Any
    processor: Any
    records: Sequence[Record]
    rerank_top_k: int = 0
    candidates: Sequence[str] | None = None
    predictions: Sequence[str] = ()

    @property
    def revisits_images(self) -> bool:
        return False

    def metric_names(self) -> list[str]:
        """Empty if this model can predict nothing."""
        raise NotImplementedError

    def best_metric(self) -> str | None:
        """The one that chooses the best model, unless no active loss works towards it."""
        return None

    def predict(self, batch: Mapping[str, Tensor], images: EncodedImages, place: Place) -> Any:
        """What `finish` needs of one micro-batch. It is sent to every process, so keep it on the CPU."""
        raise NotImplementedError

    def finish(self, batches: Sequence[Any], revisit: Revisit) -> tuple[dict[str, float], list[str]]:
        """The metrics, and a prediction for each of `cases`. It runs in every process."""
        raise NotImplementedError

    def tallies(self) -> dict[str, Tally]:
        """After a pass: those metrics that add up over the records."""
        return {}

    def cases(self, records: Sequence[Record] | None = None) -> list[dict[str, Any]]:
        """For each prediction: what it is about, and its `references`."""
        return [
            {name: record[name] for name in ("image_id", "image") if isinstance(record.get(name), str | int)}
            | case
            for record in (self.records if records is None else records)
            for case in self._cases_of(record)
        ]

    def _cases_of(self, record: Record) -> Iterator[dict[str, Any]]:
        yield {"references": list(captions_of(record))}

    def _texts_of(self, record: Record) -> Sequence[str]:
        """Those that ITC and ITM compare with its image."""
        if self.model.task.answers:
            return [question.with_best_answer for question in questions_of(record)]
        return captions_of(record)

    def _losses_on(self, part: str) -> list[str]:
        return [name for name, loss in self.model.losses.active.items() if part in loss.parts]
