"""The fast path against stock modules that work pair by pair."""

import pytest
import torch

from hf_multiloss import ImageTextCollator
from tests.benchmarks.stock import StockBaseline, with_the_same_negatives
from tests.tiny import records, three_losses, tiny


@pytest.mark.parametrize("seed", range(5))
def test_losses_and_every_gradient_equal_the_stock_baseline(seed):
    model, processor = tiny(seed)
    model.set_losses(three_losses())
    with torch.no_grad():  # so that encoder and decoder differ, and no bias is zero
        for name, weight in model.named_parameters():
            weight += 0 if name.startswith("losses") else 0.05 * torch.randn_like(weight)
    stock = StockBaseline(model)
    batch = ImageTextCollator(processor)(records(3 + 2 * seed, seed))

    place, draw = with_the_same_negatives(batch, seed)
    mine, theirs = model(**batch, place=place).losses, stock(batch, draw)

    torch.testing.assert_close(mine, theirs, rtol=1e-4, atol=0)
    sum(mine.values()).backward()
    sum(theirs.values()).backward()
    for name, weight in stock.named_parameters():
        torch.testing.assert_close(
            model.get_parameter(name).grad, weight.grad, rtol=1e-3, atol=1e-5, msg=name
        )
