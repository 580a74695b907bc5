"""Strict compilation against NumPy, which rounds after each operation."""

import operator
import random

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import precision_lab as pl
from precision_lab.devices import compiler
from precision_lab.devices.canaries import Canary, full, rounding_canaries
from precision_lab.devices.doctor import examine
from precision_lab.numerics.formats import BF16, FP16, FP32

OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]
CONSTANTS = [1.0, 3.0, 0.1, 1024.0, 1e-3, 300.0]
SEEDS = range(40)


def random_program(seed, constant=float):
    """A chain of five operations on two arrays, on earlier results and on constants."""

    def program(x, y):
        choose, values = random.Random(seed).choice, [y, x]
        for _ in range(5):
            other = choose([choose(values), constant(choose(CONSTANTS))])
            values.append(choose(OPERATORS)(values[-1], other))
        return values[-1]

    return program


def case(seed):
    dtype = (ml_dtypes.bfloat16, np.float16)[seed % 2]
    inputs = np.random.default_rng(seed).uniform(0.5, 100, (2, 4096)).astype(np.float32)
    with np.errstate(all="ignore"):
        return dtype, inputs, random_program(seed, dtype)(*inputs.astype(dtype)).astype(np.float32)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs_round_after_each_operation(seed):
    dtype, inputs, expected = case(seed)
    by_autocast = pl.jit(pl.autocast(random_program(seed), np.dtype(dtype).name))(*inputs)
    by_hand = pl.jit(lambda x: random_program(seed)(*x.astype(dtype)).astype(jnp.float32))(inputs)
    np.testing.assert_array_equal(by_autocast, expected)
    np.testing.assert_array_equal(by_hand, expected)


def test_a_plain_jit_gets_some_of_those_programs_wrong():
    def is_right(seed):
        dtype, inputs, expected = case(seed)
        actual = jax.jit(pl.autocast(random_program(seed), np.dtype(dtype).name))(*inputs)
        return np.array_equal(actual, expected, equal_nan=True)

    assert not all(map(is_right, SEEDS))


def test_the_canaries_catch_a_plain_jit():
    assert not all(canary.run({})["passed"] for fmt in (BF16, FP16) for canary in rounding_canaries(fmt))


def test_the_fusion_that_crashes_without_algsimp_is_off():
    centred = pl.jit(lambda a: (a - a.sum(-1, keepdims=True)).sum())(jnp.ones(150_000))
    assert centred == pytest.approx(-150_000 * 149_999, rel=1e-3)


def test_a_device_that_fails_a_canary_is_refused_unless_the_run_is_lax(monkeypatch):
    broken = Canary("one is two", FP32, jnp.abs, (full(1, FP32),), 2)
    monkeypatch.setattr(compiler, "matmul_canaries", lambda fmt: [broken])
    with pytest.raises(pl.InputError, match=r"'one is two' gave 1\.0 for 2\.0"):
        compiler.get_backend().certify([FP32])
    assert not compiler.get_backend(strict=False).certify([FP32])["canaries"][0]["passed"]


def test_jit_takes_the_options_of_jax_jit_and_works_on_methods():
    class Scaler:
        def scale(self, x, times):
            return x * len(range(times))

        scale = pl.jit(scale, static_argnums=(0, 2))

    assert Scaler().scale(jnp.float32(2), 3) == 6


def test_doctor_describes_the_cpu():
    table = examine(compiler.get_backend("cpu"))
    assert table.loc["roundings kept, strict"].tolist() == ["-", "5 of 5", "6 of 6"]
    assert table.loc["matmul operand bits, strict"].tolist() == ["24 of 24", "8 of 8", "11 of 11"]
    assert table.loc["matmul accumulator bits"].tolist() == ["24"] * 3
    assert table.loc["subnormals, elementwise"].tolist() == ["flushed", "flushed", "kept"]
    assert table.loc["overflow"].tolist() == ["to inf"] * 3
