"""Functions that return or differentiate their parameters, under regimes that store those in 16 bits."""

import jax
import jax.numpy as jnp
import pytest

import precision_lab as pl

X = jnp.arange(8.0).reshape(4, 2) / 8


def step(w, x):
    return w - 0.125 * jax.grad(lambda w: (x @ w).sum())(w)


@pytest.mark.heavy
@pytest.mark.parametrize("fn", [step, lambda w, x: (w, x @ w + w[0])])
def test_weakly_typed_parameters_get_the_audit_of_any_others(fn):
    weak, strong = (
        pl.audit(fn, jnp.full((2, 2), 0.5, dtype), X, regime="bf16_naive", logits=False) for dtype in (None, "float32")
    )
    assert weak.attrs["verdict"] == strong.attrs["verdict"] == "safe"
    assert weak.equals(strong)
