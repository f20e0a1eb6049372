"""Keeping a run's progress safe from non-finite numbers and from SIGTERM."""

import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedType
from torch import Tensor
from transformers import TrainerCallback

from hf_multiloss.common.errors import TrainingStopped
from hf_multiloss.common.precision import best_precision
from hf_multiloss.common.private_names import require_names
from hf_multiloss.common.processes import from_all_processes, sum_over_processes

MOST_BAD_LOSSES_IN_A_ROW = 5
MOST_SKIPS_IN_A_ROW = 30  # fp16 may skip many while its loss scale comes down


class StepGuard(TrainerCallback):
    """Reads from the device once in a step. All processes decide alike."""

    def __init__(
        self, accelerator: Callable[[], Accelerator], step_losses: Callable[[], Mapping[str, Tensor]]
    ) -> None:
        self._accelerator, self._step_losses = accelerator, step_losses
        self._reset()

    def _reset(self) -> None:
        self._bad_steps: Counter[str] = Counter()  # in a row, for each loss
        self._skips = 0
        self._signalled = self._stopping = self._save_is_due = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._reset()
        if threading.current_thread() is not threading.main_thread():  # only that one gets signals
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)

    def on_pre_optimizer_step(self, *_: Any, model: Any = None, **__: Any) -> None:
        """Skips a step whose gradient is not finite, in any precision. DeepSpeed has already done so."""
        losses = self._step_losses()
        gradients = [] if self._is_sharded else [w.grad for w in model.parameters() if w.grad is not None]
        values = torch.stack(list(losses.values())).float()
        values = torch.cat([values, torch.nn.utils.get_total_norm(gradients).to(values)[None]])
        *bad_losses, bad_gradient = sum_over_processes((~values.isfinite()).float()).tolist()
        self._bad_steps = Counter(
            {name: self._bad_steps[name] + 1 for name, bad in zip(losses, bad_losses, strict=True) if bad}
        )
        if bad_gradient:
            model.zero_grad()
        skipped = self._accelerator().optimizer_step_was_skipped if self._is_sharded else bad_gradient
        self._skips = self._skips + 1 if skipped else 0

    def on_optimizer_step(self, *_: Any, optimizer: Any = None, **__: Any) -> None:
        """Holds the schedule still over a skipped step. Accelerate cannot tell that a fused one was."""
        if not self._is_sharded:
            require_names(optimizer, "_is_overflow")
            optimizer._is_overflow = self._skips > 0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        signalled = any(from_all_processes(self._signalled))
        self._stop_if_hopeless(args, state)
        self._hold_back_a_bad_checkpoint(state, control)
        if signalled:
            self._stopping = control.should_save = True
            # A resumed run would not come back to this evaluation, and it may find the best model.
            control.should_evaluate |= args.eval_strategy == "epoch" and state.epoch.is_integer()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._hold_back_a_bad_checkpoint(state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stopping:
            args.say(
                f"\nSIGTERM: saved step {state.global_step}. Go on with the same command and "
                f'--resume_from_checkpoint "{args.output_dir}".'
            )
            sys.exit(128 + signal.SIGTERM)

    @property
    def _is_sharded(self) -> bool:
        return self._accelerator().distributed_type == DistributedType.DEEPSPEED

    def _stop_if_hopeless(self, args: Any, state: Any) -> None:
        is_last = state.global_step >= state.max_steps
        patience = min(2, state.max_steps) if is_last else MOST_BAD_LOSSES_IN_A_ROW
        if names := [f'"{name}"' for name, steps in self._bad_steps.items() if steps >= patience]:
            cause = f"The loss {' and '.join(names)} was not finite for {patience} steps in a row"
        elif self._skips >= (min(MOST_SKIPS_IN_A_ROW, state.max_steps) if is_last else MOST_SKIPS_IN_A_ROW):
            cause = f"The gradient was not finite for {self._skips} steps in a row"
        else:
            return
        wider = "--bf16" if best_precision(args.device.type) == "bf16" else "--fp16 False"
        advice = "a lower --learning_rate" + f", or {wider} in place of fp16" * (args.precision == "fp16")
        raise TrainingStopped(
            f"{cause}, up to step {state.global_step}. Those steps were skipped, and earlier checkpoints "
            f"are kept. Try {advice}."
        )

    def _hold_back_a_bad_checkpoint(self, state: Any, control: Any) -> None:
        """It would push the last good one out. It is written after the next step with finite losses."""
        if self._bad_steps and state.global_step < state.max_steps:
            self._save_is_due |= control.should_save
            control.should_save = control.should_evaluate = False
        elif self._save_is_due:
            control.should_save, self._save_is_due = True, False
