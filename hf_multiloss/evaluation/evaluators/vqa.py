"""Scoring a model that answers questions."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from hf_multiloss.data.records import Record, questions_of
from hf_multiloss.evaluation.evaluators.base import Evaluator
from hf_multiloss.evaluation.metrics.tallies import Tally
from hf_multiloss.evaluation.metrics.vqa import metric_names, vqa_scores
from hf_multiloss.inference.answers import Answerer
from hf_multiloss.inference.revisits import Revisit
from hf_multiloss.models.layers.text import EncodedImages
from hf_multiloss.objective.step import Place


class AnswerEvaluator(Evaluator):
    def metric_names(self) -> list[str]:
        return metric_names(self._questions) if self.model.is_trained("text_encoder", "text_decoder") else []

    def best_metric(self) -> str | None:
        return "vqa_accuracy" if self._losses_on("text_decoder") else None

    def predict(self, batch: Mapping[str, Tensor], images: EncodedImages, place: Place) -> list[str]:
        rows, lengths = batch["question_ids"].tolist(), batch["question_mask"].sum(1).tolist()
        questions = [ids[:length] for ids, length in zip(rows, lengths, strict=True)]
        return [answer.text for answer in self._answerer(images, questions, batch["image_of_text"])]

    def finish(self, batches: Sequence[list[str]], revisit: Revisit) -> tuple[dict[str, float], list[str]]:
        answers = [answer for batch in batches for answer in batch]
        return vqa_scores(answers, self._questions), answers

    def tallies(self) -> dict[str, Tally]:
        rows = {name: [[0.0, 0.0] for _ in self.records] for name in self.metric_names()}
        asked = ((row, one) for row, record in enumerate(self.records) for one in record["questions"])
        for answer, (row, question) in zip(self.predictions, asked, strict=True):
            for name, accuracy in vqa_scores([answer], [question]).items():
                rows[name][row][0] += accuracy
                rows[name][row][1] += 1
        return {name: Tally(own) for name, own in rows.items()}

    def _cases_of(self, record: Record) -> Iterator[dict[str, Any]]:
        for question in questions_of(record):
            yield {"question": question.text, "references": list(question.answers)}

    @cached_property
    def _answerer(self) -> Answerer:
        return Answerer(self.model, self.processor, self.candidates)

    @property
    def _questions(self) -> list[Mapping[str, Any]]:
        return [question for record in self.records for question in record["questions"]]
