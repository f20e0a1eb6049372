"""Measuring, now and then, how hard and which way each loss pulls on the weights that they share."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_multiloss.common.precision import autocast
from hf_multiloss.common.transfers import upload_batch
from hf_multiloss.models.base import HEADS
from hf_multiloss.objective.autograd import leaving_no_trace, standing_in
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.weights.sketch import GradientSketches, shared_by

# As (measurements of a short run, most steps between two). One costs about two steps.
WATCHING, STEERING = (4, 100), (20, 20)
FP16_SCALES = (2.0**12, 2.0**4, 2.0**-4)  # as a gradient scaler would: the first that does not overflow


class Measurement(NamedTuple):
    """Of one step's unweighted gradients."""

    norms: dict[str, float]
    cosines: dict[tuple[str, str], float]  # of each pair that has one

    @classmethod
    def of(cls, losses: Iterable[str], gram: Tensor) -> "Measurement":
        norms = dict(zip(losses, gram.diagonal().sqrt().tolist(), strict=True))
        cosines = {
            (one, other): float(gram[first, second]) / lengths
            for (first, one), (second, other) in combinations(enumerate(norms), 2)
            if (lengths := norms[one] * norms[other])
        }
        return cls(norms, cosines)

    def logs(self, weights: Mapping[str, float]) -> dict[str, float]:
        norms = {f"grad_norm_{name}": weights[name] * norm for name, norm in self.norms.items()}
        return norms | {f"cosine_{one}_vs_{other}": value for (one, other), value in self.cosines.items()}


def is_due(step: int, total: int, args: MultiLossArguments) -> bool:
    """`step` counts from 1. Balancing starts at once, since the first steps are the worst to get wrong."""
    balances = args.loss_balancing == "gradient"
    count, longest = STEERING if balances else WATCHING
    interval = max(1, min(total // count, longest)) if args.monitor_steps is None else args.monitor_steps
    return interval > 0 and (step % interval == 0 or (balances and step == 1))


def measure(model: Any, batches: Sequence[dict[str, Any]], args: MultiLossArguments) -> Measurement | None:
    """`batches` are this process's, each with its place. Every process must call it.

    It is a pass of its own, on stand-ins for the weights, so DDP, ZeRO and the optimizer never notice it.
    None if the losses share no weight, or a gradient is not finite.
    """
    for scale in FP16_SCALES if args.precision == "fp16" else (1.0,):
        tables = [(step := batch["place"].step, dict(step.embeddings)) for batch in batches]
        with leaving_no_trace(model):
            sketches = _sketch(model, batches, args, scale)
        for step, embeddings in tables:
            step.embeddings = embeddings
        if sketches is None:
            break
        if (gram := sketches.gram() / scale**2).isfinite().all():
            return Measurement.of(model.losses.active, gram)
    return None


def _sketch(
    model: Any, batches: Sequence[dict[str, Any]], args: MultiLossArguments, scale: float
) -> GradientSketches | None:
    copies = {
        weight: weight.detach().requires_grad_() for weight in model.parameters() if weight.requires_grad
    }
    # Not a head that two losses share: no warm-up holds its gradient back, so it would drown the towers'.
    heads = {weight for part in HEADS if (head := getattr(model, part, None)) for weight in head.parameters()}
    in_towers = [copy for weight, copy in copies.items() if weight not in heads]
    names = model.named_parameters(remove_duplicate=False)
    sketches = None
    # Around the backward passes too, in which checkpointing runs the layers again.
    with standing_in(model, {name: copies[weight] for name, weight in names if weight in copies}):
        for batch in batches:
            with autocast(args.device, args.precision):
                losses = model(**upload_batch(batch, args.device)).losses
            if sketches is None:
                if not (shared := shared_by(losses, in_towers)):
                    return None
                sketches = GradientSketches(losses, shared)
            for name, value in losses.items():
                if value.requires_grad:
                    sketches.add(
                        name, torch.autograd.grad(value * scale, shared, retain_graph=True, allow_unused=True)
                    )
            del losses, value  # or their graph would last through the next micro-batch's forward pass
    return sketches
