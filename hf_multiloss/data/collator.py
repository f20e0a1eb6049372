"""Records to a batch."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from hf_multiloss.data.augmentation import random_crop
from hf_multiloss.data.images import open_image
from hf_multiloss.data.keys import stable_key
from hf_multiloss.data.records import (
    Question,
    Record,
    TextKind,
    captions_of,
    kind_of,
    label_of,
    questions_of,
)
from hf_multiloss.data.tokens import pad, tokenize

NO_LABEL = -1
OWN_FIELDS = {"image", "image_id", "captions", "questions", "label", "augmentation_seed", "filler"}


@dataclass
class ImageTextCollator:
    """Turns records into a batch with one row per image and one row per text.

    | Key | Shape | |
    |---|---|---|
    | `pixel_values` | (images, 3, height, width) | normalised |
    | `input_ids`, `attention_mask` | (texts, longest) | `[CLS] text [SEP]`, padded on the right |
    | `image_of_text` | (texts,) | row of `pixel_values` |
    | `image_keys`, `text_keys` | (images,), (texts,) | equal where the images or the texts are the same |
    | `label_keys` | (images,) | a class's number, the key of its name, or -1 |
    | `prompt_ids` | (tokens,) | fed to the decoder before each caption |
    | `filler` | () | true for a batch that only keeps its process in step |
    | `fields` | a list | only if the records have other fields: those of each, as they are |

    A text is a caption, or a question with its best answer. Questions add:

    | Key | Shape | |
    |---|---|---|
    | `question_ids`, `question_mask` | (texts, longest) | the question alone |
    | `answer_ids`, `answer_mask` | (answers, longest) | |
    | `question_of_answer`, `answer_weights` | (answers,) | |

    `augment` crops, and `max_texts_per_image` draws that many texts. Both apply to records that carry an
    `augmentation_seed`, which the trainer gives to training records only. `texts` says which to use of
    records that have both captions and questions.
    """

    processor: Any
    prompt: str = ""
    augment: bool = False
    max_texts_per_image: int | None = None
    texts: TextKind | None = None

    def __call__(self, records: Sequence[Record]) -> dict[str, Any]:
        asks = (self.texts or kind_of(records[0])) == "questions"
        groups = [self._draw((questions_of if asks else captions_of)(record), record) for record in records]
        entries = [entry for group in groups for entry in group]
        texts = tokenize(self.processor, [one.with_best_answer for one in entries] if asks else entries)
        images = [open_image(record["image"]) for record in records]
        fields = [{name: record[name] for name in record.keys() - OWN_FIELDS} for record in records]
        return {
            "pixel_values": pixel_values(self.processor, list(map(self._view, images, records))),
            **self._padded(texts, "input_ids", "attention_mask"),
            "image_of_text": _rows_of(groups),
            "image_keys": torch.tensor(list(map(_image_key, images, records))),
            "text_keys": torch.tensor([stable_key(*text) for text in texts]),
            "label_keys": torch.tensor(list(map(_label_key, records))),
            "prompt_ids": torch.tensor(tokenize(self.processor, [self.prompt])[0][1:-1], dtype=torch.long),
            "filler": torch.tensor(any(record.get("filler") for record in records)),
            **(self._questions_and_answers(entries) if asks else {}),
            **({"fields": fields} if any(fields) else {}),
        }

    def _questions_and_answers(self, questions: Sequence[Question]) -> dict[str, Tensor]:
        asked = tokenize(self.processor, [one.text for one in questions])
        answers = tokenize(self.processor, [answer for one in questions for answer in one.answers])
        return {
            **self._padded(asked, "question_ids", "question_mask"),
            **self._padded(answers, "answer_ids", "answer_mask"),
            "question_of_answer": _rows_of([one.answers for one in questions]),
            "answer_weights": torch.tensor([weight for one in questions for weight in one.answers.values()]),
        }

    def _padded(self, rows: list[list[int]], ids_name: str, mask_name: str) -> dict[str, Tensor]:
        ids, mask = pad(rows, self.processor.tokenizer.pad_token_id or 0)
        return {ids_name: ids, mask_name: mask.long()}

    def _draw(self, texts: Sequence[Any], record: Record) -> Sequence[Any]:
        seed, most = record.get("augmentation_seed"), self.max_texts_per_image
        if seed is None or most is None or most >= len(texts):
            return texts
        return random.Random(stable_key(seed, "texts")).sample(list(texts), most)

    def _view(self, image: Image.Image, record: Record) -> Image.Image:
        seed = record.get("augmentation_seed")
        return random_crop(image, seed) if self.augment and seed is not None else image


def pixel_values(processor: Any, images: Sequence[Image.Image]) -> Tensor:
    return processor.image_processor(list(images), return_tensors="pt")["pixel_values"]


def class_numbers(label_keys: Tensor, classes: Sequence[str]) -> Tensor:
    """Each label's place among `classes`, or -1."""
    places = _places_of(tuple(classes))
    numbers = [key if key < len(classes) else places.get(key, NO_LABEL) for key in label_keys.tolist()]
    return label_keys.new_tensor(numbers)


@lru_cache(maxsize=4)
def _places_of(classes: tuple[str, ...]) -> dict[int, int]:
    return {stable_key(name): place for place, name in enumerate(classes)}


def _rows_of(groups: Sequence[Any]) -> Tensor:
    return torch.tensor([row for row, group in enumerate(groups) for _ in group])


def _label_key(record: Record) -> int:
    label = label_of(record)
    return NO_LABEL if label is None else label if isinstance(label, int) else stable_key(label)


def _image_key(image: Image.Image, record: Record) -> int:
    if record.get("image_id") is not None:
        return stable_key(record["image_id"])
    return stable_key(image.width, image.tobytes())
