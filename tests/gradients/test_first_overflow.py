"""Where a step first stops being finite. Each loss has one cause, which the test plants."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import precision_lab as pl
from precision_lab.devices.compiler import jit
from precision_lab.gradients.backward import Backward, Share

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = np.full((2, 2), 100, np.float32)
KEEP = np.tril(np.ones((2, 2), bool))


def within(scope, fn, *args):
    with pl.scope(scope):
        return fn(*args)


def planted(params, x):
    return within("planted", jnp.matmul, x, params["w"])


def gelu_after(params, x):
    return planted(params, x) * within("gelu", jax.nn.gelu, x)


def gelu_before(params, x):
    return within("gelu", jax.nn.gelu, x) * planted(params, x)


def under_a_mask(params, x):
    return within("softmax", lambda scores: jax.nn.softmax(jnp.where(KEEP, scores, -jnp.inf)), planted(params, x))


def under_the_logarithm_of_a_mask(params, x):
    mask = within("mask", jnp.log, x * KEEP)
    return within("softmax", jax.nn.softmax, mask + planted(params, x))


def after_a_mask(params, x):
    return planted(params, x * within("softmax", jax.nn.softmax, jnp.where(KEEP, x, -jnp.inf)))


def then_nan(params, x):
    return within("centre", lambda y: y - y.mean(), planted(params, x))


def in_a_loop(params, x):
    def step(x, _):
        return planted(params, within("halve", jnp.multiply, x, 0.5)), None

    return jax.lax.scan(step, x / 100, length=3)[0]


def under_a_finite_mask_made_earlier(params, x):
    mask = within("mask", jnp.where, x * KEEP > 0, 0, -1e9)
    return within("softmax", jax.nn.softmax, mask + planted(params, x))


def under_two_masks_whose_sum_overflows(params, x):
    mask = within("mask", lambda: sum(jnp.where(x * KEEP > 0, 0, -6e4) for _ in range(2)))
    return within("softmax", jax.nn.softmax, mask + planted(params, x))


def under_a_mask_made_before_the_loop(params, x):
    mask = within("mask", jnp.where, x * KEEP > 0, 0, -1e9)
    return jax.lax.scan(lambda h, _: (100 * jax.nn.softmax(mask + planted(params, h)), None), x, length=3)[0]


def looping_over(harmless):
    def fn(params, x):
        return jax.lax.scan(lambda h, _: (planted(params, 100 * within("harmless", harmless, h)), None), x, length=3)[0]

    return fn


def among_casts(params, x):
    return planted(params, within("cast", lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), x))


LOSSES = [gelu_after, gelu_before, under_a_mask, after_a_mask, then_nan, in_a_loop, among_casts]
BESIDE_HARMLESS_INFINITIES = [
    under_the_logarithm_of_a_mask,
    under_a_finite_mask_made_earlier,
    under_two_masks_whose_sum_overflows,
    under_a_mask_made_before_the_loop,
    looping_over(jax.nn.gelu),
    looping_over(lambda h: jax.nn.softmax(jnp.where(KEEP, h, -1e9))),
    looping_over(lambda h: jax.nn.softmax(h + jnp.where(KEEP, 0, -1e9))),
]


def first_overflow(fn, regime, weight, x=X, scale=1.0):
    backward = Backward(lambda params, x: fn(params, x).mean(), "matmul", jit)
    params = {"w": np.full((2, 2), weight, np.float32)}
    return backward.first_overflow(pl.get_regime(regime), params, [Share(1.0, (x,))], scale)


@pytest.mark.parametrize("fn", LOSSES + BESIDE_HARMLESS_INFINITIES)
@pytest.mark.parametrize("regime", ["fp16", "fp16_fused"])
def test_the_overflow_that_reaches_the_loss_is_blamed(fn, regime):
    assert first_overflow(fn, regime, weight=1e3) == ("planted", "forward")


@pytest.mark.parametrize("fn", BESIDE_HARMLESS_INFINITIES)
def test_the_audit_blames_the_same(fn):
    table = pl.audit(fn, {"w": np.full((2, 2), 1e3, np.float32)}, X, logits=False)
    assert table.attrs["first_scope"] == "planted"
    assert table.findings[1].startswith("First at fault is dot_general in planted")
    assert set(table.scope[table.overflow == "fatal"]) == {"planted"}


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_a_mask_that_empties_a_row_is_fatal_beside_another_overflow():
    def fn(params, x):
        attended = within("mask", lambda: jax.nn.softmax(jnp.where(~KEEP, x, -1e9)))
        return attended + planted(params, x)

    assert np.isnan(fn({"w": np.ones((2, 2), np.float16)}, jnp.float16(X))[1]).all()  # with no other overflow
    table = pl.audit(fn, {"w": np.full((2, 2), 1e3, np.float32)}, X, logits=False)
    assert table.scope[table.overflow == "fatal"].tolist() == ["mask", "planted"]
    assert table.attrs["first_scope"] == "mask"


def emptying_a_row_in_a_loop(x):
    mask = jnp.where(x * ~KEEP > 0, 0, -1e9)
    return jax.lax.scan(lambda h, _: (jax.nn.softmax(h + mask), None), x, length=2)[0]


@pytest.mark.parametrize("fn", [emptying_a_row_in_a_loop, lambda x: jnp.where(KEEP, 0 * x + X * 1e3, -1e9)])
def test_an_overflow_that_a_mask_never_meets_hides_nothing(fn):
    def both(params, x):
        return within("mask", fn, x), planted(params, x)

    for weight in (1, 1e3):  # without the other overflow, and with it
        table = pl.audit(both, {"w": np.full((2, 2), weight, np.float32)}, X, logits=False)
        assert table.scope[table.overflow == "fatal"].tolist() == ["mask", "planted"][: 1 + (weight > 1)]


@pytest.mark.parametrize("fn", LOSSES)
def test_an_overflow_in_fp32_is_not_taken_for_a_mask(fn):
    assert first_overflow(fn, "fp32", weight=1e37) == ("planted", "forward")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_data_that_is_not_finite_is_blamed_where_it_is_read(value):
    assert first_overflow(then_nan, "bf16", weight=1, x=X * value) == ("planted", "forward")


@pytest.mark.parametrize(
    ("regime", "absorbing"),
    [("fp16", lambda y: jax.nn.gelu(2 * y)), ("fp32", lambda y: jnp.where(KEEP, jnp.log(y * KEEP), 0))],
)
def test_an_absorbed_overflow_is_blamed_for_a_nan_in_the_gradients(regime, absorbing):
    def fn(params, x):
        return within("absorbing", absorbing, planted(params, x))

    assert first_overflow(fn, regime, weight=1) == ("absorbing", "forward")


def test_the_nan_that_a_variance_holds_in_reserve_is_no_overflow():
    def fn(params, x):
        return jnp.sqrt(0 * planted(params, within("standardise", lambda x: x / x.std(), x * KEEP)))

    assert first_overflow(fn, "fp16", weight=1) == ("planted", "backward")
    assert not pl.audit(jnp.std, X * KEEP, logits=False).overflow.any()


def test_a_mask_is_not_blamed_for_a_nan_in_the_gradients():
    assert first_overflow(under_a_mask, "fp16", weight=1, scale=2.0**30) == ("planted", "backward")
    assert first_overflow(under_a_mask, "fp16", weight=1) is None
