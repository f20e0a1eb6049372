"""One pass over an evaluation set: each loss, and the task's predictions and metrics."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from hf_multiloss.common.processes import gather_rounds
from hf_multiloss.evaluation.evaluators.base import Evaluator
from hf_multiloss.models.layers.text import EncodedImages
from hf_multiloss.training.arguments.arguments import MultiLossArguments
from hf_multiloss.training.hardware.device import autocast
from hf_multiloss.training.step.bad_records import BadRecords
from hf_multiloss.training.step.feature_cache import FeatureCache, encode
from hf_multiloss.training.step.loader import StepLoader
from hf_multiloss.training.step.loss_log import LossLog
from hf_multiloss.training.step.places import place_in_step

MOST_BYTES_OF_KEPT_STATES = 2**30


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


@torch.no_grad()
def run_evaluation(
    evaluator: Evaluator,
    loader: StepLoader,
    args: MultiLossArguments,
    cache: FeatureCache | None,
    on_batch: Callable[[], Any],
) -> tuple[dict[str, float], list[str]]:
    """The same in every process, with the predictions in the records' order, if it makes any."""
    model = evaluator.model.eval()
    predicts = bool(evaluator.metric_names()) and not args.prediction_loss_only
    states_of = cache.states if cache and cache.is_usable() else partial(encode, model, args)
    states = ImageStates(states_of, loader, predicts and evaluator.revisits_images)
    log, bad, found = LossLog(), BadRecords(args), []
    # Compiling the search's many kinds of call would take longer than it saves.
    with autocast(args.device, args.precision), torch.compiler.set_stance("force_eager"):
        for number, batches in enumerate(loader.steps()):
            bad.settle(batches)
            for batch in batches:  # once, for the losses and the predictions
                batch["image_states"] = states.of(batch)
            places = place_in_step(model, batches, args, number, model.losses.looks_across_step)
            log.count_step(places[0].step.counts["pairs"])
            for batch, place in zip(batches, places, strict=True):
                inputs = send_to_device(batch, args.device)
                log.add(model(**inputs, place=place))
                images = EncodedImages(inputs["image_states"])
                found.append(evaluator.predict(inputs, images, place) if predicts and place.pairs else None)
                on_batch()

        losses = log.take_means()
        losses["loss"] = sum(one.weight * losses[f"loss_{name}"] for name, one in model.losses.active.items())
        metrics: dict[str, float] = {}
        predictions: list[str] = []
        if predicts:
            results = [one for one in gather_rounds(found) if one is not None]
            metrics, predictions = evaluator.finish(results, states.revisit)
    return losses | metrics | ({"blanked_images": bad.skipped} if bad.skipped else {}), predictions
