"""`pl.train_step`: as a function, under `autocast`, and as the subject of a question."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import precision_lab as pl
from tests.slow_tensor_cores import slow_matmul
from tests.training import planted
from tests.training.planted import X, Y, line_of

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(1)
PARAMS = {
    "first": {"w": RNG.standard_normal((8, 16), np.float32) / 3, "b": np.zeros(16, np.float32)},
    "last": RNG.standard_normal((16, 1), np.float32) / 4,
}
NARROW_OPTIMIZER = {"base": "fp16", "roles": {"optimizer": "fp16"}}


def mlp(params, x, y, key=None, *, weight=1.0):
    h = jnp.tanh(x @ params["first"]["w"] + params["first"]["b"])
    if key is not None:
        h = jnp.where(jax.random.bernoulli(key, 0.8, h.shape), h, 0)
    return weight * jnp.mean((h @ params["last"] - y) ** 2)


def after(count, step, params, opt_state, *batch):
    compiled, losses = pl.jit(step), []
    for _ in range(count):
        params, opt_state, loss = compiled(params, opt_state, *batch)
        losses.append(float(loss))
    return params, opt_state, losses


def verdict(optimizer, regime, warm=0, **keywords):
    step = pl.train_step(mlp, optimizer)
    params, opt_state, _ = after(warm, step, PARAMS, optimizer.init(PARAMS), X, Y)
    return pl.compare(step, params, opt_state, X, Y, regimes=[regime], **keywords).iloc[1]


@pytest.mark.parametrize("optimizer", [optax.adam(0.01), optax.lbfgs()], ids=["adam", "line search"])
@pytest.mark.heavy
def test_by_itself_it_is_a_plain_optax_step(optimizer):
    def plain(params, opt_state, x, y, key):
        loss, gradients = jax.value_and_grad(mlp)(params, x, y, key)
        extras = {"value": loss, "grad": gradients, "value_fn": lambda params: mlp(params, x, y, key)}
        updates, opt_state = optimizer.update(gradients, opt_state, params, **extras)
        return optax.apply_updates(params, updates), opt_state, loss

    arguments = (PARAMS, optimizer.init(PARAMS), X, Y, jax.random.key(0))
    ours, theirs = (after(3, step, *arguments) for step in (pl.train_step(mlp, optimizer), plain))
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-5), ours[::2], theirs[::2])


@pytest.mark.parametrize("regime", ["fp16_scaled", pytest.param("bf16_kahan", marks=pytest.mark.long)])
@pytest.mark.heavy
def test_under_autocast_it_is_the_step_of_exp_train(regime, tmp_path):
    def overlap(predicted, y):  # no dot product, whose terms XLA adds in another order in each of the two programs
        return (predicted * y).sum()

    optimizer = optax.adam(0.01)
    task = pl.Task(model=planted.Sound, loss=overlap, train=[(X, Y)], held_out=(X, Y), optimizer=optimizer)
    run = pl.run("train", task=task, regimes=regime, seeds=0, steps=6, stats_every=None, out=tmp_path)

    def loss(model, x, y):
        return pl.scope(role="loss")(overlap)(model(x), y)

    model = planted.Sound(nnx.Rngs(0))
    step = pl.autocast(pl.train_step(loss, optimizer), regime)
    _, opt_state, losses = after(6, step, model, optimizer.init(nnx.state(model, nnx.Param)), X, Y)
    rows = run.table("steps").query("regime == @regime")
    assert losses == rows.loss.tolist()
    assert opt_state.optimizer[0].count == (~rows.skipped).sum()


@pytest.mark.parametrize(
    ("model", "optimizer", "regime", "phase", "cause", "line"),
    [
        pytest.param(
            planted.Forward, optax.adam(0.01), "fp16_scaled", "forward", "fatal", "forward", marks=pytest.mark.long
        ),
        (planted.Backward, optax.adam(0.01), "fp16", "backward", "underflow", "backward"),
        (planted.Sound, planted.rms_prop(1e-3), NARROW_OPTIMIZER, "update", "epsilon", "epsilon"),
        (planted.Sound, optax.adam(1e-4), "bf16_naive", "update", "erased", "step"),
    ],
    ids=["forward", "backward", "optimizer", "weights"],
)
@pytest.mark.heavy
def test_a_planted_fault_gets_its_phase_and_line_and_a_fix(model, optimizer, regime, phase, cause, line):
    model, step = model(nnx.Rngs(0)), planted.step_with(optimizer)
    arguments = (model, optimizer.init(nnx.state(model, nnx.Param)), X, Y)
    found = pl.audit(step, *arguments, regime=regime)
    names = ("verdict", "first_phase", "cause", "first_line")
    assert [found.attrs[name] for name in names] == ["broken", phase, cause, line_of(line)]
    assert set(found.phase) == {"forward", "backward", "update"}

    fix = pl.find_policy(step, *arguments, base=regime)
    assert pl.get_regime(fix.to_dict()) == fix
    exact, fixed = (after(30, each, *arguments)[2] for each in (step, pl.autocast(step, fix)))
    assert fixed[0] - fixed[-1] == pytest.approx(exact[0] - exact[-1], rel=0.2)


@pytest.mark.parametrize(
    ("optimizer", "regime", "warm"),
    [
        (optax.adam(0.01), {"base": "fp16", "loss_scale": 1024}, 30),
        (optax.adam(0.03), "fp16_scaled", 300),  # where the examples' gradients all but cancel
        (optax.adam(0.01), "bf16", 0),  # where the update is the gradient's sign
        (optax.adam(1e-4), "bf16_stochastic", 3),
    ],
)
@pytest.mark.heavy
def test_a_sound_step_is_safe(optimizer, regime, warm):
    assert verdict(optimizer, regime, warm).verdict == "safe"


@pytest.mark.parametrize(
    ("optimizer", "regime", "worst"),
    [
        (optax.MultiSteps(optax.sgd(1e-4), 5), "bf16_naive", "update"),  # whose next step makes no update
        (optax.sgd(optax.linear_schedule(0, 1e-4, 2)), "bf16_naive", "update"),
        (optax.sgd(1e-6), "bf16_kahan", "update"),  # the compensation stalls too
        (optax.adam(0.01), {"base": "fp32", "optimizer_state": "bf16"}, "decay"),
        (optax.adam(0.01), {"base": "fp32", "optimizer_state": "fp16"}, "update"),  # in the second step
        (optax.adam(0.01), {"base": "fp16", "loss_scale": 2**24}, "gradient"),  # every step is skipped
    ],
)
@pytest.mark.heavy
def test_a_step_whose_new_weights_look_right_is_not_safe_for_that(optimizer, regime, worst):
    row = verdict(optimizer, regime, weight=0.1)
    assert (row.verdict in ("degraded", "broken"), row.worst_output.split()[0]) == (True, worst)


@pytest.mark.heavy
def test_updates_that_are_erased_in_one_small_tensor_of_a_layer_are_a_fault():
    def loss(params, x):
        return jnp.mean((x @ params["layer"]["kernel"] + params["layer"]["bias"]) ** 2)

    params = {"layer": {"kernel": np.zeros((256, 16), np.float32), "bias": np.ones(16, np.float32)}}
    optimizer, x = optax.adam(1e-3, b2=0.9), np.random.default_rng(0).standard_normal((4, 256), np.float32)
    step = pl.train_step(loss, optimizer)
    row = pl.compare(step, params, optimizer.init(params), x, regimes="bf16_naive").iloc[1]
    assert (row.verdict, row.worst_output) == ("broken", "update layer.bias")


@pytest.mark.heavy
def test_so_are_gradients_that_underflow_in_one_small_tensor_of_a_layer():
    def loss(params, x):
        outputs = (x @ params["layer"]["kernel"] + params["layer"]["bias"] / 8192) / 4096
        return pl.scope(role="loss")(jnp.sum)(outputs) / 2

    params = {"layer": {"kernel": np.zeros((256, 16), np.float32), "bias": np.ones(16, np.float32)}}
    optimizer, x = optax.adam(1e-3), np.ones((1, 256), np.float32)
    row = pl.compare(pl.train_step(loss, optimizer), params, optimizer.init(params), x, regimes="fp16").iloc[1]
    assert (row.verdict, row.worst_output) == ("broken", "underflow layer.bias")


@pytest.mark.heavy
def test_weights_that_come_in_bf16_and_erase_their_updates_get_a_fix_that_trains():
    def loss(w, x):
        return pl.scope(role="loss")(jnp.mean)((w * x) ** 2)

    optimizer, w, x = optax.sgd(0.01), jnp.ones(32, jnp.bfloat16), jnp.ones(32, jnp.bfloat16)
    step, arguments = pl.train_step(loss, optimizer), (w, optimizer.init(w), x)
    fix = pl.find_policy(step, *arguments, base="as_written")
    stuck, moved = (np.float32(after(100, each, *arguments)[0]) for each in (step, pl.autocast(step, fix)))
    assert (stuck == 1).all()
    assert_allclose(moved, (1 - 0.02 / 32) ** 100, atol=2**-8)


@pytest.mark.heavy
@pytest.mark.parametrize("is_by_hand", [False, True])
def test_a_loss_whose_own_casts_overflow_gets_a_fix_from_a_preset_too(is_by_hand):
    def loss(w, x):
        return jnp.log(jnp.exp((w * x).astype(jnp.float16))).astype(jnp.float32).mean()

    def by_hand(w, opt_state, x):
        return w - jax.grad(loss)(w, x), opt_state, loss(w, x)

    w, x, optimizer = np.ones(4, np.float32), np.full(4, 12, np.float32), optax.sgd(1.0)
    step, base = (by_hand, "fp16") if is_by_hand else (pl.train_step(loss, optimizer), "fp16_scaled")
    with pytest.warns(UserWarning, match="computes these lines in FP32"):
        fix = pl.find_policy(step, w, optimizer.init(w), x, base=base)
    moved, _, value = pl.jit(pl.autocast(step, fix))(w, optimizer.init(w), x)
    assert_allclose([*moved, value], [-2, -2, -2, -2, 12], rtol=1e-3)


@pytest.mark.heavy
def test_small_gradients_that_underflow_count_where_adam_would_use_them():
    def loss(w, x):
        with pl.scope("products"):
            products = w * x * x
        return pl.scope(role="loss")(jnp.sum)(products)

    w, x = np.ones(128, np.float32), np.float32([1, 1.5e-4] * 64)
    adam, sgd = optax.adam(0.01), optax.sgd(0.01)
    assert pl.compare(pl.train_step(loss, sgd), w, sgd.init(w), x, regimes="fp16").verdict[1] == "safe"
    arguments = (pl.train_step(loss, adam), w, adam.init(w), x)
    found = pl.audit(*arguments, regime="fp16").attrs
    assert (found["verdict"], found["first_phase"]) == ("broken", "backward")
    fix = pl.find_policy(*arguments, base="fp16")
    assert (fix.loss_scale.kind, fix.rules, fix.summary.meets_budget[2]) == ("dynamic", (), True)


@pytest.mark.heavy
def test_an_equinox_model_with_a_key_and_a_bias_that_has_no_gradient():
    def loss(model, x, y, key):
        outputs = jax.vmap(lambda x, key: model(x, key=key))(x, jax.random.split(key, len(x)))
        return jnp.mean((outputs - outputs.mean() - y) ** 2)

    keys, optimizer = jax.random.split(jax.random.key(0), 3), optax.adam(0.01)
    layers = [eqx.nn.Linear(8, 16, key=keys[0]), eqx.nn.Lambda(jnp.tanh), eqx.nn.Dropout(0.1)]
    model = eqx.nn.Sequential([*layers, eqx.nn.Linear(16, 1, key=keys[1])])
    arguments = (model, optimizer.init(eqx.filter(model, eqx.is_inexact_array)), X, Y, keys[2])
    step = pl.train_step(loss, optimizer)
    assert pl.compare(pl.jit(step), *arguments, regimes="fp16_scaled").verdict[1] == "safe"
    losses = after(5, pl.autocast(step, "bf16"), *arguments)[2]
    assert losses[-1] < losses[0]


def test_an_nnx_model_carries_its_statistics_and_its_random_stream():
    rngs, optimizer = nnx.Rngs(0), optax.sgd(0.0)
    model = nnx.Sequential(nnx.BatchNorm(8, momentum=0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    step = pl.autocast(pl.train_step(planted.loss, optimizer), "bf16")
    trained, _, losses = after(2, step, model, optimizer.init(nnx.state(model, nnx.Param)), X, Y)
    assert losses[0] != losses[1]
    assert_allclose(trained.layers[0].mean[...], 0.75 * X.mean(0), atol=1e-6)
    assert not model.layers[0].mean[...].any()


def test_explain_shows_the_optimizer_in_fp32_unless_a_regime_names_it():
    optimizer = optax.adam(0.01)
    arguments = (pl.train_step(mlp, optimizer), PARAMS, optimizer.init(PARAMS), X, Y)
    wide, narrow = (
        pl.explain(*arguments, regime=regime).query("scope == 'optimizer' and reason != 'constant'")
        for regime in ("fp16_naive", NARROW_OPTIMIZER)
    )
    assert (set(wide.format), set(narrow.format)) == ({"fp32"}, {"fp16"})
    assert "constant 1e-08 becomes 0" in set(narrow.note)


@pytest.mark.heavy
def test_auxiliary_values_are_returned_and_not_judged():
    def loss(params, x, y):
        value = mlp(params, x, y)
        return value, {"perplexity": jnp.exp(20 + value), "count": jnp.sum(y > 0)}

    optimizer = optax.sgd(0.1)
    step, arguments = pl.train_step(loss, optimizer, has_aux=True), (PARAMS, optimizer.init(PARAMS), X, Y)
    (value, aux), gradients = jax.value_and_grad(loss, has_aux=True)(PARAMS, X, Y)
    params, _, found = pl.jit(step)(*arguments)
    expected = (optax.tree.add_scale(PARAMS, -0.1, gradients), (value, aux))
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-5, atol=1e-7), (params, found), expected)

    _, _, (narrow, aux) = pl.jit(pl.autocast(step, "fp16"))(*arguments)
    assert (narrow, aux["perplexity"], aux["count"]) == (pytest.approx(float(value), rel=1e-2), np.inf, (Y > 0).sum())
    assert pl.audit(step, *arguments, regime="fp16").attrs["verdict"] == "safe"


def test_under_a_chip_the_forward_and_backward_products_are_its_tensor_cores():
    rng, optimizer = np.random.default_rng(0), optax.sgd(1.0)
    x, w, g = (np.asarray(pl.round_to(rng.random(shape), "tf32")) for shape in [(40, 24), (24, 2), (40, 2)])

    def loss(w, x, g):
        y = x @ w
        return (y * g).sum(), y

    step = pl.autocast(pl.train_step(loss, optimizer, has_aux=True), {"base": "tf32", "accumulator": "h100"})
    moved, _, (_, y) = pl.jit(step)(w, optimizer.init(w), x, g)
    np.testing.assert_array_equal(y, slow_matmul(x, w, hardware="h100", format="tf32"))
    np.testing.assert_array_equal(moved, w - slow_matmul(x.T, g, hardware="h100", format="tf32"))


def test_what_does_not_fit_is_refused():
    adam = optax.adam(0.01)
    with pytest.raises(pl.InputError, match="must be an Optax transformation"):
        pl.train_step(mlp, optax.adam)
    with pytest.raises(pl.InputError, match="opt_state does not fit"):
        pl.train_step(mlp, adam)(PARAMS, optax.sgd(0.1).init(PARAMS), X, Y)
    with pytest.raises(pl.InputError, match=r"must return one float.*has_aux=True"):
        pl.train_step(lambda *args: (mlp(*args), {}), adam)(PARAMS, adam.init(PARAMS), X, Y)
    with pytest.raises(pl.InputError, match="must return a pair"):
        pl.train_step(mlp, adam, has_aux=True)(PARAMS, adam.init(PARAMS), X, Y)
    with pytest.raises(pl.InputError, match="not finite in FP32 either"):
        pl.audit(pl.train_step(lambda w: jnp.sqrt(w).sum(), adam), jnp.zeros(2), adam.init(jnp.zeros(2)))
