"""One pass over evaluation data. In every set-up, each process gets the same results."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.precision import autocast
from hf_multiloss.common.processes import gather_rounds
from hf_multiloss.common.transfers import upload_batch
from hf_multiloss.data.bad_records import Survey, describe
from hf_multiloss.data.batches.samplers import StepSampler
from hf_multiloss.data.records import Records, without_images
from hf_multiloss.evaluation.evaluators.base import Evaluator
from hf_multiloss.evaluation.evaluators.caption import CaptionEvaluator
from hf_multiloss.evaluation.evaluators.matching import MatchingEvaluator
from hf_multiloss.evaluation.evaluators.retrieval import RetrievalEvaluator
from hf_multiloss.evaluation.evaluators.vqa import AnswerEvaluator
from hf_multiloss.models.layers.text import EncodedImages
from hf_multiloss.models.text_limits import limits_of
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.step.broken_records import BadRecords, CarefulCollator
from hf_multiloss.training.step.feature_cache import FeatureCache, encode
from hf_multiloss.training.step.loader import StepLoader
from hf_multiloss.training.step.micro_batches import LossLog, place_in_step

MOST_BYTES_OF_KEPT_STATES = 2**30
# ITC and ITM depend on how many pairs they compare, so evaluation fixes that whatever the batch size.
RECORDS_PER_EVALUATION_STEP = 32


class ImageStates:
    """Encodes a loader's images. For a second visit it keeps some on the host, and redoes the rest."""

    def __init__(self, encode: Callable[[Tensor], Tensor], loader: StepLoader, keeps: bool) -> None:
        self._encode, self._loader = encode, loader
        self._room = MOST_BYTES_OF_KEPT_STATES if keeps else 0
        self._kept: list[tuple[Tensor, Tensor]] = []

    def of(self, batch: dict[str, Any]) -> Tensor:
        states = self._encode(batch["pixel_values"])
        self._room -= states.nbytes
        if self._room >= 0:
            self._kept.append((batch["image_keys"], states.cpu()))
        return states

    def revisit(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield from self._kept
        if self._room < 0:
            for batch in islice(self._loader, len(self._kept), None):
                yield batch["image_keys"], self.of(batch)


def evaluation_loader(
    model: Any, processor: Any, records: Records, collate: Callable[..., Any], args: MultiLossArguments
) -> StepLoader:
    survey = Survey.of(records, model.task.texts, limits_of(model, processor), check_files=False)
    if survey.problems:  # none can be skipped, since each record needs its prediction
        raise InputError(describe("The evaluation data", list(survey.problems.values())))
    # As many rounds as the batch size needs, in batches that give every process a part of each.
    share = math.ceil(RECORDS_PER_EVALUATION_STEP / args.world_size)
    batch_size = math.ceil(share / math.ceil(share / args.per_device_eval_batch_size))
    sizes = len(records), RECORDS_PER_EVALUATION_STEP, batch_size
    sampler = StepSampler(*sizes, args.process_index, args.world_size)
    careful = CarefulCollator.of(collate, model, processor, records, trains=False)
    return StepLoader(records, sampler, careful, args, survey)


@torch.no_grad()
def run_evaluation(
    evaluators: Sequence[Evaluator],
    loader: StepLoader,
    args: MultiLossArguments,
    cache: FeatureCache | None,
    bad: BadRecords,
    on_batch: Callable[[], Any] = lambda: None,
    with_losses: bool = True,
) -> tuple[dict[str, float], list[str]]:
    """All metrics, and any predictions of the first evaluator, in order. Each loses the skipped records."""
    model = evaluators[0].model.eval()
    wanted = not (args.prediction_loss_only and with_losses)
    active = [one for one in evaluators if wanted and one.metric_names()]
    states_of = cache.states if cache else partial(encode, model, args)
    states = ImageStates(states_of, loader, any(one.revisits_images for one in active))
    log, found = LossLog(), []
    # Compiling the search's many kinds of call would take longer than it saves.
    with autocast(args.device, args.precision), torch.compiler.set_stance("force_eager"):
        for number, batches in enumerate(loader.steps()):
            has_records = bad.settle(batches)
            for batch in batches:  # once, for the losses and the predictions
                batch["image_states"] = states.of(batch)
            if not has_records:
                continue
            places = place_in_step(
                model, batches, args, number, with_losses and model.losses.looks_across_step
            )
            log.count_step(places[0].step.counts["texts"])
            for batch, place in zip(batches, places, strict=True):
                inputs = upload_batch(batch, args.device)
                images = EncodedImages(inputs["image_states"])
                if with_losses:
                    log.add(model(**inputs, place=place))
                found.append([one.predict(batch, images, place) for one in active] if place.pairs else None)
                on_batch()

        if bad.skipped == len(loader.records):
            raise InputError("No image of the evaluation data can be read, so nothing can be scored.")
        for evaluator in evaluators:
            evaluator.records = [
                one for index, one in enumerate(evaluator.records) if index not in bad.indices
            ]
        metrics = log.take_means()
        if with_losses:
            weights = model.losses.weights
            metrics["loss"] = sum(weight * metrics[f"loss_{name}"] for name, weight in weights.items())
        results = zip(*(one for one in gather_rounds(found) if one is not None), strict=True)
        for evaluator, parts in zip(active, results, strict=True):
            scores, evaluator.predictions = evaluator.finish(parts, states.revisit)
            metrics |= scores
    return metrics | ({"skipped_images": bad.skipped} if bad.skipped else {}), list(evaluators[0].predictions)


def evaluators_for(model: Any, processor: Any, records: Records, args: Any) -> list[Evaluator]:
    """The task's own, and then those of the heads."""
    task, given = model.task, (model, processor, list(without_images(records)))
    if not task.writes:
        return [RetrievalEvaluator(*given, args.rerank_top_k), MatchingEvaluator(*given)]
    own = (
        AnswerEvaluator(*given, candidates=args.answer_candidates)
        if task.answers
        else CaptionEvaluator(*given)
    )
    return [own, RetrievalEvaluator(*given), MatchingEvaluator(*given)]
