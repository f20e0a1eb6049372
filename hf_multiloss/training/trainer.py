"""`Trainer` for losses that are defined on the whole optimizer step."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from torch import nn
from transformers import Trainer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from hf_multiloss.common.private_names import require_names
from hf_multiloss.common.run_files import REPORT
from hf_multiloss.data.batches.samplers import is_stream
from hf_multiloss.data.records import Records
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.models.text_limits import limits_of
from hf_multiloss.objective.loss import Loss
from hf_multiloss.publishing.publisher import Outcome, Publisher
from hf_multiloss.reporting.report import write_report
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.arguments.unsupported import refuse_flags_of_other_tasks
from hf_multiloss.training.checkpoints.store import CheckpointStore
from hf_multiloss.training.hardware import zero
from hf_multiloss.training.hardware.device import autocast, compile_layers, use_cpu_threads
from hf_multiloss.training.hardware.model_handle import ModelHandle
from hf_multiloss.training.plan.model import (
    attach_losses,
    choose_task,
    choose_what_trains,
    fit_to_texts,
    make_collator,
)
from hf_multiloss.training.plan.optimizer import check_optimizer, parameter_groups
from hf_multiloss.training.plan.plan import RunPlan, check_arguments
from hf_multiloss.training.plan.records import RunData, evaluation_records
from hf_multiloss.training.step.broken_records import BrokenRecords, CarefulCollator
from hf_multiloss.training.step.guard import StepGuard
from hf_multiloss.training.step.loader import StepLoader, training_sampler
from hf_multiloss.training.step.runner import StepRunner
from hf_multiloss.training.validator import Occasion, Validator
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
    loss_is_scaled_for_ga = True  # every mean is over the whole step already

    def __init__(
        self,
        model: MultiLossModel,
        args: MultiLossArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        losses: str | Mapping[str, Loss] | None = None,
        peft_config: LoraConfig | None = None,
        task: str | None = None,
        **options: Any,
    ) -> None:
        require_names(Trainer, *PRIVATE_HOOKS)
        given = args or MultiLossArguments()
        processor: Any = processing_class or getattr(data_collator, "processor", None)
        check_arguments(model, given, processor, options)
        if given.device.type == "cpu":
            use_cpu_threads(given.cpu_threads)

        self._data = data = RunData(train_dataset, eval_dataset, given)
        chosen_task = choose_task(task, model, losses, data.sets)
        refuse_flags_of_other_tasks(chosen_task, given)
        collator = make_collator(model, processor, chosen_task, given, data_collator)
        data.check(chosen_task.texts, limits_of(model, processor))
        attach_losses(model, chosen_task, given, losses, data)
        fit_to_texts(model, processor, given, data)
        self._model = handle = ModelHandle(model, choose_what_trains(model, given, peft_config), given)
        check_optimizer(handle.trained, options.get("optimizers", [None])[0])
        self.plan = RunPlan.of(handle, processor, collator, data, given, bool(options.get("compute_metrics")))
        args = self.plan.applied_to(given)
        if args.torch_compile:
            compile_layers(
                model, backend=given.torch_compile_backend or "inductor", mode=given.torch_compile_mode
            )

        self._runner = StepRunner(
            handle, args, None if data.stream is None else processor.tokenizer.unk_token_id
        )
        self._validator = Validator(handle, processor, args)
        self._store = CheckpointStore(handle, processor, args, self.plan.facts)
        self._publisher = Publisher(model, args)
        super().__init__(handle.trained, args, collator, *data.for_trainer, processor, **options)
        if not hasattr(Trainer, "loss_is_scaled_for_ga"):  # earlier releases go by this, and by a count
            require_names(self, "model_accepts_loss_kwargs")
        self.model_accepts_loss_kwargs = True
        if self.is_deepspeed_enabled:
            unset_hf_deepspeed_config()  # or a best or resumed checkpoint would be loaded sharded
            handle.trained.forward = autocast(args.device, args.precision)(handle.trained.forward)
            self.add_callback(zero.AdjustEngine)
        self._guard = StepGuard(self.accelerator, lambda: self._runner.step.losses)
        for callback in (self._guard, self._runner, WarnOfFindings(), self._store):
            self.add_callback(callback)

    # Training

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        *args: Any,
        report: bool = True,
        **options: Any,
    ) -> TrainOutput:
        """`resume_from_checkpoint` also takes a run's folder. An earlier run is never overwritten unasked.

        Turn `report` off if `write_results` follows, which draws the report with the scores.
        """
        folder, resume = Path(self.args.output_dir), resume_from_checkpoint
        checkpoint = self._store.begin_run(self.args.resume_from_checkpoint if resume is None else resume)
        self._validator.begin_run()
        try:
            with self._guard.watching(), self._runner.training():
                output = super().train(str(checkpoint) if checkpoint else None, *args, **options)
        except BrokenRecords as error:
            if self.state.global_step == 0 or self.args.save_strategy == "no":
                raise
            self._save_checkpoint(self.model_wrapped, None)
            saved = f'Step {self.state.global_step} is saved: go on with --resume_from_checkpoint "{folder}".'
            raise BrokenRecords(f"{error}\n{saved}") from None
        self._publisher.wait()
        if report and self.args.write_report and self.args.should_save:
            write_report([folder], folder / REPORT, self.state.log_history)
        return output

    def get_train_dataloader(self) -> StepLoader:
        records: Any = self._data.records if is_stream(self.train_dataset) else self.train_dataset
        collate = CarefulCollator.of(
            self.data_collator, self._model.plain, self.processing_class, records, keeps_places=False
        )
        return StepLoader(records, training_sampler(self.train_dataset, self.args), collate, self.args)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(
                self.args, self._model.trained
            )
            groups = parameter_groups(self._model.plain, self.args)
            self.optimizer_cls_and_kwargs = kind, {"params": groups, **options}
        return super().create_optimizer(model)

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

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        output = model(**inputs)
        loss = self._runner.loss(output)
        return (loss, output) if return_outputs else loss

    def floating_point_ops(self, inputs: Any) -> int:
        return 0  # Trainer's estimate would count every pixel as a token

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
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
        occasion = Occasion(self.state, self.is_in_train, is_validation, metric_key_prefix)
        return self._validator.evaluate(
            dataloader, occasion, self._runner.cache, self.compute_metrics, on_batch
        )

    def final_evaluation(self) -> Any:
        """Predictions and metrics of the model that training ended with, reused if training made them."""
        known = self._validator.kept_evaluation(self.state)
        return known or self.predict(self.eval_dataset, metric_key_prefix="eval")

    def cases(self, records: Records) -> list[dict[str, Any]]:
        """What each prediction of `predict(records)` is about: its image, any question, its references."""
        return self._validator.cases(evaluation_records(records, self.args))

    # Saving and loading

    def save_model(
        self, output_dir: str | None = None, _internal_call: bool = False, push: bool = True
    ) -> None:
        """As in `Trainer`, with `push_to_hub` it also pushes, unless `push` is off."""
        folder = Path(output_dir or self.args.output_dir)
        self._store.save_model(folder)
        if self.args.push_to_hub and push and not _internal_call:
            self._publisher.push(folder, self._store.model_files, self._outcome(), "Model save")

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder, state = Path(self._get_output_dir(trial)), self.state
        checkpoint = self._store.save_checkpoint(
            folder, state, partial(super()._save_checkpoint, model, None)
        )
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
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if save or self._store.last_saved != Path(self.args.output_dir):
            self.save_model(push=False)  # first, so that a refused token loses nothing
        self.init_hf_repo(token, private, revision)  # again, since the arguments may have changed
        folder, files = Path(self.args.output_dir), self._store.model_files
        return self._publisher.push(folder, files, self._outcome(), commit_message, blocking)

    def create_model_card(self, *_: Any, **options: Any) -> None:
        """Writes README.md and its plot. It takes `Trainer`'s arguments by name, and a push keeps them."""
        self._publisher.set_card_options(options)
        if self.is_world_process_zero():
            self._publisher.write_card(Path(self.args.output_dir), self._outcome())

    def _outcome(self) -> Outcome:
        state = self.state
        settings = {"steps": self._validator.kept_step(state), **self._store.facts.public_settings()}
        return Outcome(settings, self._validator.scores(state), state.log_history, self._model.has_adapter)
