"""The half of the trainer that writes models and checkpoints, and reads them back."""

import warnings
from pathlib import Path
from typing import Any

from accelerate.utils import send_to_device
from huggingface_hub import upload_folder
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME

from hf_multiloss.models.lora import ADAPTER_FOLDER, has_adapter, load_adapter, save_adapter
from hf_multiloss.training import run_folder, staging
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.copying import ModelCopier
from hf_multiloss.training.resuming import RunFacts

RUN_STATE_FILE = "loss_state.safetensors"


class SavingTrainer(Trainer):
    """Whatever the layout, a saved model is an ordinary checkpoint, and nothing appears half written.

    `Trainer` has no public hook for writing or reading a checkpoint, hence three private overrides.
    """

    args: MultiLossArguments
    model: Any
    processing_class: Any
    _copier: ModelCopier | None  # when the model that trains is not an ordinary one
    _facts: RunFacts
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
                self._model_files = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
            if ADAPTER_FOLDER not in self._model_files and has_adapter(target):
                staging.remove(target / ADAPTER_FOLDER)  # it belonged to the model just replaced
        if self.args.push_to_hub and not _internal_call:
            self._upload_with_card("Model save")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Uploads the model, its processor and a card. The run's other files hold captions and paths."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        self.save_model(_internal_call=True)
        return self._upload_with_card(
            commit_message, card, token=token, revision=revision, run_as_future=not blocking
        )

    def _upload_with_card(self, message: str | None, card: dict | None = None, **options: Any) -> Any:
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**{"model_name": str(self.hub_model_id).rpartition("/")[2], **(card or {})})
        return self._upload(Path(self.args.output_dir), message, **options)

    def _upload(
        self, folder: Path, message: str | None, token: Any = None, revision: Any = None, **options: Any
    ) -> Any:
        return upload_folder(
            repo_id=str(self.hub_model_id),
            folder_path=folder,
            allow_patterns=[*self._model_files, "README.md"],
            commit_message=message,
            token=token or self.args.hub_token,
            revision=revision or self.args.hub_revision,
            **options,
        )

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
        if args.push_to_hub and args.hub_strategy != "end" and self.is_world_process_zero():
            try:
                self._upload(checkpoint, f"Training in progress, step {state.global_step}")
            except Exception as error:  # no fault of the network is worth the run
                warnings.warn(f"The upload of {checkpoint.name} failed: {error}", stacklevel=2)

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
        state = load_file(file) if file and file.exists() else {}
        self.model.losses.load_run_state(send_to_device(state, self.args.device))

    def _load_best_model(self) -> None:
        if self.is_deepspeed_enabled:
            super()._load_best_model()
        else:
            self._load_from_checkpoint(str(self.state.best_model_checkpoint))
