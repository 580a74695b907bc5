"""A value keeps its origin across calls, loops, branches and custom rules, so wrapping code changes no figure."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import precision_lab as pl
from tests.functions import WRAPPERS, normal, run

each_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
WAVE = np.cos(np.arange(1002.0)).astype(ml_dtypes.bfloat16)  # BF16 cannot count to 1,001


@each_wrapper
def test_a_constant_stays_exact_on_its_way_in_and_out(wrap):
    def waves(x):
        positions = jnp.arange(1002.0)
        inside = wrap(lambda x, positions: x * jnp.cos(positions * 1.0))(x, positions)
        return inside, x * jnp.cos(wrap(lambda positions: positions * 1.0)(positions))

    assert_array_equal(run(waves, "bf16", jnp.ones(1002)), [WAVE, WAVE])


@each_wrapper
@pytest.mark.heavy
def test_a_sum_stays_in_its_accumulator_on_its_way_in_and_out(wrap):
    def means(x):
        count = jnp.float32(x.size)
        return wrap(lambda x: x.sum())(x) / count, wrap(jnp.divide)(x.sum(), count)

    assert run(means, "fp16", np.full(150_000, 8, np.float32)) == (8, 8)


@each_wrapper
def test_a_nested_call_may_hold_a_table(wrap):
    table = np.float32([257, 1.5])
    assert run(wrap(jax.jit(lambda x: x * table)), "bf16", jnp.ones(2)).tolist() == [256, 1.5]


@each_wrapper
def test_a_recipe_still_knows_which_operand_is_the_weight(wrap):
    regime = {"base": "fp32", "rules": [{"role": "linear", "recipe": "e4m3", "operands": "weights"}]}
    w, x = normal(0, 1, 1), normal(1, 1, 8)
    expected = w.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * x
    assert_array_equal(run(wrap(lambda w, x: w @ x), regime, w, x), expected)


@pytest.mark.parametrize("name", [name for name in WRAPPERS if name != "while"])
def test_the_backward_pass_reads_constants_as_the_forward_pass_did(name):
    wave = WRAPPERS[name](lambda x, positions: x * jnp.cos(positions * 1.0))
    loss = pl.autocast(lambda x: wave(x, jnp.arange(1002.0)).sum(), "bf16")
    assert_array_equal(pl.jit(jax.grad(loss))(jnp.ones(1002)), WAVE)


@each_wrapper
@pytest.mark.heavy
@pytest.mark.usefixtures("quick_compilation_here")
def test_an_audit_finds_the_same_peak_and_fault(wrap):
    def energy(x, scale):
        with pl.scope("square"):
            squares = x * x
        return squares / scale

    found = pl.audit(lambda x: wrap(energy)(x, jnp.float32(1e3)), jnp.array([1.0, 300]), logits=False).attrs
    assert [found[key] for key in ("verdict", "first_scope", "cause", "peak")] == ["broken", "square", "fatal", 9e4]


def test_a_counter_that_a_loop_carries_stays_exact_and_a_carry_that_meets_data_does_not():
    def fn(x):
        def step(state, u):
            count, total = state
            return (count + 1, total + u), None

        return lax.scan(step, (0.0, 0.0), x)[0]

    assert run(fn, "bf16", jnp.ones(1001)) == (1001, 256)  # 256 + 1 is 256 in BF16


@pytest.mark.parametrize("name", ["jit", "remat", "scan over its operands", "cond"])
@pytest.mark.heavy
def test_a_value_that_is_read_twice_has_the_same_gradient_in_a_wrapper(name):
    def gradient(wrap):
        loss = pl.autocast(lambda x: (wrap(lambda h: jnp.tanh(h) * h)(x * 1.1) ** 2).sum(), "bf16")
        return pl.jit(jax.grad(loss))(normal(0, 64))

    assert_array_equal(gradient(WRAPPERS[name]), gradient(lambda fn: fn))
