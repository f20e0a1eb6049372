"""The contrastive loss on given embeddings, beside `open_clip`'s.

It needs `pip install --no-deps open_clip_torch`.
"""

import importlib
import importlib.util
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
import torch.nn.functional as F

from hf_multiloss import ContrastiveLoss
from hf_multiloss.objective.objective import Objective
from hf_multiloss.objective.step import Step
from hf_multiloss.training.plan.memory import PeakMemory
from tests.benchmarks.timing import DEVICE, Row, in_turns

WIDTH = 256


def rows(options):
    clip_loss = _clip_loss()
    for pairs, is_target in ((8192, True), (256, False)):
        torch.manual_seed(options.seed)
        leaves = [torch.randn(pairs, WIDTH, device=DEVICE, requires_grad=True) for _ in ("images", "texts")]
        sides = [partial(_with_gradients, make(*leaves), leaves) for make in (clip_loss, _our_loss)]
        torch.testing.assert_close(*(side() for side in sides), rtol=1e-4, atol=1e-8)
        work = f"Contrastive loss against `open_clip`, {pairs:,} pairs"
        yield Row(work, *in_turns(*sides, options.rounds), 1.0 if is_target else None)
        if is_target:
            yield Row("Its peak memory", *([_peak_megabytes(side)] for side in sides), 2.0, "MB")


def _with_gradients(compute, leaves):
    value = compute()
    return value, *torch.autograd.grad(value, leaves)


def _our_loss(images, texts):
    objective = Objective({})
    objective.replace({"itc": ContrastiveLoss().to(DEVICE)}, WIDTH, tuple, {})
    towers = SimpleNamespace(
        encode_images=lambda _: SimpleNamespace(states=images[:, None]),
        project_images=lambda *_: images,
        project_texts=lambda *_: texts,
    )
    numbers = torch.arange(len(images), device=DEVICE)
    batch = dict.fromkeys(("pixel_values", "image_of_text", "image_keys", "text_keys"), numbers)
    batch |= dict.fromkeys(("input_ids", "attention_mask"), torch.ones_like(numbers)[:, None])
    return lambda: objective(towers, batch, Step([batch | {"filler": False}], 0).places[0], None, False).loss


def _clip_loss():
    """Its module alone, since the package's models need torchvision."""
    if (spec := importlib.util.find_spec("open_clip")) is None:
        raise ModuleNotFoundError(name="open_clip")
    absent = dict.fromkeys(("torchvision.ops.misc", "open_clip.layers"), MagicMock())
    with patch.dict(sys.modules, absent, open_clip=importlib.util.module_from_spec(spec)):
        loss = importlib.import_module("open_clip.loss").ClipLoss()
    scale = torch.tensor(1 / 0.07, device=DEVICE, requires_grad=True)
    return lambda images, texts: lambda: loss(F.normalize(images), F.normalize(texts), scale)


def _peak_megabytes(work):
    with PeakMemory() as memory:
        work()
    return memory.peak / 1e6
