"""Pushing a run's model to the Hub. Only the first process talks to it."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.processes import from_all_processes
from hf_multiloss.common.run_files import LOGS, UPLOADING, read_object
from hf_multiloss.common.staging import discard, write_whole
from hf_multiloss.models.pretrained import hub_name
from hf_multiloss.publishing.repository import Repository, UploadFailed, licence_of

METADATA = ("language", "license", "model_name")
CARD_OPTIONS = (*METADATA, "tags", "finetuned_from", "tasks", "dataset_tags", "dataset", "dataset_args")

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


class Outcome(NamedTuple):
    """What the card says of the run. The scores have the prefixes `before_`, `eval_` and `test_`."""

    settings: Mapping[str, Any]
    scores: Mapping[str, float]
    log_history: list[dict[str, Any]]
    has_adapter: bool


class Publisher:
    """What goes up is the model, its processor and a card. The run's other files hold captions and paths."""

    def __init__(self, model: Any, args: Any) -> None:
        self._model, self._args = model, args
        self._repository = Repository("")
        self._worker = ThreadPoolExecutor(max_workers=1)  # in turn, so that no upload overwrites a later one
        self._last: Future | None = None
        self._card_options: dict[str, Any] = {}

    def open(self, token: str | None, private: bool | None, revision: str | None) -> str:
        """Makes the repository, checks write access, and gives its full name. Every process must call it."""
        args = self._args
        name = args.hub_model_id or Path(args.output_dir).resolve().name
        token, revision = token or args.hub_token, revision or args.hub_revision
        found: Any = None
        if args.process_index == 0:
            try:
                private = args.hub_private_repo if private is None else private
                repository = Repository.open(name, revision, token, private)
                if (found := repository.name) != self._repository.name:
                    args.say(repository.describe())
            except InputError as error:
                found = error
        if isinstance(found := from_all_processes(found)[0], InputError):
            raise found
        self._repository = Repository(found, revision, token)
        return found

    def offer_checkpoint(self, checkpoint: Path, files: Sequence[str], is_last: bool) -> None:
        """Uploads it in the background, if `hub_strategy` wants it."""
        args = self._args
        is_wanted = is_last or args.hub_always_push or args.hub_strategy == "all_checkpoints" or self._is_idle
        if args.push_to_hub and args.hub_strategy != "end" and args.process_index == 0 and is_wanted:
            snapshot = checkpoint.with_name(
                f"{UPLOADING}-{checkpoint.name}"
            )  # the run may remove it meanwhile
            discard(snapshot)
            shutil.copytree(checkpoint, snapshot, copy_function=_link_or_copy)
            self._last = self._worker.submit(self._upload_snapshot, snapshot, checkpoint.name, files)

    def wait(self) -> None:
        """Not beside other processes, which would wait in a collective. A later push queues behind them."""
        if self._last and not self._is_idle and self._args.world_size == 1:
            self._args.say("Waiting for the last checkpoint's upload.")
            self._last.result()

    def push(
        self, folder: Path, files: Sequence[str], outcome: Outcome, message: str | None, blocking: bool = True
    ) -> Any:
        """Uploads the files with a card. Gives the commit, or unless `blocking` a future of it."""
        if self._args.process_index != 0:
            return None
        files = [*files, *self.write_card(folder, outcome)]
        upload = self._worker.submit(self._repository.upload_model, folder, files, message)
        if blocking:
            return upload.result()
        upload.add_done_callback(lambda done: done.exception() and self._args.warn(str(done.exception())))
        return upload

    def set_card_options(self, options: Mapping[str, Any]) -> None:
        # Anything else would be published as metadata, a misnamed token too.
        if unknown := [name for name in options if name not in CARD_OPTIONS]:
            raise InputError(f'A model card has no option "{unknown[0]}". It has {", ".join(CARD_OPTIONS)}.')
        self._card_options |= options

    def write_card(self, folder: Path, outcome: Outcome) -> list[str]:
        """Gives the names of its files."""
        from hf_multiloss.publishing.card import Card  # here, so that training needs no matplotlib

        model, args, options = self._model, self._args, self._card_options
        target = self._repository.name or args.hub_model_id or folder.resolve().name
        own_bases = model.contents.base_models or []
        # A model that is pushed back to where it came from is not its own base.
        own_bases = model.earlier_base_models if own_bases == [target] else own_bases
        bases = _hub_names(options.get("finetuned_from")) or own_bases
        datasets = _hub_names(options.get("dataset_tags") or options.get("dataset"))
        settings = {
            **outcome.settings,
            **{name: getattr(args, name) for name in PUBLIC_ARGUMENTS},
            **{name: version(name) for name in ("transformers", "torch")},
        }
        extra = {name: options.get(name) for name in METADATA}
        extra["tags"] = _listed(options.get("tags"))
        extra["pipeline_tag"] = next(iter(_listed(options.get("tasks"))), None)
        folder.mkdir(parents=True, exist_ok=True)
        return Card(
            target,
            model,
            {name: licence_of(name, args.hub_token) for name in bases},
            datasets[0] if datasets else None,
            {name: value for name, value in settings.items() if value is not None},
            outcome.scores,
            outcome.log_history,
            outcome.has_adapter,
            {name: value for name, value in extra.items() if value is not None},
        ).write(folder, args.warn)

    @property
    def _is_idle(self) -> bool:
        return self._last is None or self._last.done()

    def _upload_snapshot(self, snapshot: Path, name: str, files: Sequence[str]) -> None:
        state = read_object(snapshot / LOGS)
        if best := state.get("best_model_checkpoint"):  # the only local path in a checkpoint
            write_whole(snapshot / LOGS, json.dumps(state | {"best_model_checkpoint": Path(best).name}))
        message = f"Training in progress, step {state['global_step']}"
        try:
            self._repository.upload_model(snapshot, files, message)
            if place := {"checkpoint": "last-checkpoint", "all_checkpoints": name}.get(
                self._args.hub_strategy
            ):
                self._repository.upload_checkpoint(snapshot, place, f"{message}, checkpoint")
        except UploadFailed as error:  # no fault of the network is worth the run
            self._args.warn(f"{name} was not uploaded, and training goes on. {error.cause}")
        finally:
            discard(snapshot)


def _listed(value: str | Iterable[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _hub_names(value: str | Iterable[str] | None) -> list[str]:
    return [name for one in _listed(value) if (name := hub_name(one))]


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # some file systems have no links
        shutil.copyfile(source, target)
