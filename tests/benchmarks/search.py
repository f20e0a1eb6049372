"""Beam search with the large captioner, beside stock BLIP."""

from functools import partial

import torch
from transformers import BlipForConditionalGeneration

from tests.benchmarks.full_size import caption_batch, full_size_blip
from tests.benchmarks.stock import as_stock
from tests.benchmarks.timing import DEVICE, Row, in_turns, on_this_device, seconds

TOKENS = 13  # a COCO caption's median, with its [SEP]


@torch.no_grad()
def rows(options):
    ours = full_size_blip("large", options.layers, ["lm"]).to(DEVICE).eval()
    stock = as_stock(BlipForConditionalGeneration, ours)
    settings = {"num_beams": 3, "min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    for images, target in on_this_device(cpu={4: 1.5, 1: None}, gpu={16: 2.0, 1: None}).items():
        pixels = caption_batch(images, 1, options.seed)["pixel_values"].to(DEVICE)
        sides = [partial(model.generate, pixel_values=pixels, **settings) for model in (stock, ours)]
        stock_tokens, our_tokens = (side() for side in sides)
        assert torch.equal(stock_tokens, our_tokens)
        times, vision = in_turns(*sides, options.rounds), seconds(partial(ours.image_states, pixels))
        notes = f"the vision tower is {vision / min(times[1]):.0%} of ours"
        yield Row(f"Beam search, large, {images} image{'s' * (images > 1)}", *times, target, notes=notes)
