"""A model card. It says how the model was trained, and nothing of the data but its size and any Hub name."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from hf_multiloss.common.staging import write_whole
from hf_multiloss.publishing.signature import PLOT, signed
from hf_multiloss.reporting import charts, scores
from hf_multiloss.reporting.plots import Chart, Line, draw
from hf_multiloss.reporting.runs import Run

NOT_FOR_GENERATE = ("max_length", "transformers_version", "_from_model_config", "use_cache")


@dataclass
class Card:
    """
    Attributes:
        name: The repository's.
        bases: Each base model's Hub name, with its licence if that is known.
        metrics: With the prefixes `before_`, `eval_` and `test_`.
        extra: More entries for the card's metadata, which replace ours.
    """

    name: str
    model: Any
    bases: Mapping[str, str | None]
    dataset: str | None
    settings: Mapping[str, Any]
    losses: Mapping[str, tuple[str, float]]
    metrics: Mapping[str, float]
    log_history: list[dict[str, Any]]
    has_adapter: bool
    extra: Mapping[str, Any]

    def write(self, folder: Path, name: str) -> list[str]:
        """Gives the names of any pictures."""
        has_plot = self._draw(folder / PLOT)
        templates = Environment(
            loader=PackageLoader("hf_multiloss.publishing"),
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        templates.filters |= {"text": _as_markdown_text, "python": repr}
        model = self.model
        text = templates.get_template("card.md.jinja").render(
            vars(self),
            metadata=self._metadata().to_yaml(),
            task=model.task,
            search=_search_options(model),
            columns=scores.columns(self.metrics),
            metric_names=scores.shown_names(self.metrics),
            plot=PLOT if has_plot else None,
        )
        write_whole(folder / name, signed(text))
        return [PLOT] * has_plot

    def _metadata(self) -> ModelCardData:
        task, licences = self.model.task, set(self.bases.values())
        by_heads = "image-classification" if self.model.is_trained("classifier") else "feature-extraction"
        tag = task.hub_tag or by_heads
        splits = {"before": "validation", "eval": "validation", "test": "test"}
        results = [
            EvalResult(
                task_type=tag,
                dataset_type=self.dataset or "custom",
                dataset_name=self.dataset or "custom",
                dataset_split=split,
                metric_type=name,
                metric_name=f"{name} before fine-tuning" if prefix == "before" else name,
                metric_value=round(value, 4),
            )
            for prefix, split in splits.items()
            for name in scores.shown_names(self.metrics)
            if math.isfinite(value := self.metrics.get(f"{prefix}_{name}", math.nan))
        ]
        ours: dict[str, Any] = {
            "model_name": self.name.rpartition("/")[2],
            "library_name": "transformers" if task.stock_class else "hf_multiloss",
            "pipeline_tag": tag,
            "base_model": list(self.bases) or None,
            "license": licences.pop() if len(licences) == 1 and licences != {"other"} else None,
            "datasets": [self.dataset] if self.dataset else None,
            "eval_results": results or None,
        }
        tags = ["hf_multiloss", "generated_from_trainer", *self.extra.get("tags", ())]
        ours.update(self.extra, tags=tags)
        return ModelCardData(**ours)

    def _draw(self, target: Path) -> bool:
        run = Run(self.name, target.parent, self.log_history, {})
        colours = charts.loss_colours([run])
        lines = [Line(name, colours[name], points) for name, points in run.named("loss_").items()]
        if lines:
            target.write_bytes(draw(Chart("Losses", lines), run.steps, stands_alone=True))
        return bool(lines)


def _search_options(model: Any) -> dict[str, Any]:
    """The stock classes ignore the saved ones."""
    saved = model.generation_config.to_diff_dict() if model.task.writes else {}
    return {
        name: value
        for name, value in saved.items()
        if value is not None
        and name not in NOT_FOR_GENERATE
        and not name.endswith("_token_id")
        and not name.startswith("output_")
    }


def _as_markdown_text(value: object) -> str:
    """An underscore inside a word marks nothing, so names keep theirs."""
    return re.sub(r"[\\`*\[\]<>|&#!~$]|\b_|_\b", r"\\\g<0>", " ".join(str(value).split()))
