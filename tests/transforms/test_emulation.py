"""Recipes, narrow accumulators and device quirks, against NumPy written the slow and obvious way."""

import gfloat
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from gfloat.formats import format_info_mxfp4_e2m1, format_info_mxfp8_e4m3
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import precision_lab as pl

E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn


def wild(seed, *shape):
    """Magnitudes that differ from entry to entry by orders, so that it matters which share a scale."""
    rng = np.random.default_rng(seed)
    return (rng.standard_normal(shape) * np.exp(1.5 * rng.standard_normal(shape))).astype(np.float32)


def cast(x, dtype):
    limit = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -limit, limit).astype(dtype).astype(np.float32)


def by_amax(dtype):
    def quantize(block, whole):
        scale = abs(block).max() / np.float32(ml_dtypes.finfo(dtype).max)
        return cast(block / scale, dtype) * scale

    return quantize


def by_ocp(info):
    return lambda block, whole: gfloat.quantize_block(
        info, np.resize(block, 32).astype(float), gfloat.compute_scale_amax
    )[: block.size].reshape(block.shape)


def by_ceiling(block, whole):
    scale = np.float32(2 ** np.ceil(np.log2(float(abs(block).max()) / 448)))
    return (block / scale).astype(E4M3).astype(np.float32) * scale  # no clipping, so an overflow would be NaN


def by_nvidia(block, whole):
    outer = abs(whole).max() / np.float32(448 * 6)
    scale = cast(abs(block).max() / 6 / outer, E4M3) * outer
    return cast(block / scale, E2M1) * scale


def blockwise(x, rule, rows, columns):
    result = np.empty_like(x)
    for i in range(0, x.shape[0], rows):
        for j in range(0, x.shape[1], columns):
            result[i : i + rows, j : j + columns] = rule(x[i : i + rows, j : j + columns], x)
    return result.astype(np.float64)


WHOLE = 10**6, 10**6
RECIPES = {  # weights, activations, gradients; each sums along its rows
    "fp8": [(by_amax(E4M3), *WHOLE)] * 2 + [(by_amax(E5M2), *WHOLE)],
    "fp8_unscaled": [(lambda x, _: cast(x, E4M3), *WHOLE)] * 2 + [(lambda x, _: cast(x, E5M2), *WHOLE)],
    "fp8_block": [(by_amax(E4M3), 128, 128)] + [(by_amax(E4M3), 1, 128)] * 2,
    "mxfp8": [(by_ocp(format_info_mxfp8_e4m3), 1, 32)] * 3,
    "mxfp8_ceil": [(by_ceiling, 1, 32)] * 3,
    "nvfp4": [(by_nvidia, 1, 16)] * 3,
}
W, X, G = wild(0, 136, 130) / 16, wild(1, 2, 36, 130) / 16 * np.float32([[[1]], [[0.01]]]), wild(2, 2, 36, 136) / 1e3


def alone(recipe, **rule):
    """The recipe with no BF16 around it."""
    return {"base": "fp32", "rules": [{"role": "linear", "recipe": recipe, **rule}]}


def linear(w, x):
    return x @ w.T


def passes(fn, regime, w, x, g):
    def both(w, x, g):
        y, pullback = jax.vjp(pl.autocast(fn, regime), w, x)
        return y, *pullback(g)

    return pl.jit(both)(w, x, g)


def assert_close(actual, expected):
    assert np.linalg.norm(actual - expected) < 1e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.heavy
def test_all_three_products_follow_the_recipe_window_by_window(recipe):
    weights, activations, gradients = (lambda x, how=how: blockwise(x, *how) for how in RECIPES[recipe])
    y, dw, dx = passes(linear, alone(recipe), W, X, G)
    w, transposed = weights(W), weights(W.T)
    for window in range(2):
        assert_close(y[window], activations(X[window]) @ w.T)
        assert_close(dx[window], gradients(G[window]) @ transposed.T)
    assert_close(dw, sum(gradients(g.T) @ activations(x.T).T for x, g in zip(X, G, strict=True)))


@pytest.mark.parametrize(("recipe", "info"), [("mxfp8", format_info_mxfp8_e4m3), ("mxfp4", format_info_mxfp4_e2m1)])
def test_mx_blocks_equal_gfloats(recipe, info):
    w = wild(3, 40, 64) * np.float32(2.0 ** np.arange(-80, 80, 4))[:, None]
    w[0], w[1, :32] = 0, np.linspace(1, 1.999, 32)  # no scale at all, and one that clips
    stored = pl.jit(pl.autocast(linear, alone(recipe, operands="weights")))(w, np.eye(64, dtype=np.float32)).T
    assert_array_equal(stored, blockwise(w, by_ocp(info), 1, 32))


def test_weights_alone_are_found_on_either_side_and_leave_gradients_unrounded():
    regime, stored = alone("nvfp4", operands="weights"), blockwise(W, by_nvidia, 1, 16)
    for fn in (linear, lambda w, x: (w @ x.T).T):
        y, dw, dx = passes(fn, regime, W, X[0], G[0])
        assert_close(y, X[0] @ stored.T)
        assert_close(dx, G[0] @ stored)
        assert_close(dw, G[0].T.astype(float) @ X[0])


def test_the_preset_takes_linear_layers_and_leaves_attention_and_the_head():
    def model(w, x):
        h = x @ w.T
        with pl.scope("head"):
            return jnp.einsum("btd,bsd->bts", h, h) @ w[:36]

    products = pl.explain(model, W, X, regime="fp8").query("op == 'dot_general'")
    assert products[["format", "note"]].to_numpy().tolist() == [["bf16", "recipe fp8"], ["bf16", ""], ["bf16", ""]]
    with pytest.raises(pl.InputError, match="no linear layer"):
        pl.autocast(jnp.tanh, "fp8")(X)


@pytest.mark.parametrize("recipe", ["fp8", "fp8_block", "mxfp8", "nvfp4"])
@pytest.mark.heavy
def test_scales_hide_no_infinity_and_make_no_nan_of_zeros(recipe):
    x = np.zeros((2, 1, 130), np.float32)
    x[1, 0, 0] = np.inf
    y = pl.jit(pl.autocast(linear, recipe))(W, x)
    assert (y[0] == 0).all() and not np.isfinite(y[1]).any()


def convolve(w, x):
    return lax.conv_general_dilated(x, w, (2, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


KERNEL, IMAGES = wild(4, 3, 3, 4, 5) / 8, wild(5, 2, 6, 6, 4) / 8


def test_a_convolution_takes_a_recipe():
    kernel, images = by_amax(E4M3)(KERNEL, None), np.stack([by_amax(E4M3)(image, None) for image in IMAGES])
    assert_close(pl.jit(pl.autocast(convolve, alone("fp8")))(KERNEL, IMAGES), convolve(kernel, images))


def slowly(terms, every):
    total = np.zeros(terms.shape[:-1], np.float16)
    for start in range(0, terms.shape[-1], every):
        total += terms[..., start : start + every].sum(-1).astype(np.float16)
    return total


@pytest.mark.parametrize("every", [1, 16])
@pytest.mark.heavy
def test_a_narrow_accumulator_serves_both_passes(every):
    """Small whole numbers keep a run's FP32 sum exact, so the order within it is no matter."""
    w, x, g = (
        np.random.default_rng(i).integers(40, size=s).astype(np.float32)
        for i, s in enumerate([(50, 70), (40, 70), (40, 50)])
    )
    found = passes(linear, {"base": "fp16_pure", "accumulate_every": every}, w, x, g)
    for actual, (a, b) in zip(found, [(x, w), (g.T, x.T), (g, w.T)], strict=True):
        assert_array_equal(actual, slowly(a[:, None] * b, every))
        assert not np.array_equal(actual, (a @ b.T).astype(np.float16))


def test_a_narrow_accumulator_stalls_a_sum_and_overflows_a_mean():
    each_term = {"base": "fp16_pure", "accumulate_every": 1}
    assert pl.jit(pl.autocast(jnp.sum, each_term))(jnp.ones(5000)) == 2048
    assert pl.jit(pl.autocast(jnp.mean, "fp16_pure"))(jnp.full(1000, 100.0)) == np.inf
    assert_array_equal(pl.jit(jax.grad(pl.autocast(jnp.sum, each_term)))(jnp.ones((3, 5))), 1)


def test_a_convolution_takes_a_narrow_accumulator():
    narrow, wide = (pl.jit(pl.autocast(convolve, regime))(KERNEL, IMAGES) for regime in ("fp16_pure", "fp16_naive"))
    assert 0 < np.linalg.norm(narrow - wide) < 2e-3 * np.linalg.norm(wide)


def test_tf32_rounds_operands_and_not_results():
    w, x = (a.astype(np.float16).astype(np.float32) for a in (abs(W) + 1, abs(X[0]) + 1))  # FP16 has the same digits
    assert_close(pl.jit(pl.autocast(linear, "tf32"))(abs(W) + 1, abs(X[0]) + 1), x.astype(float) @ w.T)


def network(w, x):
    h = jax.nn.relu(jnp.tanh(x @ w.T) * 3)
    with pl.scope(role="softmax"):
        return jax.nn.softmax(h) + h


def test_an_emulated_format_equals_the_native_one_forward_and_backward():
    """Nothing overflows here, so saturation changes the way that FP16 is computed and nothing else."""
    w, x, g = np.round(W[:8, :4] * 64) / 16, np.round(X[0, :8, :4] * 64) / 16, np.round(G[0, :8, :8] * 1e4) / 16
    native, emulated = (passes(network, r, w, x, g) for r in ("fp16", {"base": "fp16", "overflow": "saturate"}))
    assert_array_equal(emulated[0], native[0])
    for ours, theirs in zip(emulated[1:], native[1:], strict=True):
        assert_array_equal(ours, np.float16(ours))
        assert_allclose(ours, theirs, atol=2**-10 * abs(theirs).max())  # a device may keep 1 − tanh² wider


@pytest.mark.parametrize(
    ("quirk", "x", "factor", "value", "gradient"),
    [
        ({}, 2**-20, 2**-2, 2**-22, 2**-2),
        ({"subnormals": "flush"}, 2**-12, 2**-4, 0, 2**-4),
        ({"subnormals": "flush"}, 1, 2**-15, 0, 0),
        ({"overflow": "saturate"}, 300, 300, 65504, 300),
        ({"rounding": "toward_zero"}, 2051, 1, 2050, 1),
        ({"rules": [{"scope": "*", "format": "e4m3"}]}, 19, 3, 60, 3),
    ],
)
def test_quirks(quirk, x, factor, value, gradient):
    fn = pl.autocast(jnp.multiply, {"base": "fp16", **quirk})
    assert pl.jit(jax.value_and_grad(fn))(jnp.float32(x), jnp.float32(factor)) == (value, gradient)


def test_an_emulated_cast_rounds_cotangents_under_vmap_too():
    fn = pl.autocast(jnp.negative, {"base": "fp32", "rules": [{"scope": "*", "format": "e4m3"}]})
    gradients = jax.vmap(jax.grad(lambda x, g: fn(x) * g))(jnp.ones(2), jnp.array([1e-4, 19]))
    assert gradients.tolist() == [0, -20]


@pytest.mark.heavy
def test_an_audit_gives_the_shares_that_a_recipe_clips_and_zeroes():
    x = np.float32([[500, 1, 1e-4, 0] * 8])  # one MX block, whose scale is 1
    row = pl.audit(linear, np.ones((3, 32), np.float32), x, regime="mxfp8").iloc[0]
    assert row[["recipe", "clipped_share", "zeroed_share", "weights_zeroed_share"]].tolist() == [
        "mxfp8",
        1 / 3,
        1 / 3,
        0,
    ]


@pytest.mark.parametrize(
    ("regime", "cause"),
    [("fp8_unscaled", "fatal"), ({"base": "fp8_unscaled", "overflow": "saturate"}, "clips")],
)
@pytest.mark.heavy
def test_an_audit_blames_an_operand_that_has_no_scale(regime, cause):
    table = pl.audit(linear, np.eye(2, dtype=np.float32), np.float32([[900, 890]]), regime=regime)
    assert table[["format", "peak", "overflow", "verdict"]].to_numpy().tolist() == [["e4m3", 900, cause, "broken"]]


def test_an_audit_sees_saturation():
    table = pl.audit(lambda x: x * x / 1000, jnp.array([300.0, 290.0]), regime={"base": "fp16", "overflow": "saturate"})
    assert (table.attrs["first_op"], table.attrs["cause"], table.attrs["verdict"]) == ("mul", "clips", "broken")


@pytest.mark.parametrize(("cotangent", "gradient"), [([1 + 2**-12, -1], 0), ([1, 2**-12], 1 + 2**-12)])
def test_tf32_rounds_the_backward_products_operands_and_not_their_results(cotangent, gradient):
    ones = np.ones((2, 1), np.float32)
    assert passes(linear, "tf32", ones[:1], ones, np.float32(cotangent)[:, None])[1] == gradient


def test_a_narrow_sum_of_tangents_can_be_transposed():
    @jax.custom_jvp
    def total(x):
        return x.sum()

    total.defjvp(lambda primals, tangents: (total(*primals), 3 * tangents[0].sum()))
    assert_array_equal(pl.jit(jax.grad(pl.autocast(total, "fp16_pure")))(jnp.ones(40)), 3)


@pytest.mark.parametrize("wrap", [jax.checkpoint, lambda fn: lambda w, x: lax.map(lambda w: fn(w, x), w[None])[0]])
def test_a_weight_is_still_known_inside_a_loop(wrap):
    exact = 6 * np.eye(36, dtype=np.float32)
    assert_close(pl.jit(pl.autocast(wrap(jnp.matmul), alone("nvfp4", operands="weights")))(exact, X[0]), 6 * X[0])


def test_windows_keep_their_own_scales_when_the_weight_comes_first():
    flipped = passes(lambda w, x: (w @ x.mT).mT, alone("fp8"), W, X, G)
    for actual, expected in zip(flipped, passes(linear, alone("fp8"), W, X, G), strict=True):
        assert_close(actual, expected)
