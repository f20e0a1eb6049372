"""The half of the trainer that writes models and checkpoints, and reads them back."""

from pathlib import Path
from typing import Any

from accelerate.utils import send_to_device
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from hf_multiloss.common import staging
from hf_multiloss.models.lora import ADAPTER_FOLDER, has_adapter, load_adapter, save_adapter
from hf_multiloss.training.arguments.arguments import MultiLossArguments
from hf_multiloss.training.checkpoints import run_folder
from hf_multiloss.training.checkpoints.resume import RunFacts
from hf_multiloss.training.hardware.model_handle import ModelCopier

RUN_STATE_FILE = "loss_state.safetensors"


class SavingTrainer(Trainer):
    """Whatever the layout, a saved model is an ordinary checkpoint, and nothing appears half written.

    `Trainer` has no public hook for writing or reading a checkpoint, hence the private overrides.
    """

    args: MultiLossArguments
    model: Any
    processing_class: Any
    _copier: ModelCopier | None  # when the model that trains is not an ordinary one
    _facts: RunFacts
    _first_run_state: dict[str, Any]  # what the losses hold before the first step
    _model_files: list[str]  # those of the last save

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes the model and its processor. With LoRA the model is merged, and the adapter beside it."""
        saves = self.args.should_save
        model = self._copier.copy("cpu" if saves else "meta") if self._copier else self.model
        if saves:
            target = Path(output_dir or self.args.output_dir)
            with staging.staged_files(target) as folder:
                if isinstance(model, PeftModel):
                    save_adapter(model, folder)
                    model = model.merge_and_unload()
                model.save_pretrained(folder)
                self.processing_class.save_pretrained(folder)
                self._model_files = [
                    path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
                ]
            if not isinstance(self.model, PeftModel) and has_adapter(target):
                staging.remove(target / ADAPTER_FOLDER)  # it belonged to the model just replaced

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        args, state = self.args, self.state
        folder = Path(self._get_output_dir(trial))
        checkpoint, best = folder / f"checkpoint-{state.global_step}", state.best_model_checkpoint
        with staging.writing(folder) as stage:
            if args.should_save:
                staging.discard(stage)
            self.accelerator.wait_for_everyone()
            self._write_checkpoint_under(stage, model)
            self.accelerator.wait_for_everyone()
            best_here = folder / f"checkpoint-{state.best_global_step}"
            state.best_model_checkpoint = (
                str(best_here) if best_here == checkpoint or best_here.exists() else best
            )
            if args.should_save:
                state.save_to_json(str(stage / checkpoint.name / TRAINER_STATE_NAME))
                if not args.save_only_model:
                    self._facts.save(stage / checkpoint.name)
                    if run_state := self.model.losses.run_state:
                        save_file(run_state, stage / checkpoint.name / RUN_STATE_FILE)
                staging.put_in_place(stage / checkpoint.name, checkpoint)
                stage.rmdir()
                run_folder.rotate(
                    folder,
                    args.save_total_limit,
                    keep={checkpoint, Path(state.best_model_checkpoint or checkpoint)},
                )
            self.accelerator.wait_for_everyone()
        self._checkpoint_was_saved(checkpoint)

    def _checkpoint_was_saved(self, checkpoint: Path) -> None:
        """For a subclass."""

    def _write_checkpoint_under(self, folder: Path, model: Any) -> None:
        args = self.args
        real = args.output_dir, args.push_to_hub
        args.output_dir, args.push_to_hub = str(folder), False
        try:
            super()._save_checkpoint(model, None)
        finally:
            args.output_dir, args.push_to_hub = real

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if isinstance(self.model, PeftModel):
            load_adapter(self.model, Path(resume_from_checkpoint))
        else:  # not Trainer's way, which misses the shared weights and those that a backbone renames
            self.model.load_state_dict(self.model.from_pretrained(resume_from_checkpoint).state_dict())

    def _load_run_state(self, checkpoint: Path | None) -> None:
        file = checkpoint / RUN_STATE_FILE if checkpoint else None
        state = {name: value.clone() for name, value in self._first_run_state.items()}
        state |= load_file(file) if file and file.exists() else {}
        self.model.losses.load_run_state(send_to_device(state, self.args.device))

    def _load_best_model(self) -> None:
        if self.is_deepspeed_enabled:
            super()._load_best_model()
        else:
            self._load_from_checkpoint(str(self.state.best_model_checkpoint))
