"""Which task a run is for, and the flags that only some tasks have."""

from collections.abc import Mapping
from typing import Any

from hf_multiloss.common.errors import InputError
from hf_multiloss.data.records import Records, kind_of, without_images
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.objective.loss import Loss
from hf_multiloss.training.plan.losses import check_task

WRITING = ("caption", "vqa")
TASKS_OF_FLAG = {
    "prompt": ("caption",),
    "num_beams": WRITING,
    "max_new_tokens": WRITING,
    "repetition_penalty": WRITING,
    "answer_candidates": ("vqa",),
    "rerank_top_k": ("retrieval",),
    "freeze_batch_norm": ("dual_encoder",),
}


def choose_task(
    given: str | None, model: MultiLossModel, losses: str | Mapping[str, Loss] | None, records: Records | None
) -> str:
    """The one given, else the preset's, else the one that the records, the losses or the model suggest."""
    named = given or (losses if isinstance(losses, str) else None)
    if named:
        check_task(named)
    if model.task == "dual_encoder":
        return model.task
    if named:
        return "retrieval" if named == "dual_encoder" else named
    if records is not None:
        first = next(without_images(records))
        if kind_of(first) == "questions" or (model.task == "vqa" and first.get("questions")):
            return "vqa"
    elif model.task == "vqa":
        return "vqa"
    if chosen := losses or model.losses.active:
        parts = [getattr(loss, "parts", ()) for loss in dict(chosen).values()]  # type: ignore[arg-type]
        return "caption" if any("text_decoder" in needed for needed in parts) else "retrieval"
    return "retrieval" if model.task == "retrieval" else "caption"


def refuse_flags_of_other_tasks(task: str, args: Any) -> None:
    for flag, tasks in TASKS_OF_FLAG.items():
        if task not in tasks and getattr(args, flag) not in (getattr(type(args), flag), ""):
            raise InputError(
                f"--{flag} has no effect on {task}, only on {' and '.join(tasks)}. Leave it out."
            )
