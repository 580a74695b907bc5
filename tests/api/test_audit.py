"""`compare` and `audit` on small functions whose faults are known by construction."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax

import precision_lab as pl

pytestmark = pytest.mark.heavy

X = np.random.default_rng(0).standard_normal((6, 8), dtype=np.float32)


def overflows(table):
    return table.query("overflow != ''")[["scope", "op", "overflow"]].values.tolist()


def norm(x):
    with pl.scope("norm", role="norm"):
        return x * jax.lax.rsqrt(jnp.mean(jnp.square(x), -1, keepdims=True))


def test_a_fatal_overflow_inside_a_module_is_named_with_its_true_size():
    def attention(x):
        with pl.scope("scores"):
            scores = (x @ x.T) / 1e5
        return jax.nn.softmax(scores) @ x / 200

    table = pl.audit(attention, 200 * X)
    assert overflows(table) == [["scores", "dot_general", "fatal"]]
    assert (table.attrs["verdict"], table.attrs["first_op"]) == ("broken", "dot_general")
    assert table.attrs["peak"] == pytest.approx(abs(200 * X @ (200 * X).T).max(), rel=1e-5)


def test_an_overflow_that_silently_zeroes():
    table = pl.audit(norm, 300 * X, regime="fp16_naive")
    assert overflows(table) == [["norm", "square", "zeroes"]]
    assert (table.attrs["verdict"], table.attrs["nonfinite"]) == ("broken", 0)
    assert pl.audit(norm, 300 * X, regime="fp16").attrs["verdict"] == "safe"


@pytest.mark.parametrize(("fn", "op"), [(jax.nn.gelu, "integer_pow"), (lambda x: x / (1 + jnp.exp(-x)), "exp")])
def test_a_harmless_overflow_is_told_apart_and_is_not_the_peak(fn, op):
    x = np.float32([[-60, 1, 2], [60, 0, 1]])
    table = pl.audit(fn, x)
    assert overflows(table) == [["", op, "harmless"]]
    assert (table.attrs["verdict"], table.attrs["peak"]) == ("safe", 60)


def test_a_value_that_would_overflow_harmlessly_makes_nothing_tight():
    assert pl.audit(jax.nn.gelu, np.float32([[35, 1]])).attrs["verdict"] == "safe"


@pytest.mark.parametrize(("headroom", "verdict"), [(8, "tight"), (3, "safe")])
def test_tight_means_near_the_ceiling(headroom, verdict):
    assert pl.audit(lambda x: x * 2e4 / 2e4, np.float32([[1, 0.5]]), headroom=headroom).attrs["verdict"] == verdict


def test_a_tight_verdict_names_the_operation_that_is_tight_even_in_fp32():
    def model(x):
        with pl.scope("wide"):
            x = x * 1e38 / 1e38
        return x + 1

    regime = {"base": "fp16", "rules": [{"scope": "wide", "format": "fp32"}]}
    found = pl.audit(model, np.float32([1, 2]), regime=regime, logits=False).attrs
    assert (found["verdict"], found["peak_scope"]) == ("tight", "wide")
    assert found["headroom"] == pytest.approx(np.finfo(np.float32).max / 2e38)


def test_degraded_means_over_budget():
    assert pl.audit(lambda x: x + 1, X, regime="bf16", kl_budget=1e-9).attrs["verdict"] == "degraded"


CAUSAL = np.tril(np.ones((6, 8), bool))


@pytest.mark.parametrize(
    "mask",
    [
        lambda x, keep: jnp.where(keep, x, -jnp.inf),
        lambda x, keep: x + jnp.where(keep, 0, -1e4),
        lambda x, keep: 20 * x + jnp.where(keep, 0, -65504.0),
    ],
)
@pytest.mark.usefixtures("quick_compilation_here")
def test_masks_are_no_finding(mask):
    table = pl.audit(lambda x, keep: jax.nn.softmax(mask(x, keep)), X, CAUSAL)
    assert not overflows(table)
    assert table.attrs["verdict"] == "safe"
    assert table.attrs["peak"] < 200


def test_a_finite_mask_that_the_cast_makes_infinite_is_one():
    def attend(x, keep):
        return jax.nn.softmax(jnp.where(keep, x, -1e9))

    assert overflows(pl.audit(attend, X, CAUSAL)) == [["", "select_n", "harmless"]]
    table = pl.audit(attend, X, CAUSAL & (np.arange(6) > 0)[:, None])  # a row with nothing to attend to
    assert overflows(table) == [["", "select_n", "fatal"]]
    assert "constant -1e+09 becomes -inf; the cast makes a finite mask infinite" in table.note[0]


@pytest.mark.parametrize(("first_key", "fate"), [(300, "fatal"), (1, "harmless")])
@pytest.mark.usefixtures("quick_compilation_here")
def test_an_overflow_downwards_is_followed_through_a_mask(first_key, fate):
    """The first query sees the first key alone, so that score's overflow leaves it nothing to attend to."""

    def attend(q, k, keep):
        return jax.nn.softmax(jnp.where(keep, q @ k.T, -jnp.inf))

    keys = np.float32([[first_key], [300], [1], [1], [1], [1]])
    table = pl.audit(attend, np.full((6, 1), -300, np.float32), keys, CAUSAL[:, :6])
    assert overflows(table) == [["", "dot_general", fate]]


def test_a_destroyed_epsilon_is_no_overflow():
    table = pl.audit(lambda x: x / (abs(x) + 1e-8), np.float32([[0, 1]]))
    assert overflows(table) == [["", "div", "fatal"]]
    assert table.note.str.cat().count("1e-08 becomes 0") == table.note.str.cat().count("invalid operation") == 1


@pytest.mark.usefixtures("quick_compilation_here")
def test_a_loop_is_seen_into_and_said_to_be_one():
    def step(h, _):
        with pl.scope("shift"):
            h = h - h.min()
        with pl.scope("grow"):
            return h * 30, None

    table = pl.audit(lambda x: jax.lax.scan(step, x, length=6)[0], X)
    assert overflows(table)[-1] == ["grow", "mul", "fatal"]
    assert table.attrs["first_scope"] == "grow"
    assert table.attrs["peak"] == pytest.approx(np.ptp(X) * 30**6, rel=1e-5)
    assert table.note.str.contains("inside scan").all()


def test_a_linen_model_that_casts_for_itself_is_watched_as_written():
    model = nn.Dense(4, dtype=jnp.float16, kernel_init=nn.initializers.constant(100))
    variables, x = model.init(jax.random.key(0), X), np.full((2, 8), 100, np.float16)
    table = pl.audit(model.apply, variables, x, regime="as_written")
    assert overflows(table) == [["Dense", "dot_general", "fatal"]]
    assert table.attrs["peak"] == 80_000

    error = pl.compare(model.apply, variables, X, regimes=["as_written"]).max_abs_error[1]
    assert error == pytest.approx(
        abs(np.float32(model.apply(variables, X)) - 100 * X.sum(1, keepdims=True)).max(), rel=1e-3
    )


@pytest.mark.usefixtures("quick_compilation_here")
def test_an_nnx_model_gets_its_paths_and_is_left_as_it_was():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    table = pl.audit(model, X, regime="bf16")
    assert table[table.matters].groupby("scope").format.first().tolist() == ["bf16", "fp32", "bf16"]
    assert table.attrs["verdict"] == "safe"
    assert not model.layers[1].mean[...].any()


def test_compare_equals_the_textbook():
    def fn(w, x):
        return {"a": jnp.where(CAUSAL[:, :6], x @ w.T, -jnp.inf), "count": jnp.int32(1)}

    table = pl.compare(fn, X, X, regimes=["bf16", "fp64"]).set_index("regime")
    expected, found = (np.float64(pl.jit(pl.autocast(fn, regime))(X, X)["a"]) for regime in ("fp32", "bf16"))
    log_p, log_q, keep = log_softmax(expected, 1), log_softmax(found, 1), CAUSAL[:, :6]
    assert table.kl_mean["bf16"] == pytest.approx(
        (np.exp(log_p[keep]) * (log_p[keep] - log_q[keep])).sum() / 6, rel=1e-4
    )
    assert table.max_abs_error["bf16"] == abs(found[keep] - expected[keep]).max()
    assert table.kl_mean["fp32"] == 0 < table.kl_mean["fp64"] < 1e-12


def test_what_is_explained_and_run_of_an_nnx_model_is_what_was_compared():
    model = nnx.Sequential(nnx.LayerNorm(4, rngs=nnx.Rngs(0)))
    loud = jnp.array([[300.0, -900, 10, 500]])
    assert set(pl.explain(model, loud, regime="fp16").format) == {"fp32"}
    for result in (pl.autocast(model, "fp16")(loud), pl.autocast(lambda m, x: m(x), "fp16")(model, loud)):
        np.testing.assert_allclose(result, model(loud), rtol=1e-6)


def test_fp64_draws_the_same_random_numbers():
    def dropout(x, key):
        return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), x, 0)

    assert pl.compare(dropout, jnp.ones(64), jax.random.key(0), regimes="fp64").relative_error[1] == 0


@pytest.mark.parametrize(("x", "verdict", "cause"), [(255.0, "tight", None), (260.0, "broken", "clips")])
def test_an_overflow_that_comes_before_saturation_is_not_harmless(x, verdict, cause):
    found = pl.audit(lambda x: jnp.tanh(x * x / 6e4), jnp.array([100, x]), logits=False).attrs
    assert (found["verdict"], found["cause"], found["peak"]) == (verdict, cause, x * x)


@pytest.mark.usefixtures("quick_compilation_here")
def test_large_negative_data_is_no_mask_and_the_log_of_a_mask_is_one():
    assert pl.audit(lambda x: x + x / 100, jnp.array([-100.0, -60_000]), logits=False).attrs["verdict"] == "tight"

    def masked(x, mask):
        return jax.lax.map(lambda row: jax.nn.softmax(row + jnp.log(mask)), x)

    found = pl.audit(masked, jnp.ones((2, 3)), jnp.array([1.0, 1, 0])).attrs
    assert (found["verdict"], found["cause"]) == ("safe", None)


@pytest.mark.parametrize(("mask", "regime"), [(-np.inf, {"base": "fp16", "overflow": "saturate"}), (-1e9, "fp16")])
def test_masked_logits_count_for_nothing(mask, regime):
    row = pl.compare(lambda x: jnp.where(jnp.arange(3) < 2, x * 1.1, mask), jnp.arange(3.0), regimes=regime).iloc[1]
    assert row.nonfinite == 0 and 0 < row.kl_mean < 1e-6 and 1e-5 < row.relative_error < 1e-3


def test_a_nan_in_fp32_is_blamed_on_no_regime():
    with pytest.raises(pl.InputError, match="NaN in FP32 too"):
        pl.audit(jnp.log, -jnp.ones(2))
