"""AdamW and SGD as optax has them, in as few passes over the weights as they allow."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from precision_lab.devices.stacks import is_stack
from precision_lab.gradients.backward import Params
from precision_lab.numerics.extremes import reduce_jointly
from precision_lab.numerics.loss_scale import select_tree
from precision_lab.training.hyperparameters import Hyperparameters

Moments = tuple[tuple[()], Any]  # optax's state, in the second place, where checkpoints have it

_LONGEST_ROW = 2**14  # whose terms may be added one after another


def initial_moments(settings: Hyperparameters, params: Params) -> Moments:
    return (), _averaging(settings).init(params)


def learning_rate(settings: Hyperparameters, step: jax.Array) -> jax.Array:
    """The learning rate after `step` steps. Skipped ones count, so a batch gets the same rate in every regime."""
    peak, rising = settings.learning_rate, int(settings.warmup * settings.steps)
    after = {
        "cosine": optax.cosine_decay_schedule(peak, settings.steps - rising, alpha=0.1),
        "linear": optax.linear_schedule(peak, peak / 10, settings.steps - rising),
        "constant": optax.constant_schedule(peak),
    }[settings.schedule]
    return optax.join_schedules([optax.linear_schedule(peak / (rising + 1), peak, rising), after], [rising])(step)


def norm_and_finiteness(gradients: Params) -> tuple[jax.Array, jax.Array]:
    """The global norm, and whether every gradient is finite, which they may be though their norm is not.

    One joint reduction reads each row once. A CPU vectorises that, and cuts either half alone into slow windows.
    """

    def by_row(x: jax.Array) -> list[jax.Array]:
        axes = (x.ndim - 1,) if x.ndim and x.shape[-1] <= _LONGEST_ROW else ()
        return reduce_jointly([x * x, jnp.int32(~jnp.isfinite(x))], [jax.lax.add, jax.lax.max], axes)

    rows = zip(*map(by_row, jax.tree.leaves(gradients)), strict=True)
    squares, faults = (jnp.concatenate([x.ravel() for x in each]) for each in rows)
    return jnp.sqrt(squares.sum()), ~faults.any()


def next_moments(settings: Hyperparameters, moments: Moments, gradients: Params, norm: Any, is_finite: Any) -> Moments:
    """After these gradients, clipped by their `norm`. Unless `is_finite`, they stay as they were.

    The skip comes before `descent` reads them. After it, XLA would have to keep a copy of the old ones.
    """
    if settings.clip_norm:
        gradients = optax.tree.scale(jnp.minimum(1, settings.clip_norm / norm), gradients)
    old = moments[1]
    return (), select_tree(is_finite, _averaging(settings).update(gradients, old)[1], old)


def descent(settings: Hyperparameters, moments: Moments, params: Params) -> Params:
    """An update, but for the learning rate and the sign."""
    state = moments[1]
    if settings.optimizer == "adamw":
        mean = optax.tree.bias_correction(state.mu, settings.beta1, state.count)
        square = optax.tree.bias_correction(state.nu, settings.beta2, state.count)
        direction = jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + settings.eps), mean, square)
    else:
        direction = state.trace

    def decayed(direction: Any, weight: Any) -> Any:
        is_matrix = weight.array.ndim > 2 if is_stack(weight) else weight.ndim > 1
        return optax.tree.add_scale(direction, settings.weight_decay, weight) if is_matrix else direction

    return jax.tree.map(decayed, direction, params, is_leaf=is_stack)


def _averaging(settings: Hyperparameters) -> optax.GradientTransformation:
    is_adam = settings.optimizer == "adamw"
    return optax.scale_by_adam(settings.beta1, settings.beta2) if is_adam else optax.trace(settings.beta1)
