"""The caption scores behind the `evaluate` interface."""

from typing import Any

import datasets
import evaluate

from hf_multiloss.common.private_names import require_names
from hf_multiloss.evaluation.metrics.caption import caption_scores, checked_references

_INPUTS = """
Args:
    predictions: one raw caption per image.
    references: one list of raw captions per image.
Returns:
    bleu1, bleu2, bleu3, bleu4 and rouge_l from 0 to 1, and cider from 0 to 10.
"""


class CaptionMetrics(evaluate.Metric):
    """BLEU, ROUGE-L and CIDEr-D: `CaptionMetrics().compute(predictions=[str], references=[[str]])`."""

    def __init__(self, config_name: str | None = None, keep_in_memory: bool = True, **options: Any) -> None:
        require_names(evaluate.Metric, "_build_data_dir")
        super().__init__(config_name, keep_in_memory, **options)

    # `evaluate` appends to the docstrings of `add` and `add_batch`, so both need one.
    def add(self, *, prediction: Any = None, reference: Any = None, **inputs: Any) -> None:
        """Stores one image's prediction and references for `compute`."""
        self.add_batch(predictions=[prediction], references=[reference], **inputs)

    def add_batch(self, *, predictions: Any = None, references: Any = None, **inputs: Any) -> None:
        """Stores several images' predictions and references for `compute`."""
        # Checked here: `evaluate` looks at the first item only, and casts the rest to strings.
        references = checked_references(predictions, references)
        super().add_batch(predictions=predictions, references=references, **inputs)

    def _build_data_dir(self) -> str:
        # The base class makes a cache folder even if it will write nothing, which fails in a read-only home.
        return "" if self.keep_in_memory else super()._build_data_dir()

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description="BLEU, ROUGE-L and CIDEr-D as the COCO caption evaluation defines them.",
            citation="Chen et al., 2015. Microsoft COCO Captions: Data Collection and Evaluation Server.",
            inputs_description=_INPUTS,
            features=datasets.Features({"predictions": text, "references": datasets.List(text)}),
        )

    def _compute(self, *, predictions: Any = None, references: Any = None) -> dict[str, float]:
        return caption_scores(predictions, references)
