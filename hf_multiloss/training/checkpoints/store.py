"""The run's folder. In every set-up a saved model is an ordinary checkpoint, and none is half written."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import send_to_device
from safetensors.torch import load_file, save_file
from transformers import TrainerCallback, TrainerState

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.processes import on_first_process, wait_for_all
from hf_multiloss.common.run_files import LOGS, RUN_STATE, SETTINGS
from hf_multiloss.common.staging import STAGING, staged
from hf_multiloss.models.blip import fit_image_size
from hf_multiloss.models.lora import load_adapter, save_adapter
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.checkpoints.resume import RunFacts
from hf_multiloss.training.checkpoints.run_folder import Claim, RunFolder, explaining_failed_writes, rotate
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
        self._claim = Claim(None, continues=False, replaces=False)
        self._folders: dict[Path, RunFolder] = {}
        self._stamps: dict[RunFolder, Any] = {}  # of the model in each folder that this trainer may replace
        self._to_replace: RunFolder | None = None
        self.facts = facts
        self.last_saved: Path | None = None
        self.model_files: list[str] = []

    @contextmanager
    def running(self, path: Path, resume: str | bool | None, collator: Any) -> Iterator[Path | None]:
        """Claims and locks the folder, and gives the checkpoint to go on from, if any."""
        args, model, folder = self._args, self._model.plain, self.folder(path)
        with ExitStack() as held:
            on_first_process(lambda: held.enter_context(folder.locked()))
            claim = on_first_process(partial(folder.claim, resume, args.overwrite_output_dir, model.origin))
            run_state = {name: value.clone() for name, value in self._first_run_state.items()}
            if checkpoint := claim.checkpoint:
                self.facts = self.facts.continue_from(checkpoint, model, collator, args)
                run_state |= load_file(checkpoint / RUN_STATE) if (checkpoint / RUN_STATE).exists() else {}
            elif resume:
                args.say(f'"{path}" holds no checkpoint yet, so the run starts from its first step.')
            if self.facts.format > 1:  # a run of format 1 has the table of positions that it started with
                fit_image_size(model, self._processor, must=True)
            model.losses.load_run_state(send_to_device(run_state, args.device))
            self._claim, self._stamps[folder] = claim, folder.stamp()
            self.last_saved, self._to_replace = None, folder if claim.replaces and args.should_save else None
            yield checkpoint
            self._set_earlier_run_aside(folder)

    def folder(self, path: Path) -> RunFolder:
        return self._folders.setdefault(path.resolve(), RunFolder(path))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The saved state names the best checkpoint by a path, which is wrong once the folder has moved."""
        if self._claim.checkpoint is None:
            return
        if (best := self._claim.checkpoint.parent / f"checkpoint-{state.best_global_step}").is_dir():
            state.best_model_checkpoint = str(best)
        elif not Path(state.best_model_checkpoint or "").is_dir():  # it stayed behind, so another is found
            state.best_model_checkpoint = state.best_global_step = state.best_metric = None

    def save_model(self, path: Path, outcome: str | None) -> None:
        """Writes the model and its processor. With LoRA the model is merged, and the adapter beside it.

        Only a checkpoint has no `outcome`.
        """
        in_checkpoint = outcome is None
        model = self._model.whole("cpu" if self._args.should_save else "meta")
        if self._args.should_save:
            with (
                explaining_failed_writes(path),
                (staged if in_checkpoint else self._replacing)(path) as stage,
            ):
                if self._model.has_adapter:
                    save_adapter(model, stage)
                    model = model.merge_and_unload()
                if not in_checkpoint:
                    fit_image_size(model, self._processor)
                model.save_pretrained(stage)
                self._processor.save_pretrained(stage)
                files = filter(Path.is_file, stage.rglob("*"))
                self.model_files = [one.relative_to(stage).as_posix() for one in files]
                if outcome:
                    (stage / SETTINGS).write_text(outcome)
        self.last_saved = path

    def save_checkpoint(
        self, folder: Path, state: TrainerState, write: Callable[[], None], add: Callable[[Path], None]
    ) -> Path:
        """`write` is `Trainer`'s own way, which writes under `output_dir` and pushes. `add` adds to it."""
        args, best = self._args, state.best_model_checkpoint
        checkpoint, best_here = (
            folder / f"checkpoint-{n}" for n in (state.global_step, state.best_global_step)
        )
        staging = staged(folder) if args.should_save else nullcontext(folder / STAGING)
        with explaining_failed_writes(folder), staging as stage:
            wait_for_all()
            with _diverted(args, stage):
                write()
            add(stage / checkpoint.name)
            self._set_earlier_run_aside(self.folder(folder))
            wait_for_all()
            state.best_model_checkpoint = (
                str(best_here) if best_here == checkpoint or best_here.exists() else best
            )
            if args.should_save:
                self._add_to(stage / checkpoint.name, state)
        if args.should_save:
            keep = {checkpoint, Path(state.best_model_checkpoint or checkpoint)}
            with explaining_failed_writes(folder):
                rotate(folder, args.save_total_limit, keep)
        wait_for_all()
        return checkpoint

    def load_weights(self, checkpoint: str) -> None:
        """Not in `Trainer`'s way, which misses the shared weights and those that a backbone renames."""
        model = self._model.trained
        if self._model.has_adapter:
            load_adapter(model, Path(checkpoint))
        else:
            model.load_state_dict(model.from_pretrained(checkpoint).state_dict())

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        """Another run may have ended in the folder since this one claimed it."""
        args, folder = self._args, self.folder(path)
        with folder.locked() if args.process_index == 0 else nullcontext():
            is_own = folder in self._stamps and self._stamps[folder] == folder.stamp()
            folder.spare(None if is_own and self._claim.continues else self._model.plain.origin)
            outdated: list[str] = []
            with staged(path, outdated=outdated) as stage:
                yield stage
                # The user may have saved this very model here, with `save_pretrained`.
                if not is_own and folder.holds_run() and not folder.holds_the_weights_in(stage):
                    if not args.overwrite_output_dir:
                        raise InputError(
                            f'"{path}" holds another run or model. Save to another folder, or replace it '
                            "with overwrite_output_dir."
                        )
                    folder.set_aside()
                self._set_earlier_run_aside(folder)
                outdated += folder.outdated_by(stage)
            self._stamps[folder] = folder.stamp()

    def _set_earlier_run_aside(self, folder: RunFolder) -> None:
        """Only once this run has something to show."""
        if folder is self._to_replace:
            self._to_replace = None
            folder.set_aside()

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
