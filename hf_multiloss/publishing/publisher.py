"""Pushing a run's model to the Hub. Only the first process talks to it."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import RepoCard

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.processes import on_first_process
from hf_multiloss.common.run_files import HEAD_SAMPLE, LOGS, SPELLING, UPLOADING, read_object
from hf_multiloss.common.staging import CONFIG, discard, write_whole
from hf_multiloss.models.pretrained import hub_name
from hf_multiloss.publishing.repository import Repository, UploadFailed, licence_of
from hf_multiloss.publishing.signature import CARD, NEW_CARD, PLOT, is_as_written, was_ours
from hf_multiloss.reporting.scores import setback

METADATA = ("language", "license", "model_name")
CARD_OPTIONS = (*METADATA, "tags", "finetuned_from", "tasks", "dataset_tags", "dataset", "dataset_args")

# Only these go on the card. Others may hold a path or a secret.
PUBLIC_ARGUMENTS = (
    "learning_rate",
    "encoder_learning_rate",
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
    "compared_texts_per_image",
)


def public_arguments(args: Any) -> dict[str, Any]:
    versions = {name: version(name) for name in ("transformers", "torch")}
    return {name: getattr(args, name) for name in PUBLIC_ARGUMENTS} | versions


class Outcome(NamedTuple):
    """What the card says of the run. The scores have the prefixes `before_`, `eval_` and `test_`."""

    settings: Mapping[str, Any]
    losses: Mapping[str, tuple[str, float]]  # each one's class and weight
    scores: Mapping[str, float]
    log_history: list[dict[str, Any]]
    has_adapter: bool
    is_unfinished: bool

    def to_json(self) -> str:
        """For a push that comes later. The logs have a file of their own."""
        return json.dumps({name: value for name, value in self._asdict().items() if name != "log_history"})


class Publisher:
    """What goes up is the model, its processor and a card. The run's other files hold captions and paths."""

    def __init__(self, model: Any, args: Any) -> None:
        self.model, self._args = model, args
        self._token, args.hub_token = args.hub_token, None  # whoever pickles the arguments would keep it
        self._run: str | None = None
        self._has_written_card = False
        self._repository = Repository("")
        self._worker = ThreadPoolExecutor(max_workers=1)  # in turn, so that no upload overwrites a later one
        self._last: Future | None = None
        self._card_options: dict[str, Any] = {}

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """For callbacks. Some build a stock `Trainer` from the arguments, which would push everything.

        Trackio's publishes the logs, in public unless the arguments ask for privacy in so many words.
        """
        args = self._args
        real, self._token = (args.push_to_hub, args.hub_private_repo), args.hub_token or self._token
        args.push_to_hub, args.hub_token, args.hub_private_repo = False, None, real[1] is not False
        try:
            yield
        finally:
            args.push_to_hub, args.hub_private_repo = real

    def open(self, token: str | None, private: bool | None, revision: str | None) -> str:
        """Makes the repository, checks write access, and gives its full name. Every process must call it."""
        args = self._args
        name = args.hub_model_id or Path(args.output_dir).resolve().name
        token, revision = token or args.hub_token or self._token, revision or args.hub_revision

        def open_here() -> str:
            repository = Repository.open(
                name, revision, token, args.hub_private_repo if private is None else private
            )
            if repository.name != self._repository.name:
                args.say(repository.describe())
            return repository.name

        self._repository = Repository(on_first_process(open_here), revision, token)
        return self._repository.name

    def begin_run(self, checkpoint: Path | None) -> None:
        """A starting model's mark is another run's. Every process must call it."""
        resumed = read_object(checkpoint / CONFIG)["multiloss"].get("run") if checkpoint else None
        self.model.contents.run = self._run = resumed or self._run
        if self._args.push_to_hub:
            self.mark_model()
            on_first_process(self._refuse_to_replace)

    def mark_model(self) -> bool:
        """Tells whether the mark is new, and so not yet saved."""
        if is_new := self.model.contents.run is None:
            self.model.contents.run = self._run = secrets.token_hex(8)
        return is_new

    def objection(self, outcome: Outcome) -> str | None:
        """Why this model should not go up, if it should not."""
        if self._args.push_any_result or not (outcome.is_unfinished or setback(outcome.scores)):
            return None
        fault = (
            "its training did not finish" if outcome.is_unfinished else "it is worse than the starting model"
        )
        return f"The model is saved but not pushed, since {fault}. --push_any_result pushes it all the same."

    def offer_checkpoint(self, checkpoint: Path, files: Sequence[str], is_last: bool) -> None:
        """Uploads it in the background, if `hub_strategy` wants it."""
        args = self._args
        is_wanted = is_last or args.hub_always_push or args.hub_strategy == "all_checkpoints" or self._is_idle
        if args.push_to_hub and args.hub_strategy != "end" and args.process_index == 0 and is_wanted:
            snapshot = checkpoint.with_name(
                f"{UPLOADING}-{checkpoint.name}"
            )  # the run may remove it meanwhile
            discard(snapshot)
            shutil.copytree(
                checkpoint,
                snapshot,
                ignore=shutil.ignore_patterns(HEAD_SAMPLE, SPELLING),
                copy_function=_link_or_copy,
            )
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
        if self._last:  # so that what the Hub holds is settled
            self._last.result()
        self._refuse_to_replace()
        if SPELLING in files and not self._repository.is_private():
            self._args.say(f"{SPELLING} stays here, since names in your captions could be told from it.")
            files = [name for name in files if name != SPELLING]
        files = [*files, *self._card_for_hub(folder, outcome)]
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

    def write_card(
        self, folder: Path, outcome: Outcome, metadata: Mapping[str, Any] | None = None
    ) -> list[str]:
        """Gives the names of any pictures. The user's options overrule `metadata`, and that ours."""
        from hf_multiloss.publishing.card import Card  # here, so that training needs no matplotlib

        model, args, options = self.model, self._args, self._card_options
        target = self._repository.name or args.hub_model_id or folder.resolve().name
        own_bases = model.contents.base_models or []
        # A model that is pushed back to where it came from is not its own base.
        own_bases = model.earlier_base_models if own_bases == [target] else own_bases
        bases = _hub_names(options.get("finetuned_from")) or own_bases
        sources = _listed(options.get("dataset"))  # scores on several are those of none of them
        datasets = _hub_names(options.get("dataset_tags") or sources * (len(sources) == 1))
        extra = {name: options.get(name) for name in METADATA}
        extra["tags"] = _listed(options.get("tags"))
        extra["pipeline_tag"] = next(iter(_listed(options.get("tasks"))), None)
        folder.mkdir(parents=True, exist_ok=True)
        return Card(
            target,
            model,
            {name: licence_of(name, args.hub_token or self._token) for name in bases},
            datasets[0] if datasets else None,
            {name: value for name, value in outcome.settings.items() if value is not None},
            outcome.losses,
            outcome.scores,
            outcome.log_history,
            outcome.has_adapter,
            {**(metadata or {}), **{name: value for name, value in extra.items() if value}},
        ).write(folder, self._make_room_for_card(folder))

    def _refuse_to_replace(self) -> None:
        if not self._args.overwrite_hub_model:
            self._repository.refuse_to_replace(self.model.contents.run)

    def _make_room_for_card(self, folder: Path) -> str:
        """Gives the name to write it under. Nothing that a person wrote is lost."""
        card = folder / CARD
        text = card.read_text("utf-8", "replace") if card.exists() else ""
        if self._has_written_card and was_ours(text) and not is_as_written(text):
            self._args.warn(f'You have edited "{card}", so it stays. The new card is "{NEW_CARD}".')
            return NEW_CARD
        for path in [card] * (not is_as_written(text)) + [folder / PLOT] * (not was_ours(text)):
            if path.exists():
                names = (path.with_stem(f"{path.stem}.earlier{number}") for number in chain([""], count(2)))
                kept = path.replace(next(name for name in names if not name.exists()))
                self._args.warn(f'The model card takes the place of "{path}", which is now "{kept.name}".')
        self._has_written_card = True
        return CARD

    def _card_for_hub(self, folder: Path, outcome: Outcome) -> list[str]:
        """Gives its files. A card that was edited on the Hub stays, and of a bare one the metadata does."""
        remote = self._repository.card()
        is_bare = not re.sub(r"(?s)\A\s*---.*?\n---", "", remote).strip()
        metadata = RepoCard(remote).data.to_dict() if remote.strip() and is_bare else None
        pictures = self.write_card(folder, outcome, metadata)
        local = (folder / CARD).read_text("utf-8", "replace")
        if is_bare or is_as_written(remote) or remote == local:
            return [CARD, *pictures]
        write_whole(folder / NEW_CARD, local)
        self._args.warn(
            f'The card on the Hub was written or edited by hand, so it stays. The new one is "{NEW_CARD}".'
        )
        return [NEW_CARD, *pictures]

    @property
    def _is_idle(self) -> bool:
        return self._last is None or self._last.done()

    def _upload_snapshot(self, snapshot: Path, name: str, files: Sequence[str]) -> None:
        state = read_object(snapshot / LOGS)
        if best := state.get("best_model_checkpoint"):  # the only local path in a checkpoint
            write_whole(snapshot / LOGS, json.dumps(state | {"best_model_checkpoint": Path(best).name}))
        message = f"Training in progress, step {state['global_step']}"
        try:
            self._refuse_to_replace()
            stale_card = [CARD, PLOT] * is_as_written(self._repository.card())  # it tells of other weights
            self._repository.upload_model(snapshot, files, message, stale_card)
            if place := {"checkpoint": "last-checkpoint", "all_checkpoints": name}.get(
                self._args.hub_strategy
            ):
                self._repository.upload_checkpoint(snapshot, place, f"{message}, checkpoint")
        except (UploadFailed, InputError) as error:  # no fault of the network is worth the run
            self._args.warn(f"{name} was not uploaded, and training goes on. {str(error).splitlines()[0]}")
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
