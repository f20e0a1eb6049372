"""One optimizer step, from its micro-batches to the loss that `Trainer` takes the gradient of."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerState

from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.processes import sum_over_processes
from hf_multiloss.common.transfers import upload_batch
from hf_multiloss.objective.autograd import leaving_no_trace, with_gradient_of
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.hardware.model_handle import ModelHandle
from hf_multiloss.training.step.broken_records import BadRecords
from hf_multiloss.training.step.feature_cache import FeatureCache
from hf_multiloss.training.step.micro_batches import LossLog, needs_first_pass, place_in_step
from hf_multiloss.training.weights.balancers import StepWeights
from hf_multiloss.training.weights.loss_weights import LossWeights, head_reach
from hf_multiloss.training.weights.monitor import Measurement

SMALLEST_TOTAL = 1e-8


@dataclass
class PreparedStep:
    """
    Attributes:
        batches: This process's micro-batches, each with its place.
        has_records: False if all of the step's records were bad.
        total: The whole step's weighted loss, where normalising needs it beforehand.
        losses: This process's part of each loss, over the micro-batches so far.
    """

    batches: list[dict[str, Any]]
    has_records: bool
    weights: StepWeights
    is_measured: bool
    measurement: Measurement | None = None
    total: Tensor | None = None
    losses: dict[str, Tensor] = field(default_factory=dict)

    @property
    def pairs(self) -> int:
        return self.batches[0]["place"].step.counts["pairs"]

    def weighted(self, output: Any) -> Tensor:
        weights = self.weights.weights
        return torch.stack([weights[name] * value for name, value in output.losses.items()]).sum()


class StepRunner(TrainerCallback):
    """`Trainer` calls `prepare`, then `loss` for each micro-batch, steps the optimizer, and ends the step.

    Attributes:
        step: The current one.
        cache: While training goes on.
    """

    step: PreparedStep

    def __init__(self, model: ModelHandle, args: MultiLossArguments, watched_token: int | None) -> None:
        self._model, self._args = model.plain, args
        self._weights = LossWeights(model, args)
        self._bad_records = BadRecords(args, watched_token)
        self._means = LossLog()
        self.cache: FeatureCache | None = None

    @contextmanager
    def training(self) -> Iterator[FeatureCache]:
        self._means, self.cache = LossLog(), FeatureCache(self._model, self._args)
        try:
            yield self.cache
        finally:
            self.cache, self._model.head_reach = None, 1.0

    def prepare(
        self, wrapped: nn.Module, batches: list[dict[str, Any]], state: TrainerState, repeats: bool
    ) -> PreparedStep:
        """`wrapped` is the model as the launcher runs it. `repeats`: each epoch has the same pixels."""
        model, args, done = self._model, self._args, state.global_step

        has_records = self._bad_records.settle(batches)
        if not has_records:  # Trainer must take its step, so it takes one without gradient
            batches[0]["filler"] = torch.tensor(False)
        self._means.count_step(has_records)
        wrapped.train()
        model.contents.forget_scores()

        looks_across, exact = model.losses.looks_across_step, args.exact_accumulation
        is_measured = self._weights.wants_measurement(done, state.max_steps)
        if self.cache:
            self.cache.supply(batches, repeats, is_measured or needs_first_pass(batches, looks_across, exact))

        # This runs the first pass, if the step needs one.
        model.losses.start_step(model)
        model.head_reach = head_reach(model, done, args.head_warmup_steps)
        places = place_in_step(wrapped, batches, args, stable_key(args.seed, done), looks_across, exact)
        batches = [batch | {"place": place} for batch, place in zip(batches, places, strict=True)]

        weights = self._weights.at(done, state.max_steps)
        self.step = step = PreparedStep(batches, has_records, weights, is_measured)
        if is_measured:
            step.measurement = self._weights.measure(batches)
            step.weights = self._weights.balancer.curb(weights, step.measurement)
        if args.normalize_loss and len(batches) > 1:
            with torch.no_grad(), leaving_no_trace(model):
                totals = [step.weighted(wrapped(**upload_batch(batch, args.device))) for batch in batches]
            step.total = sum_over_processes(torch.stack(totals).sum())
        return step

    def loss(self, output: Any) -> Tensor:
        """A micro-batch's part of the weighted sum. Normalising changes its gradient, not what is logged."""
        step, args = self.step, self._args
        self._means.add(output)
        for name, value in output.losses.items():
            step.losses[name] = step.losses.get(name, 0) + value.detach()
        loss = step.weighted(output)
        if args.normalize_loss:
            total = sum_over_processes(loss) if step.total is None else step.total
            loss = with_gradient_of(loss, loss, args.normalize_scale / total.abs().clamp(min=SMALLEST_TOTAL))
        # The processes' parts add up to the loss, but Trainer averages their gradients and logs.
        return loss * (args.world_size * step.has_records)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step = self.step
        self._weights.balancer.learn(step.weights, step.losses, step.measurement)
        control.should_log |= step.is_measured

    def completed(self, logs: dict[str, float]) -> dict[str, float]:
        """`Trainer`'s logs, with each loss's means since the last ones, and this step's weights."""
        if "loss" in logs and self.cache:  # in training
            step = self.step
            measured = step.measurement.logs(step.weights.weights) if step.measurement else {}
            logs = {"loss": logs["loss"], **self._means.take_means(), **logs, **step.weights.logs, **measured}
        if self._bad_records.skipped and ("loss" in logs or "train_loss" in logs):
            logs["skipped_records"] = self._bad_records.skipped
        return logs
