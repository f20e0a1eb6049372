"""`Trainer` for losses that are defined on the whole optimizer step."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import EvalPrediction, Trainer, set_seed
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from hf_multiloss.data.collator import ImageTextCollator
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.keys import stable_key
from hf_multiloss.data.sampling import Records, StepSampler, without_images
from hf_multiloss.evaluation.caption_scores import caption_scores
from hf_multiloss.inference.captioning import write_captions
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.objective.loss import Loss
from hf_multiloss.objective.processes import gather_rounds
from hf_multiloss.objective.step import Step
from hf_multiloss.training import run_folder
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.batches import StepLoader, count_records, run_first_pass
from hf_multiloss.training.captions import fit_generation, longest_caption
from hf_multiloss.training.hardware import use_cpu_threads
from hf_multiloss.training.loss_log import LossLog
from hf_multiloss.training.optimizer import parameter_groups
from hf_multiloss.training.presets import choose_losses
from hf_multiloss.training.schedule import head_reach, plan_checkpoints

# ITC and ITM depend on how many pairs they compare, so evaluation fixes that whatever the batch size.
RECORDS_PER_EVALUATION_STEP = 32


class MultiLossTrainer(Trainer):
    """Trains a `MultiLossBlip` on records. Other arguments are those of `Trainer`.

    Args:
        losses: A preset's name, or losses by name. By default those set on the model, else "caption".
        compute_metrics: Gets the captions as `predictions` and their references as `label_ids`.
    """

    loss_is_scaled_for_ga = True  # every mean already divides by the step's count
    args: MultiLossArguments
    model: MultiLossBlip
    train_dataset: Any
    eval_dataset: Any

    def __init__(
        self,
        model: MultiLossBlip,
        args: MultiLossArguments | None = None,
        data_collator: Any = None,
        train_dataset: Records | None = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        losses: str | Mapping[str, Loss] | None = None,
        **options: Any,
    ) -> None:
        args = args or MultiLossArguments()
        processor = processing_class or getattr(data_collator, "processor", None)
        _check_arguments(model, args, processor)
        if args.device.type == "cpu":
            use_cpu_threads(args.cpu_threads)

        set_seed(args.seed)  # before new heads are made
        model.float()  # AdamW on half-precision weights gives NaN; autocast does the rest
        model.set_losses(choose_losses(model.losses.active or "caption" if losses is None else losses, args))
        if args.freeze_vision:
            model.vision_model.requires_grad_(False)
        prompt = model.config.multiloss["prompt"] if args.prompt is None else args.prompt
        collator = data_collator or ImageTextCollator(processor, prompt, augment=args.augment)
        model.config.multiloss["prompt"] = getattr(collator, "prompt", prompt)

        longest = 0
        if train_dataset is not None:
            steps_per_epoch = len(_training_sampler(train_dataset, args).rounds_per_step())
            metric = "cider" if "text_decoder" in model.losses.parts else "loss"
            plan_checkpoints(args, steps_per_epoch, eval_dataset is not None, metric)
            longest = longest_caption(model, processor, train_dataset)
        fit_generation(model, processor, args, longest)
        if args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = True  # a checkpoint may hold parts that no loss uses

        super().__init__(model, args, collator, train_dataset, eval_dataset, processor, **options)
        self._loss_log = LossLog(args.world_size)
        self._owns_output_dir = False
        self._evaluations: dict[int | None, EvalLoopOutput] = {}

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **options: Any
    ) -> TrainOutput:
        """`resume_from_checkpoint` also takes a run's folder. An earlier run is never overwritten unasked."""
        folder = Path(self.args.output_dir)
        resume = (
            self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        )
        checkpoint = run_folder.claim(folder, resume, self.args.overwrite_output_dir or self._owns_output_dir)
        self.accelerator.wait_for_everyone()
        if self.args.should_save and not run_folder.belongs_to(checkpoint, folder):
            run_folder.clear(folder)
        self._owns_output_dir = True
        self._evaluations.clear()
        return super().train(str(checkpoint) if checkpoint else None, *args, **options)

    def get_train_dataloader(self) -> StepLoader:
        sampler = _training_sampler(self.train_dataset, self.args)
        return StepLoader(self.train_dataset, sampler, self.data_collator, self.args)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> StepLoader:
        resumed = self.get_train_dataloader()
        resumed.step_sampler.skip = num_batches
        return resumed

    def get_eval_dataloader(self, eval_dataset: Any = None) -> StepLoader:
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        return self.get_test_dataloader(self.eval_dataset if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> StepLoader:
        args = self.args
        sampler = StepSampler(
            count_records(test_dataset, "evaluation"),
            RECORDS_PER_EVALUATION_STEP,
            args.per_device_eval_batch_size,
            args.process_index,
            args.world_size,
        )
        return StepLoader(test_dataset, sampler, self.data_collator, args)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(
                self.args, self.model
            )
            self.optimizer_cls_and_kwargs = (
                kind,
                {"params": parameter_groups(self.model, self.args), **options},
            )
        return super().create_optimizer(model)

    def get_batch_samples(
        self, epoch_iterator: Iterator, num_batches: int, device: torch.device
    ) -> tuple[list, None]:
        """Fetches a step's micro-batches, and gives each its place in the step."""
        batches = list(islice(epoch_iterator, num_batches))
        number = self.state.global_step
        self.model_wrapped.train()
        reach = head_reach(number, self.args.head_warmup_steps)
        step = self._begin_step(self.model_wrapped, batches, stable_key(self.args.seed, number), reach)
        self._loss_log.count_step()
        return [batch | {"place": place} for batch, place in zip(batches, step.places, strict=True)], None

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        output = model(**inputs)
        self._loss_log.add(output.losses)
        # The processes' parts add up to the loss, but Trainer averages their gradients and logs.
        loss = output.loss * self.args.world_size
        return (loss, output) if return_outputs else loss

    def floating_point_ops(self, inputs: Any) -> int:
        return 0  # Trainer's estimate would count every pixel as a token

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs = {"loss": logs["loss"], **self._loss_log.take_means(), **logs}
        super().log(logs, start_time)

    @torch.no_grad()
    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Each loss, and the caption metrics. The predictions are the captions, in the records' order."""
        model, args = self.model, self.args
        model.eval()
        self.callback_handler.eval_dataloader = dataloader
        writes = model.text_decoder is not None and not args.prediction_loss_only
        log, written = LossLog(args.world_size), []
        with self.accelerator.autocast():
            for number, batches in enumerate(dataloader.steps()):
                for batch in batches:  # once, for the losses and the captions
                    batch["image_states"] = model.vision_model(batch["pixel_values"].to(args.device))
                step = self._begin_step(model, batches, seed=number)
                log.count_step(step.counts["pairs"])
                for batch, place in zip(batches, step.places, strict=True):
                    log.add(model(**send_to_device(batch, args.device), place=place).losses)
                    captions = (
                        write_captions(model, self.processing_class, batch["image_states"]) if writes else []
                    )
                    written.append([caption.text for caption in captions if place.pairs])
                    self.control = self.callback_handler.on_prediction_step(args, self.state, self.control)

        metrics = log.take_means()
        metrics["loss"] = sum(
            loss.weight * metrics[f"loss_{name}"] for name, loss in model.losses.active.items()
        )
        texts = [
            text for batch in (gather_rounds(written) if args.world_size > 1 else written) for text in batch
        ]
        references = [list(record["captions"]) for record in without_images(dataloader.records)]
        if writes:
            metrics |= caption_scores(texts, references)
            if self.compute_metrics is not None:
                metrics |= self.compute_metrics(EvalPrediction(texts, references))  # type: ignore[arg-type]
        named = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        output = EvalLoopOutput(texts, references, named, len(references))  # type: ignore[arg-type]
        if self.is_in_train and dataloader.records is self.eval_dataset:
            self._evaluations[self.state.global_step] = output
        return output

    def final_evaluation(self) -> Any:
        """Predictions and metrics of the model that training ended with, reused if training made them."""
        state = self.state
        took_best = self.args.load_best_model_at_end and state.best_model_checkpoint
        known = self._evaluations.get(state.best_global_step if took_best else state.global_step)
        return known or self.predict(self.eval_dataset, metric_key_prefix="eval")

    def _begin_step(
        self, model: nn.Module, batches: list[dict[str, Tensor]], seed: int, reach: float = 1.0
    ) -> Step:
        step = Step(batches, seed, self.args.process_index, self.args.world_size, reach)
        if len(batches) > 1 and self.model.losses.looks_across_step:
            run_first_pass(model, batches, step, self.args.device)
        return step


def _training_sampler(records: Any, args: MultiLossArguments) -> StepSampler:
    step_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    count = count_records(records, "training")
    if args.dataloader_drop_last and count < step_size:
        raise InputError(f"--dataloader_drop_last leaves nothing of {count} records in steps of {step_size}.")
    return StepSampler(
        count,
        step_size,
        args.per_device_train_batch_size,
        args.process_index,
        args.world_size,
        seed=args.seed if args.data_seed is None else args.data_seed,
        drop_last=args.dataloader_drop_last,
    )


def _check_arguments(model: Any, args: Any, processor: Any) -> None:
    if not isinstance(model, MultiLossBlip):
        raise InputError("The model must come from MultiLossBlip.from_pretrained(name).")
    if not isinstance(args, MultiLossArguments):
        raise InputError("args must be MultiLossArguments, which takes every TrainingArguments option.")
    if processor is None:
        raise InputError("Pass processing_class=AutoProcessor.from_pretrained(name).")
