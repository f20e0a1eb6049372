"""The jobs of `hf-multiloss predict`. Each yields rows of output, batch by batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import tee
from pathlib import Path
from typing import Any, NamedTuple

from hf_multiloss.common.chunks import batches_of
from hf_multiloss.common.errors import InputError
from hf_multiloss.data.formats.text import read_candidates
from hf_multiloss.inference.predictor import Predictor
from hf_multiloss.tasks import SEARCH_FLAGS

Rows = Iterator[dict[str, Any]]


class Job(NamedTuple):
    run: Callable[..., Rows]
    flags: tuple[str, ...]
    shown: tuple[str, ...]  # the columns of text output


def predict_rows(predictor: Predictor, paths: Iterable[Path], flags: Mapping[str, Any]) -> tuple[Rows, tuple]:
    """The rows of the job that the flags ask for, or else the model is for, and the columns to show."""
    given = {name: flags[name] for job in JOBS.values() for name in job.flags if flags[name] is not None}
    job = JOBS[next((name for name in JOBS if name in given), None) or _usual_job(predictor.model)]
    if stray := [name for name in given if name not in job.flags]:
        raise InputError(f"--{stray[0]} has no effect on this job. Leave it out, or see --help.")
    return job.run(predictor, map(str, paths), flags["batch_size"], **given), job.shown


def _usual_job(model: Any) -> str:
    if model.task.answers:
        raise InputError('This model answers questions. Give one with --question "what is it?".')
    if model.task.captions or model.contents.also_captions:
        return "caption"
    if not model.is_trained("classifier"):
        raise InputError("This model compares images with texts. Give --query, --match or --classes.")
    return "classes"


def _caption(predictor: Predictor, paths: Iterable[str], size: int, **options: Any) -> Rows:
    for batch in batches_of(paths, size):
        for path, found in zip(batch, predictor.caption(batch, size, **options), strict=True):
            yield {"image": path, "caption": found.text, "score": found.score}


def _classify(predictor: Predictor, paths: Iterable[str], size: int, classes: Any = None) -> Rows:
    images, names = tee(paths)  # in one call, so that the classes are embedded once
    for (label, score), path in zip(predictor.classify(images, classes, size), names, strict=True):
        yield {"image": path, "label": label, "score": score}


def _answer(
    predictor: Predictor,
    paths: Iterable[str],
    size: int,
    question: list[str],
    answers_file: str | None = None,
    **options: Any,
) -> Rows:
    candidates = None if answers_file is None else read_candidates(answers_file)
    for images, texts in _each_with_each(paths, question, size):
        answers = predictor.answer(images, texts, candidates, size, **options)
        for path, text, found in zip(images, texts, answers, strict=True):
            yield {"image": path, "question": text, "answer": found.text, "score": found.score}


def _match(predictor: Predictor, paths: Iterable[str], size: int, match: list[str]) -> Rows:
    for images, texts in _each_with_each(paths, match, size):
        for path, text, found in zip(images, texts, predictor.match(images, texts, size), strict=True):
            yield {"image": path, "text": text, "score": found.score, **found._asdict()}


def _search(predictor: Predictor, paths: Iterable[str], size: int, query: str, **options: Any) -> Rows:
    return (hit._asdict() for hit in predictor.search(paths, query, batch_size=size, **options))


def _each_with_each(
    paths: Iterable[str], texts: list[str], size: int
) -> Iterator[tuple[list[str], list[str]]]:
    for batch in batches_of(paths, size):
        yield [path for path in batch for _ in texts], texts * len(batch)


JOBS = {
    "question": Job(_answer, ("question", "answers_file", *SEARCH_FLAGS), ("image", "question", "answer")),
    "query": Job(_search, ("query", "top_k", "rerank"), ("image", "score")),
    "match": Job(_match, ("match",), ("image", "text", "score")),
    "classes": Job(_classify, ("classes",), ("image", "label")),
    "caption": Job(_caption, ("prompt", *SEARCH_FLAGS), ("image", "caption")),
}
