"""Which task a run is for."""

from collections.abc import Mapping, Sequence

from hf_multiloss.data.records import Records, kind_of, without_images
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.objective.loss import Loss
from hf_multiloss.tasks import CAPTION, RETRIEVAL, VQA, Task, task_called


def choose_task(
    given: str | None, model: MultiLossModel, losses: str | Mapping[str, Loss] | None, sets: Sequence[Records]
) -> Task:
    """The one given, else the preset's, else the one that the records, the losses or the model suggest."""
    name = given or (losses if isinstance(losses, str) else None)
    named = task_called(name) if name else None
    if model.task.stock_class is None:
        return model.task
    if named:
        return named if named.stock_class else RETRIEVAL
    first = next(without_images(sets[0])) if sets else None
    if first and kind_of(first) == "questions":
        return VQA
    if model.task.answers and (first is None or first.get("questions")):
        return VQA
    if chosen := losses or model.losses.active:
        parts = [getattr(loss, "parts", ()) for loss in dict(chosen).values()]  # type: ignore[arg-type]
        return CAPTION if any("text_decoder" in needed for needed in parts) else RETRIEVAL
    return CAPTION if model.task.writes else RETRIEVAL
