"""The threshold, the folds and the search for lookalikes, on data whose truth is known."""

import io
import math
import random

import pytest
import torch
from PIL import Image, ImageEnhance

from hf_multiloss.auditing.evidence import FEWEST_IMAGES, IMAGES_AT_ONCE, mixed_batches
from hf_multiloss.auditing.lookalikes import lookalikes, signatures_of
from hf_multiloss.auditing.threshold import Threshold
from hf_multiloss.fitting.crossing import CrossedProjections
from hf_multiloss.fitting.projections import Pairs


def threshold_of(scores):
    return Threshold.of(scores, torch.randn(len(scores), dtype=torch.float64))


def drawn(wrong_share, gap, count=20_000):
    torch.manual_seed(0)
    is_wrong = torch.rand(count) < wrong_share
    return torch.randn(count, dtype=torch.float64) + gap * ~is_wrong, is_wrong


@pytest.mark.parametrize(("wrong_share", "gap"), [(0.15, 4), (0.4, 4), (0.6, 3), (0.15, 2.5)])
def test_the_threshold_is_bayes_and_foretells_its_false_alarms(wrong_share, gap):
    scores, is_wrong = drawn(wrong_share, gap)
    threshold = threshold_of(scores)

    assert threshold.score == pytest.approx(
        gap / 2 + math.log(wrong_share / (1 - wrong_share)) / gap, abs=0.1
    )
    assert threshold.false_alarms == pytest.approx(int((scores[~is_wrong] < threshold.score).sum()), rel=0.2)


@pytest.mark.parametrize("gap", [0.8, 2, 4])
def test_clean_data_keeps_99_percent_however_weak_the_judge(gap):
    scores, _ = drawn(0, gap)
    assert (scores < threshold_of(scores).score).float().mean() < 0.01


def test_a_lone_wrong_caption_is_found_and_all_wrong_ones_are_no_verdict():
    assert threshold_of(torch.cat([drawn(0, 4.5, 200)[0], torch.tensor([0.8])])).suspects(0.8)
    assert not threshold_of(drawn(1, 4)[0]).suspects(-9)


def test_projections_find_a_true_link_and_learn_no_pair_by_heart():
    torch.manual_seed(0)
    images, noise = torch.randn(2, 200, 64, dtype=torch.float64)
    rows = torch.arange(200)

    def mean_cosine(texts):
        pairs = Pairs(images, texts, rows, torch.eye(200, dtype=torch.bool))
        return CrossedProjections.of(pairs, rows).cosines(images, texts, rows).mean()

    assert mean_cosine(images + 0.3 * noise) > 0.8 / 2  # at their usual length, embeddings count half
    assert abs(mean_cosine(noise)) < 0.05


@pytest.mark.parametrize("count", [*range(FEWEST_IMAGES, 26), 1001])
def test_every_image_is_in_one_batch_with_enough_others(count):
    batches = mixed_batches(count)
    assert sorted(index for batch in batches for index in batch) == list(range(count))
    assert all(FEWEST_IMAGES <= len(batch) <= IMAGES_AT_ONCE for batch in batches)


def test_lookalikes_are_those_that_comparing_each_with_each_finds():
    torch.manual_seed(0)
    cells = torch.randn(5000, 144, 3)
    cells[-100:] = cells[:100] + 0.22 * torch.randn(100, 144, 3)  # a correlation near 0.975
    found = lookalikes((128 + 20 * cells).byte())
    assert sorted(found) == [[row, 4900 + row] for row in range(100)]


def test_a_photograph_is_known_again_when_shrunk_recompressed_or_brightened(shared):
    files = random.Random(0).sample(sorted((shared / "data/flickr8k/images").iterdir()), 60)
    photos = [Image.open(file) for file in files]
    photos[0].reduce(2).save(jpeg := io.BytesIO(), "JPEG", quality=40)
    photos += [Image.open(jpeg), ImageEnhance.Brightness(photos[1]).enhance(1.2)]
    photos += [Image.new("RGB", (50, 50), colour) for colour in ("white", "red")]

    assert lookalikes(signatures_of(photos)) == [[0, 60], [1, 61]]
