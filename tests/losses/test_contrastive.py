"""The contrastive loss on given embeddings, against its definition on the whole table of scores."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from hf_multiloss import ContrastiveLoss
from hf_multiloss.losses import blocks


def contrast(images, texts, image_keys, text_keys, **options):
    """The loss, and the accuracy that it logs."""
    logs = {}
    step = SimpleNamespace(
        image_keys=image_keys,
        text_keys=text_keys,
        undrawn_keys={"images": image_keys[:0], "texts": text_keys[:0]},
    )
    features = SimpleNamespace(
        step=step,
        step_image_embeds=images,
        step_text_embeds=texts,
        step_tables={},
        device=images.device,
        log=logs.__setitem__,
    )
    return ContrastiveLoss(**options)(features), logs["accuracy"]


@pytest.mark.parametrize("seed", range(12))
def test_any_block_size_and_any_repeats_give_the_definition(seed, monkeypatch):
    torch.manual_seed(seed)
    pairs = 1 + 3 * seed
    monkeypatch.setattr(blocks, "SCORES_AT_ONCE_ON_CPU", [1, 4 * pairs, 2**20][seed % 3])
    image_keys, text_keys = torch.randint(pairs, (2, pairs)) * 2**50
    images, texts = leaves = [torch.randn(pairs, 5).double().requires_grad_() for _ in range(2)]
    held = set(zip(image_keys.tolist(), text_keys.tolist(), strict=True))
    right = torch.tensor(
        [[(one, other) in held for other in text_keys.tolist()] for one in image_keys.tolist()]
    )
    table = images @ texts.T / 0.25
    rows = [*zip(table, right, strict=True), *zip(table.T, right.T, strict=True)]
    expected = torch.stack(
        [scores.logsumexp(0) - scores[is_right].mean() for scores, is_right in rows]
    ).mean()

    found, accuracy = contrast(images, texts, image_keys, text_keys, temperature=0.25)

    torch.testing.assert_close(*((one, *torch.autograd.grad(one, leaves)) for one in (found, expected)))
    assert accuracy == pytest.approx(
        sum(bool(is_right[scores.argmax()]) for scores, is_right in rows) / len(rows)
    )


@pytest.mark.parametrize("at_once", [20, 2**20])
def test_autocast_does_not_round_the_scores(at_once, monkeypatch):
    monkeypatch.setattr(blocks, "SCORES_AT_ONCE_ON_CPU", at_once)
    images, texts = (F.normalize(1 + 0.01 * torch.randn(9, 16)).requires_grad_() for _ in range(2))
    found = []
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            loss, _ = contrast(images, texts, torch.arange(9), torch.arange(9), temperature=0.001)
        found.append((loss, *torch.autograd.grad(loss, (images, texts))))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_large_step_keeps_no_scores_for_the_backward_pass(monkeypatch):
    images, texts = (torch.randn(100, 2, requires_grad=True) for _ in range(2))

    def kept(at_once):
        monkeypatch.setattr(blocks, "SCORES_AT_ONCE_ON_CPU", at_once)
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda one: shapes.append(one.shape) or one, lambda one: one
        ):
            contrast(images, texts, torch.arange(100), torch.arange(100))
        return [shape for shape in shapes if shape[1:] == (100,) and shape[0] > 2]

    assert (bool(kept(10_000)), kept(300)) == (True, [])
