"""Log lines for people. The trainer's state and any tracker still get every figure."""

import time
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm
from transformers import PrinterCallback, ProgressCallback

from hf_multiloss.reporting.scores import MAIN_METRICS

HEADLINES = (*MAIN_METRICS, "bleu4", "text_to_image_r1", "itm_auroc", "loss")


class LogLines(PrinterCallback):
    _first_step, _began = 0, 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._first_step, self._began = state.global_step, time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if state.is_world_process_zero and logs:
            done, left = state.global_step - self._first_step, state.max_steps - state.global_step
            seconds = (time.monotonic() - self._began) * left / done if done > 0 and left > 0 else None
            tqdm.write(line_of(logs, f"step {state.global_step}/{state.max_steps}", seconds))


class ProgressBars(ProgressCallback):
    def __init__(self) -> None:
        super().__init__()
        self._lines = LogLines()

    def on_train_begin(self, *state: Any, **more: Any) -> None:
        super().on_train_begin(*state, **more)
        self._lines.on_train_begin(*state)

    def on_log(self, *state: Any, **more: Any) -> None:
        self._lines.on_log(*state, **more)


def use_readable_logs(handler: Any) -> None:
    """In place of `Trainer`'s own, which print dictionaries. As subclasses, they are removed alike."""
    for stock, ours in ((PrinterCallback, LogLines), (ProgressCallback, ProgressBars)):
        for callback in [one for one in handler.callbacks if type(one) is stock]:
            handler.remove_callback(callback)
            handler.add_callback(ours)


def line_of(logs: Mapping[str, Any], step: str, seconds_left: float | None) -> str:
    if "train_runtime" in logs:
        return f"{step}  trained in {tqdm.format_interval(logs['train_runtime'])}"
    if "loss" in logs:
        each = _figures({name.removeprefix("loss_"): logs[name] for name in logs if name.startswith("loss_")})
        parts = [f"loss {logs['loss']:.3f}", f"({each})" * bool(each)]
        parts += [f"{logs['skipped_records']:,} skipped"] if "skipped_records" in logs else []
        parts += [] if seconds_left is None else [f"{tqdm.format_interval(seconds_left)} left"]
        return "  ".join(filter(None, [step, *parts]))
    scores = {name.removeprefix("eval_"): value for name, value in logs.items() if name.startswith("eval_")}
    shown = {
        name: value
        for name, value in scores.items()
        if f"_{name}".endswith(tuple(f"_{one}" for one in HEADLINES)) and not _is_detail(name)
    }
    return f"{step}  validation: {_figures(shown)}" if scores else f"{step}  {_figures(logs)}"


def _is_detail(name: str) -> bool:
    return "chance_" in name or name.endswith(("itc_accuracy", "itm_accuracy", "contrastive_accuracy"))


def _figures(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} {one:.3f}" if isinstance(one, float) else f"{name} {one}" for name, one in values.items()
    )
