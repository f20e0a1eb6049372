"""The solvers on states of a known structure: a large common mean, and a little that both sides share."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hf_multiloss.fitting import classes, projections
from hf_multiloss.fitting.classes import solve_classes
from hf_multiloss.fitting.projections import Pairs, solve_projections


def pairs_of(images, seed=0, shared=1.0, noise=0.5):
    """Two texts for each image. Every seed has the same towers."""
    towers, draw = torch.Generator().manual_seed(99), torch.Generator().manual_seed(seed)
    meanings, rows = torch.randn(images, 6, generator=draw), torch.arange(images).repeat_interleave(2)

    def states(meant, width):
        mean, mixing = 20 * torch.randn(width, generator=towers), torch.randn(6, width, generator=towers)
        return (
            mean + shared * meant @ mixing + noise * torch.randn(len(meant), width, generator=draw)
        ).double()

    return Pairs(states(meanings, 24), states(meanings[rows], 20), rows, F.one_hot(rows).T.bool())


def recall(found, pairs):
    return float((pairs.cosines(*found[:2]).argmax(0) == pairs.image_of_text).double().mean())


@pytest.mark.parametrize(("images", "least"), [(16, 0.4), (300, 0.85)])
def test_projections_rank_pairs_that_they_never_saw(images, least):
    assert recall(solve_projections(pairs_of(images), 8, seed=0), pairs_of(40, seed=1)) > least


def test_the_scores_are_those_of_ridge_cca_by_cholesky_factors(monkeypatch):
    monkeypatch.setattr(projections, "IMAGE_RIDGES", (2.0,))
    monkeypatch.setattr(projections, "TEXT_RIDGES", (0.2,))
    pairs = pairs_of(50)
    images, texts = (
        one.numpy() - one.numpy().mean(0) for one in (pairs.images[pairs.image_of_text], pairs.texts)
    )

    def whitening(rows, ridge):
        covariance = rows.T @ rows / len(rows)
        damped = covariance + ridge * covariance.diagonal().mean() * np.eye(len(covariance))
        return np.linalg.inv(np.linalg.cholesky(damped)).T

    first, second = images @ whitening(images, 2.0), texts @ whitening(texts, 0.2)
    left, correlations, right = np.linalg.svd(first.T @ second, full_matrices=False)
    sides = [torch.tensor(side[:, :5] * correlations[:5]) for side in (first[::2] @ left, second @ right.T)]

    found = solve_projections(pairs, 5, seed=0)
    torch.testing.assert_close(pairs.cosines(*found[:2]), F.normalize(sides[0]) @ F.normalize(sides[1]).T)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("width", [4, 64])
def test_rounding_of_the_states_changes_no_weight(seed, width):
    pairs = pairs_of(16, seed)
    rounded = pairs._replace(images=pairs.images.float().double(), texts=pairs.texts.float().double())
    exact, other = (solve_projections(one, width, seed=3) for one in (pairs, rounded))
    for one, twin in zip(exact[:2], other[:2], strict=True):
        assert (one.weight - twin.weight).norm() < 1e-4 * one.weight.norm()


def test_the_temperature_suits_new_pairs_and_not_those_that_were_fitted():
    fitted, new = pairs_of(40, noise=3), pairs_of(2000, seed=1, noise=3)
    found = solve_projections(fitted, 8, seed=0)
    groups = [new.among(torch.arange(2000) // 10 == group) for group in range(200)]
    cosines = torch.cat([group.cosines(*found[:2]).T for group in groups])
    tried = torch.linspace(0.02, 0.5, 49)
    best = min(tried, key=lambda one: F.cross_entropy(cosines / one, new.image_of_text % 10))
    assert found.temperature == pytest.approx(float(best), rel=0.4)


def test_only_states_that_share_something_beat_guessing():
    found = [solve_projections(pairs_of(200, shared=shared), 8, seed=0).beats_guessing for shared in (0, 1)]
    assert found == [False, True]


@pytest.mark.parametrize("noise", [0, torch.nan])
def test_states_that_are_all_alike_or_not_finite_give_no_projections(noise):
    assert solve_projections(pairs_of(200, shared=0, noise=noise), 8, seed=0) is None


def test_a_rival_is_replaced_only_if_it_is_worse():
    few = pairs_of(24, noise=2)
    good = solve_projections(pairs_of(3000, seed=1, noise=2), 8, seed=0)
    drifted = good.texts._replace(bias=good.texts.bias + 3 * good.texts(few.texts).std())
    assert solve_projections(few, 8, 0, rival=good[:2]) is None
    assert solve_projections(few, 8, 0, rival=[good.images, drifted]) is not None


def two_classes(count, seed, gap):
    draw = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) // 4 % 2
    return (30 + torch.randn(count, 40, generator=draw) + gap * labels[:, None] / 40**0.5).double(), labels


@pytest.mark.parametrize("gap", [2, 4])
def test_probabilities_are_calibrated_on_new_rows(gap):
    head = solve_classes(*two_classes(120, 0, gap), torch.arange(120), 2)
    states, labels = two_classes(5000, 1, gap)
    confidence, chosen = head(states).softmax(1).max(1)
    accuracy, best_possible = (chosen == labels).double().mean(), torch.special.ndtr(torch.tensor(gap / 2))
    assert accuracy > best_possible - 0.08
    assert float(confidence.mean()) == pytest.approx(float(accuracy), abs=0.06)


def test_rows_that_tell_nothing_give_no_head():
    assert solve_classes(*two_classes(120, 0, gap=0), torch.arange(120), 2) is None


def test_a_class_head_is_a_multiple_of_ridge_regression_and_absent_classes_get_nothing(monkeypatch):
    monkeypatch.setattr(classes, "RIDGES", (0.5,))
    states, labels = two_classes(32, 0, gap=3)
    centred = states - states.mean(0)
    ridge = 0.5 * centred.square().mean() * len(states) * torch.eye(40)
    expected = torch.linalg.solve(centred.T @ centred + ridge, centred.T @ labels.double())

    head = solve_classes(states, 3 * labels, torch.arange(32), 5)

    torch.testing.assert_close(F.normalize(head.weight[3], dim=0), F.normalize(expected, dim=0))
    assert not head.weight[[1, 2, 4]].any()
