"""Writing a finished run's results, and telling the user how it went."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_multiloss.data.sampling import Records
from hf_multiloss.training.run_folder import write_json_lines
from hf_multiloss.training.staging import staged_files
from hf_multiloss.training.trainer import MultiLossTrainer

HEADLINE_METRICS = ("bleu4", "cider", "rouge_l")
EXAMPLES = 4


def save_results(trainer: MultiLossTrainer, metrics: dict[str, float], rows: dict[str, list[dict]]) -> None:
    """`rows` holds the predictions of the validation split, and of the test split if it was scored."""
    if not trainer.is_world_process_zero():
        return
    with staged_files(Path(trainer.args.output_dir)) as folder:
        trainer.state.save_to_json(str(folder / "trainer_state.json"))
        (folder / "all_results.json").write_text(json.dumps(metrics, indent=2, sort_keys=True) + "\n")
        for split, predictions in rows.items():
            write_json_lines(folder / ("test_" * (split == "test") + "predictions.jsonl"), predictions)


def prediction_rows(records: Records, after: Any, before: Any = None) -> list[dict[str, Any]]:
    """One row per record, from what `trainer.predict` returned."""
    rows = []
    for index, text in enumerate(after.predictions):
        record = records[index]
        row = {"image_id": record.get("image_id"), "prediction": text, "references": record["captions"]}
        if isinstance(record["image"], str):
            row["image"] = record["image"]
        if before is not None and before.predictions:
            row["before"] = before.predictions[index]
        rows.append(row)
    return rows


def summary(metrics: dict[str, float], rows: list[dict[str, Any]]) -> str:
    return "\n".join(_summary_lines(metrics, rows))


def _summary_lines(metrics: dict[str, float], rows: list[dict[str, Any]]) -> Iterator[str]:
    columns = {"before": "before", "eval": "after"} | ({"test": "test"} if "test_loss" in metrics else {})
    losses = [name.removeprefix("eval_") for name in metrics if name.startswith("eval_loss_")]
    yield "\n" + " " * 10 + "".join(f"{title:>9}" for title in columns.values())
    for name in [*(name for name in HEADLINE_METRICS if f"eval_{name}" in metrics), *losses]:
        yield f"{name:<10}" + "".join(f"{metrics[f'{prefix}_{name}']:9.3f}" for prefix in columns)
    for row in rows[:EXAMPLES]:
        yield f"\n{row['image_id']}\n  reference  {row['references'][0]}"
        yield f"  before     {row['before'][:100]}\n  after      {row['prediction']}"

    name, sign = ("cider", 1) if "eval_cider" in metrics else ("loss", -1)
    before, after = metrics[f"before_{name}"], metrics[f"eval_{name}"]
    if not sign * after >= sign * before:  # so written, it is also true of NaN
        yield (
            f"\nThe result is WORSE than the starting model: {name} went from {before:.3f} to {after:.3f}. "
            "Keep the starting model, or try a lower --learning_rate or more data."
        )
