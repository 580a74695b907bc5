"""Every output counts, in any order, and against a reference that is itself checked."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from scipy.special import log_softmax, softmax

import precision_lab as pl
from tests.functions import distance, judged, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")

X = normal(0, 64, 50)
BF16 = ml_dtypes.bfloat16
SHIFTED = X.astype(BF16) + BF16(300)


def test_changed_integers_and_booleans_are_counted():
    def route(x):
        return x, jnp.argmax(x + 300, 1), x + 300 > 300

    changed = (SHIFTED.argmax(1) != X.argmax(1)).sum() + ((SHIFTED > 300) != (X + 300 > 300)).sum()
    row = pl.compare(route, X, regimes="bf16", logits=False).iloc[1]
    assert (row.integers, row.integers_changed) == (64 + X.size, changed)
    assert judged(route, X, regime="bf16")["verdict"] == "broken"


def test_a_function_of_integers_alone_gets_a_verdict():
    assert judged(lambda x: jnp.argmax(x), jnp.array([1.0, 2]), regime="bf16")["verdict"] == "safe"
    assert judged(lambda x: jnp.argmax(x), jnp.array([1.0, 1.001]), regime="bf16")["verdict"] == "broken"


def test_one_changed_integer_among_many_is_tight():
    found = judged(lambda x: x > 1, jnp.full(1000, 2.0).at[0].set(1.001), regime="bf16")
    assert (found["verdict"], found["reason"]) == ("tight", "1 of 1,000 integer outputs change.")


def test_an_imaginary_part_counts():
    with pytest.warns(UserWarning, match="complex"):
        row = pl.compare(lambda x: lax.complex(x * 0, x + 300), X, regimes="bf16").iloc[1]
    assert row.relative_error == pytest.approx(distance(SHIFTED, X + 300), rel=1e-6)


@pytest.mark.parametrize(
    "pack", [lambda a, b: (a, b), lambda a, b: (b, a), lambda a, b: {"logits": a, "hidden": b}, lambda a, b: a]
)
def test_no_figure_hangs_on_the_order_of_outputs(pack):
    found = pl.audit(lambda x: pack(x + 300, x), X, regime="bf16").attrs
    exact = np.float64(X + 300)
    kl = (softmax(exact, 1) * (log_softmax(exact, 1) - log_softmax(np.float64(SHIFTED), 1))).sum(1).mean()
    assert (found["verdict"], found["kl_mean"]) == ("broken", pytest.approx(kl, rel=1e-5))


def test_a_small_output_is_not_hidden_by_a_large_one():
    found = judged(lambda x: {"large": 1e6 * x, "small": (x + 300) - 300}, X, regime="bf16")
    assert (found["verdict"], found["worst_output"]) == ("broken", "small")
    assert found["worst_error"] == pytest.approx(distance(SHIFTED - BF16(300), (X + 300) - 300), rel=1e-6)


def test_outputs_are_not_taken_for_logits_unless_the_caller_says_so():
    def level(x):  # all of a row is wrong alike, which no softmax sees
        return (x[:, :1] + 300) - 300 + jnp.zeros(4)

    found = pl.audit(level, X, regime="bf16").attrs
    assert (found["verdict"], found["kl_mean"]) == ("broken", 0) and "relative error" in found["reason"]
    assert pl.audit(level, X, regime="bf16", logits=True).attrs["verdict"] == "safe"


def test_logits_may_be_named():
    def model(x):
        return {"logits": x, "hidden": x + 300}

    assert pl.audit(model, X, regime="bf16", logits="logits").attrs["verdict"] == "safe"
    with pytest.raises(pl.InputError, match="Did you mean 'logits'"):
        pl.audit(model, X, logits="logit")


def test_where_fp32_itself_cancels_fp64_is_the_reference():
    def variance(x):
        return jnp.mean(x * x) - jnp.mean(x) ** 2

    x = 3000 + normal(0, 4096) / 10
    with pytest.warns(UserWarning, match="FP32 itself is far from FP64"):
        table = pl.compare(variance, x, regimes="fp64").set_index("regime")
    assert table.relative_error["fp64"] == 0 and set(table.reference) == {"fp64"}
    assert table.relative_error["fp32"] == pytest.approx(distance(pl.jit(variance)(x), x.var(dtype=float)), rel=1e-4)
    assert judged(variance, x, regime="fp32")["verdict"] == "unverified"


@pytest.mark.heavy
def test_a_gradient_that_is_zero_but_for_noise_blames_neither_fp32_nor_the_regime():
    def loss(params, x):
        return jnp.sum(jax.nn.standardize(x * params["gain"] + params["bias"], axis=0)[:, 0] * x[:, 1] + params["gain"])

    found = judged(jax.grad(loss), {"gain": jnp.float32(1), "bias": jnp.float32(0.3)}, X, regime="fp16")
    assert (found["verdict"], found["reference"]) == ("safe", "fp32")


def test_regimes_that_share_a_name_keep_a_row_each():
    unnamed = [{"base": "fp16"}, {"base": "fp16", "subnormals": "flush"}]
    compared = pl.compare(lambda x: x * 1e-6, X, regimes=unnamed, logits=False)
    assert compared.regime.tolist() == ["fp32", "custom", "custom_2"]
    assert compared.relative_error[1] < 0.1 and compared.relative_error[2] == 1
    rows = pl.gradient_underflow(lambda w: (w * 1e-6).sum(), X, regimes=unnamed, loss_scales=1, table="realised")
    assert rows.groupby("regime").to_zero_fraction.max().to_dict() == {"custom": 0, "custom_2": 1}


@pytest.mark.parametrize("scale", [0, -1, 1e39, np.nan])
def test_a_loss_scale_that_fp32_cannot_hold_is_refused(scale):
    with pytest.raises(pl.InputError, match="FP32's range"):
        pl.gradient_underflow(jnp.sum, X, loss_scales=scale)
    with pytest.raises(pl.InputError, match="FP32's range"):
        pl.track_underflow(loss_scales=scale)
