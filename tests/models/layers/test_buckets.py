"""Shapes that are rounded up for CUDA graphs change no result."""

import pytest
import torch

from hf_multiloss.models.layers.text import TextTower
from hf_multiloss.objective.step import Step
from tests.benchmarks.full_size import caption_batch
from tests.benchmarks.random_data import BERT_TOKENS
from tests.tiny import gradients, questions, records, shaken, trainer_for


def pad_to_buckets(model, pads=True):
    for module in model.modules():
        if isinstance(module, TextTower):
            module.pads_to_buckets = pads


@pytest.mark.parametrize(("task", "data"), [("caption", records), ("vqa", questions)])
@pytest.mark.parametrize("images", [1, 7, 20])
def test_the_gradient_stays(tmp_path, task, data, images):
    trainer = trainer_for(tmp_path, data(images, seed=images), None, task)
    model, batch, found = shaken(trainer.model).train(), trainer.data_collator(data(images, seed=images)), []
    for pads in (False, True):
        pad_to_buckets(model, pads)
        model.zero_grad()
        model(**batch, place=Step([batch], seed=0).places[0]).loss.backward()
        found.append(gradients(model))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)


def test_forty_default_steps_have_few_shapes(tmp_path):
    model, shapes = trainer_for(tmp_path, records(8)).model.train(), set()
    model.resize_token_embeddings(BERT_TOKENS)
    pad_to_buckets(model)

    def note(_, inputs):
        tokens, routing = inputs[:2]
        grids = filter(None, (routing.keys_by_text, routing.queries_by_image))
        shapes.add((len(tokens), *((grid.groups, len(grid.token_of_cell)) for grid in grids)))

    for tower in (model.text_encoder, model.text_decoder.bert):
        tower.layers[0].register_forward_pre_hook(note)
    with torch.no_grad():
        for seed in range(40):
            batch = caption_batch(8, 1, seed) | {"pixel_values": torch.randn(8, 3, 24, 24)}
            model(**batch)
    assert len(shapes) <= 12  # of 120 calls
