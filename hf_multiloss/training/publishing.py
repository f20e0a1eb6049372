"""The part of the trainer that pushes to the Hub. Only the first process talks to it."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from peft import PeftModel

from hf_multiloss.data.errors import InputError
from hf_multiloss.models.opening import hub_name
from hf_multiloss.objective.processes import from_all_processes
from hf_multiloss.publishing.background import CheckpointUploads
from hf_multiloss.publishing.repository import Repository, licence_of
from hf_multiloss.training.scoring import ScoringTrainer

# Only these go on the card. Others may hold a path or a secret.
PUBLIC_ARGUMENTS = (
    "learning_rate",
    "vision_learning_rate",
    "head_learning_rate",
    "warmup_steps",
    "weight_decay",
    "max_grad_norm",
    "precision",
    "freeze_vision",
    "freeze_text",
    "augment",
    "max_texts_per_image",
)


class PublishingTrainer(ScoringTrainer):
    """What goes up is the model, its processor and a card. The run's other files hold captions and paths."""

    _repository: Repository

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Makes the repository and checks write access. With `push_to_hub`, that is before training."""
        args = self.args
        found: Any = None
        name = args.hub_model_id or Path(args.output_dir).resolve().name
        token = token or args.hub_token
        if self.is_world_process_zero():
            try:
                private = args.hub_private_repo if private is None else private
                found = Repository.open(name, args.hub_revision, token, private).name
            except InputError as error:
                found = error
        if isinstance(found := from_all_processes(found)[0], InputError):
            raise found
        self.hub_model_id, self._repository = found, Repository(found, args.hub_revision, token)

    def save_model(
        self, output_dir: str | None = None, _internal_call: bool = False, push: bool = True
    ) -> None:
        """As in `Trainer`, with `push_to_hub` it also pushes, unless `push` is off."""
        super().save_model(output_dir, _internal_call)
        if self.args.push_to_hub and push and not _internal_call and self.is_world_process_zero():
            self._push(Path(output_dir or self.args.output_dir), self._repository, "Model save", {}).result()

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Saves the model, and uploads it with a card. `card` takes the arguments of `create_model_card`."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(push=False)  # first, so that a refused token loses nothing
        if self.hub_model_id is None or token or private:
            self.init_hf_repo(token, private)
        if not self.is_world_process_zero():
            return None
        repository = replace(self._repository, revision=revision or self._repository.revision)
        upload = self._push(Path(self.args.output_dir), repository, commit_message, card)
        return upload.result() if blocking else upload

    def create_model_card(self, *_: Any, **options: Any) -> None:
        """Writes README.md and its plot. Of `Trainer`'s arguments, give any by name."""
        if self.is_world_process_zero():
            self._write_card(Path(self.args.output_dir), **options)

    @cached_property
    def _uploads(self) -> CheckpointUploads:
        return CheckpointUploads(self.args.warn)

    def _checkpoint_was_saved(self, checkpoint: Path) -> None:
        args = self.args
        if args.push_to_hub and args.hub_strategy != "end" and self.is_world_process_zero():
            is_wanted = (
                args.hub_strategy == "all_checkpoints" or self.state.global_step >= self.state.max_steps
            )
            if args.hub_always_push or is_wanted or not self._uploads.is_busy:
                self._uploads.start(self._repository, checkpoint, self._model_files, args.hub_strategy)

    def _push(self, folder: Path, repository: Repository, message: str | None, card: dict[str, Any]) -> Any:
        files = [*self._model_files, *self._write_card(folder, **card)]
        return self._uploads.submit(partial(repository.upload_model, folder, files, message))

    def _write_card(
        self,
        folder: Path,
        dataset: str | None = None,
        dataset_tags: Any = None,
        finetuned_from: str | None = None,
        tags: Any = None,
        tasks: str | None = None,
        **metadata: Any,
    ) -> list[str]:
        from hf_multiloss.publishing.card import Card  # here, so that training needs no matplotlib

        model, args = self._plain_model, self.args
        datasets = [name for one in _listed(dataset_tags or dataset) if (name := hub_name(one))]
        bases = [name for one in _listed(finetuned_from) if (name := hub_name(one))]
        settings = {
            "steps": self._kept_step(),
            **self._facts.public_settings(),
            **{name: getattr(args, name) for name in PUBLIC_ARGUMENTS},
            **{name: version(name) for name in ("transformers", "torch")},
        }
        extra = metadata | {"tags": _listed(tags), "pipeline_tag": tasks}
        folder.mkdir(parents=True, exist_ok=True)
        return Card(
            self.hub_model_id or args.hub_model_id or folder.resolve().name,
            model,
            {name: licence_of(name, args.hub_token) for name in bases or model.base_models},
            datasets[0] if datasets else None,
            {name: value for name, value in settings.items() if value is not None},
            self._known_scores(),
            self.state.log_history,
            isinstance(self.model, PeftModel),
            {name: value for name, value in extra.items() if value is not None},
        ).write(folder)


def _listed(value: str | Iterable[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())
