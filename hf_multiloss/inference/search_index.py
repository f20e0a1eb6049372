"""The embeddings of image files, kept so that a search encodes only what is new."""

import os
import time
import warnings
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from hf_multiloss.common.chunks import batches_of
from hf_multiloss.common.errors import InputError
from hf_multiloss.common.folders import user_path
from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.staging import staged
from hf_multiloss.inference.pairs import Images, each_image
from hf_multiloss.inference.predictor import BATCH_SIZE, Hit, Predictor, Query
from hf_multiloss.inference.readable import OnBroken, readable

MARK = {"kind": "hf_multiloss search index", "format": "1"}
SECONDS_BETWEEN_SAVES = 120
VALUES_SAMPLED = 256  # of each weight, to tell models apart

Stamp = tuple[int, int]  # a file's size, and the time of its last change
GONE = -1, -1


class SearchIndex:
    """Without a `file` it lasts only as long as the object. A file holds the images' full paths."""

    def __init__(self, predictor: Predictor, file: str | os.PathLike | None = None) -> None:
        self._predictor, self._file = predictor, None if file is None else user_path(file)
        self._embeddings = predictor.embed_images([])
        self._paths: list[str] = []
        self._stamps = torch.empty(0, 2, dtype=torch.long)
        self._model = _key_of(predictor)
        if self._file and self._file.exists():
            self._load(self._file)

    def __len__(self) -> int:
        return len(self._paths)

    def add(self, images: Images, batch_size: int = BATCH_SIZE, on_broken: OnBroken | None = None) -> int:
        """Encodes the files that are new or have changed, saves, and gives their number.

        `on_broken` gets the error of each image that cannot be read, which is then passed over.
        """
        stale = self._stale(_full_paths(images))
        self._keep([path not in stale for path in self._paths] if stale else None)
        files = readable(tqdm(stale, "Indexing", unit="image", delay=1), on_broken)
        before, saved, waiting = len(self), time.monotonic(), []
        try:
            for batch in batches_of(files, batch_size):
                waiting.append((batch, self._predictor.embed_images(batch, batch_size)))
                if time.monotonic() - saved > SECONDS_BETWEEN_SAVES:
                    done, waiting, saved = waiting, [], time.monotonic()
                    self._append(done, stale)
        finally:  # after an error or Ctrl-C too, so that little is ever encoded twice
            self._append(waiting, stale)
        return len(self) - before

    def search(
        self,
        query: Query,
        top_k: int = 10,
        rerank: int = 0,
        among: Images | None = None,
        batch_size: int = BATCH_SIZE,
    ) -> list[Hit]:
        """As `Predictor.search`, among all indexed files or `among` some of them.

        If a hit among all has changed or gone, the whole index is first brought up to date.
        """
        rank = self._predictor.ranker(query, top_k, rerank, batch_size)
        if among is not None:
            given = list(map(os.fspath, each_image(among)))
            name_of = dict(zip(_full_paths(given), given, strict=True))
            rows = [row for row, path in enumerate(self._paths) if path in name_of]
            chosen = self._embeddings if len(rows) == len(self) else self._embeddings[rows]
            return rank(chosen, [name_of[self._paths[row]] for row in rows])
        best = self._predictor.ranker(query, max(top_k, rerank))(self._embeddings, self._paths)
        if self._stale([str(hit.image) for hit in best]):
            self._keep([_stamp(path) != GONE for path in self._paths])
            if not self._paths:
                raise InputError("None of the indexed images is where it was. Give their folder again.")
            self.add(self._paths, batch_size, lambda error: warnings.warn(str(error), stacklevel=2))
        return rank(self._embeddings, self._paths)

    def _stale(self, paths: list[str]) -> dict[str, Stamp]:
        """Those that are new or have changed, each with its present stamp."""
        known = dict(zip(self._paths, zip(*self._stamps.T.tolist(), strict=True), strict=True))
        return {path: stamp for path in paths if (stamp := _stamp(path)) != known.get(path)}

    def _keep(self, stays: list[bool] | None) -> None:
        if stays and not all(stays):
            self._paths = list(compress(self._paths, stays))
            self._embeddings, self._stamps = (
                one[torch.tensor(stays)] for one in (self._embeddings, self._stamps)
            )

    def _append(self, batches: list[tuple[Any, Tensor]], stamps: dict[str, Stamp]) -> None:
        if paths := [path for batch, _ in batches for path in batch]:
            self._stamps = torch.cat([self._stamps, torch.tensor([stamps[path] for path in paths])])
            self._embeddings = torch.cat([self._embeddings, *(rows for _, rows in batches)])
            self._paths += paths
            self._save()

    def _save(self) -> None:
        if (file := self._file) is None:
            return
        names = torch.frombuffer(bytearray(os.fsencode("\0".join(self._paths))), dtype=torch.uint8)
        tensors = {"embeddings": self._embeddings, "stamps": self._stamps, "paths": names}
        try:
            with staged(file.parent, f".{file.name}.{os.getpid()}") as stage:
                save_file(tensors, stage / file.name, MARK | {"model": self._model})
        except (OSError, SafetensorError) as error:
            raise InputError(
                f'Cannot write the index "{file}" ({error}). Check the path and the disk.'
            ) from error

    def _load(self, file: Path) -> None:
        refusal = InputError(f'"{file}" is no search index of ours, or is damaged. Name another file.')
        try:
            with safe_open(file, "pt") as saved:
                if not MARK.items() <= (facts := saved.metadata() or {}).items():
                    raise refusal
                if facts["model"] != self._model:
                    raise InputError(
                        f'"{file}" is of another model or image size. Delete it, or name another file.'
                    )
                self._embeddings, self._stamps = (
                    saved.get_tensor(one).clone() for one in ("embeddings", "stamps")
                )
                self._paths = os.fsdecode(saved.get_tensor("paths").numpy().tobytes()).split("\0")
        except (OSError, SafetensorError) as error:
            raise refusal from error


def _full_paths(images: Images) -> list[str]:
    """As texts, since `Path` would take most of a search's time."""
    sources = list(each_image(images))
    if not all(isinstance(one, str | os.PathLike) for one in sources):
        raise InputError("An index holds image files. Give paths or folders.")
    full_folder = cache(lambda folder: os.path.join(os.path.abspath(folder), ""))  # noqa: PTH100, PTH118
    parts = (os.fspath(one).replace("/", os.sep).rpartition(os.sep) for one in sources)
    return [full_folder(folder + mark) + name for folder, mark, name in parts]


def _stamp(path: str) -> Stamp:
    try:
        facts = os.stat(path)  # noqa: PTH116
    except OSError:  # opening it will say why
        return GONE
    return facts.st_size, facts.st_mtime_ns


def _key_of(predictor: Predictor) -> str:
    """Of all that an image's embedding depends on. Training changes all of a weight, so a sample tells."""
    model, images = predictor.model, predictor.processor.image_processor
    weights = (
        one.flatten()
        for part in (model.vision_model, model.vision_proj)
        for one in part.state_dict().values()
    )
    samples = (one[:: len(one) // VALUES_SAMPLED + 1].float().cpu().numpy().tobytes() for one in weights)
    sizes = (sorted(dict(getattr(images, name, None) or {}).items()) for name in ("size", "crop_size"))
    return str(stable_key(*samples, *map(str, sizes)))
