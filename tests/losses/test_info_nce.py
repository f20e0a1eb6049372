"""The blockwise terms against the whole table of scores."""

import pytest
import torch
import torch.nn.functional as F

from hf_multiloss.losses import blocks, info_nce


@pytest.mark.parametrize("seed", range(12))
def test_any_block_size_and_any_repeats_give_the_cross_entropy_of_the_whole_table(seed, monkeypatch):
    torch.manual_seed(seed)
    pairs = 1 + 3 * seed
    monkeypatch.setattr(blocks, "SCORES_AT_ONCE_ON_CPU", [1, 4 * pairs, 2**20][seed % 3])
    monkeypatch.setattr(info_nce, "MOST_SCORES_KEPT", [0, pairs**2 // 2, pairs**2 - 1, pairs**2][seed % 4])
    image_keys, text_keys = torch.randint(pairs, (2, pairs)) * 2**50
    images, texts = leaves = [(3 * torch.randn(pairs, 5).double()).requires_grad_() for _ in range(2)]
    held = set(zip(image_keys.tolist(), text_keys.tolist(), strict=True))
    right = torch.tensor(
        [[(one, other) in held for other in text_keys.tolist()] for one in image_keys.tolist()]
    )
    ways = [(images, texts, image_keys, text_keys, right), (texts, images, text_keys, image_keys, right.T)]

    for softmax, way in zip(info_nce.softmax_both_ways(images, texts), ways, strict=True):
        queries, items, keys, partners, is_right = way
        positives, scores = info_nce.Positives(keys, keys, partners, images.device), queries @ items.T
        losses = (
            (softmax.log_total - (queries * positives.mean_of(items)).sum(1)).mean(),
            F.cross_entropy(scores, F.normalize(is_right.double(), p=1)),
        )

        torch.testing.assert_close(
            *((one, *torch.autograd.grad(one, leaves, retain_graph=True)) for one in losses)
        )
        assert torch.equal(softmax.best, scores.argmax(1))
        assert torch.equal(positives.include(softmax.best), is_right[range(pairs), scores.argmax(1)])


def test_autocast_does_not_round_the_scores():
    images, texts = (F.normalize(1 + 0.01 * torch.randn(9, 16)).requires_grad_() for _ in range(2))
    found = []
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            total = sum(one.log_total.sum() for one in info_nce.softmax_both_ways(1000 * images, texts))
            found.append((total, *torch.autograd.grad(total, (images, texts))))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_no_more_scores_are_kept_than_the_bound(monkeypatch):
    monkeypatch.setattr(blocks, "SCORES_AT_ONCE_ON_CPU", 300)
    monkeypatch.setattr(info_nce, "MOST_SCORES_KEPT", 1000)
    rows, columns = (torch.randn(100, 2, requires_grad=True) for _ in range(2))

    log_total = info_nce.softmax_both_ways(rows, columns)[0].log_total

    assert sum(one.numel() for one in log_total.grad_fn.saved_tensors if one.shape[1:] == (100,)) == 900
