"""The images that heads are solved on: the latest that the run has seen, each as one state with its texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_multiloss.common.processes import gather_rounds
from hf_multiloss.common.transfers import on_host
from hf_multiloss.objective.step import draw_pairs, pairs_of

TEXTS_PER_IMAGE = 5

Text = tuple[int, ...]  # token ids


class SeenImage(NamedTuple):
    key: int
    label_key: int
    record: int  # its index in the training data, or -1 in a stream
    state: Tensor  # of its first token
    texts: list[Text]


class Texts(NamedTuple):
    """Pair i joins image `image_of_pair[i]` with the text `distinct[text_of_pair[i]]`."""

    distinct: list[list[int]]
    image_of_pair: Tensor
    text_of_pair: Tensor

    @classmethod
    def of(cls, images: Sequence[SeenImage]) -> Self:
        numbers: dict[Text, int] = {}
        pairs = [
            (row, numbers.setdefault(text, len(numbers)))
            for row, one in enumerate(images)
            for text in one.texts
        ]
        return cls(list(map(list, numbers)), *torch.tensor(pairs).T)

    @property
    def positives(self) -> Tensor:
        """(images, pairs), true where the image has that pair's text."""
        held = torch.zeros(int(self.image_of_pair.max()) + 1, len(self.distinct), dtype=torch.bool)
        held[self.image_of_pair, self.text_of_pair] = True
        return held[:, self.text_of_pair]


@dataclass
class Sample:
    """The same in every process. An image stands once, or it could be held out and fitted at once.

    Attributes:
        size: The most images that it keeps.
        is_complete: Whether it has every image that the run has seen.
    """

    size: int
    is_complete: bool = True
    _images: dict[int, SeenImage] = field(default_factory=dict)
    _waiting: list[tuple[Mapping[str, Any], Tensor]] = field(default_factory=list)

    def add(self, batch: Mapping[str, Any], states: Tensor) -> None:
        """Every process adds each of its micro-batches. Nothing is sent or waited for until it is needed."""
        small = {
            name: on_host(value) if isinstance(value, Tensor) and not value.is_floating_point() else value
            for name, value in batch.items()
            if name not in ("pixel_values", "image_states", "place")
        }
        self._waiting.append((small, states.detach().clone()))
        if len(self._waiting) >= self.size:
            self.images()

    def images(self) -> list[SeenImage]:
        """The oldest first. Every process must call it."""
        for batch in gather_rounds([_images_of(*one) for one in self._waiting]):
            for image in batch:
                self._images.pop(image.key, None)
                self._images[image.key] = image
        self._waiting = []
        if len(self._images) > self.size:
            self._images, self.is_complete = dict(list(self._images.items())[-self.size :]), False
        return list(self._images.values())

    def save(self, file: Path, writes: bool) -> None:
        """Every process must call it, and one of them `writes`."""
        if (images := self.images()) and writes:
            texts = [text for image in images for text in image.texts]
            tensors = {
                "keys": torch.tensor(
                    [(one.key, one.label_key, one.record, len(one.texts)) for one in images]
                ),
                "states": torch.stack([one.state for one in images]),
                "lengths": torch.tensor(list(map(len, texts))),
                "tokens": torch.tensor([token for text in texts for token in text]),
                "is_complete": torch.tensor(self.is_complete),
            }
            save_file(tensors, file)

    def load(self, file: Path) -> None:
        """An uploaded checkpoint lacks the file, since that holds training texts."""
        self.is_complete = False
        if file.exists():
            saved = load_file(file)
            texts = (tuple(one.tolist()) for one in saved["tokens"].split(saved["lengths"].tolist()))
            for (key, label, record, count), state in zip(
                saved["keys"].tolist(), saved["states"], strict=True
            ):
                self._images[key] = SeenImage(key, label, record, state.clone(), list(islice(texts, count)))
            self.is_complete = bool(saved["is_complete"])


def _images_of(batch: Mapping[str, Any], states: Tensor) -> list[SeenImage]:
    """None of filler, and none whose state has overflowed."""
    texts: dict[int, list[Text]] = {}
    for pair in draw_pairs(pairs_of(batch), TEXTS_PER_IMAGE, seed=0):
        texts.setdefault(pair.image_row, []).append(tuple(pair.token_ids))
    keys, labels, states = batch["image_keys"].tolist(), batch["label_keys"].tolist(), states.float().cpu()
    records = [-1 if index is None else index for index in batch.get("drawn_from", [None] * len(keys))]
    return [
        SeenImage(keys[row], labels[row], records[row], states[row].clone(), own)
        for row, own in texts.items()
        if states[row].isfinite().all()
    ]
