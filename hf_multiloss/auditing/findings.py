"""Judging every pair of a dataset, and what comes of it."""

from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hf_multiloss.auditing.evidence import FEWEST_IMAGES, IMAGES_AT_ONCE, Evidence, Reader, mixed_batches
from hf_multiloss.auditing.judge import Judge
from hf_multiloss.auditing.lookalikes import lookalikes
from hf_multiloss.auditing.threshold import Threshold
from hf_multiloss.common.errors import InputError, counted
from hf_multiloss.common.processes import on_first_process, progress_bar, share_out
from hf_multiloss.data.records import Record, Records, captions_of, without_images

FITTED_IMAGES = 1024
MANY_IMAGES = 5
RELATED = 1.7  # a shared caption says something if it scores this with over a fifth of its images
CANNOT_TELL = (
    "The captions fit their images little or no better than shuffled ones, so none is marked. Either most "
    "are wrong, as when all are shifted by a row, or this model cannot judge such images or their language."
)


class Pair(NamedTuple):
    record: int  # among all splits' records
    caption: str
    score: float
    suspect: bool


class AllSplits:
    """Their records, one split after the other."""

    def __init__(self, splits: Mapping[str, Records]) -> None:
        self._names, self._parts = list(splits), list(splits.values())
        self._starts = [0, *accumulate(map(len, self._parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Record:
        part = bisect(self._starts, index) - 1
        record = self._parts[part][index - self._starts[part]]
        path = record["image"] if isinstance(record["image"], str) else None
        name = next(one for one in (record.get("image_id"), path, index) if one is not None)
        return {**record, "image_id": name, "split": self._names[part]}

    def captions(self) -> Iterator[Sequence[str]]:
        return (captions_of(record) for part in self._parts for record in without_images(part))

    def split_of(self, index: int) -> str:
        return self._names[bisect(self._starts, index) - 1]


@dataclass
class Findings:
    """What an audit found.

    Attributes:
        pairs: Every caption of every record, in the data's order.
        lookalikes: Groups of records whose images are nearly the same. Those across splits come first.
    """

    records: AllSplits
    pairs: list[Pair]
    threshold: Threshold
    lookalikes: list[list[int]]
    judge: Judge

    @classmethod
    def of(cls, reader: Reader, records: AllSplits) -> Self:
        """Every process must call it. Past the images that the judge is fitted on, no states are kept."""
        if len(records) < FEWEST_IMAGES:
            raise InputError(
                f"The data has {counted(len(records), 'image')}. An audit compares each caption with other "
                f"images, so it needs at least {FEWEST_IMAGES}."
            )
        batches, fitted = mixed_batches(len(records)), FITTED_IMAGES // IMAGES_AT_ONCE
        with progress_bar("Auditing", len(records)) as bar:
            sample = share_out(reader.evidence, batches[:fitted], bar)
            judge = on_first_process(lambda: Judge.of(sample))
            judged = [_judged(judge, one) for one in sample]
            judged += share_out(lambda batch: _judged(judge, reader.evidence(batch)), batches[fitted:], bar)

        order = torch.tensor([index for batch in batches for index in batch])
        scores, counts, signatures = map(torch.cat, zip(*judged, strict=True))
        texts = [(index, text) for index, own in enumerate(records.captions()) for text in own]
        scores = scores[order.repeat_interleave(counts).argsort(stable=True)]
        scores, shuffled = _allowing_for_common_captions(scores, texts).round(decimals=3).unbind(1)
        threshold = Threshold.of(scores, shuffled[~shuffled.isnan()])
        pairs = [
            Pair(*pair, score, threshold.suspects(score))
            for pair, score in zip(texts, scores.tolist(), strict=True)
        ]
        groups = sorted(sorted(order[group].tolist()) for group in lookalikes(signatures))
        found = cls(records, pairs, threshold, groups, judge)
        groups.sort(key=found.crosses_splits, reverse=True)
        return found

    @property
    def suspects(self) -> list[Pair]:
        """The worst first."""
        return sorted((pair for pair in self.pairs if pair.suspect), key=lambda pair: pair.score)

    @property
    def boilerplate(self) -> list[list[Pair]]:
        """The pairs of each caption that many images share though it fits them no better than others."""
        shared = (
            [self.pairs[row] for row in rows] for rows in _common_captions(pair[:2] for pair in self.pairs)
        )
        unrelated = (
            group for group in shared if 5 * sum(pair.score >= RELATED for pair in group) <= len(group)
        )
        return sorted(unrelated, key=len, reverse=True)

    def crosses_splits(self, group: Sequence[int]) -> bool:
        return len(set(map(self.records.split_of, group))) > 1

    def summary(self) -> list[str]:
        lines = [CANNOT_TELL if self.threshold.score is None else self._verdict()]
        if scored := sum(self.records.split_of(pair.record) != "train" for pair in self.suspects):
            lines.append(
                f"{scored:,} of them are in validation or test, so scores on the clean data do not compare "
                "with scores on the whole."
            )
        if groups := self.lookalikes:
            across = sum(map(self.crosses_splits, groups))
            lines.append(f"{counted(len(groups), 'group')} of nearly equal images, {across:,} across splits.")
        if shared := self.boilerplate:
            lines.append(f"{counted(len(shared), 'caption')} that many unrelated images share.")
        return lines

    def _verdict(self) -> str:
        alarms = counted(round(self.threshold.false_alarms), "false alarm")
        return (
            f"{counted(len(self.suspects), 'suspect')} among {counted(len(self.pairs), 'caption')}, with a "
            f"score below {self.threshold.score:.2f}. Expect about {alarms} among them."
        )


def _judged(judge: Judge, evidence: Evidence) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, each image's number of them, and its signature."""
    return judge.scores(evidence), evidence.image_of_text.bincount(), evidence.signatures


def _common_captions(pairs: Iterable[tuple[int, str]]) -> list[list[int]]:
    """For each caption that many records have, the numbers of its pairs."""
    by_text: dict[str, list[tuple[int, int]]] = {}
    for number, (record, caption) in enumerate(pairs):
        by_text.setdefault(" ".join(caption.casefold().split()), []).append((record, number))
    return [[number for _, number in uses] for uses in by_text.values() if len(dict(uses)) >= MANY_IMAGES]


def _allowing_for_common_captions(scores: Tensor, pairs: Iterable[tuple[int, str]]) -> Tensor:
    """Changes the judge's two columns in place.

    A caption that is true of most images cannot stand out with any of them. It shows its worth by scoring
    low with the rest, so its scores count from there.
    """
    for rows in _common_captions(pairs):
        scores[rows] -= scores[rows, 1].nanmean().nan_to_num().clamp(max=0)
    return scores
