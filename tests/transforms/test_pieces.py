"""A deep function that is compiled in pieces gives what it gives whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import precision_lab as pl
from precision_lab.transforms.walker import Piecewise
from tests.functions import normal

WEIGHTS, X = list(normal(0, 26, 8, 8) / 3), normal(1, 4, 8)
TABLES = [jax.jit(lambda x, table=table: x + table) for table in normal(2, 2, 8)]


def deep(arrays, wrap=lambda layer: layer):
    """Its layers differ only in a literal, a parameter of a primitive, or a constant that a call holds."""
    *weights, first = arrays
    x = first
    for i, weight in enumerate(weights):

        def layer(x, weight, i=i):
            return jnp.tanh(TABLES[i == 9](x @ weight) * (2 if i == 5 else 1)) ** (3 if i == 7 else 1) + first

        x = wrap(layer)(x, weight)
    return {"x": x, "first": first, "number": 2.0}


def test_pieces_that_differ_are_told_apart_and_like_ones_compile_once():
    execute = Piecewise()
    found, expected = execute(deep, [*WEIGHTS, X]), deep([*WEIGHTS, X])
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-5), found, expected)
    programs = len(execute._programs)
    execute(deep, [*WEIGHTS, *WEIGHTS, X])
    assert 4 <= programs == len(execute._programs) <= 8


@pytest.mark.parametrize("regime", ["bf16", "fp16_amp"])
@pytest.mark.heavy
def test_wrapping_the_layers_of_a_deep_function_changes_no_figure(regime):
    plain, wrapped = (
        pl.compare(lambda arrays, wrap=wrap: deep(arrays, wrap)["x"], [*WEIGHTS, X], regimes=[regime], logits=False)
        for wrap in (lambda layer: layer, jax.checkpoint)
    )
    assert plain.equals(wrapped) and 1e-4 < plain.relative_error[1] < 0.1
    whole = pl.jit(pl.autocast(lambda arrays: deep(arrays)["x"], regime))([*WEIGHTS, X])
    exact = deep([*WEIGHTS, X])["x"]
    assert plain.relative_error[1] == pytest.approx(np.linalg.norm(whole - exact) / np.linalg.norm(exact), rel=0.3)
