"""Evaluating, and remembering the scores. In every set-up, each process gets the same results."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice, takewhile
from numbers import Real
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import EvalPrediction, TrainerState
from transformers.trainer_utils import EvalLoopOutput

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.processes import gather_rounds
from hf_multiloss.data.bad_records import Survey, describe
from hf_multiloss.data.batches.samplers import StepSampler
from hf_multiloss.data.records import Records, without_images
from hf_multiloss.evaluation.evaluators.base import Evaluator
from hf_multiloss.evaluation.evaluators.caption import CaptionEvaluator
from hf_multiloss.evaluation.evaluators.retrieval import RERANKED, RetrievalEvaluator
from hf_multiloss.evaluation.evaluators.vqa import AnswerEvaluator
from hf_multiloss.models.layers.text import EncodedImages
from hf_multiloss.models.text_limits import limits_of
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.hardware.device import autocast
from hf_multiloss.training.hardware.model_handle import ModelHandle
from hf_multiloss.training.step.broken_records import BadRecords, CarefulCollator
from hf_multiloss.training.step.feature_cache import FeatureCache, encode
from hf_multiloss.training.step.loader import StepLoader
from hf_multiloss.training.step.micro_batches import LossLog, place_in_step

MOST_BYTES_OF_KEPT_STATES = 2**30

# ITC and ITM depend on how many pairs they compare, so evaluation fixes that whatever the batch size.
RECORDS_PER_EVALUATION_STEP = 32


class Occasion(NamedTuple):
    """When an evaluation is taken, and of what."""

    state: TrainerState
    in_training: bool
    of_validation_split: bool
    prefix: str


class Validator:
    def __init__(self, model: ModelHandle, processor: Any, args: MultiLossArguments) -> None:
        self._model, self._processor, self._args = model, processor, args
        self._by_step: dict[int | None, EvalLoopOutput] = {}  # those of the validation split in training
        self._scores: dict[str, float] = {}  # those taken outside training

    def loader(self, records: Records, collate: Callable[..., Any]) -> StepLoader:
        args, model = self._args, self._model.plain
        survey = Survey.of(records, model.task.texts, limits_of(model, self._processor), check_files=False)
        if survey.problems:  # none can be skipped, since each record needs its prediction
            raise InputError(describe("The evaluation data", list(survey.problems.values())))
        sizes = len(records), RECORDS_PER_EVALUATION_STEP, args.per_device_eval_batch_size
        sampler = StepSampler(*sizes, args.process_index, args.world_size)
        careful = CarefulCollator.of(collate, model, self._processor, records, trains=False)
        return StepLoader(records, sampler, careful, args, survey)

    def evaluate(
        self,
        loader: StepLoader,
        occasion: Occasion,
        cache: FeatureCache | None,
        compute_metrics: Callable[..., Any] | None,
        on_batch: Callable[[], Any],
    ) -> EvalLoopOutput:
        """Each loss, and the task's metrics. Each case gets a text, or None if its image was skipped."""
        model = self._model.unsharded()  # processes write texts of unequal length, so cannot gather together
        evaluator = evaluator_for(model, self._processor, loader.records, self._args)
        if skips_reranking := evaluator.revisits_images and not self._reranks(occasion):
            evaluator.rerank_top_k = 0
        listed, bad = evaluator.records, BadRecords(self._args)
        metrics, scored = _run_evaluation(evaluator, loader, self._args, cache, bad, on_batch)
        references = [case["references"] for case in evaluator.cases()]
        if scored and compute_metrics is not None:
            own = compute_metrics(EvalPrediction(scored, references))  # type: ignore[arg-type]
            metrics |= _as_plain_numbers(own, occasion.prefix)
        if scored and model.task.writes and not evaluator.candidates:
            cut = loader.survey.longer_than(model.generation_config.max_new_tokens)
            metrics |= {"references_over_max_new_tokens": cut} if cut else {}
        texts: list[str | None] = list(scored)
        if bad.skipped:  # each case keeps its place
            evaluator.records, waiting = listed, iter(scored)
            counts = [len(evaluator.cases([record])) for record in listed] if scored else []
            texts = [
                None if index in bad.indices else next(waiting)
                for index, count in enumerate(counts)
                for _ in range(count)
            ]
            references = [case["references"] for case in evaluator.cases()]
        named = {f"{occasion.prefix}_{name}": value for name, value in metrics.items()}
        output = EvalLoopOutput(texts, references, named, len(references))  # type: ignore[arg-type]
        if not occasion.in_training:
            self._note_scores(metrics, occasion)
            return output
        self._prefer_the_later_of_equals(named, occasion.state)
        if occasion.of_validation_split and not skips_reranking:
            self._by_step[occasion.state.global_step] = output
        return output

    def cases(self, records: Records) -> list[dict[str, Any]]:
        return evaluator_for(self._model.plain, self._processor, records, self._args).cases()

    def begin_run(self) -> None:
        """Only the starting model's scores still hold."""
        self._by_step.clear()
        self._scores = {name: value for name, value in self._scores.items() if name.startswith("before_")}

    def lacks_baseline(self, state: TrainerState) -> bool:
        return state.global_step == 0 and not self._scores

    def lacks_result(self, state: TrainerState) -> bool:
        """Whether there are scores from before training, and none from after it."""
        prefixes = {name.partition("_")[0] for name in self.scores(state)}
        return state.global_step > 0 and "before" in prefixes and "eval" not in prefixes

    def keep(self, scores: Mapping[str, float]) -> None:
        """Those of one of several evaluation sets, which an evaluation cannot tell from other data."""
        self._scores |= scores

    def kept_step(self, state: TrainerState) -> int | None:
        """That of the model which training ended with."""
        took_best = self._args.load_best_model_at_end and state.best_model_checkpoint
        return state.best_global_step if took_best else state.global_step

    def kept_evaluation(self, state: TrainerState) -> EvalLoopOutput | None:
        return self._by_step.get(self.kept_step(state))

    def scores(self, state: TrainerState) -> dict[str, float]:
        """Of the starting model, and of the one that training ended with."""
        # Up to training's summary: a later entry may be of other data.
        history = takewhile(lambda entry: "train_loss" not in entry, state.log_history)
        logged = [entry for entry in history if entry.get("step") == self.kept_step(state) != 0]
        return {
            key: entry[key] for entry in logged for key in entry if key.startswith("eval_")
        } | self._scores

    def _note_scores(self, metrics: dict[str, float], occasion: Occasion) -> None:
        """Only of data that is known to be the run's validation or test split."""
        prefix, has_trained = occasion.prefix, occasion.state.global_step > 0
        if occasion.of_validation_split:
            prefix = "eval" if has_trained else "before"
        elif not (prefix == "test" and self._args.do_predict and has_trained):
            return
        self._scores |= {f"{prefix}_{name}": value for name, value in metrics.items()}

    def _reranks(self, occasion: Occasion) -> bool:
        """It is slow, so not in training unless it picks the best model, and not with a random head."""
        if occasion.in_training:
            return RERANKED in str(self._args.metric_for_best_model)
        return occasion.state.global_step > 0 or "itm_head" not in self._model.plain.new_parts

    def _prefer_the_later_of_equals(self, metrics: dict[str, float], state: TrainerState) -> None:
        """Trainer keeps the earlier one, which throws training away while a score is stuck or perfect."""
        args = self._args
        name = "eval_" + str(args.metric_for_best_model).removeprefix("eval_")
        is_tied = name in metrics and metrics[name] == state.best_metric
        if is_tied and args.load_best_model_at_end and args.save_strategy != "best":
            state.best_global_step = state.global_step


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
def _run_evaluation(
    evaluator: Evaluator,
    loader: StepLoader,
    args: MultiLossArguments,
    cache: FeatureCache | None,
    bad: BadRecords,
    on_batch: Callable[[], Any],
) -> tuple[dict[str, float], list[str]]:
    """The same in every process, with any predictions in order. The evaluator loses the skipped records."""
    model = evaluator.model.eval()
    predicts = bool(evaluator.metric_names()) and not args.prediction_loss_only
    states_of = cache.states if cache and cache.is_usable() else partial(encode, model, args)
    states = ImageStates(states_of, loader, predicts and evaluator.revisits_images)
    log, found = LossLog(), []
    # Compiling the search's many kinds of call would take longer than it saves.
    with autocast(args.device, args.precision), torch.compiler.set_stance("force_eager"):
        for number, batches in enumerate(loader.steps()):
            has_records = bad.settle(batches)
            for batch in batches:  # once, for the losses and the predictions
                batch["image_states"] = states.of(batch)
            if not has_records:
                continue
            places = place_in_step(model, batches, args, number, model.losses.looks_across_step)
            log.count_step(places[0].step.counts["pairs"])
            for batch, place in zip(batches, places, strict=True):
                inputs = send_to_device(batch, args.device)
                log.add(model(**inputs, place=place))
                images = EncodedImages(inputs["image_states"])
                found.append(evaluator.predict(inputs, images, place) if predicts and place.pairs else None)
                on_batch()

        if bad.skipped == len(loader.records):
            raise InputError("No image of the evaluation data can be read, so nothing can be scored.")
        evaluator.records = [one for index, one in enumerate(evaluator.records) if index not in bad.indices]
        losses = log.take_means()
        losses["loss"] = sum(weight * losses[f"loss_{name}"] for name, weight in model.losses.weights.items())
        metrics: dict[str, float] = {}
        predictions: list[str] = []
        if predicts:
            results = [one for one in gather_rounds(found) if one is not None]
            metrics, predictions = evaluator.finish(results, states.revisit)
    return losses | metrics | ({"skipped_images": bad.skipped} if bad.skipped else {}), predictions


def evaluator_for(model: Any, processor: Any, records: Records, args: Any) -> Evaluator:
    task = model.task
    kind = AnswerEvaluator if task.answers else CaptionEvaluator if task.captions else RetrievalEvaluator
    return kind(model, processor, list(without_images(records)), args.rerank_top_k, args.answer_candidates)


def _as_plain_numbers(metrics: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """The logs, the card and the choice of the best model all need one number under each name."""
    plain: dict[str, float] = {}
    for name, value in metrics.items():
        name = str(name).removeprefix(f"{prefix}_").removeprefix("eval_")
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, Mapping | list | tuple):  # such as a score for each class
            entries = value.items() if isinstance(value, Mapping) else enumerate(value)
            plain |= _as_plain_numbers({f"{name}_{key}": one for key, one in entries}, prefix)
        elif isinstance(value, Real):
            plain[name] = value if isinstance(value, int) else float(value)
    return plain
