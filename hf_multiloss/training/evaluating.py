"""One pass over an evaluation set: each loss, and a caption for each record."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import send_to_device

from hf_multiloss.inference.captioning import write_captions
from hf_multiloss.objective.processes import gather_rounds
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.batches import StepLoader, place_in_step
from hf_multiloss.training.hardware import autocast
from hf_multiloss.training.loss_log import LossLog


@torch.no_grad()
def losses_and_captions(
    model: Any, processor: Any, loader: StepLoader, args: MultiLossArguments, on_batch: Callable[[], Any]
) -> tuple[dict[str, float], list[str]]:
    """The same in every process, with the captions in the records' order, if it writes any."""
    model.eval()
    writes = model.text_decoder is not None and not args.prediction_loss_only
    log, written = LossLog(), []
    with autocast(args.device, args.precision):
        for number, batches in enumerate(loader.steps()):
            for batch in batches:  # once, for the losses and the captions
                batch["image_states"] = model.vision_model(batch["pixel_values"].to(args.device))
            places = place_in_step(model, batches, args, number, model.losses.looks_across_step)
            log.count_step(places[0].step.counts["pairs"])
            for batch, place in zip(batches, places, strict=True):
                log.add(model(**send_to_device(batch, args.device), place=place).losses)
                wanted = writes and place.pairs
                captions = write_captions(model, processor, batch["image_states"]) if wanted else []
                written.append([caption.text for caption in captions])
                on_batch()

    losses = log.take_means()
    losses["loss"] = sum(loss.weight * losses[f"loss_{name}"] for name, loss in model.losses.active.items())
    return losses, [text for batch in gather_rounds(written) for text in batch]
