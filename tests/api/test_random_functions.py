"""Random functions of products, reductions, constants, masks and control flow, each also run by hand in 16 bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import precision_lab as pl
from tests.functions import NARROW, WRAPPERS, distance, judged, normal, run

pytestmark = pytest.mark.usefixtures("quick_compilation")

SIZE = 16
PADDED = np.tril(np.ones((SIZE, SIZE), bool), -1)  # its first row is empty
EXACT_WRAPPERS = [WRAPPERS[name] for name in ("jit", "remat", "scan over its operands", "scan that carries them")]

# Each step takes the weights, the stream and a side value, and gives the last two. So a constant or a sum that
# one step makes is read by a later one, across whatever wraps either.
STEPS = [
    lambda w, x, side: (x @ w, side),
    lambda w, x, side: (x @ x.T / 4, side),
    lambda w, x, side: (lax.ragged_dot(x, jnp.stack([w, -w]), jnp.array([5, SIZE - 5])), side),
    lambda w, x, side: (lax.conv(x[None], w[..., None], (1,), "SAME")[0], side),
    lambda w, x, side: (x, x.sum(0)),
    lambda w, x, side: (x, jnp.cumsum(x[0] * x[0])),
    lambda w, x, side: (x - x.mean(0), x.max(0)),
    lambda w, x, side: (x * lax.rsqrt((x * x).sum(1, keepdims=True) / SIZE + 1e-8), side),
    lambda w, x, side: (x, jnp.arange(SIZE, dtype=x.dtype) * 0.37 + 0.1),
    lambda w, x, side: (x + side / SIZE, side),
    lambda w, x, side: (x * jnp.cos(side * 0.7), side),
    lambda w, x, side: (x * 90.0, side),
    lambda w, x, side: (x * 1e-3, side),
    lambda w, x, side: ((x + 70.0) - 70.0, side),
    lambda w, x, side: (jax.nn.softmax(jnp.where(PADDED, x, jnp.finfo(x.dtype).min)) @ x, side),
    lambda w, x, side: (jax.nn.softmax(jnp.where(PADDED, x, -1e9)), side),
    lambda w, x, side: (lax.fori_loop(0, 40, lambda _, y: y * 0.998, x), side),
    lambda w, x, side: (lax.scan(lambda h, row: (h * 0.5 + row,) * 2, side, x)[1], side),
    lambda w, x, side: (lax.cond(w[0, 0] > 0, jnp.tanh, jax.nn.gelu, x), side),
]


def compose(steps):
    def fn(w, x, side):
        for step in steps:
            x, side = step(w, x, side)
        return x, side

    return fn


def draw(seed):
    random = np.random.default_rng(seed)
    steps = [STEPS[i] for i in random.integers(len(STEPS), size=6)]
    args = normal(seed, SIZE, SIZE) / 4, normal(seed + 1, SIZE, SIZE) * random.choice([1, 1, 30]).astype(np.float32)
    return random, steps, args, list(NARROW)[seed % 2]


def whole(steps):
    return lambda w, x: compose(steps)(w, x, jnp.ones(SIZE, x.dtype))[0]


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.heavy
def test_wrapping_any_part_changes_no_bit(seed):
    random, steps, args, regime = draw(seed)
    wrapped = steps
    for wrap in random.permutation(EXACT_WRAPPERS):  # later ones may take in earlier ones
        start, end = sorted(random.choice(len(wrapped) + 1, 2, replace=False))
        wrapped = [*wrapped[:start], wrap(compose(wrapped[start:end])), *wrapped[end:]]
    regime += random.choice(["", "_naive", "_fused"])
    assert_array_equal(run(whole(wrapped), regime, *args), run(whole(steps), regime, *args))


@functools.cache
def outcome(seed):
    _, steps, args, regime = draw(seed)
    fn = whole(steps)
    by_hand = pl.jit(fn)(*(x.astype(NARROW[regime]) for x in args))
    return distance(by_hand, pl.jit(fn)(*args)), judged(fn, *args, regime=regime)["verdict"]


SEEDS = range(100, 116)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_what_breaks_by_hand_is_never_safe(seed):
    error, verdict = outcome(seed)
    assert error < 0.1 or verdict not in ("safe", "tight")


@pytest.mark.slow
def test_the_functions_are_of_both_kinds():
    errors, verdicts = zip(*map(outcome, SEEDS), strict=True)
    assert sum(not error < 0.1 for error in errors) >= 3 and verdicts.count("safe") >= 3
