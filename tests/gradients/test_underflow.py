"""`gradient_underflow` on functions whose gradients can be written down."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import precision_lab as pl
from precision_lab.gradients.backward import Backward, Share, pull_back

RNG = np.random.default_rng(0)
W, X = RNG.standard_normal((2, 6, 6), np.float32), RNG.standard_normal((40, 6), np.float32)
COTANGENT = np.float32(2 ** RNG.uniform(-32, -10, (40, 6)) * (RNG.random((40, 6)) < 0.8))


def weighted(outputs):
    with pl.scope(role="loss"):
        return jnp.sum(outputs * COTANGENT)


def two_layers(params, x):
    for name in ("first", "second"):
        with pl.scope(name):
            x = x @ params[name]["weight"]
    return weighted(x)


@pytest.mark.heavy
def test_predicted_and_realised_figures_are_those_of_a_backward_pass_in_numpy():
    def backward(narrow, scale):
        w, x, second = narrow(W), narrow(X), narrow(scale * COTANGENT)
        first = narrow(second @ w[1].T)
        return {
            ("activation", "first"): first,
            ("activation", "second"): second,
            ("weight", "first"): narrow(x.T @ first),
            ("weight", "second"): narrow(narrow(x @ w[0]).T @ second),
        }

    def half(x):
        return x.astype(np.float16).astype(np.float64)

    params = {"first": {"weight": W[0]}, "second": {"weight": W[1]}}
    table = pl.gradient_underflow(
        two_layers, params, X, formats="fp16", regimes="fp16", loss_scales=[0.25, 16], table="scopes"
    )
    assert len(table) == 8
    for row in table.itertuples():
        exact, real = (backward(narrow, row.loss_scale)[row.kind, row.scope] for narrow in (np.float64, half))
        assert row.nonzero == np.count_nonzero(exact)
        assert row.to_zero_fraction == np.mean(half(exact[exact != 0]) == 0)
        assert row.realised_to_zero_fraction == np.mean(real[exact != 0] == 0)
        assert row.relative_error == pytest.approx(np.linalg.norm(real - exact) / np.linalg.norm(exact), rel=1e-3)
    assert (table.to_zero_fraction != table.realised_to_zero_fraction).any()


@pytest.mark.heavy
@pytest.mark.usefixtures("quick_compilation_here")
def test_a_layer_under_scan_and_remat_is_counted_once_for_each_iteration():
    def unrolled(w, x):
        return weighted(jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]))

    def scanned(w, x):
        return weighted(jax.lax.scan(jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), None)), x, w)[0])

    expected, found = (pl.gradient_underflow(fn, W / 4, X, table="histogram") for fn in (unrolled, scanned))
    assert found.query("kind == 'activation'")["count"].sum() == np.count_nonzero(COTANGENT) + X.size
    assert found.equals(expected)


def test_cotangents_keep_their_order_and_only_a_loops_go_through_the_host():
    def loss(params, x):
        x = pl.scope("before")(jnp.matmul)(x, params["w"][0])
        x = jax.lax.scan(lambda h, w: (pl.scope("loop")(jnp.matmul)(h, w), None), x, params["w"])[0]
        return weighted(pl.scope("after")(jnp.matmul)(x, params["w"][1]))

    found = Backward(loss, "linear", pl.jit)(pl.get_regime("fp32"), {"w": W}, Share(1.0, (X,))).activations
    assert list(found) == [("after", 0), ("loop", 0), ("loop", 1), ("before", 0)]
    assert [isinstance(x, jax.Array) for x in found.values()] == [True, False, False, True]
    np.testing.assert_allclose(found["before", 0], COTANGENT @ W[1].T @ W[1].T @ W[0].T, atol=1e-7)


def test_float64_is_not_rounded_on_its_way_out_of_a_rematerialised_block():
    ones = jnp.ones((512, 512))  # so many that another thread runs the program
    backward = Backward(lambda params: jax.checkpoint(jnp.matmul)(ones, params["w"]).sum() / 3, "linear", pl.jit)
    (cotangent,) = backward(pl.get_regime("fp64"), {"w": ones}, Share(1.0, ())).activations.values()
    assert float(cotangent[0, 0]) == 1 / 3


@pytest.mark.usefixtures("quick_compilation_here")
def test_an_nnx_model_is_scoped_by_its_paths_and_its_statistics_are_no_weights():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(6, 6, rngs=rngs), nnx.BatchNorm(6, use_running_average=True, rngs=rngs))
    table = pl.gradient_underflow(lambda model, x: weighted(model(x)), model, X, table="histogram")
    assert table.groupby(["kind", "scope"])["count"].sum().to_dict() == {
        ("activation", "layers.0"): np.count_nonzero(COTANGENT),
        ("weight", "layers.0"): 36 + 6,
        ("weight", "layers.1"): 6 + 6,
    }


def test_a_recipe_is_not_shown_as_the_format_around_it():
    keys = {"formats": "bf16", "regimes": ["fp8_unscaled", "bf16"], "loss_scales": 1}
    table = pl.gradient_underflow(lambda w, x: weighted(x @ w), W[0], X, **keys)
    assert table[["regime", "realised_to_zero_fraction"]].to_numpy().tolist() == [["bf16", 0]] * 2


@pytest.mark.parametrize(("outer", "inner", "flat"), [("a", "b", "a.b"), ("params", "w", "w")])
def test_parameters_whose_paths_read_alike_are_all_counted(outer, inner, flat):
    params = {flat: np.ones(3), outer: {inner: np.ones(4)}}
    table = pl.gradient_underflow(lambda p: sum(map(jnp.sum, jax.tree.leaves(p))), params, table="histogram")
    assert table["count"].sum() == 7


def test_a_parameter_may_be_called_value():
    params = {"attention": {"key": W[0], "value": W[1]}}
    table = pl.gradient_underflow(
        lambda p: jnp.sum(p["attention"]["key"] * p["attention"]["value"]), params, table="histogram"
    )
    assert set(table.scope) == {"attention.key", "attention.value"}


@pytest.mark.parametrize(
    ("loss", "params", "keys", "message"),
    [
        (lambda w: w, W, {}, "one float"),
        (lambda w: (w.sum(), w), W, {}, "one float"),
        (jnp.sum, np.arange(3), {}, "no float array"),
        (lambda w: jnp.sqrt(0 * w).sum(), W, {}, "not finite in FP32"),
        (jnp.sum, W, {"loss_scales": [0]}, "positive"),
        (jnp.sum, W, {"table": "window"}, "Did you mean 'windows'"),
    ],
)
def test_bad_input_is_refused(loss, params, keys, message):
    with pytest.raises(pl.InputError, match=message):
        pl.gradient_underflow(loss, params, **keys)


def test_the_backward_pass_reads_weights_as_the_regime_rounds_them():
    """1.007 is 1.0078 to the nearest BF16, and 1 towards zero."""
    regime = pl.get_regime({"base": "bf16_naive", "rounding": "toward_zero"})
    value, gradient = pull_back(regime, lambda w: w * w, np.float32(1), np.float32(1.007))
    assert (value, gradient) == (1, 2)
