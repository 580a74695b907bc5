"""A fused kernel takes 16-bit inputs, computes in FP32 and rounds once. NumPy does just that here."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_array_equal
from scipy.special import erf, expit, softmax

import precision_lab as pl
from tests.functions import NARROW, judged, normal, run

W, B, X = normal(0, 16, 16) / 4, normal(1, 16), 2 * normal(2, 64, 16)
each_narrow = pytest.mark.parametrize("regime", NARROW)


def dense(w, b, x):
    return nn.Dense(16).apply({"params": {"kernel": w, "bias": b}}, x)


def attention(x):
    return jax.nn.dot_product_attention(*[x[:, None]] * 3)[:, 0]


def marked(x):
    with pl.scope("mine", kernel=True):
        return x * x - 3 * x


KERNELS = {
    "gelu": (lambda x: jax.nn.gelu(x, approximate=False), lambda x: x * (1 + erf(x / np.sqrt(2))) / 2, [X / 2]),
    "silu": (jax.nn.silu, lambda x: x * expit(x), [X]),
    "linear": (dense, lambda w, b, x: x @ w + b, [W, B, X]),
    "attention": (attention, lambda x: softmax(x @ x.T / 4, 1) @ x, [X / 2]),
    "marked": (marked, lambda x: x * x - 3 * x, [X]),
}


@each_narrow
@pytest.mark.parametrize(("fn", "exact", "args"), KERNELS.values(), ids=KERNELS)
@pytest.mark.heavy
def test_a_kernel_rounds_once(regime, fn, exact, args):
    expected = exact(*(x.astype(NARROW[regime]).astype(np.float64) for x in args)).astype(NARROW[regime])
    assert np.mean(run(fn, f"{regime}_fused", *args) != expected) < 0.005  # where FP32's last digit turns a tie
    assert np.mean(run(fn, regime, *args) != expected) > 0.1


@each_narrow
@pytest.mark.heavy
def test_values_are_rounded_between_kernels(regime):
    fused = f"{regime}_fused"
    layers = nnx.Sequential(*(nnx.Linear(16, 16, rngs=nnx.Rngs(seed)) for seed in (0, 1)), jax.nn.silu)
    x = X
    for layer in layers.layers:
        x = run(layer, fused, x)
    assert_array_equal(run(layers, fused, X), x)


@each_narrow
def test_arithmetic_that_is_written_out_is_not_fused(regime):
    assert_array_equal(*(run(lambda w, x: x @ w + B, name, W, X) for name in (regime, f"{regime}_fused")))


def test_a_fused_gelu_has_a_slope_far_from_zero():
    def slope(regime):
        return pl.jit(jax.grad(pl.autocast(lambda x: jax.nn.gelu(x).sum(), regime)))(jnp.array([160.0, 300, -300]))

    assert slope("fp16_fused").tolist() == [1, 1, 0]
    assert np.isnan(slope("fp16")).any()


@pytest.mark.heavy
def test_an_audit_says_where_the_kernels_decide():
    loud = 80 * abs(X)  # its scores overflow FP16, and nothing else does
    assert judged(attention, loud, regime="fp16_fused")["verdict"] == "safe"
    found = judged(attention, loud, regime="fp16")
    assert found["verdict"] == "broken" and "fp16 is broken, but fp16_fused is safe" in found["reason"]


def test_an_overflow_at_the_edge_of_a_kernel_is_found():
    found = judged(dense, np.full_like(W, 100), B * 0, np.full_like(X, 50), regime="fp16_fused")
    assert (found["verdict"], found["first_scope"], found["peak"]) == ("broken", "Dense", 80_000)
