"""One training step's weights, total and measurements, and what is said of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import TrainerCallback

from hf_multiloss.common.processes import sum_over_processes
from hf_multiloss.models.base import HEADS
from hf_multiloss.objective.autograd import leaving_no_trace, with_gradient_of
from hf_multiloss.objective.objective import MultiLossOutput
from hf_multiloss.reporting.findings import diagnose
from hf_multiloss.training.arguments.arguments import MultiLossArguments
from hf_multiloss.training.weights import monitor
from hf_multiloss.training.weights.balancers import BALANCERS

SMALLEST_TOTAL = 1e-8


class Steering(TrainerCallback):
    """
    Attributes:
        logs: The current step's weights, and what the monitor found in it.
        values: This process's part of each of the current step's losses.
    """

    def __init__(self, model: Any, args: MultiLossArguments, unsharded: Callable[[], Any]) -> None:
        self._model, self._args, self._unsharded = model, args, unsharded
        self._balancer = BALANCERS[args.loss_balancing](model.losses.active, args)
        self.logs: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._judged_at = 0
        self._told = {finding.subject for finding in diagnose(state.log_history)}

    def measures_next_step(self, state: Any) -> bool:
        is_due = monitor.is_due(state.global_step + 1, state.max_steps, self._args)
        return is_due and len(self._model.losses.active) > 1

    def begin_step(self, wrapped_model: Any, batches: Sequence[dict[str, Any]], state: Any) -> None:
        """`batches` are this process's, each with its place."""
        model, args, reach = self._model, self._args, batches[0]["place"].step.head_reach
        self._weights = self._balancer.weights(state.global_step, state.max_steps)
        self.values: dict[str, Tensor] = {}
        self.logs = {f"weight_{name}": weight for name, weight in self._weights.items()}
        shares = self._balancer.shares(state.global_step, state.max_steps)
        self.logs |= {f"scheduled_{name}": share for name, share in shares.items()}
        for name, loss in model.losses.active.items():
            if reach < 1 and loss.parts & model.new_parts & set(HEADS):
                self.logs[f"warmup_{name}"] = reach
        self._is_due = monitor.is_due(state.global_step + 1, state.max_steps, args)
        if self.measures_next_step(state):
            gram = monitor.measure_gram(self._unsharded(), batches, args)
            self.logs |= {} if gram is None else monitor.describe(gram, self._weights)
        self._step_total = None
        if args.normalize_loss and len(batches) > 1:
            with torch.no_grad(), leaving_no_trace(model):
                outputs = [wrapped_model(**send_to_device(batch, args.device)) for batch in batches]
            self._step_total = sum_over_processes(torch.stack(list(map(self._weighted, outputs))).sum())

    def total(self, output: MultiLossOutput) -> Tensor:
        """A micro-batch's part of the weighted sum. Normalising changes its gradient, not what is logged."""
        for name, value in (output.losses or {}).items():
            self.values[name] = self.values.get(name, 0) + value.detach()
        total = self._weighted(output)
        if not self._args.normalize_loss:
            return total
        whole = sum_over_processes(total) if self._step_total is None else self._step_total
        return with_gradient_of(
            total, total, self._args.normalize_scale / whole.abs().clamp(min=SMALLEST_TOTAL)
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._balancer.learn(self.values, self.logs, self._weights)
        control.should_log |= self._is_due and len(self._weights) > 1

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        # It reads the whole history, so in a long run it waits until that has grown by a twentieth.
        is_news = "loss" in logs and self._is_due and state.global_step > 1.05 * self._judged_at
        if is_news or "train_loss" in logs:
            self._judged_at = state.global_step
            for finding in diagnose(state.log_history):
                if finding.subject not in self._told:
                    self._told.add(finding.subject)
                    args.warn(finding.text)

    def _weighted(self, output: Any) -> Tensor:
        return torch.stack([self._weights[name] * value for name, value in output.losses.items()]).sum()
