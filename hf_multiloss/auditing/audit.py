"""Finding wrong captions: from a dataset to the audit's folder."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_multiloss.auditing import files, page
from hf_multiloss.auditing.evidence import Reader
from hf_multiloss.auditing.findings import AllSplits, Findings
from hf_multiloss.common.errors import InputError
from hf_multiloss.common.folders import user_path
from hf_multiloss.common.processes import on_first_process
from hf_multiloss.data.bad_records import Survey, describe, skip_or_refuse
from hf_multiloss.data.batches.samplers import is_stream
from hf_multiloss.data.check import check, probe_images
from hf_multiloss.data.load import Source, read_source
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.records import Records, captions_of
from hf_multiloss.inference.predictor import Predictor
from hf_multiloss.models.text_limits import limits_of, open_text_limits
from hf_multiloss.tasks import LARGE_CAPTIONER


def audit(
    data: Source | Records | Mapping[str, Records],
    output_dir: str | os.PathLike,
    model: str | os.PathLike = LARGE_CAPTIONER,
    *,
    image_size: int | None = None,
    device: Any = None,
    skip_bad_records: bool = False,
    overwrite_output_dir: bool = False,
    **options: Any,
) -> Findings:
    """Scores every caption, and writes `scores.jsonl`, `audit.html` and `clean.jsonl`.

    Args:
        data: What `load_image_text` takes, with its `options`. Or records, alone or by their split.
        model: A captioner. It should not have trained on this data, or it will trust the mistakes.
    """
    folder, name = user_path(output_dir), os.fspath(model)
    source = data if isinstance(data, str | os.PathLike) else None
    on_first_process(lambda: files.claim(folder, overwrite_output_dir, [source]))
    if source is not None:
        data = _read(source, DataOptions(**options), name, skip_bad_records)
    elif options or skip_bad_records:
        raise InputError("The data options and skip_bad_records apply to a file or a name, not to records.")
    splits: Any = data if isinstance(data, Mapping) else {"train": data}
    if any(map(is_stream, splits.values())):
        raise InputError(
            "An audit reads its images in a mixed order, so it cannot take a stream. Give a list."
        )

    predictor = Predictor.from_pretrained(name, device)
    captioner, processor = predictor.model, predictor.processor
    for split, records in splits.items() if source is None else ():
        if problems := Survey.of(records, "captions", limits_of(captioner, processor)).problems:
            raise InputError(describe(f"The {split} data", list(problems.values())))
    if image_size is not None:
        captioner.set_image_size(image_size, processor)
    with predictor.autocast():
        return audit_with(captioner, processor, splits, folder, Path(source).name if source else "the data")


def audit_with(
    model: Any, processor: Any, splits: Mapping[str, Records], folder: Path, title: str
) -> Findings:
    """Of sound records, into a folder that has been claimed. Every process must call it."""
    records = AllSplits(splits)
    reader = Reader(model, processor, records)
    findings = Findings.of(reader, records)
    html = page.render(findings, reader, title)
    on_first_process(lambda: files.write_audit(findings, html, folder))
    return findings


def _read(source: Source, options: DataOptions, model: str, may_skip: bool) -> Mapping[str, Records]:
    reading = read_source(source, options)
    for records in reading.data.values():
        captions_of(records[0])  # it says so if the data has questions
    found = check(reading.data, probe_images(reading.data), open_text_limits(model), ["captions"])
    if problems := reading.problems + found.problems:
        is_empty = not any(map(len, found.data.values()))
        skip_or_refuse(described := describe(source, problems), may_skip, "No row is usable" * is_empty)
        warnings.warn(f"These are left out of the audit and of {files.CLEAN}. {described}", stacklevel=3)
    return found.data
