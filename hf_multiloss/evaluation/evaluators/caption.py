"""Scoring a captioner."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from hf_multiloss.evaluation.evaluators.base import Evaluator
from hf_multiloss.evaluation.metrics.caption import METRICS, caption_scores, caption_tallies
from hf_multiloss.evaluation.metrics.tallies import Tally
from hf_multiloss.inference.captions import write_captions
from hf_multiloss.inference.revisits import Revisit
from hf_multiloss.models.layers.text import EncodedImages
from hf_multiloss.objective.step import Place

FEWEST_IMAGES_FOR_CIDER = 10  # it weighs words by their rarity in the set, and is always 0 for one image


class CaptionEvaluator(Evaluator):
    def metric_names(self) -> list[str]:
        return list(METRICS) if self.model.is_trained("text_decoder") else []

    def best_metric(self) -> str | None:
        if not (losses := self._losses_on("text_decoder")):
            return None
        return "cider" if len(self.records) >= FEWEST_IMAGES_FOR_CIDER else f"loss_{losses[0]}"

    def predict(self, batch: Mapping[str, Tensor], images: EncodedImages, place: Place) -> list[str]:
        return [caption.text for caption in write_captions(self.model, self.processor, images.states)]

    def finish(self, batches: Sequence[list[str]], revisit: Revisit) -> tuple[dict[str, float], list[str]]:
        captions = [caption for batch in batches for caption in batch]
        return caption_scores(captions, [case["references"] for case in self.cases()]), captions

    def tallies(self) -> dict[str, Tally]:
        return caption_tallies(self.predictions, [case["references"] for case in self.cases()])
