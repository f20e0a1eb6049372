"""`Trainer` for losses that are defined on the whole optimizer step."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from torch import nn
from transformers import Trainer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from hf_multiloss.common.errors import InputError, TrainingStopped
from hf_multiloss.common.precision import autocast
from hf_multiloss.common.private_names import require_names
from hf_multiloss.common.run_files import REPORT
from hf_multiloss.common.transfers import upload_batch
from hf_multiloss.data.batches.samplers import is_stream
from hf_multiloss.data.records import Records
from hf_multiloss.models.base import PROJECTIONS, MultiLossModel
from hf_multiloss.objective.loss import Loss
from hf_multiloss.publishing.publisher import Outcome, Publisher, public_arguments
from hf_multiloss.reporting.report import write_report
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.checkpoints.store import CheckpointStore
from hf_multiloss.training.hardware import zero
from hf_multiloss.training.hardware.device import FIRST_LOSS_SCALE, STEPS_TO_DOUBLE_THE_SCALE, use_cpu_threads
from hf_multiloss.training.heads.misfits import Misfit
from hf_multiloss.training.heads.solver import HeadSolver
from hf_multiloss.training.log_lines import use_readable_logs
from hf_multiloss.training.plan.fresh_starts import FreshStarts
from hf_multiloss.training.plan.optimizer import parameter_groups
from hf_multiloss.training.plan.prepare import check_arguments, prepare_run
from hf_multiloss.training.plan.records import RunData, evaluation_records
from hf_multiloss.training.step.broken_records import BrokenRecords, CarefulCollator
from hf_multiloss.training.step.feature_cache import FeatureCache
from hf_multiloss.training.step.guard import StepGuard
from hf_multiloss.training.step.loader import StepLoader, training_sampler
from hf_multiloss.training.step.runner import StepRunner
from hf_multiloss.training.validation.validator import Occasion, Validator
from hf_multiloss.training.weights.loss_weights import WarnOfFindings

# `Trainer` has no public hook for writing or reading a checkpoint.
PRIVATE_HOOKS = ("_save_checkpoint", "_load_from_checkpoint", "_load_best_model", "_get_output_dir")


class MultiLossTrainer(Trainer):
    """Trains a `MultiLossBlip` or a `DualEncoder` on records. Other arguments are those of `Trainer`.

    The model and its processor are changed in place. `trainer.args` is a copy of `args`, with the trainer's
    choices for what they leave open.

    Args:
        losses: A preset's name, or losses by name. By default those set on the model, else the task's.
        task: caption, vqa or retrieval: it chooses the metrics and the stock class that opens the result. By
            default the preset's, else vqa for questions, caption beside an LM loss, and otherwise retrieval.
        peft_config: A `LoraConfig`, in place of `use_peft` and its flags. `model` is then a `PeftModel`.
        compute_metrics: Gets texts as `predictions`, and their references as `label_ids`.
    """

    args: MultiLossArguments
    train_dataset: Any
    eval_dataset: Any
    optimizer: Any
    hp_space: Any
    model_init: Any
    loss_is_scaled_for_ga = True  # every mean is over the whole step already

    def __init__(
        self,
        model: MultiLossModel | None = None,
        args: MultiLossArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        losses: str | Mapping[str, Loss] | None = None,
        peft_config: LoraConfig | None = None,
        task: str | None = None,
        model_init: Callable[..., MultiLossModel] | None = None,
        **options: Any,
    ) -> None:
        require_names(Trainer, *PRIVATE_HOOKS)
        given = args or MultiLossArguments()
        processor: Any = processing_class or getattr(data_collator, "processor", None)
        check_arguments(given, processor, options)
        if (model is None) == (model_init is None):
            raise InputError("Pass either a model or a model_init.")
        if given.device.type == "cpu":
            use_cpu_threads(given.cpu_threads)
        self._data = data = RunData(train_dataset, eval_dataset, given)
        self._prepare = partial(prepare_run, processor, data, data_collator, task, peft_config, options)
        if model_init:
            self._fresh_starts, self.model_init = FreshStarts(given, processor, losses, options), model_init
            given, losses = self._fresh_starts.next()
            model = self.call_model_init()  # type: ignore[assignment]

        self._model, collator, self.plan = self._prepare(model, losses, given)
        args, self._planned = self.plan.applied_to(given), self.plan.applied_to(given)
        self._publisher = Publisher(self._model.plain, args)
        with self._publisher.hidden():
            super().__init__(self._model.trained, args, collator, *data.for_trainer, processor, **options)
        self.model_init = model_init
        self.callback_handler.call_event = self._publisher.hidden()(self.callback_handler.call_event)  # type: ignore[method-assign]
        if args.push_to_hub:
            self.init_hf_repo()
        if not hasattr(Trainer, "loss_is_scaled_for_ga"):  # transformers 5.17 goes by this, and by a count
            require_names(self, "model_accepts_loss_kwargs")
        self.model_accepts_loss_kwargs = True
        if self.is_deepspeed_enabled:
            unset_hf_deepspeed_config()  # or a best or resumed checkpoint would be loaded sharded
            self._model.trained.forward = autocast(args.device, args.precision)(self._model.trained.forward)
            self.add_callback(zero.AdjustEngine)
        self._guard = StepGuard(lambda: self.accelerator, lambda: self._runner.step.losses)
        self.add_callback(self._guard)
        self.add_callback(WarnOfFindings)
        use_readable_logs(self.callback_handler)
        self._hand_out_the_work()

    def _hand_out_the_work(self) -> None:
        model, args = self._model, self.args
        processor: Any = self.processing_class
        self._runner = StepRunner(
            model, args, None if self._data.stream is None else processor.tokenizer.unk_token_id
        )
        self._heads = HeadSolver(model, args)
        self._validator = Validator(model, processor, args)
        self._store = CheckpointStore(model, processor, args, self.plan.facts)
        self._is_unfinished = False
        for callback in (self._runner, self._heads, self._store):
            self.remove_callback(type(callback))
            self.add_callback(callback)

    def _start_afresh(self, trial: Any) -> None:
        self._fresh_starts.note_edits(self._planned, self.args)
        self._leave_the_device()
        given, losses = self._fresh_starts.next(None if trial is None else self.hp_space(trial))
        self._model, self.data_collator, self.plan = self._prepare(self.call_model_init(trial), losses, given)
        self._planned, self.state.global_step = self.plan.applied_to(given), 0
        vars(self.args).update(vars(self.plan.applied_to(given)))
        self.create_accelerator_and_postprocess()  # making new arguments has reset its state
        self.model = self.model_wrapped = self._model.trained
        self.optimizer = self.lr_scheduler = None
        self._publisher.model = self._model.plain
        self._hand_out_the_work()

    def _leave_the_device(self) -> None:
        """Or the next model's plan would find the memory taken."""
        if self.optimizer is not None and not self.is_deepspeed_enabled:
            self.optimizer.state.clear()
        self.accelerator.free_memory()
        self._model.trained.cpu()

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if (scaler := self.accelerator.scaler) is not None and scaler.is_enabled():
            start = {"scale": FIRST_LOSS_SCALE, "growth_interval": STEPS_TO_DOUBLE_THE_SCALE}
            scaler.load_state_dict(scaler.state_dict() | start)

    # Training

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
        report: bool = True,
    ) -> TrainOutput:
        """`resume_from_checkpoint` also takes a run's folder. An earlier run is never overwritten unasked.

        Turn `report` off if `write_results` follows, which draws the report with the scores.
        """
        if self.model_init:
            self._start_afresh(trial)
        args, folder = self.args, Path(self._get_output_dir(trial))
        resume = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        with self._store.running(folder, resume, self.data_collator) as checkpoint:
            self._publisher.begin_run(checkpoint)
            self._validator.begin_run()
            is_judged = args.push_to_hub or (args.eval_strategy != "no" and trial is None)
            if is_judged and self._validator.lacks_baseline(self.state):
                self._score("before")  # only a better model goes up, also in a push that comes later
            output = self._run_the_loop(checkpoint, trial)
        self._publisher.wait()
        if report and args.write_report and args.should_save:
            write_report([folder], folder / REPORT, self.state.log_history)
        return output

    def _run_the_loop(self, checkpoint: Path | None, trial: Any) -> TrainOutput:
        # The new model and the trial's choices are in place, and Trainer must not apply them again.
        searching = self.model_init, getattr(self, "hp_space", None)
        self.model_init, self.hp_space, self._is_unfinished = None, lambda _: {}, True
        try:
            with self._runner.training() as cache:
                self._heads.begin_run(checkpoint, self.get_train_dataloader, cache)
                with self._guard.watching():
                    output = super().train(str(checkpoint) if checkpoint else None, trial)
                if self._validator.has_scores(self.state) and trial is None:
                    self._judge_heads(cache)
        except BrokenRecords as error:
            if self.state.global_step == 0 or self.args.save_strategy == "no":
                raise
            self._save_checkpoint(self.model_wrapped, trial)
            advice = f'go on with --resume_from_checkpoint "{self.args.output_dir}"'
            raise BrokenRecords(f"{error}\nStep {self.state.global_step} is saved: {advice}.") from None
        finally:
            self.model_init, self.hp_space = searching
            self.is_in_train = False  # Trainer leaves it on after an error or Ctrl-C
        self._is_unfinished = False
        return output

    def _judge_heads(self, cache: FeatureCache) -> None:
        """So that the model which training ended with holds its heads' scores and its best re-ranker."""
        model, validator = self._model.plain, self._validator
        model.contents.forget_scores()
        if self._data.evaluation and (model.is_trained("itm_head") or model.is_trained(*PROJECTIONS)):
            name, records = next(iter(self._data.evaluation.items()))
            validator.choose_reranker(records, self.data_collator, cache)
            if validator.lacks_result(self.state):
                self._score("eval")
            validator.record_head_scores(
                validator.scores(self.state), len(records), f"eval_{name}_" if name else "eval_"
            )

    def hyperparameter_search(
        self,
        hp_space: Any = None,
        compute_objective: Any = None,
        n_trials: int = 20,
        direction: Any = None,
        backend: Any = "optuna",
        *more: Any,
        **options: Any,
    ) -> Any:
        """With Optuna. By default it looks for the best value of the metric that picks the best model."""
        if backend not in (None, "optuna"):
            raise InputError(f'The search backend "{backend}" does not work here. Use "optuna".')
        judge = self.plan.judge
        direction = direction or (
            "maximize" if judge.greater_is_better and not compute_objective else "minimize"
        )
        objective = compute_objective or itemgetter(f"eval_{judge.metric}")
        return super().hyperparameter_search(
            hp_space, objective, n_trials, direction, "optuna", *more, **options
        )

    def get_train_dataloader(self) -> StepLoader:
        records: Any = self._data.records if is_stream(self.train_dataset) else self.train_dataset
        collate = CarefulCollator.of(
            self.data_collator, self._model.plain, self.processing_class, records, trains=True
        )
        return StepLoader(records, training_sampler(self.train_dataset, self.args), collate, self.args)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        given = self.optimizer_cls_and_kwargs
        if self.optimizer is None:
            kind, options = given or self.get_optimizer_cls_and_kwargs(self.args, self._model.trained)
            self.optimizer_cls_and_kwargs = (
                kind,
                {"params": parameter_groups(self._model.plain, self.args), **options},
            )
        optimizer, self.optimizer_cls_and_kwargs = super().create_optimizer(model), given
        return optimizer

    def get_batch_samples(
        self, epoch_iterator: Iterator, num_batches: int, device: torch.device
    ) -> tuple[list, int]:
        if self.state.global_step >= self.state.max_steps:  # resumed at the end, where Trainer would go on
            self.control.should_training_stop = True
            return [], 0
        batches = list(islice(epoch_iterator, num_batches))
        repeats = not getattr(self.data_collator, "augment", True)
        step = self._runner.prepare(self.model_wrapped, batches, self.state, repeats)
        return step.batches, step.pairs

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Any:
        if self.args.torch_compile:
            torch.compiler.cudagraph_mark_step_begin()
        return super().training_step(model, upload_batch(inputs, self.args.device), num_items_in_batch)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        output = model(**inputs)
        loss = output.loss
        if "place" in inputs:  # or it is the user's own batch
            loss = self._runner.loss(output)
            self._heads.remember(inputs, output.image_states if self._runner.step.has_records else None)
        return (loss, output) if return_outputs else loss

    def floating_point_ops(self, inputs: Any) -> int:
        return 0  # Trainer's estimate would count every pixel as a token

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "train_runtime" in logs:  # Trainer's clock started after the heads were solved
            logs["train_runtime"] = round(logs["train_runtime"] + self._heads.seconds, 4)
        super().log(self._runner.completed(logs), start_time)

    # Evaluating

    def get_eval_dataloader(self, eval_dataset: Any = None) -> StepLoader:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self.get_test_dataloader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> StepLoader:
        return self._validator.loader(evaluation_records(test_dataset, self.args), self.data_collator)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        if hasattr(self.optimizer, "eval"):  # a schedule-free optimizer swaps its averaged weights in
            self.optimizer.eval()
        self.callback_handler.eval_dataloader = dataloader
        on_batch = partial(self.callback_handler.on_prediction_step, self.args, self.state, self.control)
        is_validation = dataloader.records is self.eval_dataset
        judges_heads = dataloader.records is next(iter(self._data.evaluation.values()), None)
        occasion = Occasion(self.state, self.is_in_train, is_validation, judges_heads, metric_key_prefix)
        return self._validator.evaluate(
            dataloader, occasion, self._runner.cache, self.compute_metrics, on_batch
        )

    def final_evaluation(self) -> Any:
        """Predictions and metrics of the model that training ended with, reused if training made them."""
        known = self._validator.kept_evaluation(self.state)
        return known or self.predict(self.eval_dataset, metric_key_prefix="eval")

    def adopt_baseline(self, scores: Mapping[str, float]) -> None:
        """For a run that goes on from another's result: the `before_` scores of that one's starting model."""
        self._validator.keep(scores)

    def misfits(self) -> list[Misfit]:
        """The texts that fit the latest training images worst, if the run has made the projections."""
        return self._heads.misfits()

    def _score(self, prefix: str) -> None:
        for name, records in self._data.evaluation.items():
            named = f"{prefix}_{name}" if name else prefix
            scores = self.predict(records, metric_key_prefix=named).metrics  # type: ignore[arg-type]
            if name and scores:
                self._validator.keep(scores)

    def cases(self, records: Records) -> list[dict[str, Any]]:
        """What each prediction of `predict(records)` is about: its image, any question, its references."""
        return self._validator.cases(evaluation_records(records, self.args))

    # Saving and loading

    def save_model(
        self, output_dir: str | None = None, _internal_call: bool = False, push: bool = True
    ) -> None:
        """As in `Trainer`, with `push_to_hub` it also pushes, unless `push` is off."""
        folder = Path(output_dir or self.args.output_dir)
        pushes = self.args.push_to_hub and push and not _internal_call
        if pushes:
            self._publisher.mark_model()
        self._store.save_model(folder, None if _internal_call else self.outcome().to_json())
        if pushes and (objection := self._objection()):
            self.args.warn(objection)
        elif pushes:
            self._publisher.push(folder, self._store.model_files, self.outcome(), "Model save")

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder, state = Path(self._get_output_dir(trial)), self.state
        write = partial(super()._save_checkpoint, model, None)
        checkpoint = self._store.save_checkpoint(folder, state, write, self._heads.save)
        self._publisher.offer_checkpoint(
            checkpoint, self._store.model_files, state.global_step >= state.max_steps
        )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._store.load_weights(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        if self.is_deepspeed_enabled:
            super()._load_best_model()
        else:
            self._store.load_weights(str(self.state.best_model_checkpoint))

    # Publishing

    def init_hf_repo(
        self, token: str | None = None, private: bool | None = None, revision: str | None = None
    ) -> None:
        """Makes the repository and checks write access. With `push_to_hub`, that is before training."""
        self.hub_model_id = self._publisher.open(token, private, revision)  # type: ignore[assignment]

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        save: bool = True,
        **card: Any,
    ) -> Any:
        """Saves the model, and uploads it with a card. `card` takes the arguments of `create_model_card`.

        With `save` off, a model that `save_model` has just written to `output_dir` is not written again.
        """
        self._publisher.set_card_options(card)
        if self._publisher.mark_model() or save or self._store.last_saved != Path(self.args.output_dir):
            self.save_model(push=False)  # first, so that a refused token loses nothing
        if objection := self._objection():
            if not self.is_in_train:
                raise TrainingStopped(objection)
            return self.args.warn(objection)  # a callback's push is not worth the run
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.init_hf_repo(token, private, revision)  # again, since the arguments may have changed
        folder, files = Path(self.args.output_dir), self._store.model_files
        return self._publisher.push(folder, files, self.outcome(), commit_message, blocking)

    def create_model_card(self, *_: Any, **options: Any) -> None:
        """Writes README.md and its plot. It takes `Trainer`'s arguments by name, and a push keeps them."""
        self._publisher.set_card_options(options)
        if self.is_world_process_zero():
            self._publisher.write_card(Path(self.args.output_dir), self.outcome())

    def _objection(self) -> str | None:
        """Why the model should not go up. Every process must call it."""
        if not self._is_unfinished and self._validator.lacks_result(self.state):
            self._score("eval")
        return self._publisher.objection(self.outcome())

    def outcome(self) -> Outcome:
        """What a card says of the run."""
        state, losses = self.state, self._model.plain.losses
        used = {name: (type(loss).__name__, losses.weights[name]) for name, loss in losses.active.items()}
        settings = {"steps": self._validator.kept_step(state), **self._store.facts.public_settings()}
        scores = self._validator.scores(state)
        scores |= self.plan.judge.improvement(scores)
        settings |= public_arguments(self.args)
        return Outcome(
            settings, used, scores, state.log_history, self._model.has_adapter, self._is_unfinished
        )
