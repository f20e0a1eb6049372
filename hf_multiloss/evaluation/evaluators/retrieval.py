"""Scoring retrieval both ways, and classification where the model has a head for it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_multiloss.common.keys import stable_key
from hf_multiloss.common.processes import from_all_processes
from hf_multiloss.data.batches.ids import tokenize
from hf_multiloss.data.records import Record, captions_of, label_of
from hf_multiloss.evaluation.evaluators.base import Evaluator, Revisit
from hf_multiloss.evaluation.metrics.recall import RANKS, Ranking
from hf_multiloss.inference.embeddings import embed_images, match_log_odds
from hf_multiloss.models.base import PROJECTIONS
from hf_multiloss.models.layers.text import EncodedImages
from hf_multiloss.objective.step import Place, number_distinct

RECALLS = [f"{way}_r{rank}" for way in ("image_to_text", "text_to_image") for rank in RANKS]
RERANKED = "reranked_"


class Seen(NamedTuple):
    """Of a micro-batch or of the whole set. A model without the head for a column leaves it empty."""

    image_keys: Tensor  # for each record
    classes: Tensor
    images: Tensor
    texts: Tensor  # for each caption


class RetrievalEvaluator(Evaluator):
    """Equal images are one item, and so are equal texts. A text counts as a query as often as it stands.

    The prediction for a record is its class if the model classifies, else the text that is ranked first.
    """

    @property
    def revisits_images(self) -> bool:
        return self.rerank_top_k > 0 and self._ranks and self.model.is_trained("itm_head")

    def metric_names(self) -> list[str]:
        recalls = [*RECALLS, "mean_recall"] * self._ranks
        reranked = [RERANKED + name for name in recalls if self.revisits_images]
        return [*["accuracy"] * self._classifies, *recalls, *reranked]

    def best_metric(self) -> str | None:
        if self._classifies and self._losses_on("classifier"):
            return "accuracy"
        return "mean_recall" if self._losses_on("text_proj") else None

    def predict(self, batch: Mapping[str, Tensor], images: EncodedImages, place: Place) -> Seen:
        classes = image_embeds = texts = torch.empty(0)
        if self._classifies:
            classes = self.model.class_logits(images).argmax(1).cpu()
        if self._ranks:
            image_embeds = embed_images(self.model, images)
            if (known := place.step.embeddings.get("texts")) is not None:
                texts = known[place.span].to("cpu", copy=True)  # a pickled slice would hold the whole table
            else:
                projected = self.model.project_texts(batch["input_ids"], batch["attention_mask"].bool())
                texts = F.normalize(projected.float(), dim=-1).cpu()
        return Seen(batch["image_keys"].cpu(), classes, image_embeds, texts)

    def finish(self, batches: Sequence[Seen], revisit: Revisit) -> tuple[dict[str, float], list[str]]:
        seen = Seen(*map(torch.cat, zip(*batches, strict=True)))
        metrics, predictions = self._rank(seen, revisit) if self._ranks else ({}, [])
        if self._classifies:
            predictions = [self.model.classes[number] for number in seen.classes.tolist()]
            hits = [
                [name] == case["references"] for name, case in zip(predictions, self.cases(), strict=True)
            ]
            metrics = {"accuracy": fmean(hits), **metrics}
        return metrics, predictions

    def _rank(self, seen: Seen, revisit: Revisit) -> tuple[dict[str, float], list[str]]:
        groups = [captions_of(record) for record in self.records]
        captions = [caption for group in groups for caption in group]
        # By spelling, not by token ids: texts that the tokenizer cannot tell apart must tie, not merge.
        text_keys = torch.tensor([stable_key("".join(caption.casefold().split())) for caption in captions])
        image_of_record, first_of_image = number_distinct(seen.image_keys)
        text_of_pair, first_of_text = number_distinct(text_keys)
        images, texts = seen.images[first_of_image], seen.texts[first_of_text]
        image_of_pair = image_of_record.repeat_interleave(torch.tensor(list(map(len, groups))))
        right = torch.stack([image_of_pair, text_of_pair], 1)
        to_text = Ranking(images, texts, right, torch.ones(len(images)))
        to_image = Ranking(texts, images, right.flip(1), text_of_pair.bincount())
        metrics = _named(to_text.recall() + to_image.recall())

        captions = [captions[pair] for pair in first_of_text.tolist()]
        if self.revisits_images:
            first, second = to_text.shortlist(self.rerank_top_k), to_image.shortlist(self.rerank_top_k)
            pairs, copies = torch.cat([first, second.flip(1)]).unique(dim=0, return_inverse=True)
            log_odds = self._match(pairs, seen.image_keys[first_of_image], captions, revisit)[copies]
            recalls = to_text.recall(first, log_odds[: len(first)])
            metrics |= _named(recalls + to_image.recall(second, log_odds[len(first) :]), RERANKED)
        best = to_text.best_items()
        return metrics, [captions[best[image]] for image in image_of_record.tolist()]

    def _match(self, pairs: Tensor, image_keys: Tensor, captions: list[str], revisit: Revisit) -> Tensor:
        """ITM's log-odds for (image, text) pairs sorted by image. Each process scores its own images."""
        ids, device = tokenize(self.processor.tokenizer, captions), self.model.device
        groups = pairs[:, 1].split(pairs[:, 0].bincount(minlength=len(image_keys)).tolist())
        waiting = {key: texts for key, texts in zip(image_keys.tolist(), groups, strict=True) if len(texts)}
        mine = {}
        for keys, states in revisit():
            for key, state in zip(keys.tolist(), states, strict=True):
                if key in waiting and key not in mine:
                    texts = [ids[text] for text in waiting[key].tolist()]
                    rows = torch.zeros(len(texts), dtype=torch.long, device=device)
                    mine[key] = match_log_odds(self.model, EncodedImages(state[None].to(device)), texts, rows)
        scored = {key: values for part in from_all_processes(mine) for key, values in part.items()}
        return torch.cat([torch.empty(0), *(scored[key] for key in waiting)])

    def _cases_of(self, record: Record) -> Iterator[dict[str, Any]]:
        if not self._classifies:
            yield from super()._cases_of(record)
            return
        label, classes = label_of(record), self.model.classes
        yield {
            "references": [classes[label] if isinstance(label, int) and label < len(classes) else str(label)]
        }

    @property
    def _ranks(self) -> bool:
        return self.model.is_trained(*PROJECTIONS)

    @cached_property
    def _classifies(self) -> bool:
        return self.model.is_trained("classifier") and all(label_of(one) is not None for one in self.records)


def _named(recalls: list[float], prefix: str = "") -> dict[str, float]:
    named = dict(zip(RECALLS, recalls, strict=True)) | {"mean_recall": fmean(recalls)}
    return {prefix + name: value for name, value in named.items()}
