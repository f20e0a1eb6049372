"""Making a step fit the device. Checkpointing and smaller micro-batches leave its gradient as it is."""

import heapq
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.precision import autocast
from hf_multiloss.common.processes import from_all_processes
from hf_multiloss.common.transfers import upload_batch
from hf_multiloss.data.records import Records, without_images
from hf_multiloss.objective.autograd import leaving_no_trace
from hf_multiloss.objective.step import Step
from hf_multiloss.tasks import TextKind
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.hardware.device import (
    GIB,
    free_device_bytes,
    is_out_of_memory,
    release_cached_memory,
)
from hf_multiloss.training.hardware.zero import zero_stage
from hf_multiloss.training.weights.sketch import SKETCH_SIZE

USABLE_SHARE = 0.9  # the rest is for the allocator's gaps, kernel workspaces and the draw of negatives


class MicroBatches(NamedTuple):
    per_device_train_batch_size: int
    gradient_accumulation_steps: int
    per_device_eval_batch_size: int
    activation_checkpointing: bool

    @classmethod
    def asked(cls, args: MultiLossArguments) -> "MicroBatches":
        sizes = args.per_device_train_batch_size, args.gradient_accumulation_steps
        return cls(*sizes, args.per_device_eval_batch_size, bool(args.checkpointing))


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made under it held at one time, on any device."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._held = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)


class PeakOnCuda:
    """The same by torch's own counter, which also sees the kernels' workspaces."""

    def __enter__(self) -> Self:
        torch.cuda.reset_peak_memory_stats()
        self._held = torch.cuda.memory_allocated()
        return self

    def __exit__(self, *_: Any) -> None:
        self.peak = torch.cuda.max_memory_allocated() - self._held


def state_bytes(model: Any, processes: int = 1, stage: int = 0, offload: bool = False) -> float:
    """What one process holds all the time: fp32 weights, gradients and AdamW's two moments."""
    weights, trained = _weight_bytes(model)
    if not stage:
        return weights + trained * (3 + (processes > 1))  # DDP copies the gradients into its buckets
    optimizer = 0 if offload else 3 * trained / processes  # ZeRO keeps a master copy beside the moments
    return weights / (processes if stage == 3 else 1) + trained / (processes if stage > 1 else 1) + optimizer


def monitor_bytes(model: Any, stage: int = 0) -> float:
    """What a measurement needs beyond a step: its sketches, and whole what ZeRO holds only in shards."""
    weights, trained = _weight_bytes(model)
    sketches = min(4 * SKETCH_SIZE, trained) * (2 * len(model.losses.active) + 2)
    return sketches + trained * (stage > 1) + weights * (stage == 3)


def activation_bytes(
    model: Any, batch: dict[str, Any], precision: str, checkpointing: bool, compared_texts: int | None = None
) -> float:
    """The peak of one forward and backward pass above `state_bytes`. It leaves the model as it was."""
    was_training, was_checkpointing = model.training, model.is_activation_checkpointing
    place = Step([batch], seed=0, texts_per_image=compared_texts).places[0]
    if checkpointing and not was_checkpointing:
        model.activation_checkpointing_enable()
    try:
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        with leaving_no_trace(model), (PeakOnCuda if model.device.type == "cuda" else PeakMemory)() as memory:
            model.losses.start_step(model)  # so that a teacher counts
            with autocast(model.device, precision):
                loss = model.train()(**upload_batch(batch, model.device), place=place).loss
            loss.backward()
        return memory.peak
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return math.inf
    finally:
        model.train(was_training).zero_grad()
        if not was_checkpointing:
            model.activation_checkpointing_disable()


def fit_to_memory(model: Any, records: Records, collate: Callable, args: MultiLossArguments) -> MicroBatches:
    """Tries the heaviest records, and gives the first way in which they fit."""
    asked = MicroBatches.asked(args)
    limit = args.memory_limit_gb * GIB if args.memory_limit_gb else free_device_bytes(model)
    if limit is None:
        return asked
    offload = bool(args.deepspeed_plugin and args.deepspeed_plugin.hf_ds_config.is_offload())
    state = state_bytes(model, args.world_size, zero_stage(args), offload)
    if args.monitor_steps != 0 and len(model.losses.active) > 1:
        state += monitor_bytes(model, zero_stage(args))
    heaviest = _heaviest(
        records, model.task.texts, args.per_device_train_batch_size, args.max_texts_per_image
    )
    needed = state / USABLE_SHARE
    for way in _ways(asked, args):
        size, rounds, _, checkpointing = way
        if state / USABLE_SHARE <= limit:
            batch = _all_distinct(collate(heaviest[:size]), model)
            batch.pop("faults", None)  # the run reports them when it meets them
            batch["filler"] = torch.tensor(False)
            peak = activation_bytes(
                model, batch, args.precision, checkpointing, args.compared_texts_per_image
            )
            needed = (state + peak) / USABLE_SHARE
            if needed > limit:
                release_cached_memory()
        if all(from_all_processes(needed <= limit)):
            if way != asked:
                args.say(
                    f"To fit {limit / GIB:.3g} GB, this run uses --per_device_train_batch_size {size} "
                    f"--gradient_accumulation_steps {rounds} --activation_checkpointing {checkpointing}, "
                    f"which needs about {needed / GIB:.3g} GB. A step still has {args.records_per_step} "
                    "images and the same gradient."
                )
            return way
    need = f"at least {needed / GIB:.3g} GB" if math.isfinite(needed) else "more"
    raise InputError(
        f"The device has {limit / GIB:.3g} GB free, but training needs {need}. Try --use_peft, "
        "--freeze_vision, a smaller --image_size, --max_texts_per_image 1, or ZeRO offload with "
        "accelerate_configs/zero2_offload.yaml. --memory_limit_gb overrides the free memory."
    )


def _weight_bytes(model: Any) -> tuple[int, int]:
    """Of all weights, and of those that train."""
    sizes = [(4 * weight.numel(), weight.requires_grad) for weight in model.parameters()]
    return sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)


def _ways(asked: MicroBatches, args: MultiLossArguments) -> Iterator[MicroBatches]:
    yield asked
    whole, rounds, evaluated, _ = asked
    checkpointing = args.checkpointing is not False
    if checkpointing != asked.activation_checkpointing:
        yield asked._replace(activation_checkpointing=checkpointing)
    if args.exact_accumulation:  # otherwise a smaller micro-batch has fewer negatives
        for size in (size for size in range(whole // 2, 0, -1) if whole % size == 0):
            yield MicroBatches(size, rounds * whole // size, min(evaluated, size), checkpointing)


def _heaviest(records: Records, kind: TextKind, count: int, most_texts: int | None) -> list[dict[str, Any]]:
    longest = [
        sorted(record[kind], key=_size, reverse=True)[:most_texts] for record in without_images(records)
    ]
    chosen = heapq.nlargest(count, range(len(longest)), key=lambda index: sum(map(_size, longest[index])))
    return [{**records[index], kind: longest[index]} for index in chosen]


def _all_distinct(batch: dict[str, Any], model: Any) -> dict[str, Any]:
    """Equal texts and equal beginnings are computed once, but other records may have none."""
    vocabulary = model.config.text_config.vocab_size
    for name in {"input_ids", "answer_ids"} & set(batch):
        batch[name][:, 1:2] = torch.arange(len(batch[name]))[:, None] % vocabulary
    return batch | {name: torch.arange(len(batch[name])) for name in ("image_keys", "text_keys")}


def _size(text: Any) -> int:
    """Characters of a caption, or of a question with its answers."""
    return len(text) if isinstance(text, str) else len(text["question"]) + sum(map(len, set(text["answers"])))


def _storages(tree: Any) -> dict[int, Any]:
    storages = [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return {id(storage): storage for storage in storages}
