"""Concept alignment loss."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.transfers import upload
from hf_multiloss.objective.features import Features
from hf_multiloss.objective.loss import Loss

SHARPNESS, SINKHORN_ROUNDS = 3.0, 3


class ConceptAlignmentLoss(Loss):
    """Makes an image and its text agree on concepts, by a softmax over their cosines with the concepts.

    With named concepts, both softmaxes are trained towards the record's `concepts`. With only `vectors`,
    each is trained towards the other's choice, evened out so that the step uses all concepts alike (as in
    Caron et al. 2020). Either way equal features can do no better than guess, so they do not collapse.

    Args:
        concepts: Their names. By default those that the training records have.
        vectors: (concepts, width), kept fixed. By default they are learned. If their width is not that of
            the embeddings, both sides go through one learned projection.
    """

    fixed: Tensor | None

    def __init__(
        self,
        weight: float = 1.0,
        concepts: Sequence[str] | None = None,
        vectors: Any = None,
        temperature: float = 0.1,
    ) -> None:
        super().__init__(weight)
        if isinstance(concepts, str):
            raise InputError(f'The concepts are the text "{concepts}". Give a list, such as ["dog", "sea"].')
        given = None if vectors is None else torch.as_tensor(vectors, dtype=torch.float32).detach().clone()
        if given is not None and (given.ndim != 2 or len(given) != len(concepts or given)):
            raise InputError(
                f"The concept vectors have the shape {tuple(given.shape)}. Give a row for each concept."
            )
        if not temperature > 0:
            raise InputError(f"The concepts' temperature is {temperature}. Give a positive number.")
        self.concepts, self.temperature = list(map(str, concepts or ())), temperature
        self.whole_step = given is not None and not concepts
        self.register_buffer("fixed", given)
        self.projection: nn.Module | None = None

    def set_up(self, embedding_width: int, records: Iterable[Mapping[str, Any]]) -> None:
        if self.projection is not None:
            return
        of_records = {tuple(_names(record.get("concepts"))) for record in records}
        found = sorted({name for names in of_records for name in names})
        if self.fixed is None and not self.concepts:
            self.concepts = found
        elif of_records and self.concepts and set(found).isdisjoint(self.concepts):
            raise InputError(
                f"No record has any of the concepts {self.concepts[:5]}, so their loss would be 0. The "
                f"records have {found[:5]}."
            )
        if len(self.concepts if self.fixed is None else self.fixed) < 2:
            raise InputError(
                'Concept alignment needs two or more concepts. Give the records "concepts": ["dog", "sea"], '
                "or give the loss `concepts` or `vectors`."
            )
        if self.fixed is None:
            self.learned = nn.Parameter(
                torch.randn(len(self.concepts), embedding_width) / embedding_width**0.5
            )
        width = embedding_width if self.fixed is None else self.fixed.shape[1]
        self.projection = (
            nn.Identity() if width == embedding_width else nn.Linear(embedding_width, width, False)
        )
        self.register_buffer("names_key", torch.tensor(stable_key(*self.concepts)))
        self._columns = {name: column for column, name in enumerate(self.concepts)}

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        if "names_key" in saved and int(saved["names_key"]) == stable_key(*self.concepts):
            super().restore({name: value for name, value in saved.items() if name != "fixed"})

    def log_probabilities(self, embeds: Tensor) -> Tensor:
        """(rows, concepts), for embeddings of images or texts."""
        assert self.projection is not None, "call model.set_losses first"
        with torch.autocast(embeds.device.type, enabled=False):
            vectors = F.normalize(self.learned if self.fixed is None else self.fixed)
            return (F.normalize(self.projection(embeds)) @ vectors.T / self.temperature).log_softmax(1)

    def forward(self, features: Features) -> Tensor:
        if self.whole_step:
            images, texts = map(
                self.log_probabilities, (features.step_image_embeds, features.step_text_embeds)
            )
            return -(_balanced(texts) * images + _balanced(images) * texts).sum(1).mean() / 2
        images, texts = map(self.log_probabilities, (features.pair_embeds["images"], features.text_embeds))
        targets = upload(self._targets(features.field("concepts", default=())), features.device)
        return features.mean(-(targets[features.image_of_text] * (images + texts)).sum(1) / 2)

    def _targets(self, concepts_of_images: Any) -> Tensor:
        """A record's known concepts share its target equally. One with none adds nothing."""
        targets = torch.zeros(len(concepts_of_images), len(self.concepts))
        for row, concepts in enumerate(concepts_of_images):
            targets[row, [self._columns[name] for name in _names(concepts) if name in self._columns]] = 1
        return F.normalize(targets, p=1)


@torch.no_grad()
def _balanced(scores: Tensor) -> Tensor:
    """Targets by Sinkhorn's iteration, from standardised scores, so that they are sharp from the start."""
    logs = SHARPNESS * F.normalize(scores - scores.mean(0), dim=0, eps=1e-6) * len(scores) ** 0.5
    for _ in range(SINKHORN_ROUNDS):
        logs = logs.log_softmax(0).log_softmax(1)
    return logs.exp()


def _names(concepts: Any) -> list[str]:
    return [concepts] if isinstance(concepts, str) else [] if concepts is None else list(map(str, concepts))
