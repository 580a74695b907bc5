"""`round_to` against gfloat and ml_dtypes, at every point where a rounding can go wrong."""

import dataclasses

import gfloat
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats as oracles

import precision_lab as pl
from precision_lab.numerics.conversion import IEEE, encode
from precision_lab.numerics.quantizer import Axes, Quantizer
from precision_lab.numerics.recipes import RECIPES

MODES = {"nearest": gfloat.RoundMode.TiesToEven, "toward_zero": gfloat.RoundMode.TowardZero}


def ieee(exponent_bits, mantissa_bits):
    return dataclasses.replace(
        oracles.format_info_binary16,
        k=1 + exponent_bits + mantissa_bits,
        precision=mantissa_bits + 1,
        bias=2 ** (exponent_bits - 1) - 1,
        num_high_nans=2**mantissa_bits - 1,
    )


FORMATS = {
    "tf32": (ieee(8, 10), None),
    "bf16": (oracles.format_info_bfloat16, ml_dtypes.bfloat16),
    "fp16": (oracles.format_info_binary16, np.float16),
    "e4m3": (oracles.format_info_ocp_e4m3, ml_dtypes.float8_e4m3fn),
    "e5m2": (oracles.format_info_ocp_e5m2, ml_dtypes.float8_e5m2),
    "e3m2": (oracles.format_info_ocp_e3m2, ml_dtypes.float6_e3m2fn),
    "e2m3": (oracles.format_info_ocp_e2m3, ml_dtypes.float6_e2m3fn),
    "e2m1": (oracles.format_info_ocp_e2m1, ml_dtypes.float4_e2m1fn),
    "e3m4": (ieee(3, 4), ml_dtypes.float8_e3m4),
    "e4m3_ieee": (ieee(4, 3), ml_dtypes.float8_e4m3),
    "e6m9": (ieee(6, 9), None),
    "e8m1": (ieee(8, 1), None),
}


def every_value(oracle):
    return gfloat.decode_ndarray(oracle, np.arange(2**oracle.k))


@np.errstate(over="ignore")
def hard_cases(oracle, dtype=np.float32):
    """Every value, every midpoint, the neighbours of both, and what lies beyond either end."""
    values = np.unique(abs(every_value(oracle)))
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, 2.0 ** np.arange(-149, 128), [np.inf]]).astype(
        dtype
    )
    points = np.concatenate([points, np.nextafter(points, dtype(np.inf)), np.nextafter(points, dtype(-np.inf))])
    return np.concatenate([points, -points])


def assert_same(actual, expected):
    actual, is_number = np.asarray(actual), ~np.isnan(expected)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(expected[is_number]))


@pytest.mark.parametrize("name", FORMATS)
@np.errstate(all="ignore")
def test_equals_gfloat_in_every_deterministic_mode_under_a_plain_jit(name):
    oracle = FORMATS[name][0]
    x = hard_cases(oracle)
    for rounding, mode in MODES.items():
        for overflow in ("format", "saturate"):
            saturates = overflow == "saturate" or not oracle.num_nans
            expected = gfloat.round_ndarray(oracle, x.astype(np.float64), mode, saturates)
            flushed = np.where(abs(expected) < oracle.smallest_normal, np.copysign(0, expected), expected)
            options = {"rounding": rounding, "overflow": overflow}
            found = jax.jit(lambda x, o=options: [pl.round_to(x, name, subnormals=s, **o) for s in ("keep", "flush")])(
                x
            )
            assert_same(found[0], expected)
            assert_same(found[1], flushed)


@pytest.mark.parametrize("name", [name for name, (_, dtype) in FORMATS.items() if dtype])
@np.errstate(all="ignore")
@pytest.mark.heavy
def test_equals_ml_dtypes(name):
    oracle, dtype = FORMATS[name]
    x = hard_cases(oracle)
    assert_same(pl.round_to(jnp.asarray(x), name), x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("name", ["bf16", "fp16", "e4m3"])
@np.errstate(all="ignore")
def test_float64_is_rounded_once(name):
    x = hard_cases(FORMATS[name][0], np.float64)
    expected = gfloat.round_ndarray(FORMATS[name][0], x)
    assert_same(pl.round_to(x, name), expected)
    with jax.enable_x64():
        assert_same(jax.jit(lambda x: pl.round_to(x, name))(x), expected)


@np.errstate(all="ignore")
def test_the_wide_formats():
    bits = np.random.default_rng(0).integers(2**32, size=10_000, dtype=np.uint32)
    x = bits.view(np.float32)
    assert_same(pl.round_to(jnp.asarray(x), "fp32"), x)
    assert_same(pl.round_to(jnp.asarray(x), "fp64"), x)
    assert_same(pl.round_to(x.astype(np.float64) * 1.1, "fp32"), (x.astype(np.float64) * 1.1).astype(np.float32))


@pytest.mark.parametrize("name", ["fp16", "e4m3", "e5m2", "e2m1", "e3m4"])
def test_bit_patterns_equal_gfloats(name):
    values = every_value(FORMATS[name][0])
    codes = np.flatnonzero(~np.isnan(values))
    assert [encode(value, pl.get_format(name)) for value in values[codes]] == codes.tolist()


@pytest.mark.parametrize(
    ("name", "x", "below", "above"),
    [
        ("bf16", 1 + 2**-10, 1, 1 + 2**-7),
        ("fp16", -2048.5, -2050, -2048),
        ("e4m3", 15.7, 15, 16),
        ("e4m3", 1.3 * 2**-9, 2**-9, 2**-8),
        ("e4m3", 0.3 * 2**-9, 0, 2**-9),
        ("e2m1", 0.01, 0, 0.5),
    ],
)
@pytest.mark.heavy
def test_stochastic_rounding_is_unbiased(name, x, below, above):
    count, x = 2**18, float(np.float32(x))
    draws = np.asarray(pl.round_to(jnp.full(count, x), name, rounding="stochastic", key=jax.random.key(0)), float)
    assert set(draws) == {below, above}
    assert abs(draws.mean() - x) < 4 * np.sqrt((x - below) * (above - x) / count)


@pytest.mark.heavy
def test_stochastic_rounding_leaves_a_formats_own_values_alone():
    values = np.repeat(every_value(oracles.format_info_ocp_e5m2), 64)
    assert_same(pl.round_to(values, "e5m2", rounding="stochastic", key=jax.random.key(1)), values)


def test_a_nan_is_never_hidden_and_gradients_pass_straight_through():
    assert np.isnan(pl.round_to(np.nan, "e2m1", overflow="saturate"))
    assert jax.grad(lambda x: 1e-4 * pl.round_to(x, "e4m3"))(0.3) == np.float32(1e-4)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("e9m3", {}, "2 to 8 exponent bits"),
        ("e4m0", {}, "1 to 23 mantissa bits"),
        ("e4m3", {"overflow": "saturated"}, "Did you mean 'saturate'"),
        ("e4m3", {"rounding": "stochastic"}, "key="),
    ],
)
def test_bad_arguments_are_explained(name, options, message):
    with pytest.raises(pl.InputError, match=message):
        pl.round_to(1.0, name, **options)


@pytest.mark.heavy
def test_the_quantiser_yields_values_that_a_native_product_could_take():
    x = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    quantized = Quantizer(RECIPES["mxfp8"].weights, Axes(summed=1, kept=0), IEEE).quantize(jnp.asarray(x))
    values, scales = np.asarray(quantized.values), 1 / np.asarray(quantized.multipliers)
    assert np.array_equal(values.astype(ml_dtypes.float8_e4m3fn), values)
    assert scales.ravel().tolist() == (2.0 ** (np.floor(np.log2(abs(x).reshape(8, 32).max(1))) - 8)).tolist()
    assert np.array_equal(quantized.dequantize(), (values * scales).reshape(x.shape))
