"""The evaluator for a model's task."""

from typing import Any

from hf_multiloss.data.records import Records, without_images
from hf_multiloss.evaluation.evaluators.base import Evaluator
from hf_multiloss.evaluation.evaluators.caption import CaptionEvaluator
from hf_multiloss.evaluation.evaluators.retrieval import RetrievalEvaluator
from hf_multiloss.evaluation.evaluators.vqa import AnswerEvaluator


def evaluator_for(model: Any, processor: Any, records: Records, args: Any) -> Evaluator:
    task = model.task
    kind = AnswerEvaluator if task.answers else CaptionEvaluator if task.captions else RetrievalEvaluator
    return kind(model, processor, list(without_images(records)), args.rerank_top_k, args.answer_candidates)
