"""`Trainer` for losses that are defined on the whole optimizer step."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from torch import nn
from transformers.trainer_utils import TrainOutput

from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.run_files import REPORT
from hf_multiloss.data.batches.streams import is_stream
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.objective.loss import Loss
from hf_multiloss.reporting.report import write_report
from hf_multiloss.training.arguments.arguments import MultiLossArguments
from hf_multiloss.training.checkpoints import run_folder
from hf_multiloss.training.checkpoints.resume import FindBestCheckpoint, RunFacts
from hf_multiloss.training.hardware import zero
from hf_multiloss.training.hardware.compiling import compile_layers
from hf_multiloss.training.hardware.device import autocast
from hf_multiloss.training.hardware.model_handle import ModelCopier
from hf_multiloss.training.plan.optimizer import parameter_groups
from hf_multiloss.training.plan.plan import (
    attach_losses,
    check_arguments,
    check_optimizer,
    choose_what_trains,
    fit_to_texts,
    plan_run,
    prepare_collator,
)
from hf_multiloss.training.plan.records import RunData
from hf_multiloss.training.publishing import PublishingTrainer
from hf_multiloss.training.step.bad_records import BadRecords, BrokenRecords
from hf_multiloss.training.step.feature_cache import FrozenVision
from hf_multiloss.training.step.guard import StepGuard
from hf_multiloss.training.step.loader import StepLoader, stream_sampler, training_sampler
from hf_multiloss.training.step.loss_log import LossLog
from hf_multiloss.training.step.places import needs_first_pass, place_in_step
from hf_multiloss.training.weights.loss_weights import Steering
from hf_multiloss.training.weights.schedule import head_reach


class MultiLossTrainer(PublishingTrainer):
    """Trains a `MultiLossBlip` or a `DualEncoder` on records. Other arguments are those of `Trainer`.

    Args:
        losses: A preset's name, or losses by name. By default those set on the model, else the task's.
        task: caption, vqa or retrieval: it chooses the metrics and the stock class that opens the result. By
            default the preset's, else vqa for questions, caption beside an LM loss, and otherwise retrieval.
        peft_config: A `LoraConfig`, in place of `use_peft` and its flags. `model` is then a `PeftModel`.
        compute_metrics: Gets texts as `predictions`, and their references as `label_ids`.
    """

    train_dataset: Any
    _vision: FrozenVision | None = None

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
        args = args or MultiLossArguments()
        processor = processing_class or getattr(data_collator, "processor", None)
        check_arguments(model, args, processor, options)
        self._plain_model = model
        self._data = data = RunData.of(train_dataset, eval_dataset, args)
        attach_losses(model, processor, args, losses, task, data)
        collator = prepare_collator(model, args, processor, data_collator)
        fit_to_texts(model, processor, args, data)
        trained = choose_what_trains(model, args, peft_config)
        check_optimizer(trained, options.get("optimizers", [None])[0])
        plan_run(model, args, processor, collator, data, options.get("compute_metrics") is not None)
        size = len(data.records or ()) if data.stream is None else "a stream"
        self._facts = RunFacts.of(trained, processor, args, size)
        self._first_run_state = {name: value.clone() for name, value in model.losses.run_state.items()}
        self._copier = ModelCopier(trained) if trained is not model or args.deepspeed_plugin else None

        if args.torch_compile:
            compile_layers(model, **args.compile_options)

        super().__init__(trained, args, collator, *data.for_trainer, processor, **options)
        # With this and a count from `get_batch_samples`, Trainer leaves the averaging over a step to us.
        self.model_accepts_loss_kwargs = True
        if self.is_deepspeed_enabled:
            zero.load_models_whole()
            trained.forward = autocast(args.device, args.precision)(trained.forward)
            if args.precision == "fp16":
                self.add_callback(zero.ScaleLossForFp16)
        self._guard = StepGuard(self.accelerator, lambda: self._steering.values)
        self.add_callback(self._guard)
        self._loss_log, self._bad_records, self._step_counts = LossLog(), BadRecords(args), True
        self._evaluations, self._scores = {}, {}
        self._steering = Steering(model, args, self._unsharded_model)
        self.add_callback(self._steering)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any
    ) -> TrainOutput:
        """`resume_from_checkpoint` also takes a run's folder. An earlier run is never overwritten unasked."""
        folder = Path(self.args.output_dir)
        resume = (
            self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        )
        checkpoint = run_folder.claim(folder, resume, self.args.overwrite_output_dir)
        if checkpoint:
            self._facts = self._facts.continue_from(checkpoint, self.args.skip_bad_records)
            self._plain_model.new_parts = set(self._facts.new_parts)
            self.add_callback(FindBestCheckpoint(checkpoint.parent))
        elif resume:
            self.args.say(f'"{folder}" holds no checkpoint yet, so the run starts from its first step.')
        self.accelerator.wait_for_everyone()
        if self.args.should_save and not run_folder.belongs_to(checkpoint, folder):
            run_folder.clear(folder)
        self._load_run_state(checkpoint)
        self._loss_log, self._vision = LossLog(), None
        self._evaluations.clear()
        self._scores = {name: value for name, value in self._scores.items() if name.startswith("before_")}
        try:
            with self._guard.watching():
                output = super().train(str(checkpoint) if checkpoint else None, *args, **options)
        except BrokenRecords as error:
            if self.state.global_step == 0 or self.args.save_strategy == "no":
                raise
            self._save_checkpoint(self.model_wrapped, None)
            saved = f'Step {self.state.global_step} is saved: go on with --resume_from_checkpoint "{folder}".'
            raise BrokenRecords(f"{error}\n{saved}") from None
        finally:
            self.remove_callback(FindBestCheckpoint)
        self._wait_for_uploads()
        if self.args.write_report and self.args.should_save:
            write_report([folder], folder / REPORT, self.state.log_history)
        return output

    def get_train_dataloader(self) -> StepLoader:
        records, sampler = self.train_dataset, training_sampler
        if is_stream(records):
            records, sampler = self._data.records, stream_sampler  # type: ignore[assignment]
        return self._loader(records, sampler(self.train_dataset, self.args), keeps_places=False)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(
                self.args, self.model
            )
            self.optimizer_cls_and_kwargs = (
                kind,
                {"params": parameter_groups(self._plain_model, self.args), **options},
            )
        return super().create_optimizer(model)

    def get_batch_samples(
        self, epoch_iterator: Iterator, num_batches: int, device: torch.device
    ) -> tuple[list, int]:
        """Fetches a step's micro-batches, and gives each its place in the step."""
        args, number = self.args, self.state.global_step
        if number >= self.state.max_steps:  # resumed from the last step, where Trainer would take one more
            self.control.should_training_stop = True
            return [], 0
        batches = list(islice(epoch_iterator, num_batches))
        self._step_counts = self._bad_records.settle(batches)
        if self._data.stream is not None:
            self._bad_records.watch_for_unknown(batches, self.processing_class.tokenizer.unk_token_id)
        if not self._step_counts:  # Trainer must take its step, so it takes one without gradient
            batches[0]["filler"] = torch.tensor(False)
        self.model_wrapped.train()
        # Made at the first step, when a checkpoint's weights have been loaded.
        self._vision = self._vision or FrozenVision(self._plain_model, args)
        looks_across_step = self._plain_model.losses.looks_across_step
        self._vision.supply(
            batches,
            repeats=not getattr(self.data_collator, "augment", True),
            has_extra_pass=needs_first_pass(batches, looks_across_step, args.exact_accumulation)
            or self._steering.measures_next_step(self.state),
        )
        self._plain_model.losses.start_step(self._plain_model)
        places = place_in_step(
            self.model_wrapped,
            batches,
            args,
            stable_key(args.seed, number),
            looks_across_step,
            head_reach(number, args.head_warmup_steps),
            args.exact_accumulation,
        )
        self._loss_log.count_step(self._step_counts)
        placed = [batch | {"place": place} for batch, place in zip(batches, places, strict=True)]
        self._steering.begin_step(self.model_wrapped, placed, self.state)
        return placed, places[0].step.counts["pairs"]

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        output = model(**inputs)
        self._loss_log.add(output)
        # The processes' parts add up to the loss, but Trainer averages their gradients and logs.
        loss = self._steering.total(output) * (self.args.world_size * self._step_counts)
        return (loss, output) if return_outputs else loss

    def floating_point_ops(self, inputs: Any) -> int:
        return 0  # Trainer's estimate would count every pixel as a token

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs = {"loss": logs["loss"], **self._loss_log.take_means(), **logs, **self._steering.logs}
        if self._bad_records.skipped and ("loss" in logs or "train_loss" in logs):
            logs["skipped_records"] = self._bad_records.skipped
        super().log(logs, start_time)
