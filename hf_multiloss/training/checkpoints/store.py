"""The run's folder. In every set-up a saved model is an ordinary checkpoint, and none is half written."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from accelerate.utils import send_to_device
from safetensors.torch import load_file, save_file
from transformers import TrainerCallback, TrainerState

from hf_multiloss.common.processes import wait_for_all
from hf_multiloss.common.run_files import LOGS, RUN_STATE
from hf_multiloss.common.staging import STAGING, remove, staged
from hf_multiloss.models.lora import ADAPTER_FOLDER, has_adapter, load_adapter, save_adapter
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.checkpoints import run_folder
from hf_multiloss.training.checkpoints.resume import RunFacts
from hf_multiloss.training.hardware.model_handle import ModelHandle


class CheckpointStore(TrainerCallback):
    """Every process must make the same calls.

    Attributes:
        facts: This run's, or those of the run that it goes on with.
        last_saved: The folder of the last save, unless training has gone on since.
        model_files: Those of the last save.
    """

    def __init__(self, model: ModelHandle, processor: Any, args: MultiLossArguments, facts: RunFacts) -> None:
        self._model, self._processor, self._args = model, processor, args
        self._first_run_state = {name: value.clone() for name, value in model.plain.losses.run_state.items()}
        self._resumed_from: Path | None = None
        self.facts = facts
        self.last_saved: Path | None = None
        self.model_files: list[str] = []

    def begin_run(self, resume: str | bool | None) -> Path | None:
        """Claims the folder, and gives the checkpoint to go on from, if any."""
        args, model, folder = self._args, self._model.plain, Path(self._args.output_dir)
        self._resumed_from = checkpoint = run_folder.claim(folder, resume, args.overwrite_output_dir)
        self.last_saved = None
        run_state = {name: value.clone() for name, value in self._first_run_state.items()}
        if checkpoint:
            self.facts = self.facts.continue_from(checkpoint, args.skip_bad_records)
            model.new_parts = set(self.facts.new_parts)
            run_state |= load_file(checkpoint / RUN_STATE) if (checkpoint / RUN_STATE).exists() else {}
        elif resume:
            args.say(f'"{folder}" holds no checkpoint yet, so the run starts from its first step.')
        wait_for_all()
        if args.should_save and not run_folder.belongs_to(checkpoint, folder):
            run_folder.clear(folder)
        model.losses.load_run_state(send_to_device(run_state, args.device))
        return checkpoint

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The saved state names the best checkpoint by a path, which is wrong once the folder has moved."""
        if self._resumed_from is None:
            return
        if (best := self._resumed_from.parent / f"checkpoint-{state.best_global_step}").is_dir():
            state.best_model_checkpoint = str(best)
        elif not Path(state.best_model_checkpoint or "").is_dir():  # it stayed behind, so another is found
            state.best_model_checkpoint = state.best_global_step = state.best_metric = None

    def save_model(self, folder: Path) -> None:
        """Writes the model and its processor. With LoRA the model is merged, and the adapter beside it."""
        saves, is_adapted = self._args.should_save, self._model.has_adapter
        model = self._model.whole("cpu" if saves else "meta")
        self.last_saved = folder
        if not saves:
            return
        with run_folder.explaining_failed_writes(folder), staged(folder) as stage:
            if is_adapted:
                save_adapter(model, stage)
                model = model.merge_and_unload()
            model.save_pretrained(stage)
            self._processor.save_pretrained(stage)
            self.model_files = [
                one.relative_to(stage).as_posix() for one in stage.rglob("*") if one.is_file()
            ]
        if not is_adapted and has_adapter(folder):
            remove(folder / ADAPTER_FOLDER)  # it belonged to the model just replaced

    def save_checkpoint(self, folder: Path, state: TrainerState, write: Callable[[], None]) -> Path:
        """`write` is `Trainer`'s own way, which writes under `output_dir` and pushes."""
        args, best = self._args, state.best_model_checkpoint
        checkpoint, best_here = (
            folder / f"checkpoint-{n}" for n in (state.global_step, state.best_global_step)
        )
        staging = staged(folder) if args.should_save else nullcontext(folder / STAGING)
        with run_folder.explaining_failed_writes(folder), staging as stage:
            wait_for_all()
            with _diverted(args, stage):
                write()
            wait_for_all()
            state.best_model_checkpoint = (
                str(best_here) if best_here == checkpoint or best_here.exists() else best
            )
            if args.should_save:
                self._add_to(stage / checkpoint.name, state)
        if args.should_save:
            keep = {checkpoint, Path(state.best_model_checkpoint or checkpoint)}
            with run_folder.explaining_failed_writes(folder):
                run_folder.rotate(folder, args.save_total_limit, keep)
        wait_for_all()
        return checkpoint

    def load_weights(self, checkpoint: str) -> None:
        """Not in `Trainer`'s way, which misses the shared weights and those that a backbone renames."""
        model = self._model.trained
        if self._model.has_adapter:
            load_adapter(model, Path(checkpoint))
        else:
            model.load_state_dict(model.from_pretrained(checkpoint).state_dict())

    def _add_to(self, checkpoint: Path, state: TrainerState) -> None:
        state.save_to_json(str(checkpoint / LOGS))
        if not self._args.save_only_model:
            self.facts.save(checkpoint)
            if run_state := self._model.plain.losses.run_state:
                save_file(run_state, checkpoint / RUN_STATE)


@contextmanager
def _diverted(args: MultiLossArguments, folder: Path) -> Iterator[None]:
    real = args.output_dir, args.push_to_hub
    args.output_dir, args.push_to_hub = str(folder), False
    try:
        yield
    finally:
        args.output_dir, args.push_to_hub = real
