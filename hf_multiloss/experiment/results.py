"""Scoring a finished run, writing its results, and telling the user how it went."""

import json
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from hf_multiloss.common import run_files
from hf_multiloss.common.chance import ITC_AUROC, at_chance
from hf_multiloss.common.staging import staged, write_whole
from hf_multiloss.data.batches.ids import tokenize
from hf_multiloss.data.records import (
    MODEL_WRITTEN,
    Records,
    captions_of,
    name_of,
    questions_of,
    without_images,
)
from hf_multiloss.experiment.data import OTHER_SET, DemoSplits
from hf_multiloss.inference.reranking import ITM, LIKELIHOOD, NO_RERANKER
from hf_multiloss.models.base import PROJECTIONS
from hf_multiloss.reporting import scores
from hf_multiloss.reporting.gallery import keep_thumbnails, shrunk
from hf_multiloss.reporting.report import sparing_the_run, write_report
from hf_multiloss.training.checkpoints.run_folder import RunFolder, explaining_failed_writes
from hf_multiloss.training.plan.records import evaluation_records
from hf_multiloss.training.trainer import MultiLossTrainer

EXAMPLES, MISFITS_SHOWN = 4, 6
RERANKING = {
    ITM: "In validation, searches did best re-ranked by the ITM head: give `predict` --rerank 16.",
    LIKELIHOOD: "In validation, searches did best re-ranked by the decoder: give `predict` --rerank 16.",
    NO_RERANKER: "In validation no re-ranking improved searches, so they go by the cosine alone.",
}


def score_start(trainer: MultiLossTrainer, data: Mapping[str, Any]) -> Any:
    """The starting model's predictions and scores, on the validation split and on any other sets."""
    before: Any = trainer.predict(data["validation"], metric_key_prefix="before")
    return before._replace(metrics=before.metrics | _scores_apart(trainer, data, "before"))


def write_results(trainer: MultiLossTrainer, data: Mapping[str, Any], before: Any, training: Any) -> None:
    """Writes the scores, the predictions and the report, and prints a summary.

    `before` is what `score_start` gave, and `training` what `train` gave.
    """
    args, scored = trainer.args, save_results(trainer, data, before, training)
    model: Any = trainer.model
    if model.contents.reranker and not at_chance(ITC_AUROC, model.contents.head_scores):
        args.say(f"\n{RERANKING[model.contents.reranker]}")
    if args.load_best_model_at_end and trainer.state.best_global_step is not None:
        kept = f"{trainer.state.best_global_step} of {trainer.state.global_step}"
        args.say(f"\nKept step {kept}: the best by {args.metric_for_best_model}.")
    if args.write_report and trainer.is_world_process_zero():
        _write_report(trainer, data["validation"], scored)
    _say_what_comes_next(trainer, isinstance(data, DemoSplits))


def save_results(trainer: MultiLossTrainer, data: Mapping[str, Any], before: Any, training: Any) -> list[int]:
    """Writes and prints the scores and predictions. Gives the validation cases that have any."""
    after = trainer.final_evaluation()
    metrics = {**before.metrics, **training.metrics, **after.metrics, **_scores_apart(trainer, data, "eval")}
    rows = {"validation": _prediction_rows(trainer.cases(data["validation"]), after, before)}
    if trainer.args.do_predict:
        test: Any = trainer.predict(data["test"])
        metrics |= test.metrics
        rows["test"] = _prediction_rows(trainer.cases(data["test"]), test)
    metrics |= trainer.plan.judge.improvement(metrics)
    if trainer.is_world_process_zero():
        _save(trainer, metrics, rows)
    trainer.args.say(summary(metrics, rows["validation"]))
    return _scored(after, before)


def summary(metrics: dict[str, float], rows: list[dict[str, Any]]) -> str:
    verdicts = filter(None, [*scores.useless_heads(metrics), scores.setback(metrics)])
    return "\n".join([*_table(metrics), *_examples(rows), *(f"\n{one}" for one in verdicts)])


def _scores_apart(trainer: MultiLossTrainer, data: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """The headline metrics of each `--eval_dataset_name`."""
    found: dict[str, float] = {}
    for name in filter(OTHER_SET.fullmatch, data):
        metrics: Any = trainer.predict(data[name], metric_key_prefix=name).metrics
        keys = (f"{name}_{metric}" for metric in (*trainer.plan.task.metrics, "text_to_image_r1"))
        found |= {f"{prefix}_{key}": metrics[key] for key in keys if key in metrics}
    return found


def _save(trainer: MultiLossTrainer, metrics: dict[str, float], rows: dict[str, list[dict]]) -> None:
    folder = Path(trainer.args.output_dir)
    with RunFolder(folder).locked(), explaining_failed_writes(folder), staged(folder) as stage:
        if (folder / run_files.SETTINGS).exists():  # it belongs to a saved model
            (stage / run_files.SETTINGS).write_text(trainer.outcome().to_json())
        trainer.state.save_to_json(str(stage / run_files.LOGS))
        (stage / run_files.METRICS).write_text(json.dumps(metrics, indent=2, sort_keys=True) + "\n")
        for split, predictions in rows.items():
            lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in predictions)
            (stage / ("test_" * (split == "test") + run_files.PREDICTIONS)).write_text(
                "".join(lines), "utf-8"
            )


def _write_report(trainer: MultiLossTrainer, validation: Records, scored: list[int]) -> None:
    folder, asks = Path(trainer.args.output_dir), trainer.plan.task.answers
    with sparing_the_run():
        records = evaluation_records(validation, trainer.args)
        counts = (len(questions_of(record)) if asks else 1 for record in without_images(records))
        record_of_case = [index for index, count in enumerate(counts) for _ in range(count)]
        keep_thumbnails(folder, lambda row: records[record_of_case[scored[row]]]["image"])
        _keep_misfits(trainer, folder)
    if write_report([folder], folder / run_files.REPORT):
        trainer.args.say(f"\nOpen the report in a browser: {folder / run_files.REPORT}")


def _keep_misfits(trainer: MultiLossTrainer, folder: Path) -> None:
    model, processor = cast(Any, trainer.model), cast(Any, trainer.processing_class)
    can_judge = model.task.captions and not at_chance(ITC_AUROC, model.contents.head_scores)
    found, rows = trainer.misfits() if can_judge else [], []
    for misfit in found[:MISFITS_SHOWN]:
        record = trainer.train_dataset[misfit.record]
        captions = captions_of(record)
        texts = dict(zip(map(tuple, tokenize(processor.tokenizer, captions)), captions, strict=True))
        if caption := texts.get(misfit.text):  # a collator of the user's may have changed it
            row = {
                "name": str(record.get("image_id") or name_of(record)),
                "caption": caption,
                "cosine": misfit.cosine,
            }
            is_written = caption in (record.get(MODEL_WRITTEN) or ())
            rows.append(row | {MODEL_WRITTEN: is_written, "thumbnail": shrunk(record["image"])})
    if rows:
        write_whole(folder / run_files.MISFITS, json.dumps({"images": len(found), "worst": rows}))
    elif not can_judge:  # a run that was resumed at its end keeps what it had found
        (folder / run_files.MISFITS).unlink(missing_ok=True)


def _prediction_rows(cases: list[dict[str, Any]], after: Any, before: Any = None) -> list[dict[str, Any]]:
    earlier = [{"before": text} for text in before.predictions] if before else [{}] * len(cases)
    return [
        cases[case] | {"prediction": after.predictions[case]} | earlier[case]
        for case in _scored(after, before)
    ]


def _scored(*outputs: Any) -> list[int]:
    """The cases that each output has a prediction for. A skipped image has none, nor has every model."""
    columns = zip(*(one.predictions for one in outputs if one), strict=True)
    return [case for case, texts in enumerate(columns) if None not in texts]


def _table(metrics: dict[str, float]) -> Iterator[str]:
    columns, names = scores.columns(metrics), scores.shown_names(metrics)
    width = max(map(len, names), default=0)
    yield "\n" + " " * width + "".join(f"{title:>9}" for title in columns.values())
    for name in names:
        values = (metrics.get(f"{prefix}_{name}") for prefix in columns)
        yield f"{name:<{width}}" + "".join(" " * 9 if value is None else f"{value:9.3f}" for value in values)


def _examples(rows: list[dict[str, Any]]) -> Iterator[str]:
    for row in rows[:: len(rows) // EXAMPLES or 1][:EXAMPLES]:
        yield f"\n{row.get('image_id', '')}  {row.get('question', '')}".rstrip()
        yield f"  reference  {row['references'][0]}"
        yield f"  before     {row['before'][:100]}\n  after      {row['prediction']}"


def _say_what_comes_next(trainer: MultiLossTrainer, is_demo: bool) -> None:
    args = trainer.args
    model: Any = trainer.model
    job = ' --question "what is it?"' * model.task.answers
    if not model.task.writes and not model.is_trained("classifier"):
        job = f' --{"query" if model.is_trained(*PROJECTIONS) else "match"} "a text"'
    args.say(f"\nSaved. Use it with:\n  hf-multiloss predict {shlex.quote(args.output_dir)} IMAGES...{job}")
    if is_demo:
        args.say("That was the demo. Fine-tune a pretrained model on your own images with:")
        script = f"recipes/{model.task}.py"
        start = script if Path(script).exists() else f"-m hf_multiloss.recipes.{model.task}"
        args.say(f"  accelerate launch {start} --dataset_name my-photos/ --output_dir my-model")
