"""Nothing that the caller asked for is dropped in silence."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import precision_lab as pl
from tests.functions import judged, normal

X = normal(0, 8, 4) + 1


def network():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


@pytest.mark.parametrize(
    "call", [lambda model: pl.autocast(model, "bf16")(X), lambda model: pl.autocast(lambda m: m(X), "bf16")(model)]
)
@pytest.mark.heavy
def test_statistics_and_dropout_move_as_they_do_without_autocast(call):
    plain, cast = network(), network()
    for _ in range(2):
        assert_array_equal(call(cast) == 0, plain(X) == 0)
    assert_allclose(cast.layers[0].mean[...], plain.layers[0].mean[...], rtol=1e-6)


def test_a_stream_that_two_dropouts_share_gives_each_its_own_mask():
    class Twice(nnx.Module):
        def __init__(self):
            self.first, self.second = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), nnx.Dropout(0.5)
            self.second.rngs = self.first.rngs

        def __call__(self, x):
            return self.first(x), self.second(x)

    assert_array_equal(np.array(pl.autocast(Twice(), "bf16")(X)) == 0, np.array(Twice()(X)) == 0)


def test_a_new_variable_is_kept_and_its_weights_stay_unrounded():
    class Recorder(nnx.Linear):
        def __call__(self, x):
            self.seen = nnx.Intermediate(x * 2)
            return super().__call__(x)

    model = Recorder(4, 4, rngs=nnx.Rngs(0))
    kernel = model.kernel[...]
    pl.autocast(model, "bf16_naive")(jnp.ones(4))
    assert_array_equal(model.seen.get_value(), [2] * 4)
    assert_array_equal(model.kernel[...], kernel)


def test_updates_pass_through_the_transforms_of_nnx():
    model = network()
    nnx.jit(nnx.grad(pl.autocast(lambda model, x: model(x).sum(), "bf16")))(model, X)
    assert_allclose(model.layers[0].mean[...], X.mean(0) / 100, rtol=1e-4)


@pytest.mark.usefixtures("quick_compilation_here")
def test_updates_that_cannot_come_back_are_refused_or_warned_of():
    model = network()
    with pytest.raises(pl.InputError, match=r"Call model.eval\(\) first"):
        pl.jit(pl.autocast(model, "bf16"))(X)
    with pytest.raises(pl.InputError, match="Pass it as an argument"):
        pl.autocast(lambda x: model(x), "bf16")(X)
    with pytest.warns(UserWarning, match="is lost under jit"):
        pl.jit(pl.autocast(lambda model, x: model(x), "bf16"))(model, X)

    def step(model, x):
        return pl.autocast(model, "bf16")(x), model

    with warnings.catch_warnings(action="error"):
        assert_allclose(pl.jit(step)(model, X)[1].layers[0].mean[...], X.mean(0) / 100, rtol=1e-4)


def test_a_loss_scale_that_is_not_applied_is_said_of_gradients_alone():
    def loss(x):
        return jnp.sum(x * x)

    with warnings.catch_warnings(action="error"):
        pl.autocast(loss, "fp16_scaled")(X)
        jax.grad(pl.autocast(loss, "fp16"))(X)
    for gradient in (jax.grad(pl.autocast(loss, "fp16_scaled")), pl.autocast(jax.grad(loss), "fp16_scaled")):
        with pytest.warns(UserWarning, match="loss scale of fp16_scaled was not applied"):
            gradient(X)
    assert pl.audit(jax.grad(loss), X, regime="fp16_scaled", logits=False).attrs["verdict"] == "unverified"


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_a_loss_scale_is_missed_in_the_gradient_of_a_wrapped_function_too(wrap):
    with pytest.warns(UserWarning, match="loss scale of fp16_scaled was not applied"):
        pl.autocast(jax.grad(wrap(lambda x: jnp.sum(x * x))), "fp16_scaled")(jnp.ones(2))


class Energy(nnx.Module):
    def __init__(self):
        self.total = jnp.zeros(4)  # with no variable around it

    def __call__(self, x):
        self.total += x * x
        return x


def test_a_bare_array_is_state_too():
    pl.autocast(model := Energy(), "bf16")(jnp.full(4, 3.0))
    assert_array_equal(model.total, 9)


def test_state_that_overflows_is_broken_though_the_outputs_are_sound():
    found = judged(Energy(), jnp.full(4, 256.0), regime="fp16")
    assert (found["verdict"], found["worst_output"], found["relative_error"]) == ("broken", "state 0.total", 0)
