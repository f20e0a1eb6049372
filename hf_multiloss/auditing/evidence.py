"""What a captioner makes of image-caption pairs, with no training."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_multiloss.auditing.lookalikes import signatures_of
from hf_multiloss.common.errors import InputError
from hf_multiloss.common.keys import stable_key
from hf_multiloss.data.batches.ids import tokenize
from hf_multiloss.data.batches.pixels import load_pixels
from hf_multiloss.data.records import Records, captions_of
from hf_multiloss.inference.captions import write_captions
from hf_multiloss.inference.embeddings import in_chunks
from hf_multiloss.inference.reranking import LIKELIHOOD, rerankers

OTHER_IMAGES = 3
FEWEST_IMAGES, IMAGES_AT_ONCE = 1 + OTHER_IMAGES, 8
MOST_BYTES_OF_KEPT_STATES = 2**30


class Evidence(NamedTuple):
    """Of one batch, on the CPU. Each text also stands with the next image, which makes a shuffled pair."""

    signatures: Tensor  # see `lookalikes`
    image_keys: Tensor  # equal for copies of an image
    image_states: Tensor  # (images, width), of the first token
    text_states: Tensor  # (texts, width)
    image_of_text: Tensor
    lifts: Tensor  # (texts, 2): how much likelier than for other images, with its own image and the next
    fits_next: Tensor  # (texts,) true where the next image has that text too

    @property
    def next_of_text(self) -> Tensor:
        return (self.image_of_text + 1) % len(self.image_keys)


def mixed_batches(count: int) -> list[list[int]]:
    """Shuffled, since a caption is compared with its batch's other images, and files are often sorted."""
    order, batches = random.Random(0).sample(range(count), count), -(-count // IMAGES_AT_ONCE)
    return [order[start::batches] for start in range(batches)]


class Reader:
    """A captioner with its records. It keeps some images' states, to caption those later without a pass."""

    def __init__(self, model: Any, processor: Any, records: Records) -> None:
        self._model, self._processor, self._records = model.eval(), processor, records
        if not (likelihoods := rerankers(model, processor).get(LIKELIHOOD)):
            raise InputError(f"An audit needs a captioner, and this is a {model.task} model. Give another.")
        self._log_likelihoods = likelihoods
        self._kept: dict[int, Tensor] = {}

    @torch.no_grad()
    def evidence(self, indices: Sequence[int]) -> Evidence:
        model, records = self._model, [self._records[index] for index in indices]
        pixels = load_pixels(self._processor, [record["image"] for record in records])
        images, signatures = model.encode_images(pixels.values.to(model.device)), signatures_of(pixels.images)
        if (len(self._kept) + len(indices)) * images.states[0].nbytes <= MOST_BYTES_OF_KEPT_STATES:
            self._kept.update(zip(indices, images.states.cpu(), strict=True))

        owned = [tokenize(self._processor.tokenizer, captions_of(record)) for record in records]
        texts = [text for own in owned for text in own]
        rows = torch.tensor([row for row, own in enumerate(owned) for _ in own])
        turns = [(rows + turn) % len(records) for turn in range(1 + OTHER_IMAGES)]
        likelihoods = torch.stack([self._log_likelihoods(images, texts, turn) for turn in turns], 1)
        lengths = torch.tensor([len(text) - 1 for text in texts])
        # The decoder's layers without the image and the causal mask, as a new text encoder starts.
        states = [model.text_decoder.bert(ids, mask) for ids, mask, _ in in_chunks(texts, turns[0])]
        return Evidence(
            signatures,
            torch.tensor([stable_key(one.numpy().tobytes()) for one in signatures]),
            images.states[:, 0].to("cpu", torch.float32, copy=True),
            torch.cat(states).float().cpu(),
            rows,
            torch.stack([_lift(likelihoods[:, turn:], lengths) for turn in (0, 1)], 1),
            torch.tensor([text in owned[row] for text, row in zip(texts, turns[1].tolist(), strict=True)]),
        )

    @torch.no_grad()
    def captions(self, indices: Sequence[int]) -> list[str]:
        """The model's own, with one beam."""
        states = {index: self._kept[index] for index in indices if index in self._kept}
        if missing := [index for index in indices if index not in states]:
            pixels = load_pixels(self._processor, [self._records[index]["image"] for index in missing])
            encoded = self._model.image_states(pixels.values.to(self._model.device))
            states.update(zip(missing, encoded.cpu(), strict=True))
        batch = torch.stack([states[index] for index in indices]).to(self._model.device)
        return [one.text for one in write_captions(self._model, self._processor, batch, num_beams=1)]


def _lift(log_likelihoods: Tensor, lengths: Tensor) -> Tensor:
    """The first column less the mean of the others, which takes out how common the text is anyway.

    It is scaled so that a wrong pair's spread depends neither on its length nor on the number of columns.
    """
    own, others = log_likelihoods[:, 0], log_likelihoods[:, 1:]
    return (own - others.mean(1)) / (lengths * (1 + 1 / others.shape[1])).sqrt()
