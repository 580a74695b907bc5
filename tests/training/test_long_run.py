"""An optimizer's state that is sound for a step or two, and stalls later."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import precision_lab as pl

pytestmark = [pytest.mark.usefixtures("quick_compilation"), pytest.mark.heavy]

W, X = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)
NARROW_STATE = {"base": "fp32", "optimizer_state": "bf16"}


def loss(w, x):
    return (w * x).sum()


def with_average_of_weights(optimizer, decay):
    def update(updates, average, params):
        return updates, optax.incremental_update(params, average, 1 - decay)

    return optax.chain(optimizer, optax.GradientTransformation(jnp.zeros_like, update))


def arguments(optimizer):
    return pl.train_step(loss, optimizer), W, optimizer.init(W), X


def test_an_accumulator_is_off_by_as_much_as_in_a_real_loop_and_the_fix_widens_it():
    optimizer = optax.MultiSteps(optax.sgd(0.1), 1024)

    def accumulate(mean, count):
        gradient = jnp.where(count < 512, X / 3, X)
        return (mean + (gradient - mean) / (count + 1)).astype(jnp.bfloat16), None

    mean = pl.jit(lambda zeros: jax.lax.scan(accumulate, zeros, np.arange(1024))[0])(jnp.zeros_like(X, jnp.bfloat16))
    off_by = np.linalg.norm(np.float32(mean) - X * 2 / 3) / np.linalg.norm(X * 2 / 3)

    found = pl.audit(*arguments(optimizer), regime=NARROW_STATE).attrs
    assert [found[name] for name in ("verdict", "cause", "first_phase")] == ["degraded", "stalled", "update"]
    assert float(re.search(r"acc_grads has stalled, and is off by (\S+)", found["reason"])[1]) == pytest.approx(
        off_by, rel=0.2
    )
    assert pl.find_policy(*arguments(optimizer), base=NARROW_STATE).optimizer_state.name == "fp32"


@pytest.mark.parametrize(
    ("optimizer", "regime", "verdict"),
    [
        (optax.adagrad(0.01), NARROW_STATE, "degraded"),
        (with_average_of_weights(optax.sgd(1e-3), 0.999), NARROW_STATE, "degraded"),
        (optax.MultiSteps(optax.sgd(0.1), 64), NARROW_STATE, "safe"),
        (optax.adam(0.01, b2=0.95, mu_dtype=jnp.bfloat16), "fp32", "safe"),
    ],
    ids=["sum of squares", "average of weights", "short accumulation", "narrow momentum"],
)
def test_only_a_state_with_a_long_memory_stalls(optimizer, regime, verdict):
    assert pl.audit(*arguments(optimizer), regime=regime).attrs["verdict"] == verdict


@pytest.mark.skipif("accumulator_dtype" not in inspect.signature(optax.MultiSteps).parameters, reason="an older Optax")
def test_an_accumulator_that_optax_itself_keeps_in_bf16_stalls_too():
    optimizer = optax.MultiSteps(optax.sgd(0.1), 512, accumulator_dtype=jnp.bfloat16)
    found = pl.audit(*arguments(optimizer), regime="fp32")
    assert (found.attrs["cause"], "give it FP32 as its accumulator_dtype" in found.findings[-1]) == ("stalled", True)


def test_an_optimizer_with_a_rate_for_each_weight_is_run_whole():
    by_weight = optax.stateless(lambda updates, params: updates * np.abs(W))
    found = pl.audit(*arguments(optax.chain(optax.adagrad(0.01), by_weight)), regime=NARROW_STATE)
    assert found.attrs["cause"] == "stalled"
