"""Scoring retrieval both ways, and classification where the model has a head for it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_multiloss.common.chance import CHANCE, ITC_AUROC
from hf_multiloss.common.keys import stable_key
from hf_multiloss.data.batches.ids import tokenize
from hf_multiloss.data.records import Record, label_of
from hf_multiloss.evaluation.evaluators.base import Evaluator
from hf_multiloss.evaluation.metrics.recall import RANKS, Ranking
from hf_multiloss.evaluation.metrics.tallies import Tally
from hf_multiloss.inference.embeddings import embed_images
from hf_multiloss.inference.reranking import LIKELIHOOD, NO_RERANKER, chosen_reranker, rerankers
from hf_multiloss.inference.revisits import PairWork, Revisit, for_pairs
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


class Items(NamedTuple):
    """The set's distinct images and texts, and the rankings between them."""

    image_keys: Tensor
    texts: list[str]
    image_of_record: Tensor
    to_text: Ranking
    to_image: Ranking


class RetrievalEvaluator(Evaluator):
    """Equal images are one item, and so are equal texts. A text counts as a query as often as it stands.

    The prediction for a record is its class if the model classifies, else the text that is ranked first.
    """

    _found: tuple[Items, dict[str, tuple[Tensor, Tensor]]]  # with each way's hits, plain and re-ranked

    @property
    def revisits_images(self) -> bool:
        if not (self.rerank_top_k > 0 and self._ranks):
            return False
        return chosen_reranker(self.model) in (*rerankers(self.model, self.processor), NO_RERANKER)

    def metric_names(self) -> list[str]:
        recalls = [*RECALLS, "mean_recall"] * self._ranks
        reranked = [RERANKED + name for name in recalls if self.revisits_images]
        return [*["accuracy"] * self._classifies, *recalls, *reranked, *[ITC_AUROC] * self._ranks]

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
            known = place.step.embeddings.get("texts")
            if known is not None and place.pairs == len(batch["input_ids"]):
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
            labels = [case["references"][0] for case in self.cases()]
            hits = [name == label for name, label in zip(predictions, labels, strict=True)]
            commonest = max(Counter(labels).values()) / len(labels)
            metrics = {"accuracy": fmean(hits), CHANCE + "accuracy": commonest, **metrics}
        return metrics, predictions

    def tallies(self) -> dict[str, Tally]:
        """A record has its own queries. The items among which they search stay the same."""
        found = {}
        if self._classifies:
            cases = zip(self.predictions, self.cases(), strict=True)
            found["accuracy"] = Tally([(name == case["references"][0], 1) for name, case in cases])
        if not self._ranks:
            return found
        items, hits = self._found
        texts = torch.tensor([len(self._texts_of(record)) for record in self.records])
        record_of_pair = torch.arange(len(texts)).repeat_interleave(texts)
        shares = 1 / items.image_of_record.bincount()[items.image_of_record, None].double()  # of equal images
        for prefix, (of_images, of_texts) in hits.items():
            by_image = of_images[items.image_of_record] * shares
            by_text = torch.zeros_like(by_image).index_add(
                0, record_of_pair, of_texts[items.to_text.right[:, 1]]
            )
            rows = torch.cat([by_image, by_text, shares, texts[:, None]], 1).tolist()
            found |= {
                prefix + name: Tally(rows, partial(_recall, name)) for name in (*RECALLS, "mean_recall")
            }
        return found

    def _rank(self, seen: Seen, revisit: Revisit) -> tuple[dict[str, float], list[str]]:
        items = self._items(seen)
        to_text, to_image = items.to_text, items.to_image
        hits = {"": (to_text.hits(), to_image.hits())}
        if self.revisits_images:
            hits[RERANKED] = self._reranked(items, revisit) or hits[""]
        self._found, metrics = (items, hits), dict[str, float]()
        for prefix, (of_images, of_texts) in hits.items():
            metrics |= _named([*to_text.mean(of_images).tolist(), *to_image.mean(of_texts).tolist()], prefix)
        metrics |= _named(to_text.chance() + to_image.chance(), CHANCE)
        metrics |= {ITC_AUROC: to_image.auroc(), CHANCE + ITC_AUROC: 0.5}
        best = to_text.best_items()
        return metrics, [items.texts[best[image]] for image in items.image_of_record.tolist()]

    def _items(self, seen: Seen) -> Items:
        groups = [self._texts_of(record) for record in self.records]
        captions = [caption for group in groups for caption in group]
        # By spelling, not by token ids: texts that the tokenizer cannot tell apart must tie, not merge.
        text_keys = torch.tensor([stable_key("".join(caption.casefold().split())) for caption in captions])
        image_of_record, first_of_image = number_distinct(seen.image_keys)
        text_of_pair, first_of_text = number_distinct(text_keys)
        images, texts = seen.images[first_of_image], seen.texts[first_of_text]
        image_of_pair = image_of_record.repeat_interleave(torch.tensor(list(map(len, groups))))
        right = torch.stack([image_of_pair, text_of_pair], 1)
        return Items(
            seen.image_keys[first_of_image],
            [captions[pair] for pair in first_of_text.tolist()],
            image_of_record,
            Ranking(images, texts, right, torch.ones(len(images))),
            Ranking(texts, images, right.flip(1), text_of_pair.bincount()),
        )

    def _reranked(self, items: Items, revisit: Revisit) -> tuple[Tensor, Tensor] | None:
        """None if the model is best off without."""
        if (name := chosen_reranker(self.model)) == NO_RERANKER:
            return None
        first, second = (way.shortlist(self.rerank_top_k) for way in (items.to_text, items.to_image))
        pairs, copies = torch.cat([first, second.flip(1)]).unique(dim=0, return_inverse=True)
        evidence = self._evidence(rerankers(self.model, self.processor)[name], pairs, items, revisit)
        if name == LIKELIHOOD:  # A short text is likelier than a long one, whatever the image.
            means = torch.zeros(len(items.texts)).scatter_reduce(
                0, pairs[:, 1], evidence, "mean", include_self=False
            )
            evidence = evidence - means[pairs[:, 1]]
        for_texts, for_images = evidence[copies].split([len(first), len(second)])
        return items.to_text.hits(first, for_texts), items.to_image.hits(second, for_images)

    def _evidence(self, work: PairWork, pairs: Tensor, items: Items, revisit: Revisit) -> Tensor:
        """For (image, text) pairs."""
        ids = tokenize(self.processor.tokenizer, items.texts)
        texts = [ids[text] for text in pairs[:, 1].tolist()]
        return for_pairs(work, items.image_keys[pairs[:, 0]], texts, revisit, self.model.device)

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


def _recall(name: str, sums: Sequence[float]) -> float:
    *hits, images, texts = sums
    return _named([one / (images if index < len(RANKS) else texts) for index, one in enumerate(hits)])[name]


def _named(recalls: list[float], prefix: str = "") -> dict[str, float]:
    named = dict(zip(RECALLS, recalls, strict=True)) | {"mean_recall": fmean(recalls)}
    return {prefix + name: value for name, value in named.items()}
