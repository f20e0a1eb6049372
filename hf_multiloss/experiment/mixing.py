"""A model between the starting and the trained one, which has forgotten less (Wortsman et al. 2022)."""

import os

import torch

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.folders import is_in_use, user_path
from hf_multiloss.common.staging import staged
from hf_multiloss.models.blip import MultiLossBlip
from hf_multiloss.models.pretrained import load_processor
from hf_multiloss.training.checkpoints.run_folder import explaining_failed_writes


@torch.no_grad()
def mix(
    start: str | os.PathLike, trained: str | os.PathLike, output_dir: str | os.PathLike, share: float = 0.25
) -> list[str]:
    """Moves the trained weights that `share` of the way back to the start, and saves them.

    Gives the parts that no longer work: those that the run built, since they fit only the trained towers.
    """
    folder = user_path(output_dir)
    if not 0 <= share <= 1:
        raise InputError(f"The starting model's share is {share}. Give 0 to 1.")
    if is_in_use(folder):
        raise InputError(f'"{folder}" is not empty. Give a new folder.')
    first, model = map(MultiLossBlip.from_pretrained, (start, trained))
    first.set_image_size(model.config.vision_config.image_size, load_processor(start))
    contents = model.contents
    built = [part for part in contents.parts if model.is_trained(part) and not first.is_trained(part)]
    if first.task != model.task or set(built) & set(model.task.stock_parts):
        raise InputError(
            f'"{start}" is a {first.task} model and "{trained}" a {model.task} one. Give two of a kind.'
        )

    originals, done = dict(first.named_parameters(remove_duplicate=False)), set()
    for name, weight in model.named_parameters(remove_duplicate=False):
        if name in originals and name.partition(".")[0] not in (*built, "losses") and weight not in done:
            original = originals[name]
            # Tokens that the run added have no start, and stay as they are.
            own = weight[: len(original)] if len(weight) == model.config.text_config.vocab_size else weight
            if own.shape != original.shape:
                raise InputError(f'"{trained}" was not trained from "{start}": {name} has another shape.')
            own.lerp_(original, share)
            done.add(weight)
    contents.untrained, contents.run = sorted({*contents.untrained, *built}), None
    contents.forget_scores()
    with explaining_failed_writes(folder), staged(folder) as stage:
        for part in (model, load_processor(trained)):
            part.save_pretrained(stage)
    return built
