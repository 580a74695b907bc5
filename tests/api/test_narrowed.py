"""Under `as_written`, what was narrowed before tracing is found out, since the reference would inherit it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import precision_lab as pl
from tests.functions import distance, judged, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")
as_written = functools.partial(judged, regime="as_written")


def decay(dtype, x):  # BF16 has no 0.999
    return lax.fori_loop(0, 200, lambda _, y: y * 0.999, x.astype(dtype))


def table(dtype, x):
    return x.astype(dtype) * jnp.cos(jnp.asarray(np.arange(x.size) * 1.37, dtype))


def rare_event(dtype, x):  # a uniform draw in BF16 has 128 values
    return x * jnp.mean(jax.random.uniform(jax.random.key(0), (20_000,), dtype) < 2.0**-10, dtype=jnp.float32)


def counting(dtype, x):
    return x.astype(dtype) * jnp.cos(jnp.arange(x.size, dtype=dtype))


@pytest.mark.parametrize("fn", [decay, table, rare_event, counting])
@pytest.mark.heavy
def test_lost_digits_are_never_safe_and_a_reference_measures_them(fn):
    narrow, wide, x = functools.partial(fn, jnp.bfloat16), functools.partial(fn, jnp.float32), jnp.ones(1000)
    by_hand = distance(pl.jit(narrow)(x), wide(x))
    assert by_hand > 0.2

    alone, way_out = as_written(narrow, x), "Draw in FP32" if fn is rare_event else "reference="
    assert alone["verdict"] == "broken" or (alone["verdict"] == "unverified" and way_out in alone["reason"])
    found = as_written(narrow, x, reference=wide)
    assert (found["verdict"], found["relative_error"]) == ("broken", pytest.approx(by_hand, rel=1e-4))


def test_compare_warns_of_a_constant_in_doubt():
    with pytest.warns(UserWarning, match="A constant was rounded to bfloat16 before tracing"):
        row = pl.compare(functools.partial(decay, jnp.bfloat16), jnp.ones(4), regimes="as_written").iloc[1]
    assert "reference=" in row.reason


def test_an_epsilon_that_became_zero_is_the_cause_and_fp32_is_not():
    def step(g):
        g = g.astype(jnp.float16) * 0.5
        with pl.scope("adam"):
            return g / (jnp.sqrt(g * g) + 1e-8)

    found = as_written(step, jnp.array([0.0, 0.5]))
    assert (found["verdict"], found["cause"], found["first_scope"]) == ("broken", "constant", "adam")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.heavy
def test_constants_that_nothing_hangs_on_raise_no_doubt(dtype):
    def layer(w, x):
        return jax.nn.gelu(x.astype(dtype) @ w.astype(dtype) * 0.3) + jnp.asarray(normal(2, 8), dtype)

    assert as_written(layer, normal(0, 16, 8), normal(1, 32, 16))["verdict"] == "safe"


def test_a_reference_with_other_outputs_is_refused():
    with pytest.raises(pl.InputError, match="`reference` must return what the function does"):
        pl.compare(lambda x: {"y": x}, jnp.ones(2), reference=lambda x: {"y": x[:1]})


def test_a_scalar_whose_cast_jax_folded_is_found_by_a_reference():
    def grown(dtype, x):
        return x * jnp.asarray(0.999, dtype).astype(jnp.float32) ** 200

    narrow, wide = (functools.partial(grown, dtype) for dtype in (jnp.bfloat16, jnp.float32))
    found = judged(narrow, jnp.ones(2), regime="as_written", reference=wide)
    assert (found["cause"], found["relative_error"]) == ("constant", pytest.approx(0.999**-200 - 1, rel=1e-3))
