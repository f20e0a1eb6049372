"""Evaluating, and remembering the scores."""

import random
from collections.abc import Callable, Mapping
from itertools import takewhile
from numbers import Real
from typing import Any, NamedTuple

from torch.utils.data import Subset
from transformers import EvalPrediction, TrainerState
from transformers.trainer_utils import EvalLoopOutput

from hf_multiloss.common.chance import FEWEST_IMAGES_TO_JUDGE, ITC_AUROC, ITM_AUROC, at_chance
from hf_multiloss.data.records import Records, without_images
from hf_multiloss.evaluation.evaluators.rerankers import TRIAL_IMAGES, RerankerTrial
from hf_multiloss.evaluation.evaluators.retrieval import RERANKED
from hf_multiloss.inference.reranking import ITM, NO_RERANKER
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.hardware.model_handle import ModelHandle
from hf_multiloss.training.step.broken_records import BadRecords
from hf_multiloss.training.step.feature_cache import FeatureCache
from hf_multiloss.training.step.loader import StepLoader
from hf_multiloss.training.validation.scoring import evaluation_loader, evaluators_for, run_evaluation


class Occasion(NamedTuple):
    """When an evaluation is taken, and of what."""

    state: TrainerState
    in_training: bool
    of_validation_split: bool
    judges_heads: bool  # of several validation sets, the first does
    prefix: str


class Validator:
    def __init__(self, model: ModelHandle, processor: Any, args: MultiLossArguments) -> None:
        self._model, self._processor, self._args = model, processor, args
        self._by_step: dict[int | None, EvalLoopOutput] = {}  # those of the validation split in training
        self._scores: dict[str, float] = {}  # those taken outside training

    def loader(self, records: Records, collate: Callable[..., Any]) -> StepLoader:
        return evaluation_loader(self._model.plain, self._processor, records, collate, self._args)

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
        evaluator, *of_heads = evaluators_for(model, self._processor, loader.records, self._args)
        if skips_reranking := evaluator.revisits_images and not self._reranks(occasion):
            evaluator.rerank_top_k = 0
        listed, bad = evaluator.records, BadRecords(self._args)
        metrics, scored = run_evaluation([evaluator, *of_heads], loader, self._args, cache, bad, on_batch)
        if occasion.judges_heads:
            self.record_head_scores(metrics, len(evaluator.records))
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
            if cache and occasion.of_validation_split:  # `train()` is still at work, on its result
                self._by_step[self.kept_step(occasion.state)] = output
            return output
        self._prefer_the_later_of_equals(named, occasion.state)
        if occasion.of_validation_split and not skips_reranking:
            self._by_step[occasion.state.global_step] = output
        return output

    def cases(self, records: Records) -> list[dict[str, Any]]:
        return evaluators_for(self._model.plain, self._processor, records, self._args)[0].cases()

    def record_head_scores(self, metrics: Mapping[str, float], images: int, prefix: str = "") -> None:
        """In the model, if there are images enough for a verdict."""
        found = {
            name: round(metrics[prefix + name], 4)
            for name in (ITC_AUROC, ITM_AUROC)
            if prefix + name in metrics
        }
        contents = self._model.plain.contents
        contents.head_scores = found if found and images >= FEWEST_IMAGES_TO_JUDGE else None
        if contents.reranker == ITM and at_chance(ITM_AUROC, contents.head_scores):  # it won by luck
            contents.reranker = NO_RERANKER

    def choose_reranker(self, records: Any, collate: Callable[..., Any], cache: FeatureCache | None) -> None:
        """On a sample of the records. The model keeps the choice."""
        drawn = random.Random(0).sample(range(len(records)), min(len(records), TRIAL_IMAGES))
        sample = Subset(records, sorted(drawn))
        trial = RerankerTrial(self._model.unsharded(), self._processor, list(without_images(sample)))
        if len(sample) >= FEWEST_IMAGES_TO_JUDGE and (names := trial.metric_names()):
            bad = BadRecords(self._args)
            recalls, _ = run_evaluation(
                [trial], self.loader(sample, collate), self._args, cache, bad, with_losses=False
            )
            trial.model.contents.reranker = max(names, key=lambda name: round(recalls[name], 6))

    def begin_run(self) -> None:
        """Only the starting model's scores still hold."""
        self._by_step.clear()
        self._scores = {name: value for name, value in self._scores.items() if name.startswith("before_")}

    def lacks_baseline(self, state: TrainerState) -> bool:
        return state.global_step == 0 and not self._scores

    def has_scores(self, state: TrainerState) -> bool:
        return bool(self.scores(state))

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
