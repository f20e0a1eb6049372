"""Decoding common beginnings once saves arithmetic, and changes no result."""

import random

import pytest
import torch
from transformers import BlipForConditionalGeneration

from hf_multiloss import ImageTextCollator, LanguageModelingLoss
from hf_multiloss.experiment.demo.scenes import WORDS
from tests.benchmarks.stock import as_stock, captioning_loss
from tests.tiny import gradients, records, shaken, tiny


def alike(seed):
    """Of two words, so that captions repeat, begin alike, end alike and begin one another."""
    rng = random.Random(seed)
    return [
        one | {"captions": [" ".join(rng.choices(WORDS[:2], k=rng.randint(1, 5))) for _ in range(1 + n)]}
        for n, one in enumerate(records(1 + seed, seed))
    ]


def with_loss(loss, task=None, **options):
    model, processor = tiny(**options)
    model.set_losses({"only": loss}, task)
    return shaken(model, 0.2), processor


def rows_through(module):
    rows = []
    module.register_forward_hook(lambda _, __, output: rows.append(len(output)))
    return rows


@pytest.mark.parametrize("seed", range(6))
def test_the_loss_and_every_gradient_are_stocks(seed):
    model, processor = with_loss(LanguageModelingLoss(), seed=seed)
    stock, batch = as_stock(BlipForConditionalGeneration, model), ImageTextCollator(processor)(alike(seed))
    projected = rows_through(model.text_decoder.bert.layers[0].crossattention.self["key"])

    mine, theirs = model(**batch).loss, captioning_loss(stock, batch)["lm"]

    assert len(projected) == 1
    torch.testing.assert_close(mine, theirs, rtol=1e-5, atol=0)
    (mine + theirs).backward()
    for name, expected in gradients(stock).items():
        torch.testing.assert_close(model.get_parameter(name).grad, expected, rtol=1e-3, atol=1e-5, msg=name)


@pytest.mark.parametrize("prompt", [[], WORDS[:3]], ids=["no prompt", "prompt"])
@pytest.mark.parametrize("seed", range(6))
def test_each_beginning_of_an_images_captions_is_computed_once(seed, prompt):
    model, processor = with_loss(LanguageModelingLoss())
    collate, data = ImageTextCollator(processor, " ".join(prompt)), alike(seed)
    pairs = [(image, text) for image, one in enumerate(data) for text in one["captions"]]
    beginnings = {(image, *text.split()[:n]) for image, text in pairs for n in range(6)}
    alone = [model(**collate([data[image] | {"captions": [text]}])).loss for image, text in pairs]
    targets = torch.tensor([len(text.split()) + 1 for _, text in pairs])
    in_layer = rows_through(model.text_decoder.bert.layers[0])
    in_head = rows_through(model.text_decoder.cls["predictions"])

    together = model(**collate(data)).loss

    assert (in_layer, in_head) == ([len(beginnings) + len(prompt) * len(data)], [len(beginnings)])
    torch.testing.assert_close(together, (torch.stack(alone) * targets).sum() / targets.sum())


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_gradient_in_half_precision_is_near_that_in_fp32(dtype, checkpointing):
    model, processor = with_loss(LanguageModelingLoss())
    batch, found = ImageTextCollator(processor)(records(4)), []
    for is_half in (False, True):
        with torch.autocast("cpu", dtype, enabled=is_half):
            loss = model.train()(**batch).loss
        loss.backward()
        found.append(torch.cat([one.flatten() for one in gradients(model).values()]))
        model.zero_grad()
        if checkpointing:
            model.activation_checkpointing_enable()

    assert torch.dist(*found) < 5 * torch.finfo(dtype).eps * found[0].norm()
