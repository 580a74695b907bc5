"""The greedy choices, against trying every one."""

import itertools

import numpy as np
import pytest

from precision_lab.analysis.knapsack import best_within, cheap_cover
from precision_lab.questions.allowances import AIM, Attempt, next_allowance


def test_a_mix_fits_and_is_nearly_the_best():
    rng, rows, ratios = np.random.default_rng(0), np.arange(7), []
    every = np.array(list(itertools.product(range(3), repeat=len(rows))))
    for _ in range(50):
        sizes = rng.integers(10, 30, (len(rows), 1)) * np.array([4, 5, 8])
        errors = rng.lognormal(size=(len(rows), 1)) * rng.uniform(0.5, 1.5, sizes.shape) * [1, 0.25, 0.004]
        most = rng.integers(sizes[:, 0].sum(), sizes[:, 2].sum())
        choice, fitting = best_within(errors, sizes, most), every[sizes[rows, every].sum(1) <= most]
        assert sizes[rows, choice].sum() <= most
        ratios.append(errors[rows, choice].sum() / errors[rows, fitting].sum(1).min())
    assert np.median(ratios) == pytest.approx(1) and np.mean(ratios) < 1.05


def test_a_mix_avoids_what_is_not_finite_and_what_is_larger_for_nothing():
    errors, sizes = np.array([[np.inf, 2, np.inf], [1, 1, 3]]), np.array([[1, 2, 3], [5, 4, 4]])
    assert best_within(errors, sizes, 100).tolist() == [1, 1]


def test_a_cover_leaves_no_more_than_is_allowed_and_holds_nothing_needless():
    rng = np.random.default_rng(0)
    for _ in range(50):
        errors, prices = (dict(enumerate(rng.lognormal(size=12))) for _ in range(2))
        allowance = rng.uniform(0, sum(errors.values()))
        chosen = cheap_cover(errors, prices, allowance)
        left = sum(error for item, error in errors.items() if item not in chosen)
        assert left <= allowance and all(left + errors[item] > allowance for item in chosen)


@pytest.mark.parametrize(("factor", "floor"), [(0.3, 0), (1, 0), (4, 0), (1, 0.5), (2, 0.7)])
def test_attempts_end_just_under_the_aim_however_far_off_the_estimates_are(factor, floor):
    attempts = [Attempt([], 0, 20, floor + 20 * factor)]
    while (left := next_allowance(attempts, budget=1)) is not None:
        attempts.append(Attempt([], 1 / (1 + left), left, floor + left * factor))
    assert 0.7 * AIM < attempts[-1].error <= AIM and len(attempts) <= 5
