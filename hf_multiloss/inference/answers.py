"""Answers for one batch of images, written freely or chosen from a list."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.batches.ids import pad
from hf_multiloss.inference.captions import WITH_SCORES, Prediction, read_output, search_settings
from hf_multiloss.inference.embeddings import in_chunks, texts_to_ids
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.models.layers.text import EncodedImages
from hf_multiloss.models.layers.text_layer import Seen

SHORTLIST = 128  # as in BLIP: only the candidates with the likeliest first tokens are scored in full
ANSWERS_AT_ONCE = 256


class Answerer:
    """An answer's score is the probability of the whole answer.

    With `candidates` it picks the likeliest of those. Otherwise it searches, with `options` for `generate`.
    """

    def __init__(
        self, model: MultiLossBlip, processor: Any, candidates: Sequence[str] | None = None, **options: Any
    ) -> None:
        self._model, self._processor = model, processor
        self._settings = search_settings(model, **options) | WITH_SCORES
        self._candidates: list[str] = []
        if candidates is not None:
            if isinstance(candidates, str) or not len(candidates):
                raise InputError('Give the candidates as a list of answers, such as ["yes", "no"].')
            if options:
                raise InputError(f"{next(iter(options))} has no effect on a choice among candidates.")
            spellings: dict[tuple[int, ...], str] = {}  # "Yes" and "yes" are one answer to the model
            for ids, text in zip(texts_to_ids(model, processor, candidates), candidates, strict=True):
                spellings.setdefault(tuple(ids), text)
            self._candidates = list(spellings.values())
            self._ids, self._mask = pad(list(spellings))

    @torch.no_grad()
    def __call__(
        self, images: EncodedImages, questions: Sequence[list[int]], image_of_text: Tensor
    ) -> list[Prediction]:
        rows_each = min(SHORTLIST, len(self._candidates)) or self._settings["num_beams"]
        answers = []
        for chunk in in_chunks(questions, image_of_text, max(1, ANSWERS_AT_ONCE // rows_each)):
            seen = self._model.read_questions(images, *chunk)
            answers += (self._choose if self._candidates else self._write)(seen, len(chunk[0]))
        return answers

    def _write(self, seen: list[Seen], count: int) -> list[Prediction]:
        output = self._model.search(seen, count, **self._settings)
        texts, log_probabilities, _ = read_output(self._model, self._processor, output, start=1)
        return list(map(Prediction, texts, log_probabilities.exp().tolist()))

    def _choose(self, seen: list[Seen], count: int) -> list[Prediction]:
        questions = torch.arange(count)
        shortlist = torch.arange(len(self._ids)).expand(count, -1)
        if len(self._ids) > SHORTLIST:
            start, real = (rows[:1, :2].expand(count, -1) for rows in (self._ids, self._mask))
            first_logits = self._model.decode(seen, start, real, questions)[:, self._ids[:, 1]].cpu()
            shortlist = first_logits.argsort(dim=1, descending=True, stable=True)[:, :SHORTLIST]
        ids, mask = self._ids[shortlist.flatten()], self._mask[shortlist.flatten()]
        rows = questions.repeat_interleave(shortlist.shape[1])
        best, place = self._model.log_likelihoods(seen, ids, mask, rows).view(count, -1).max(1)
        texts = [self._candidates[index] for index in shortlist[questions, place].tolist()]
        return list(map(Prediction, texts, best.exp().tolist()))
