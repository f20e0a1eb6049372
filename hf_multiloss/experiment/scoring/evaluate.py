"""Scoring saved models on any data."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.folders import user_path
from hf_multiloss.common.processes import progress_bar
from hf_multiloss.data.batches.collator import ImageTextCollator
from hf_multiloss.data.check import collecting_notices
from hf_multiloss.data.formats.text import read_candidates
from hf_multiloss.data.labels import add_labels
from hf_multiloss.data.load import Source, read_source
from hf_multiloss.data.options import DataOptions
from hf_multiloss.data.records import Records
from hf_multiloss.data.splits import sample, split_to_score
from hf_multiloss.evaluation.evaluators.caption import CaptionEvaluator
from hf_multiloss.experiment.data import checked
from hf_multiloss.experiment.scoring import page
from hf_multiloss.experiment.scoring.scores import FEWEST_IMAGES_TO_RESAMPLE, ModelScores, Scores
from hf_multiloss.inference.predictor import load_any_model
from hf_multiloss.models.pretrained import load_processor
from hf_multiloss.models.text_limits import limits_of
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.plan.records import evaluation_records
from hf_multiloss.training.step.broken_records import BadRecords
from hf_multiloss.training.validation.scoring import evaluation_loader, evaluators_for, run_evaluation


def evaluate(
    models: Source | Sequence[Source],
    data: Source | Records | Mapping[str, Records],
    *,
    split: str | None = None,
    report: str | os.PathLike | None = None,
    answers_file: str | os.PathLike | None = None,
    labels_file: str | os.PathLike | None = None,
    max_eval_samples: int | None = None,
    rerank_top_k: int = 0,
    batch_size: int = 8,
    use_cpu: bool = False,
    bf16: bool | None = None,
    skip_bad_records: bool = False,
    **options: Any,
) -> Scores:
    """Scores one model, or two on the same images, as a run's evaluation does.

    Args:
        data: What `load_image_text` takes, with its `options`. Or records, alone or by their split.
        split: By default test, or else validation, or else all there is.
        report: A file for a page with the scores and the worst predictions.
    """
    names = [str(one) for one in ([models] if isinstance(models, str | os.PathLike) else models)]
    if len(names) not in (1, 2):
        raise InputError(f"There are {len(names)} models. Give one, or two to compare, and then the data.")
    if batch_size < 1:
        raise InputError(f"The batch size is {batch_size}. Give 1 or more.")
    target = None if report is None else page.claim(user_path(report))
    settings: dict[str, Any] = {"rerank_top_k": rerank_top_k, "per_device_eval_batch_size": batch_size}
    settings["answer_candidates"] = None if answers_file is None else read_candidates(answers_file)
    args = MultiLossArguments(
        ".", use_cpu=use_cpu, bf16=bf16, skip_bad_records=skip_bad_records, **settings
    ).settled({})
    loaded = [(load_any_model(name), load_processor(name)) for name in names]
    if len({model.task.texts for model, _ in loaded}) > 1:
        raise InputError("One of the models answers questions and the other does not. Score them apart.")

    if isinstance(data, str | os.PathLike):
        with collecting_notices() as notices:
            reading = read_source(data, DataOptions(**options))
        if reading.data:
            split, records = split_to_score(data, reading.data, split)
            if split not in reading.data and any(model.contents.hold_out is None for model, _ in loaded):
                raise InputError(
                    "This model's run held its validation images out by position, so it may have trained on "
                    "these. Give data that has a validation or test split."
                )
            reading = reading._replace(data={split: sample(records, max_eval_samples, args.seed)})
        limits = min((limits_of(*one) for one in loaded), key=lambda one: one.most_tokens - one.prompt_tokens)
        data = checked(reading, notices, loaded[0][0].task.texts, limits, args)
        data = data if labels_file is None else add_labels(data, labels_file)
    elif options or labels_file or max_eval_samples or skip_bad_records:
        raise InputError("The data options apply to a file or a name, not to records.")
    split, records = split_to_score("The data", data if isinstance(data, Mapping) else {"all": data}, split)
    records = evaluation_records(records, args)

    found = [_scored(name, *one, records, args) for name, one in zip(names, loaded, strict=True)]
    scores = Scores(split, len(records), found)
    if target:
        page.write(scores, records, target)
    return scores


def _scored(name: str, model: Any, processor: Any, records: Records, args: MultiLossArguments) -> ModelScores:
    evaluators = evaluators_for(model.to(args.device), processor, records, args)
    if model.contents.also_captions:
        evaluators.insert(0, CaptionEvaluator(model, processor, evaluators[0].records))
    for one in evaluators:
        one.rerank_top_k = args.rerank_top_k
    if not (active := [one for one in evaluators if one.metric_names()]):
        raise InputError(f'"{name}" has no trained part that this data could score.')
    collator = ImageTextCollator(processor, model.contents.prompt, texts=model.task.texts)
    loader = evaluation_loader(model, processor, records, collator, args)
    with progress_bar(f"Scoring {Path(name).name}", len(records)) as bar:
        step = len(records) / len(loader)
        metrics, texts = run_evaluation(
            active, loader, args, None, BadRecords(args), lambda: bar.update(step), False
        )
    model.cpu()
    tallies = [one.tallies() for one in active if len(records) >= FEWEST_IMAGES_TO_RESAMPLE]
    resampled = {metric: tally.resampled() for own in tallies for metric, tally in own.items()}
    main = active[0]
    cases = [
        case | {"record": row} for row, record in enumerate(main.records) for case in main.cases([record])
    ]
    return ModelScores(
        name,
        metrics,
        resampled,
        [case | {"prediction": text} for case, text in zip(cases, texts, strict=False)],
    )
