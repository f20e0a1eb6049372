"""Records to a batch."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_multiloss.data.augmentation import random_crop
from hf_multiloss.data.errors import InputError
from hf_multiloss.data.images import open_image
from hf_multiloss.data.keys import stable_key
from hf_multiloss.data.sampling import Record


@dataclass
class ImageTextCollator:
    """Turns records into a batch with one row per image and one row per text.

    | Key | Shape | |
    |---|---|---|
    | `pixel_values` | (images, 3, height, width) | normalised |
    | `input_ids`, `attention_mask` | (texts, longest) | `[CLS] caption [SEP]`, padded on the right |
    | `image_of_text` | (texts,) | row of `pixel_values` |
    | `image_keys`, `text_keys` | (images,), (texts,) | equal where the images or the texts are the same |
    | `prompt_ids` | (tokens,) | fed to the decoder before each caption |
    | `filler` | () | true for a batch that only keeps its process in step |

    `augment` crops, and `max_texts_per_image` draws that many captions. Both apply to records that carry an
    `augmentation_seed`, which the trainer gives to training records only.
    """

    processor: Any
    prompt: str = ""
    augment: bool = False
    max_texts_per_image: int | None = None

    def __call__(self, records: Sequence[Record]) -> dict[str, Tensor]:
        captions = [self._captions(record) for record in records]
        texts = tokenize(self.processor, [caption for group in captions for caption in group])
        images = [open_image(record["image"]) for record in records]
        lengths = torch.tensor([len(text) for text in texts])
        return {
            "pixel_values": pixel_values(self.processor, list(map(self._view, images, records))),
            "input_ids": pad_sequence(
                [torch.tensor(text) for text in texts],
                batch_first=True,
                padding_value=self.processor.tokenizer.pad_token_id,
            ),
            "attention_mask": (torch.arange(int(lengths.max())) < lengths[:, None]).long(),
            "image_of_text": torch.tensor([row for row, group in enumerate(captions) for _ in group]),
            "image_keys": torch.tensor(list(map(_image_key, images, records))),
            "text_keys": torch.tensor([stable_key(*text) for text in texts]),
            "prompt_ids": torch.tensor(tokenize(self.processor, [self.prompt])[0][1:-1], dtype=torch.long),
            "filler": torch.tensor(any(record.get("filler") for record in records)),
        }

    def _captions(self, record: Record) -> Sequence[str]:
        captions, seed, most = captions_of(record), record.get("augmentation_seed"), self.max_texts_per_image
        if seed is None or most is None or most >= len(captions):
            return captions
        return random.Random(stable_key(seed, "texts")).sample(list(captions), most)

    def _view(self, image: Image.Image, record: Record) -> Image.Image:
        seed = record.get("augmentation_seed")
        return random_crop(image, seed) if self.augment and seed is not None else image


def tokenize(processor: Any, texts: Sequence[str]) -> list[list[int]]:
    """`[CLS] text [SEP]` for each text. A "[SEP]" typed in a text stays text."""
    return processor.tokenizer(list(texts), split_special_tokens=True, verbose=False)["input_ids"]


def pixel_values(processor: Any, images: Sequence[Image.Image]) -> Tensor:
    return processor.image_processor(list(images), return_tensors="pt")["pixel_values"]


def captions_of(record: Record) -> Sequence[str]:
    captions = record.get("captions")
    if isinstance(captions, str) or not captions or not all(isinstance(text, str) for text in captions):
        raise InputError(
            f'The record of {record.get("image", "an image")} has "captions": {captions!r}. '
            'A record looks like {"image": "cat.jpg", "captions": ["a cat"]}.'
        )
    return captions


def _image_key(image: Image.Image, record: Record) -> int:
    if record.get("image_id") is not None:
        return stable_key(record["image_id"])
    return stable_key(image.width, image.tobytes())
