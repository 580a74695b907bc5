"""Recipes for weights, and those that a file defines: against their makers' libraries, and slow NumPy."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import precision_lab as pl
from tests.transforms.test_emulation import E4M3, E5M2, G, W, X, alone, assert_close, blockwise, by_amax, linear, passes

RECORDED = dict(np.load(Path(__file__).parents[1] / "fixtures" / "recipes.npz"))  # by record_recipes.py


def stored(recipe, w):
    return np.asarray(pl.jit(pl.autocast(linear, alone(recipe)))(w, np.eye(w.shape[1], dtype=np.float32)).T)


def by_integers(bits):
    def quantize(block, whole):
        scale = abs(block).max() / np.float32((2**bits - 1) / 2)
        return np.clip(np.rint(block / scale), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1) * scale

    return quantize


def by_quantiles(block, whole):
    """NF4 as QLoRA derives it: seven quantiles below zero, and eight above."""
    top = 1 - (1 / 30 + 1 / 32) / 2
    levels = np.union1d(-norm.ppf(np.linspace(0.5, top, 8)), norm.ppf(np.linspace(0.5, top, 9)))
    levels *= abs(block).max() / levels.max()
    return levels[abs(block[..., None] - levels).argmin(-1)]


TWINS = {"int8": (by_integers(8), 1, 10**6), "int4": (by_integers(4), 1, 128), "nf4": (by_quantiles, 1, 64)}


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.heavy
def test_a_weight_recipe_gives_its_makers_values_and_its_twins(name):
    assert_allclose(stored(name, RECORDED["weight"]), RECORDED[name], rtol=2**-22)
    w = blockwise(W, *TWINS[name])  # whose rows end in a short block
    y, dw, dx = passes(linear, alone(name), W, X[0], G[0])
    assert_close(y, X[0] @ w.T)
    assert_close(dx, G[0] @ w)
    assert_close(dw, G[0].T.astype(float) @ X[0])


@pytest.mark.parametrize(("name", "block"), [("int8", "row"), ("int4", 128)])
def test_a_bf16_scale_gives_what_the_library_makes_of_a_bf16_model(name, block):
    ours = stored({"weights": {"format": name, "block": block, "scale": "bf16"}}, RECORDED["weight"])
    # The library rounds the product of a code and its scale to BF16 too. Here it stays exact.
    assert_allclose(ours, RECORDED[f"{name}_bf16"], rtol=float(ml_dtypes.finfo(ml_dtypes.bfloat16).eps) / 2)
    assert not np.allclose(RECORDED[name], RECORDED[f"{name}_bf16"], rtol=0.01)


@pytest.mark.parametrize("name", TWINS)
def test_a_scale_hides_no_infinity(name):
    w = np.float32([[np.inf, 1], [0, 0]])
    assert_array_equal(stored(name, w), [[np.nan, np.nan], [0, 0]])


DEFINED = """
base: fp32
recipe:
  weights: {format: INT3, block: 8x32}
  activations: {format: int8, block: row}
  gradients: {format: e5m2, block: tensor}
"""


def test_each_operand_follows_the_file(tmp_path):
    (tmp_path / "mine.yaml").write_text(DEFINED)
    y, _, dx = passes(linear, pl.get_regime(tmp_path / "mine.yaml"), W, X[0], G[0])
    assert_close(y, blockwise(X[0], *TWINS["int8"]) @ blockwise(W, by_integers(3), 8, 32).T)
    assert_close(dx, blockwise(G[0], by_amax(E5M2), 10**6, 10**6) @ blockwise(W.T, by_integers(3), 8, 32).T)


def test_activations_alone():
    y = pl.jit(pl.autocast(linear, alone({"activations": {"format": "e4m3", "block": 16}})))(W, X[0])
    assert_close(y, blockwise(X[0], by_amax(E4M3), 1, 16) @ W.T)


def test_a_product_of_two_activations_has_no_weights_to_round():
    def model(w, x):
        return (h := x @ w.T) @ h.mT

    regime = {"base": "fp32", "rules": [{"role": "matmul", "recipe": "int4"}]}
    assert pl.explain(model, W, X, regime=regime).query("op == 'dot_general'").note.tolist() == ["recipe int4", ""]


def test_an_unscaled_operand_has_its_ceiling_beside_a_scaled_one():
    recipe = {"weights": {"format": "int8", "block": "row"}, "activations": {"format": "e4m3"}}
    w, x = np.eye(2, dtype=np.float32) * 1e3, np.float32([[224, 1]])
    product = pl.audit(linear, w, x, regime=alone(recipe), logits=False).query("op == 'dot_general'")
    assert product.headroom.tolist() == [2]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"weights": {"format": "int4"}}, "recipe: weights: int4 needs a block"),
        ({"weights": {"format": "nf4", "block": 64, "scale": "ocp"}}, "a scale of fp32, bf16 or fp16"),
        ({"weights": {"format": "int1", "block": 64}}, "Unknown format 'int1'"),
        ({"weights": {"format": "e4m3", "block": 0}}, "A block is tensor, row"),
        ({"weights": {"format": "e4m3", "block": 32, "scale": "none"}}, "what shares a scale"),
        ({"weights": {"format": "bf16", "block": 32}}, "too wide a range"),
        ({"weights": {"format": "int4", "block": 32, "zero_point": True}}, "Unknown key 'zero_point'"),
        ({"weight": {}}, "Did you mean 'weights'"),
        ({"weights": "int4"}, "takes a format, a block and a scale"),
        ({}, "needs weights, activations or both"),
        ("int3", "int3 needs a block"),
    ],
)
def test_a_recipe_that_means_nothing_is_refused(recipe, message):
    with pytest.raises(pl.InputError, match=message):
        pl.get_regime({"base": "bf16", "recipe": recipe})


def test_the_cache_takes_no_recipe_for_weights():
    with pytest.raises(pl.InputError, match="KV cache holds activations"):
        pl.get_regime({"base": "bf16", "rules": [{"role": "kv_cache", "recipe": "int8"}]})
