"""The sliced FP32 metrics against textbook formulas in 40-digit decimals and in NumPy."""

import decimal
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

import precision_lab as pl
from precision_lab.analysis import logits

profile, contrast = pl.jit(logits.profile), pl.jit(logits.contrast)
ROWS, VOCABULARY = 6, 600
TARGETS = np.array([0, 199, 200, 599, 300, -1], np.int32)


def measure(reference, other, slices=3):
    bases, contrasts = [], []
    for start, stop in itertools.pairwise(range(0, VOCABULARY + 1, VOCABULARY // slices)):
        bases.append(profile(reference[:, start:stop], TARGETS, start))
        own = profile(other[:, start:stop], TARGETS, start)
        contrasts.append(contrast(reference[:, start:stop], bases[-1], other[:, start:stop], own, start))
    return logits.join(bases, contrasts)


def exact_kl(reference, other):
    with decimal.localcontext(prec=40):
        a, b = ([decimal.Decimal(float(x)) for x in row] for row in (reference, other))
        weights = [x.exp() for x in a]
        gap = sum(w * (x - y) for w, x, y in zip(weights, a, b, strict=True)) / sum(weights)
        return float(gap + (sum(y.exp() for y in b) / sum(weights)).ln())


def normal(seed, scale):
    return (scale * np.random.default_rng(seed).standard_normal((ROWS, VOCABULARY))).astype(np.float32)


@pytest.mark.parametrize(("spread", "shift"), [(3, 0), (3, 20), (40, 0)], ids=["plain", "shifted", "peaked"])
@pytest.mark.parametrize("noise", [1e-5, 1e-3, 0.1, 1, 6, 200])
def test_kl_is_within_a_thousandth_of_exact(noise, spread, shift):
    """The plain case runs from KL 1e-10 to above 10."""
    reference = normal(0, spread)
    other = reference + normal(1, noise) + np.float32(shift)
    exact = list(map(exact_kl, reference, other))
    for slices in (1, 3):
        kl = measure(reference, other, slices)["kl"]
        assert (kl >= 0).all()
        assert_allclose(kl, exact, rtol=1e-3, atol=1e-20)


def test_equal_distributions_are_at_zero():
    reference = np.round(normal(0, 3), 0)
    assert_array_equal(measure(reference, reference)["kl"], 0)
    # A shift's mean is off by a few roundings. That error enters squared, and is taken out to one rounding.
    assert (measure(reference, reference + 64)["kl"] < (4 * 64 * 2**-23) ** 2 * 2**-23).all()


@pytest.mark.parametrize("seed", range(4))
def test_ranks_ties_and_likelihoods_equal_numpy(seed):
    reference = normal(seed, 1)
    other = np.round(reference + normal(seed + 9, 0.2))  # coarse, so that logits tie
    found, rows = measure(reference, other), np.arange(ROWS)
    ranks, other_ranks = (np.argsort(-x, axis=1, kind="stable") for x in (reference, other))
    flips = reference.argmax(1) != other.argmax(1)
    assert_array_equal(found["top1_id"], other.argmax(1))
    assert_array_equal(found["flip"], flips)
    assert_array_equal(found["tied_flip"], flips & (other[rows, ranks[:, 0]] == other.max(1)))
    assert_array_equal(found["tie"], (other == other.max(1, keepdims=True)).sum(1) > 1)
    assert_allclose(
        found["top5_overlap"], [len({*a[:5]} & {*b[:5]}) / 5 for a, b in zip(ranks, other_ranks, strict=True)]
    )
    assert_allclose(found["margin"], reference[rows, ranks[:, 0]] - reference[rows, ranks[:, 1]], rtol=1e-6)
    assert_allclose(found["nll"], np.where(TARGETS < 0, np.nan, -log_softmax(other, 1)[rows, TARGETS]), rtol=1e-6)


def test_a_row_with_a_non_finite_logit_is_set_apart():
    reference = normal(0, 3)
    other = reference.copy()
    other[[0, 1, 2], [7, 250, 599]] = np.nan, np.inf, -np.inf
    found = measure(reference, other)
    assert found["finite"].tolist() == [False] * 3 + [True] * 3
    assert_array_equal(found["kl"], [np.nan] * 3 + [0] * 3)
    assert not found["flip"].any()
