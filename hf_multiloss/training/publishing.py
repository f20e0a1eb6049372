"""The part of the trainer that pushes to the Hub. Only the first process talks to it."""

from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from peft import PeftModel

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.processes import from_all_processes
from hf_multiloss.models.pretrained import hub_name
from hf_multiloss.publishing.repository import Repository, licence_of
from hf_multiloss.publishing.uploads import CheckpointUploads
from hf_multiloss.training.validation.validator import ScoringTrainer

CARD_OPTIONS = (
    "language",
    "license",
    "tags",
    "model_name",
    "finetuned_from",
    "tasks",
    "dataset_tags",
    "dataset",
    "dataset_args",
)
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
    _card_options: Mapping[str, Any] = {}

    def init_hf_repo(
        self, token: str | None = None, private: bool | None = None, revision: str | None = None
    ) -> None:
        """Makes the repository and checks write access. With `push_to_hub`, that is before training."""
        args = self.args
        name = args.hub_model_id or Path(args.output_dir).resolve().name
        token, revision = token or args.hub_token, revision or args.hub_revision
        found: Any = None
        if self.is_world_process_zero():
            try:
                private = args.hub_private_repo if private is None else private
                repository = Repository.open(name, revision, token, private)
                if (found := repository.name) != self.hub_model_id:
                    args.say(repository.describe())
            except InputError as error:
                found = error
        if isinstance(found := from_all_processes(found)[0], InputError):
            raise found
        self.hub_model_id, self._repository = found, Repository(found, revision, token)

    def save_model(
        self, output_dir: str | None = None, _internal_call: bool = False, push: bool = True
    ) -> None:
        """As in `Trainer`, with `push_to_hub` it also pushes, unless `push` is off."""
        super().save_model(output_dir, _internal_call)
        if self.args.push_to_hub and push and not _internal_call and self.is_world_process_zero():
            self._push(Path(output_dir or self.args.output_dir), "Model save").result()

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
        self._remember_for_card(card)
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(push=False)  # first, so that a refused token loses nothing
        self.init_hf_repo(token, private, revision)  # again, since the arguments may have changed
        if not self.is_world_process_zero():
            return None
        upload = self._push(Path(self.args.output_dir), commit_message)
        if blocking:
            return upload.result()
        upload.add_done_callback(
            lambda done: self.args.warn(str(done.exception())) if done.exception() else None
        )
        return upload

    def create_model_card(self, *_: Any, **options: Any) -> None:
        """Writes README.md and its plot. It takes `Trainer`'s arguments by name, and a push keeps them."""
        self._remember_for_card(options)
        if self.is_world_process_zero():
            self._write_card(Path(self.args.output_dir), **self._card_options)

    def _remember_for_card(self, options: dict[str, Any]) -> None:
        # Anything else would be published as metadata, a misnamed token too.
        if unknown := [name for name in options if name not in CARD_OPTIONS]:
            raise InputError(f'A model card has no option "{unknown[0]}". It has {", ".join(CARD_OPTIONS)}.')
        self._card_options = {**self._card_options, **options}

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

    def _wait_for_uploads(self) -> None:
        """Not beside other processes, which would wait in a collective. A later push queues behind them."""
        if self._uploads.is_busy and self.args.world_size == 1:
            self.args.say("Waiting for the last checkpoint's upload.")
            self._uploads.wait()

    def _push(self, folder: Path, message: str | None) -> Any:
        files = [*self._model_files, *self._write_card(folder, **self._card_options)]
        return self._uploads.submit(partial(self._repository.upload_model, folder, files, message))

    def _write_card(
        self,
        folder: Path,
        dataset: str | None = None,
        dataset_tags: Any = None,
        finetuned_from: str | None = None,
        tags: Any = None,
        tasks: Any = None,
        dataset_args: Any = None,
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
        extra = metadata | {"tags": _listed(tags), "pipeline_tag": next(iter(_listed(tasks)), None)}
        target = self.hub_model_id or args.hub_model_id or folder.resolve().name
        # A model that is pushed back to where it came from is not its own base.
        bases = bases or (model.earlier_base_models if model.base_models == [target] else model.base_models)
        folder.mkdir(parents=True, exist_ok=True)
        return Card(
            target,
            model,
            {name: licence_of(name, args.hub_token) for name in bases},
            datasets[0] if datasets else None,
            {name: value for name, value in settings.items() if value is not None},
            self._known_scores(),
            self.state.log_history,
            isinstance(self.model, PeftModel),
            {name: value for name, value in extra.items() if value is not None},
        ).write(folder, args.warn)


def _listed(value: str | Iterable[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())
