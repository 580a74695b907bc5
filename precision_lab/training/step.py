"""One train step for every regime and optimizer, in `exp=train` and in `pl.train_step`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from precision_lab.devices.stacks import is_stack
from precision_lab.gradients.backward import Params
from precision_lab.numerics.extremes import reduce_jointly
from precision_lab.numerics.loss_scale import all_finite, select_tree
from precision_lab.numerics.policy import cast_floats, in_dtypes_of
from precision_lab.numerics.regime import Regime
from precision_lab.training.delayed import Delays, recorded
from precision_lab.training.optimizer import Optimizer, Signal, advance_in, norm_and_finiteness
from precision_lab.training.state import Storing, TrainState, moments_to_read, wide_dtype, widened
from precision_lab.transforms.autocast import walker_for

# (regime, params, model_state, *batch) → (the mean loss in that regime, the next model_state).
# Under delayed scaling it is also given the `walker` that it has to run in. Any further results are auxiliary.
Objective = Callable[..., tuple[Any, ...]]


class Passes(NamedTuple):
    """What the forward and backward passes have given."""

    loss: Any
    gradients: Params  # unscaled
    model_state: Any
    maxima: Any = None  # for the history of delayed scales
    auxiliary: Sequence[Any] = ()  # the objective's further results, where there is one microbatch


class StepReport(NamedTuple):
    loss: Any  # unscaled, before the update
    loss_scale: Any  # the one that this step used
    skipped: Any
    grad_norm: Any  # unscaled, before clipping
    learning_rate: Any


def take_step(
    objective: Objective,
    optimizer: Optimizer,
    regime: Regime,
    state: TrainState,
    batches: Any,
    fractions: Any,
    is_measured: Any = None,
) -> tuple[TrainState, tuple[StepReport, jax.Array | None]]:
    """`batches` are stacked by microbatch, and `fractions` are their shares of the loss.

    The forward and backward passes run in the regime. All that follows is computed in at least FP32, unless the
    regime names the role `optimizer`, and is rounded once, where the weights and the optimizer's state are stored.

    With the report come tallies, which mean something only if the step `is_measured` and not skipped:
    for each of the parameters' `paths_of`, its nonzero updates, and those of them that left it unchanged.
    """

    def loss_at(params: Params) -> jax.Array:
        def part(microbatch: Any) -> jax.Array:
            batch, fraction = microbatch
            return objective(regime, params, state.model_state, *batch)[0].astype(wide_dtype(regime)) * fraction

        return jax.lax.map(part, (batches, fractions)).sum()

    passes = both_passes(objective, regime, state, batches, fractions)
    return update(optimizer, regime, state, passes, loss_at, is_measured)


def both_passes(objective: Objective, regime: Regime, state: TrainState, batches: Any, fractions: Any) -> Passes:
    """Microbatches add up in at least FP32."""
    wide = wide_dtype(regime)
    outlet = None if state.history is None else jnp.zeros_like(state.history[..., 0])

    def scaled_loss(params: Params, outlet: Any, model_state: Any, batch: Any, fraction: jax.Array) -> Any:
        options = {}
        if outlet is not None:
            options["walker"] = Delays(regime, state.history, outlet).given_to(walker_for(regime))
        loss, next_state, *auxiliary = objective(regime, params, model_state, *batch, **options)
        loss = loss.astype(wide) * fraction
        return state.scale.scale(loss), (loss, in_dtypes_of(model_state, next_state), auxiliary)

    def of_microbatch(model_state: Any, microbatch: Any) -> Passes:
        derivative = jax.grad(scaled_loss, (0, 1), has_aux=True)
        (gradients, maxima), (loss, model_state, auxiliary) = derivative(state.params, outlet, model_state, *microbatch)
        return Passes(loss, cast_floats(gradients, wide), model_state, maxima, auxiliary)

    def accumulate(total: Passes, microbatch: Any) -> tuple[Passes, jax.Array]:
        part = of_microbatch(total.model_state, microbatch)
        maxima = jax.tree.map(jnp.maximum, total.maxima, part.maxima)
        return Passes(None, optax.tree.add(total.gradients, part.gradients), part.model_state, maxima), part.loss

    if len(fractions) == 1:  # which needs no zeros to add to
        total = of_microbatch(state.model_state, jax.tree.map(lambda x: x[0], (batches, fractions)))
        losses = total.loss
    else:
        start = Passes(None, optax.tree.zeros_like(state.params, wide), state.model_state, outlet)
        total, losses = jax.lax.scan(accumulate, start, (batches, fractions))
    return total._replace(loss=losses.sum(), gradients=state.scale.unscale(total.gradients))


def signal_of(
    optimizer: Optimizer, regime: Regime, state: TrainState, passes: Passes, loss_at: Callable[[Params], jax.Array]
) -> Signal:
    norm, is_finite = norm_and_finiteness(passes.gradients)
    gradients = in_dtypes_of(state.params, passes.gradients) if regime.as_written else passes.gradients
    rate = optimizer.rate_at(state.step)
    return Signal(gradients, norm, is_finite, rate, passes.loss, state.scale.loss_scale, loss_at)


def update(
    optimizer: Optimizer,
    regime: Regime,
    state: TrainState,
    passes: Passes,
    loss_at: Callable[[Params], jax.Array],
    is_measured: Any = None,
) -> tuple[TrainState, tuple[StepReport, jax.Array | None]]:
    """The rest of `take_step`. One whose gradients are not finite changes neither the weights nor the optimizer."""
    signal, storing = signal_of(optimizer, regime, state, passes, loss_at), Storing(regime, state)
    moments = moments_to_read(regime, optimizer, state.params, state.optimizer)
    moments, updates_at = advance_in(regime, optimizer, moments, widened(regime, state.params), signal)

    def tallied(rate: jax.Array) -> jax.Array:
        updates = updates_at(rate)
        trees = (state.full_params, updates, storing.weights(updates).full_params)
        counts = map(_tally, *(jax.tree.leaves(tree, is_leaf=is_stack) for tree in trees))
        return jnp.stack([jnp.concatenate(column) for column in zip(*counts, strict=True)], axis=1)

    tallies, rate = (None, signal.rate) if is_measured is None else _tallies_if(is_measured, tallied, signal.rate)
    moved = storing.weights(updates_at(rate))
    history = None if state.history is None else recorded(state.history, passes.maxima)
    params, compensation, history = select_tree(
        signal.is_finite, (moved.params, moved.compensation, history), (state.params, state.compensation, state.history)
    )
    after = TrainState(
        step=state.step + 1,
        params=params,
        # An overflow in the backward pass leaves the forward pass's statistics sound.
        model_state=select_tree(all_finite(passes.model_state), passes.model_state, state.model_state),
        optimizer=storing.moments(moments),
        scale=state.scale.adjust(signal.is_finite),
        rounding_key=state.rounding_key,
        compensation=compensation,
        history=history,
    )
    return after, (StepReport(passes.loss, state.scale.loss_scale, ~signal.is_finite, signal.norm, rate), tallies)


def _tally(*weight: Any) -> list[jax.Array]:
    old, update, new = (x.array if is_stack(x) else x[None] for x in weight)
    flags = [jnp.int32(update != 0), jnp.int32((update != 0) & (new == old))]
    return reduce_jointly(flags, [jax.lax.add] * 2, range(1, old.ndim))


def _tallies_if(is_measured: Any, tallied: Callable[..., Any], rate: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`tallied(rate)`, and `rate` again. An accelerator always counts: at a branch it would wait for the host."""
    tallied = jax.jit(tallied)  # so that it is traced once

    def on_cpu(rate: jax.Array) -> tuple[jax.Array, jax.Array]:
        tallies = jax.lax.cond(is_measured, tallied, lambda _: jnp.zeros_like(jax.eval_shape(tallied, rate)), rate)
        # No tally is negative. But once the rate waits for them, the weights are overwritten with no copy kept.
        return tallies, jnp.where(tallies[0, 0] == -1, jnp.nan, rate)

    return jax.lax.platform_dependent(rate, cpu=on_cpu, default=lambda rate: (tallied(rate), rate))
