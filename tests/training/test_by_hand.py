"""Steps that `pl.train_step` did not make, and ordinary functions that look like them."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import precision_lab as pl
from precision_lab.transforms.updates import Proof, possible_updates

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)
W, X, Y = (RNG.standard_normal((16, 16), np.float32) for _ in range(3))


def loss(w, x, y):
    return jnp.mean((x @ w - y) ** 2)


def sgd(w, x, y, rate=1e-3):
    return w - rate * jax.grad(loss)(w, x, y)


def with_optax(optimizer):
    def step(w, state, x, y):
        updates, state = optimizer.update(jax.grad(loss)(w, x, y), state, w)
        return optax.apply_updates(w, updates), state

    return step


def in_role(w, x, y):
    gradient = jax.grad(loss)(w, x, y)
    with pl.scope(role="optimizer"):
        return w - 1e-3 * gradient


def row_of(fn, *args, regime="bf16"):
    return pl.compare(fn, *args, regimes=[regime], logits=False).iloc[1]


@pytest.mark.parametrize(
    ("fn", "proof"),
    [
        (sgd, Proof.DIFFERENTIATED),
        (jax.jit(sgd), Proof.DIFFERENTIATED),
        (lambda w, x, y: jax.lax.fori_loop(0, 3, lambda _, w: sgd(w, x, y), w), Proof.DIFFERENTIATED),
        (lambda w, x, y: jax.lax.cond(x[0, 0] > 0, sgd, lambda w, x, y: w, w, x, y), Proof.DIFFERENTIATED),
        (lambda w, x, y: w * jnp.exp(-jax.grad(loss)(w, x, y)), Proof.DIFFERENTIATED),
        (lambda momentum, x, y: 0.9 * momentum + jax.grad(loss)(x, y, y), Proof.GRADIENT),
        (lambda w, x, y: optax.apply_updates(w, x), Proof.APPLIED),
        (lambda w, x, y: w - 0.1 * x.T @ (x @ w - y), Proof.NONE),
        (lambda average, x, y: optax.incremental_update(x, average, 1e-3), Proof.NONE),
        (jax.grad(lambda w, x, y: loss(w, x, y) + (w * w).sum()), None),
        (lambda w, x, y: w + jnp.tanh(w), None),
        (lambda w, x, y: w * x + y, None),
    ],
)
def test_the_program_shows_whether_its_result_updates_its_first_argument(fn, proof):
    updates = possible_updates(lambda arrays: {"": fn(*arrays)}, [W, X, Y], parameters=1).get("", [])
    assert {update.place: update.proof for update in updates}.get(0) is proof


@pytest.mark.heavy
@pytest.mark.parametrize(("rate", "verdict"), [(1e-3, "broken"), (2.0, "safe")])
def test_its_error_is_that_of_the_change_when_it_is_really_run_in_bf16(rate, verdict):
    def step(w, x, y):
        return sgd(w, x, y, rate)

    narrow = [x.astype(jnp.bfloat16) for x in (W, X, Y)]
    made, expected = np.float32(pl.jit(step)(*narrow)) - np.float32(narrow[0]), step(W, X, Y) - W
    off_by = np.linalg.norm(made - expected) / np.linalg.norm(expected)
    row = row_of(step, W, X, Y)
    assert (row.verdict, row.update_error) == (verdict, pytest.approx(off_by**2, rel=0.1))


@pytest.mark.heavy
def test_an_audit_names_the_line_that_erases_and_the_fix_trains():
    def step(w, x, y):
        gradient = jax.grad(loss)(w, x, y)
        with pl.scope("descent"):
            return w - 1e-3 * gradient

    found, line = pl.audit(step, W, X, Y, regime="bf16", logits=False).attrs, inspect.getsourcelines(step)[1] + 3
    assert (found["first_phase"], found["first_line"]) == ("update", f"{__file__}:{line}")
    fixed = pl.jit(pl.autocast(step, pl.find_policy(step, W, X, Y, base="bf16", logits=False)))
    np.testing.assert_allclose(fixed(W, X, Y) - W, step(W, X, Y) - W, atol=1e-5)


@pytest.mark.heavy
def test_weights_in_bf16_erase_at_the_next_call_what_an_update_in_fp32_has_added():
    w = np.float32(W.astype(jnp.bfloat16))
    assert row_of(in_role, w, X, Y).verdict == "safe"
    found = pl.audit(in_role, w, X, Y, regime="bf16_naive", logits=False)
    assert [found.attrs[name] for name in ("verdict", "cause", "first_phase")] == ["broken", "erased", "update"]
    assert "pl.train_step" in found.attrs["reason"]
    assert "find_policy" not in " ".join(found.findings)


@pytest.mark.heavy
def test_weights_that_an_nnx_optimizer_writes_are_judged_by_their_change():
    def step(model, optimizer, x, y):
        value, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(x) - y) ** 2))(model)
        optimizer.update(model, gradients)
        return value

    model = nnx.Linear(16, 16, use_bias=False, rngs=nnx.Rngs(0))
    row = row_of(step, model, nnx.Optimizer(model, optax.sgd(1e-3), wrt=nnx.Param), X, Y)
    assert (row.verdict, row.worst_output.split()[0]) == ("broken", "update")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("optimizer", "advice"),
    [(optax.sgd(optax.linear_schedule(0, 1, 9)), "changes no weight"), (optax.sgd(2.0, 0.999), "stalls later")],
)
def test_what_one_call_cannot_show_earns_no_pass(optimizer, advice):
    with pytest.warns(UserWarning, match=f"{advice}.*pl.train_step"):
        assert row_of(with_optax(optimizer), W, optimizer.init(W), X, Y).verdict == "unverified"


def test_a_small_change_that_may_be_an_update_earns_no_pass_and_a_residual_block_does():
    with pytest.warns(UserWarning, match="pl.train_step"):
        assert row_of(lambda w, x, y: w - 1e-6 * x.T @ (x @ w - y), W, X, Y).verdict == "unverified"
    assert row_of(lambda w, x: x + 1e-6 * jnp.tanh(x @ w), W, X).verdict == "safe"
    assert row_of(lambda x, w: x + 0.1 * jnp.tanh(x @ w / 4), X, W).verdict == "safe"


def test_a_norm_that_changes_next_to_nothing_is_no_update():
    norm = linen.BatchNorm(use_running_average=True)
    assert row_of(lambda x, variables: norm.apply(variables, x), X, norm.init(jax.random.key(0), X)).verdict == "safe"
