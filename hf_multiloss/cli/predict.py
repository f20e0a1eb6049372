"""The jobs of `hf-multiloss predict`. Each yields rows of output, batch by batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from hf_multiloss.common.chunks import batches_of
from hf_multiloss.common.errors import InputError
from hf_multiloss.data.formats.text import read_candidates
from hf_multiloss.inference.predictor import Predictor
from hf_multiloss.inference.readable import OnBroken, readable
from hf_multiloss.inference.search_index import SearchIndex
from hf_multiloss.inference.sidecars import captioned, each_sidecar
from hf_multiloss.tasks import SEARCH_FLAGS

Rows = Iterator[dict[str, Any]]


class Inputs(NamedTuple):
    files: list[str]
    batch_size: int
    on_broken: OnBroken

    def shown(self) -> Iterable[str]:
        return tqdm(self.files, unit="image", delay=1)

    def sound(self) -> Iterator[str]:
        return readable(self.shown(), self.on_broken)


class Job(NamedTuple):
    run: Callable[..., Rows]
    flags: tuple[str, ...]
    shown: tuple[str, ...]  # the columns of text output, of those that a row has


def predict_rows(predictor: Predictor, inputs: Inputs, flags: Mapping[str, Any]) -> tuple[Rows, tuple]:
    """The rows of the job that the flags ask for, or else the model is for, and the columns to show."""
    given = {name: flags[name] for job in JOBS.values() for name in job.flags if flags[name] is not None}
    asked = next(
        (name for name in JOBS if name in given), "query" if {"query_image", "index"} & {*given} else None
    )
    job = JOBS[asked or _usual_job(predictor.model)]
    if stray := [name for name in given if name not in job.flags]:
        raise InputError(f"--{stray[0]} has no effect on this job. Leave it out, or see --help.")
    return job.run(predictor, inputs, **given), job.shown


def _usual_job(model: Any) -> str:
    if model.task.answers:
        raise InputError('This model answers questions. Give one with --question "what is it?".')
    if model.task.captions or model.contents.also_captions:
        return "caption"
    if not model.is_trained("classifier"):
        raise InputError("This model compares images with texts. Give --query, --match or --classes.")
    return "classes"


def _caption(
    predictor: Predictor, inputs: Inputs, sidecar: str | None = None, overwrite: bool = False, **options: Any
) -> Rows:
    if sidecar:
        settings = sidecar, overwrite, inputs.on_broken, inputs.batch_size
        found: Any = (one for _, one in each_sidecar(predictor, inputs.shown(), *settings, **options))
    elif overwrite:
        raise InputError("--overwrite has an effect only with --sidecar. Leave it out.")
    else:
        found = captioned(predictor, inputs.sound(), inputs.batch_size, **options)
    return ({"image": path, "caption": one.text, "score": one.score} for path, own in found for one in own)


def _classify(predictor: Predictor, inputs: Inputs, classes: Any = None) -> Rows:
    images, names = tee(inputs.sound())  # in one call, so that the classes are embedded once
    for (label, score), path in zip(
        predictor.classify(images, classes, inputs.batch_size), names, strict=True
    ):
        yield {"image": path, "label": label, "score": score}


def _answer(
    predictor: Predictor,
    inputs: Inputs,
    question: list[str],
    answers_file: str | None = None,
    **options: Any,
) -> Rows:
    candidates = None if answers_file is None else read_candidates(answers_file)
    for images, texts in _each_with_each(inputs, question):
        answers = predictor.answer(images, texts, candidates, inputs.batch_size, **options)
        for path, text, found in zip(images, texts, answers, strict=True):
            yield {"image": path, "question": text, "answer": found.text, "score": found.score}


def _match(predictor: Predictor, inputs: Inputs, match: list[str]) -> Rows:
    for images, texts in _each_with_each(inputs, match):
        for path, text, found in zip(
            images, texts, predictor.match(images, texts, inputs.batch_size), strict=True
        ):
            yield {"image": path, "text": text, "score": found.score, **found._asdict()}


def _search(
    predictor: Predictor,
    inputs: Inputs,
    query: Sequence[str] = (),
    query_image: Sequence[str] = (),
    index: str | None = None,
    **options: Any,
) -> Rows:
    queries: list[Any] = [*query, *map(Path, query_image)]
    if not (queries or inputs.files):
        raise InputError("Give a --query or --query_image to search for, or images to add to the index.")
    for one in queries if inputs.files else ():  # before any image is encoded
        predictor.ranker(one, **options)
    known = SearchIndex(predictor, index)
    if not (inputs.files or len(known)):
        raise InputError(f'There is no index "{index}" yet. Give the images to make it of.')
    known.add(inputs.files, inputs.batch_size, inputs.on_broken)
    for one in queries:
        for hit in known.search(one, among=inputs.files or None, batch_size=inputs.batch_size, **options):
            yield ({"query": str(one)} if queries[1:] else {}) | hit._asdict()


def _each_with_each(inputs: Inputs, texts: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    for batch in batches_of(inputs.sound(), inputs.batch_size):
        yield [path for path in batch for _ in texts], texts * len(batch)


JOBS = {
    "question": Job(_answer, ("question", "answers_file", *SEARCH_FLAGS), ("image", "question", "answer")),
    "query": Job(_search, ("query", "query_image", "index", "top_k", "rerank"), ("query", "image", "score")),
    "match": Job(_match, ("match",), ("image", "text", "score")),
    "classes": Job(_classify, ("classes",), ("image", "label")),
    "caption": Job(
        _caption, ("prompt", "samples", "seed", "sidecar", "overwrite", *SEARCH_FLAGS), ("image", "caption")
    ),
}
