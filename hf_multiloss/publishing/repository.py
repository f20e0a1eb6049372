"""A model's repository on the Hub. Only files that are named go up, and no message holds the token."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError

from hf_multiloss.common.errors import InputError, TrainingStopped, cause_of
from hf_multiloss.common.run_files import SHARDS, SPELLING
from hf_multiloss.publishing.signature import CARD

# What an earlier push may have left, and what would be taken for a part of the new model.
REPLACED = ("adapter/*", "model.safetensors", SHARDS, "model.safetensors.index.json", SPELLING)
A_MODEL = ("config.json", "*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.onnx", "*.gguf")
LOG_IN = "Log in with `hf auth login` and a token that may write, and check --hub_model_id."


class UploadFailed(TrainingStopped):
    """The model is whole on the disk."""


@dataclass
class Repository:
    name: str
    revision: str | None = None
    token: str | None = field(default=None, repr=False)

    @classmethod
    def open(cls, name: str, revision: str | None, token: str | None, private: bool | None) -> Self:
        """Makes it if need be, and checks that it can be written and is as private as asked."""
        api = HfApi(token=token)
        with _explained(InputError, f'Cannot push to "{name}"', LOG_IN, token):
            name = api.create_repo(name, private=private is not False, exist_ok=True).repo_id
            try:  # an existing repository is given back to a token that can only read, too
                api.auth_check(name, write=True)
            except HfHubHTTPError as error:
                if error.response.status_code in (401, 403):
                    raise
            is_public = bool(private) and api.model_info(name).private is False
            if revision is not None and not revision.startswith("refs/") and not is_public:
                api.create_branch(name, branch=revision, exist_ok=True)
        if is_public:
            raise InputError(
                f'"{name}" exists and is public, and a push would not make it private. Make it private in '
                "its settings, or give another --hub_model_id."
            )
        return cls(name, revision, token)

    def describe(self) -> str:
        """Where a push goes, and who can see it."""
        seen = {True: ", which is private", False: ", which is PUBLIC", None: ""}[self.is_private()]
        return f"Pushing to {self._api.endpoint}/{self.name}{seen}."

    def is_private(self) -> bool | None:
        """None if the Hub does not tell."""
        with suppress(Exception):
            return self._api.model_info(self.name).private
        return None

    def refuse_to_replace(self, run: str | None) -> None:
        """Raises if it holds a model that is not this run's, or if that cannot be told."""
        api = self._api
        with _explained(InputError, f'Cannot look into "{self.name}"', LOG_IN, self.token):
            files = api.list_repo_files(self.name, revision=self.revision)
            if not any(fnmatch(name, pattern) for name in files for pattern in A_MODEL):
                return
            heads = {api.model_info(self.name, revision=one).sha for one in (None, self.revision)}
            if (
                self.revision not in (None, "main") and len(heads) == 1
            ):  # a fresh branch: main keeps the model
                return
            config = self.read("config.json") if "config.json" in files else None
        with suppress(ValueError, KeyError, TypeError):
            if json.loads(config or "")["multiloss"]["run"] == run:
                return
        raise InputError(
            f'"{self.name}" holds a model that this run did not push. Give another --hub_model_id, or '
            "replace it with --overwrite_hub_model."
        )

    def card(self) -> str:
        """Empty if it has none."""
        with _explained(UploadFailed, f'Cannot read the card of "{self.name}"', "", self.token):
            try:
                return self.read(CARD)
            except RemoteEntryNotFoundError:
                return ""

    def read(self, file: str) -> str:
        with TemporaryDirectory() as folder:
            path = self._api.hf_hub_download(self.name, file, revision=self.revision, cache_dir=folder)
            return Path(path).read_text("utf-8", "replace")

    def upload_model(
        self, folder: Path, files: Sequence[str], message: str | None, outdated: Sequence[str] = ()
    ) -> Any:
        """One commit, so the repository never holds half a model."""
        stale = [
            name
            for name in self._files()
            if name not in files and any(fnmatch(name, one) for one in (*REPLACED, *outdated))
        ]
        flags = {"--include": files, "--delete": stale, "--revision": [self.revision] * bool(self.revision)}
        options = [str(word) for flag, values in flags.items() for value in values for word in (flag, value)]
        command = shlex.join(["hf", "upload", self.name, str(folder), ".", *options])
        advice = (
            f'The model is whole in "{folder}". Finish the upload, after `hf auth login` if need be, with:'
            f"\n  {command}"
        )
        return self._upload(
            folder, message, advice, allow_patterns=list(files), delete_patterns=stale or None
        )

    def upload_checkpoint(self, folder: Path, place: str, message: str) -> None:
        earlier = any(name.startswith(f"{place}/") for name in self._files())
        self._upload(folder, message, path_in_repo=place, delete_patterns="*" if earlier else None)

    @property
    def _api(self) -> HfApi:
        return HfApi(token=self.token)

    def _upload(self, folder: Path, message: str | None, advice: str = "", **options: Any) -> Any:
        with _explained(UploadFailed, f'The upload to "{self.name}" failed', advice, self.token):
            return self._api.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                commit_message=message,
                revision=self.revision,
                **options,
            )

    def _files(self) -> list[str]:
        with suppress(Exception):  # if the Hub is down, the upload itself says so
            return self._api.list_repo_files(self.name, revision=self.revision)
        return []


def licence_of(model: str, token: str | None) -> str | None:
    """As the model's card states it, if the Hub tells."""
    with suppress(Exception):
        licence = HfApi(token=token).model_info(model, timeout=10).card_data.license  # type: ignore[union-attr]
        return licence if isinstance(licence, str) else None
    return None


@contextmanager
def _explained(kind: type[Exception], what: str, advice: str, token: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client, the network and the storage each have errors of their own
        cause = cause_of(error)
        for secret in (token or get_token() or "").split():  # an error about a header quotes it
            cause = cause.replace(secret, "<token>")
        raise kind(f"{what}: {cause}.\n{advice}".strip()) from None
