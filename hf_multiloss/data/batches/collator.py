"""Records to a batch."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from hf_multiloss.common.keys import stable_key
from hf_multiloss.data.batches.ids import label_key, pad, text_key, tokenize
from hf_multiloss.data.batches.pixels import load_pixels
from hf_multiloss.data.records import Question, Record, entries_of, image_of, kind_of
from hf_multiloss.tasks import TextKind

OWN_FIELDS = {
    "image",
    "image_id",
    "captions",
    "questions",
    "label",
    "augmentation_seed",
    "filler",
    "drawn_from",
}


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
        asks = (kind := self.texts or kind_of(records[0])) == "questions"
        groups = [self._draw(entries_of(record, kind), record) for record in records]
        entries = [entry for group in groups for entry in group]
        texts = tokenize(
            self.processor.tokenizer, [one.with_best_answer for one in entries] if asks else entries
        )
        crops = [record.get("augmentation_seed") if self.augment else None for record in records]
        pixel_values, images = load_pixels(self.processor, list(map(image_of, records)), crops)
        fields = [{name: record[name] for name in record.keys() - OWN_FIELDS} for record in records]
        return {
            "pixel_values": pixel_values,
            **self._padded(texts, "input_ids", "attention_mask"),
            "image_of_text": _rows_of(groups),
            "image_keys": torch.tensor(list(map(_image_key, images, records))),
            "text_keys": torch.tensor(list(map(text_key, texts))),
            "label_keys": torch.tensor(list(map(label_key, records))),
            "prompt_ids": torch.tensor(
                tokenize(self.processor.tokenizer, [self.prompt])[0][1:-1], dtype=torch.long
            ),
            "filler": torch.tensor(any(record.get("filler") for record in records)),
            **(self._questions_and_answers(entries) if asks else {}),
            **({"fields": fields} if any(fields) else {}),
        }

    def _questions_and_answers(self, questions: Sequence[Question]) -> dict[str, Tensor]:
        asked = tokenize(self.processor.tokenizer, [one.text for one in questions])
        answers = tokenize(self.processor.tokenizer, [answer for one in questions for answer in one.answers])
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


def _rows_of(groups: Sequence[Any]) -> Tensor:
    return torch.tensor([row for row, group in enumerate(groups) for _ in group])


def _image_key(image: Image.Image, record: Record) -> int:
    """An id alone is not enough: two datasets that were joined may each have a 0001.jpg."""
    return stable_key(str(record.get("image_id")), image.width, image.tobytes())
