"""One train step for every regime."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from precision_lab.devices.stacks import is_stack, stacked, unstacked
from precision_lab.gradients.backward import Params
from precision_lab.numerics.conversion import IEEE
from precision_lab.numerics.dtypes import is_float
from precision_lab.numerics.extremes import reduce_jointly
from precision_lab.numerics.formats import FP32, FP64
from precision_lab.numerics.loss_scale import LossScale, all_finite, initial_scale, select_tree
from precision_lab.numerics.policy import cast_floats, in_dtypes_of
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.rounding import round_to
from precision_lab.training.hyperparameters import Hyperparameters
from precision_lab.training.optimizer import descent, initial_moments, learning_rate, next_moments, norm_and_finiteness

# (regime, params, model_state, inputs, targets) → (the mean loss in that regime, the next model_state)
Objective = Callable[[Regime, Params, Any, Any, Any], tuple[jax.Array, Any]]


class TrainState(NamedTuple):
    step: Any
    params: Params  # in the policy's parameter format; those of like layers are stacked
    model_state: Any  # running statistics and random streams
    optimizer: Any  # in the regime's format for it
    scale: LossScale
    rounding_key: Any = None  # only where updates are rounded stochastically


class StepReport(NamedTuple):
    loss: Any  # unscaled, before the update
    loss_scale: Any  # the one that this step used
    skipped: Any
    grad_norm: Any  # unscaled, before clipping
    learning_rate: Any


def widths_of(regime: Regime) -> Any:
    """The context in which to make and step a state: float64 is there only if the regime needs it."""
    return jax.enable_x64(regime.needs_x64 or regime.optimizer_state == FP64)


def initial_state(
    params: Params, model_state: Any, regime: Regime, settings: Hyperparameters, seed: int = 0
) -> TrainState:
    optimizer = cast_floats(initial_moments(settings, params), regime.optimizer_state.dtype)
    params = regime.policy.cast_to_param(params)
    # Not a task's own stream, which starts from the bare seed.
    key = jax.random.fold_in(jax.random.key(seed), 2**31 - 1) if regime.update_rounding == "stochastic" else None
    state = TrainState(jnp.int32(0), params, model_state, None, initial_scale(regime.loss_scale), key)
    return jax.tree.map(jnp.array, state)._replace(optimizer=optimizer)  # a step uses it up, so the rest is copied


def train_step(
    objective: Objective,
    regime: Regime,
    settings: Hyperparameters,
    state: TrainState,
    batches: Any,
    fractions: jax.Array,
    is_measured: Any,
) -> tuple[TrainState, tuple[StepReport, jax.Array]]:
    """`batches` are (inputs, targets), stacked by microbatch, and `fractions` their shares of the loss.

    The forward and backward passes run in the regime. All that follows is computed in at least FP32,
    and rounded once, where the weights and the optimizer's state are stored.

    With the report come tallies, which mean something only if the step `is_measured` and not skipped:
    for each of the parameters' `paths_of`, its nonzero updates, and those of them that left it unchanged.
    """
    wide = max(FP32, regime.accumulator, regime.param_format, regime.optimizer_state, key=lambda fmt: fmt.bits).dtype
    loss, gradients, model_state = _gradients(functools.partial(objective, regime), wide, state, batches, fractions)
    norm, is_finite = norm_and_finiteness(gradients)
    moments = next_moments(settings, cast_floats(state.optimizer, wide), gradients, norm, is_finite)
    numbers = _rounding_numbers(regime, state)

    def updated(rate: jax.Array) -> tuple[Params, Params]:
        params = cast_floats(state.params, wide)
        updates = optax.tree.scale(-rate, descent(settings, moments, params))
        return updates, _as_stored(regime, state, state.params, optax.apply_updates(params, updates), numbers[0])

    def tallied(rate: jax.Array) -> jax.Array:
        trees = [jax.tree.leaves(tree, is_leaf=is_stack) for tree in (state.params, *updated(rate))]
        return jnp.stack([jnp.concatenate(counts) for counts in zip(*map(_tally, *trees), strict=True)], axis=1)

    tallies, rate = _tallies_if(is_measured, tallied, learning_rate(settings, state.step))
    params = select_tree(is_finite, updated(rate)[1], state.params)
    optimizer = _as_stored(regime, state, state.optimizer, moments, numbers[1])
    # An overflow in the backward pass leaves the forward pass's statistics sound.
    model_state = select_tree(all_finite(model_state), model_state, state.model_state)
    after = TrainState(
        state.step + 1, params, model_state, optimizer, state.scale.adjust(is_finite), state.rounding_key
    )
    return after, (StepReport(loss, state.scale.loss_scale, ~is_finite, norm, rate), tallies)


def _gradients(objective: Callable[..., Any], wide: Any, state: TrainState, batches: Any, fractions: Any) -> Any:
    """The loss, its unscaled gradients in `wide`, and the model's next state."""

    def scaled_loss(params: Params, model_state: Any, batch: Any, fraction: jax.Array) -> Any:
        loss, next_state = objective(params, model_state, *batch)
        loss = loss.astype(wide) * fraction
        return state.scale.scale(loss), (loss, in_dtypes_of(model_state, next_state))

    def of_microbatch(model_state: Any, microbatch: Any) -> Any:
        gradients, (loss, model_state) = jax.grad(scaled_loss, has_aux=True)(state.params, model_state, *microbatch)
        return loss, cast_floats(gradients, wide), model_state

    def accumulate(carry: Any, microbatch: Any) -> Any:
        loss, gradients, model_state = of_microbatch(carry[1], microbatch)
        return (optax.tree.add(carry[0], gradients), model_state), loss

    if len(fractions) == 1:  # which needs no zeros to add to
        only = jax.tree.map(lambda x: x[0], (batches, fractions))
        losses, gradients, model_state = of_microbatch(state.model_state, only)
    else:
        start = optax.tree.zeros_like(state.params, wide), state.model_state
        (gradients, model_state), losses = jax.lax.scan(accumulate, start, (batches, fractions))
    return losses.sum(), state.scale.unscale(gradients), model_state


def _is_rounded(regime: Regime, stored: Any) -> bool:
    """Whether it takes more than a cast to store an update."""
    return _conversion(regime) != IEEE and is_float(stored) and stored.dtype.itemsize < 4


def _conversion(regime: Regime) -> Any:
    return replace(regime.conversion, rounding=regime.update_rounding)


def _rounding_numbers(regime: Regime, state: TrainState) -> tuple[Params, Any]:
    """A number for the noise of each weight and moment, which is the same however they are stacked."""
    stored, numbers = (state.params, state.optimizer), itertools.count()
    stacks = [x.paths for x in state.params.values() if is_stack(x)]
    named = jax.eval_shape(unstacked, stored)
    return stacked(jax.tree.map(lambda x: next(numbers) if _is_rounded(regime, x) else 0, named), stacks)


def _as_stored(regime: Regime, state: TrainState, old: Any, new: Any, numbers: Any) -> Any:
    """`new` in the dtypes of `old`, rounded as the regime rounds updates."""

    def rounded(dtype: Any, x: jax.Array, number: Any) -> jax.Array:
        if jnp.ndim(number):
            return jax.vmap(functools.partial(rounded, dtype))(x, number)
        key = state.rounding_key
        if key is not None:
            key = jax.random.fold_in(jax.random.fold_in(key, state.step), number)
        return round_to(x, dtype, key=key, **asdict(_conversion(regime)))

    def store(old: jax.Array, new: jax.Array, number: Any) -> jax.Array:
        return cast_floats(rounded(old.dtype, new, number) if _is_rounded(regime, old) else new, old.dtype)

    return jax.tree.map(store, old, new, numbers)


def _tally(*weight: Any) -> list[jax.Array]:
    old, update, new = (x.array if is_stack(x) else x[None] for x in weight)
    flags = [jnp.int32(update != 0), jnp.int32((update != 0) & (new == old))]
    return reduce_jointly(flags, [jax.lax.add] * 2, range(1, old.ndim))


def _tallies_if(is_measured: Any, tallied: Callable[..., Any], rate: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`tallied(rate)`, and `rate` again. An accelerator always counts: at a branch it would wait for the host."""
    tallied = jax.jit(tallied)  # so that it is traced once

    def on_cpu(rate: jax.Array) -> tuple[jax.Array, jax.Array]:
        tallies = jax.lax.cond(is_measured, tallied, lambda _: jnp.zeros_like(jax.eval_shape(tallied, rate)), rate)
        # The rate is never NaN. But once it waits for the tallies, the weights are overwritten with no copy kept.
        return tallies, jnp.where(tallies[0, 0] == -1, jnp.nan, rate)

    return jax.lax.platform_dependent(rate, cpu=on_cpu, default=lambda rate: (tallied(rate), rate))
