"""The part of the trainer that evaluates."""

from functools import partial
from itertools import takewhile
from typing import Any

from peft import PeftModel
from transformers import EvalPrediction
from transformers.trainer_utils import EvalLoopOutput

from hf_multiloss.data.batches.samplers import StepSampler
from hf_multiloss.data.records import Records, without_images
from hf_multiloss.evaluation.evaluators.retrieval import RERANKED
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.training.checkpoints.store import SavingTrainer
from hf_multiloss.training.hardware import zero
from hf_multiloss.training.plan.model import longest_target, read_texts
from hf_multiloss.training.plan.records import evaluation_records
from hf_multiloss.training.step.bad_records import BadRecords, CarefulCollator
from hf_multiloss.training.step.loader import StepLoader
from hf_multiloss.training.validation.evaluation_pass import evaluator_for, run_evaluation

# ITC and ITM depend on how many pairs they compare, so evaluation fixes that whatever the batch size.
RECORDS_PER_EVALUATION_STEP = 32


class ScoringTrainer(SavingTrainer):
    """Whatever the layout, every process gets the same metrics and predictions."""

    eval_dataset: Any
    optimizer: Any
    _plain_model: MultiLossModel  # without any adapter's or launcher's wrapper
    _evaluations: dict[int | None, EvalLoopOutput]  # of this run, by step
    _scores: dict[str, float]  # those taken outside training

    def get_eval_dataloader(self, eval_dataset: Any = None) -> StepLoader:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self.get_test_dataloader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> StepLoader:
        args, records = self.args, evaluation_records(test_dataset, self.args)
        texts = read_texts(without_images(records), self._plain_model.task, check_files=False)
        longest_target(self._plain_model, self.processing_class, texts)  # so that all processes raise alike
        sampler = StepSampler(
            len(records),
            RECORDS_PER_EVALUATION_STEP,
            args.per_device_eval_batch_size,
            args.process_index,
            args.world_size,
        )
        return self._loader(records, sampler, keeps_places=True)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Each loss, and the task's metrics. The predictions are texts, one for each of `cases`."""
        args = self.args
        if hasattr(self.optimizer, "eval"):  # a schedule-free optimizer swaps its averaged weights in
            self.optimizer.eval()
        model = self._unsharded_model()  # processes write texts of unequal length, so cannot gather together
        self.callback_handler.eval_dataloader = dataloader
        on_batch = partial(self.callback_handler.on_prediction_step, args, self.state, self.control)
        evaluator = evaluator_for(model, self.processing_class, dataloader.records, args)
        skips_reranking = evaluator.revisits_images and not self._reranks_now()
        if skips_reranking:
            evaluator.rerank_top_k = 0
        bad_records = BadRecords(args)
        metrics, texts = run_evaluation(evaluator, dataloader, args, bad_records, on_batch)
        metrics |= {"blanked_images": bad_records.skipped} if bad_records.skipped else {}
        references = [case["references"] for case in evaluator.cases()]
        if texts and self.compute_metrics is not None:
            metrics |= self.compute_metrics(EvalPrediction(texts, references))  # type: ignore[arg-type]
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        output = EvalLoopOutput(texts, references, named, len(references))  # type: ignore[arg-type]
        if self.is_in_train and dataloader.records is self.eval_dataset and not skips_reranking:
            self._evaluations[self.state.global_step] = output
        self._prefer_the_later_of_equals(named)
        if not self.is_in_train:
            self._note_scores(dataloader.records, metric_key_prefix, metrics)
        return output

    def final_evaluation(self) -> Any:
        """Predictions and metrics of the model that training ended with, reused if training made them."""
        known = self._evaluations.get(self._kept_step())
        return known or self.predict(self.eval_dataset, metric_key_prefix="eval")

    def cases(self, records: Records) -> list[dict[str, Any]]:
        """What each prediction of `predict(records)` is about: its image, any question, its references."""
        return evaluator_for(
            self._plain_model, self.processing_class, evaluation_records(records, self.args), self.args
        ).cases()

    def _kept_step(self) -> int | None:
        state = self.state
        took_best = self.args.load_best_model_at_end and state.best_model_checkpoint
        return state.best_global_step if took_best else state.global_step

    def _note_scores(self, records: Records, prefix: str, metrics: dict[str, float]) -> None:
        """Only of data that is known to be the run's validation or test split."""
        if records is self.eval_dataset:
            prefix = "eval" if self.state.global_step else "before"
        elif not (prefix == "test" and self.args.do_predict and self.state.global_step):
            return
        self._scores |= {f"{prefix}_{name}": value for name, value in metrics.items()}

    def _known_scores(self) -> dict[str, float]:
        """Of the starting model, and of the one that training ended with."""
        # Up to training's summary: a later entry may be of other data.
        history = takewhile(lambda entry: "train_loss" not in entry, self.state.log_history)
        logged = [entry for entry in history if entry.get("step") == self._kept_step() != 0]
        in_training = {key: entry[key] for entry in logged for key in entry if key.startswith("eval_")}
        return in_training | self._scores

    def _unsharded_model(self) -> Any:
        """The model, or under ZeRO-3 a whole copy of it. Every process must call it."""
        if self._copier is None or zero.zero_stage(self.args) < 3:
            return self._plain_model
        wrapped, model = self._copier.copy(self.args.device), self._plain_model
        copy: Any = wrapped.get_base_model() if isinstance(wrapped, PeftModel) else wrapped
        copy.new_parts = model.new_parts
        copy.losses.load_run_state(model.losses.run_state)
        if model.is_activation_checkpointing:
            copy.activation_checkpointing_enable()
        return copy.train(model.training)

    def _loader(self, records: Records, sampler: Any, keeps_places: bool) -> StepLoader:
        collator = CarefulCollator.of(self.data_collator, self._plain_model, records, keeps_places)
        return StepLoader(records, sampler, collator, self.args)

    def _reranks_now(self) -> bool:
        """It is slow, so not in training unless it picks the best model, and not with a random head."""
        if self.is_in_train:
            return RERANKED in str(self.args.metric_for_best_model)
        return self.state.global_step > 0 or "itm_head" not in self._plain_model.new_parts

    def _prefer_the_later_of_equals(self, metrics: dict[str, float]) -> None:
        """Trainer keeps the earlier one, which throws training away while a score is stuck or perfect."""
        args, state = self.args, self.state
        if self.is_in_train and args.load_best_model_at_end and args.save_strategy != "best":
            name = "eval_" + str(args.metric_for_best_model).removeprefix("eval_")
            if name in metrics and metrics[name] == state.best_metric:
                state.best_global_step = state.global_step
