"""A stock BLIP config, plus a record of what the stock class has no place for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from transformers import BlipConfig

from hf_multiloss.common.errors import InputError
from hf_multiloss.tasks import CAPTION, TASKS, Task

CAPTION_PROMPT = "a picture of"  # that BLIP's authors trained their captioners with

FORMAT = 1
BY_CONTENT = "by content"
TASK_OF_CLASS = {task.stock_class: task for task in TASKS.values() if task.stock_class}


@dataclass
class Contents:
    """What a checkpoint holds: the `multiloss` entry of its config.

    Attributes:
        task: Not in the entry, since the config's `architectures` or `model_type` tells it.
        parts: The model's children besides the vision tower.
        untrained: Those of them that only fill the stock class, since no loss has used them.
        classes: The names of the classifier's outputs.
        loss_state: Shape and type of each tensor that belongs to a loss.
        prompt: The text that every caption was trained to follow.
        shared_text: Whether encoder and decoder share all but self-attention. None for a dual encoder.
        base_models: The Hub names of what it started from. A model opened from a folder keeps that folder's.
        run: A random mark of a run that pushes, by which it knows its own model on the Hub.
        hold_out: How a recipe chooses its validation images. None is by position, as the first release did.
        also_captions: True for a retriever whose decoder trained with it.
        head_scores: `itc_auroc` and `itm_auroc` of these weights on validation data, if they were scored.
        reranker: What reorders a search best on that data: "itm", "likelihood" or "none".
        spelling: The case and spacing of the training captions, as `inference/spelling.py` keeps them.
            It has a file of its own, and the entry only says that there is one.
    """

    task: Task
    parts: list[str] = field(default_factory=list)
    untrained: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    loss_state: dict[str, dict[str, Any]] = field(default_factory=dict)
    prompt: str = ""
    shared_text: bool | None = None
    base_models: list[str] | None = None
    run: str | None = None
    hold_out: str | None = BY_CONTENT
    also_captions: bool | None = None
    head_scores: dict[str, float] | None = None
    reranker: str | None = None
    spelling: dict[str, str] | None = None

    def forget_scores(self) -> None:
        self.head_scores = self.reranker = None

    def updated(self, entry: Mapping[str, Any] | None) -> Self:
        """With what a saved entry says."""
        entry = {"hold_out": None, **entry} if entry else {}
        if entry.get("format", FORMAT) > FORMAT:
            raise InputError("The checkpoint was saved by a later release. Upgrade hf_multiloss.")
        entry["spelling"] = {} if entry.get("spelling") else None
        return replace(self, **{one.name: entry[one.name] for one in fields(self)[1:] if one.name in entry})

    def to_entry(self) -> dict[str, Any]:
        entry = {one.name: getattr(self, one.name) for one in fields(self)[1:]}
        entry["spelling"] = bool(self.spelling) or None
        return {name: value for name, value in entry.items() if value is not None} | {"format": FORMAT}

    def without_extras(self) -> Self:
        """Only what the stock class has."""
        return replace(
            self,
            parts=list(self.task.stock_parts),
            shared_text=False,
            loss_state={},
            classes=[],
            also_captions=None,
        )


class MultiLossConfig(BlipConfig):
    def __post_init__(self, **options: Any) -> None:
        entry = options.pop("multiloss", None)
        super().__post_init__(**options)
        for tower in (self.text_config, self.vision_config):
            tower.name_or_path = ""  # type: ignore[union-attr]  # older files hold their author's local path
        stock_class = (self.architectures or [str(CAPTION.stock_class)])[0]
        if stock_class not in TASK_OF_CLASS:
            raise InputError(
                f"The checkpoint is a {stock_class}. Use a {', a '.join(TASK_OF_CLASS)} checkpoint."
            )
        self.multiloss = Contents(TASK_OF_CLASS[stock_class]).without_extras().updated(entry)

    def forget_extras_if_only_they_lack(self, missing_weights: Collection[str]) -> bool:
        """A stock class that saves one of our checkpoints again keeps this record, but drops the extras."""
        stock_parts = ("vision_model", *self.multiloss.task.stock_parts)
        only_extras = bool(missing_weights) and not any(
            name.startswith(stock_parts) for name in missing_weights
        )
        if only_extras:
            self.multiloss = self.multiloss.without_extras()
        return only_extras

    def to_dict(self) -> dict[str, Any]:
        entries = super().to_dict()
        contents = entries["multiloss"]
        # `save_pretrained` would write our class's name, which stock code cannot look up.
        return entries | {"multiloss": contents.to_entry(), "architectures": [contents.task.stock_class]}
