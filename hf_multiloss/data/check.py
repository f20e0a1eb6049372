"""Finds what would stop or spoil a run, before any model is loaded."""

import json
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import combinations, islice
from typing import Any, NamedTuple

from datasets import Dataset
from tqdm import tqdm

from hf_multiloss.common.chunks import batches_of
from hf_multiloss.common.errors import InputError, counted
from hf_multiloss.data.arrow import each_row, with_columns, without, without_places
from hf_multiloss.data.images import content_id, open_image
from hf_multiloss.data.lengths import TextLimits, count_fault
from hf_multiloss.data.records import Record, entries_of, texts_in
from hf_multiloss.data.rows import PLACES
from hf_multiloss.tasks import TextKind

THREADS = 8
AT_ONCE = 256
TEXTS_SHOWN = 2


class Probe(NamedTuple):
    content: str  # Equal for equal files.
    fault: str | None


@dataclass
class Findings:
    data: dict[str, Dataset] = field(default_factory=dict)  # Less all that has a problem.
    summary: list[str] = field(default_factory=list)
    repeats: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    bad_images: int = 0
    long_texts: int = 0


def probe_images(data: Mapping[str, Dataset], process: int = 0, processes: int = 1) -> dict[str, Probe]:
    """Decodes one process's share of the images, and gives what it found by `image_id`."""
    probes: dict[str, Probe] = {}
    shares = [records.select_columns(["image", "image_id"]) for records in data.values()]
    rows = islice((row for records in shares for row in each_row(records)), process, None, processes)
    total = sum(map(len, shares)) // processes
    with (
        ThreadPoolExecutor(THREADS) as pool,
        tqdm(desc="Checking images", total=total, delay=2, leave=False, disable=process > 0) as progress,
    ):
        for chunk in batches_of(rows, AT_ONCE):
            images = {row["image_id"]: row["image"] for row in chunk if row["image_id"] not in probes}
            probes.update(zip(images, pool.map(probe_image, images.values()), strict=True))
            progress.update(len(chunk))
    return probes


def check(
    data: Mapping[str, Dataset],
    probes: Mapping[str, Probe],
    limits: TextLimits,
    kinds: Sequence[TextKind] = ("captions", "questions"),
) -> Findings:
    """Checks the texts of the given `kinds`, in records that know their places."""
    findings, tokens = Findings(), Counter[str]()
    for split, records in data.items():
        present = [kind for kind in kinds if kind in records.column_names]
        findings.data[split] = _check_split(split, records, present, probes, limits, findings, tokens)
    findings.notices += _shared_images(findings.data, probes)
    if limits.unknown_token is not None and tokens["all"]:
        share = f"{tokens['unknown']:,} of {tokens['all']:,} ({tokens['unknown'] / tokens['all']:.2%})"
        findings.summary.append(f"longest text: {tokens['longest']} of {limits.most_tokens} tokens")
        if not tokens["unknown"]:
            findings.summary.append(f"unknown tokens: {share}")
        elif limits.extends_vocabulary:
            findings.notices.append(
                f"Unknown tokens: {share}. Training adds what its texts need to the vocabulary."
            )
        else:
            findings.notices.append(f"Unknown tokens: {share}. The model can neither read nor write them.")
    return findings


def samples_of(data: Mapping[str, Dataset]) -> Iterator[str]:
    """The first, middle and last record of the first split, so that a wrong reading is seen at once."""
    for records in islice(data.values(), 1):
        for index in dict.fromkeys([0, len(records) // 2, len(records) - 1]):
            record = without(records, ["image"])[index]
            texts = list(map(_shown, record.get("captions", ())))
            for one in record.get("questions", ()):
                texts.append(f"{_shown(one['question'])} -> {_shown(one['answers'][0])}")
            more = f" and {len(texts) - TEXTS_SHOWN:,} more" * (len(texts) > TEXTS_SHOWN)
            label = f" (label {_shown(record['label'])})" if record.get("label") else ""
            yield f"{record['image_id']}: {', '.join(texts[:TEXTS_SHOWN])}{more}{label}"


def _shown(text: str) -> str:
    return json.dumps(text if len(text) <= 80 else f"{text[:77]}...", ensure_ascii=False)


@contextmanager
def collecting_notices() -> Iterator[list[str]]:
    """Fills the list, on leaving, with the warnings given inside, to be shown with the findings."""
    notices: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield notices
    notices += dict.fromkeys(str(warning.message) for warning in caught)


def probe_image(image: Any) -> Probe:
    try:
        open_image(image, least_side=1)
    except InputError as error:
        return Probe("", str(error))
    return Probe(content_id(image), None)


def _check_split(
    split: str,
    records: Dataset,
    kinds: list[TextKind],
    probes: Mapping[str, Probe],
    limits: TextLimits,
    findings: Findings,
    tokens: Counter[str],
) -> Dataset:
    kept, counts = [], Counter[str]()
    shortened: dict[int, Any] = {}
    captions = Counter[str]()
    rows = enumerate(each_row(without(records, ["image"])))
    for chunk in batches_of(rows, AT_ONCE):
        entries = (entry for _, row in chunk for kind in kinds for entry in entries_of(row, kind))
        lengths = _count_tokens([text for entry in entries for text, _ in texts_in(entry)], limits, tokens)
        for index, row in chunk:
            sound = {kind: _short_enough(row, kind, lengths, limits, findings) for kind in kinds}
            for kind in kinds:
                if fault := count_fault(len(sound[kind]), kind):
                    findings.notices.append(f"{row[PLACES[kind]][0]}: the image {fault}")
            if fault := probes[row["image_id"]].fault:
                place = next(row[column][0] for column in PLACES.values() if column in row)
                findings.problems.append(f"{place}: {fault}")
                findings.bad_images += 1
            elif all(sound.values()):
                kept.append(index)
                counts.update({kind: len(sound[kind]) for kind in kinds})
                captions.update(sound.get("captions", ()))
                if any(len(sound[kind]) < len(row[kind]) for kind in kinds):
                    shortened[index] = sound
    totals = [counted(len(kept), "image"), *(counted(counts[kind], kind[:-1]) for kind in kinds)]
    findings.summary.append(f"{split}: {', '.join(totals)}")
    if repeats := captions.total() - len(captions):
        [(text, times)] = captions.most_common(1)
        findings.repeats.append(
            f"{split}: {repeats:,} of the captions repeat another. {_shown(text)} stands {times:,} times."
        )
    records = without_places(records)
    if shortened:
        rows = enumerate(each_row(records.select_columns(kinds)))
        records = with_columns(records, [shortened.get(index, row) for index, row in rows])
    return records if len(kept) == len(records) else records.select(kept, keep_in_memory=True)


def _count_tokens(texts: list[str], limits: TextLimits, tokens: Counter[str]) -> dict[str, int]:
    rows = limits.tokenize(texts) if texts else []
    tokens["all"] += sum(len(row) - 2 for row in rows)
    tokens["unknown"] += sum(row.count(limits.unknown_token) for row in rows)
    tokens["longest"] = max([tokens["longest"], *map(len, rows)])
    return dict(zip(texts, map(len, rows), strict=True))


def _short_enough(
    row: Record, kind: TextKind, lengths: Mapping[str, int], limits: TextLimits, findings: Findings
) -> list[Any]:
    sound = []
    for stored, entry, place in zip(row[kind], entries_of(row, kind), row[PLACES[kind]], strict=True):
        faults = (limits.fault(lengths[text], text, is_target) for text, is_target in texts_in(entry))
        if fault := next(filter(None, faults), None):
            findings.problems.append(f"{place}: {fault}")
            findings.long_texts += 1
        else:
            sound.append(stored)
    return sound


def _shared_images(data: Mapping[str, Dataset], probes: Mapping[str, Probe]) -> Iterator[str]:
    """Also copies under another name."""
    names = {
        split: {probes[key].content: key for key in records["image_id"][:]} for split, records in data.items()
    }
    for one, other in combinations(names, 2):
        if shared := sorted(names[other][content] for content in names[one].keys() & names[other].keys()):
            yield (
                f'{one} and {other} share {counted(len(shared), "image")}, such as "{shared[0]}". '
                "Scores on those are not scores on unseen images."
            )
