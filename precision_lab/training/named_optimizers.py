"""The optimizers that the key `optimizer` names, and the schedule that they follow."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from precision_lab.devices.stacks import is_stack
from precision_lab.errors import InputError
from precision_lab.gradients.backward import Params
from precision_lab.numerics.loss_scale import select_tree
from precision_lab.training.hyperparameters import DEFAULT_OPTIMIZER, Hyperparameters
from precision_lab.training.imports import imported
from precision_lab.training.layers import HiddenMatrices
from precision_lab.training.nesting import Nesting
from precision_lab.training.optimizer import FromOptax, Optimizer, Signal, Updates


def optimizer_for(
    settings: Hyperparameters,
    given: Any = None,
    nesting: Nesting | None = None,
    hidden_matrices: Callable[[], HiddenMatrices] = dict,
) -> Optimizer:
    """`given` is a task's own: a transformation, or a function from the schedule to one."""
    name, schedule = settings.optimizer, functools.partial(learning_rate, settings)
    if given is not None and name != DEFAULT_OPTIMIZER:
        raise InputError(f"optimizer={name} was given, but the task brings its own. Leave one out.")
    if given is None and name in ("adamw", "sgd"):
        return Lean(settings)
    if given is None and name == "muon":  # which is shown the parameters by their names
        return FromOptax(
            functools.partial(_clipped, functools.partial(_muon, hidden_matrices()), settings), None, schedule
        )
    if given is None and name in _FROM_OPTAX:
        return FromOptax(functools.partial(_clipped, _FROM_OPTAX[name], settings), nesting, schedule)
    found = imported("optimizer", name) if given is None else given
    transformation = found(schedule) if callable(found) else found
    check_transformation(transformation, f"What optimizer={name} gives" if given is None else "A Task's optimizer")
    return FromOptax(lambda rate: transformation, nesting)


def check_transformation(transformation: Any, called: str) -> None:
    if not (hasattr(transformation, "init") and hasattr(transformation, "update")):
        kind = type(transformation).__name__
        raise InputError(f"{called} must be an Optax transformation, such as optax.adam(1e-3), and not a {kind}.")


def learning_rate(settings: Hyperparameters, step: jax.Array) -> jax.Array:
    """The learning rate after `step` steps. Skipped ones count, so a batch gets the same rate in every regime."""
    peak, rising = settings.learning_rate, int(settings.warmup * settings.steps)
    after = {
        "cosine": optax.cosine_decay_schedule(peak, settings.steps - rising, alpha=0.1),
        "linear": optax.linear_schedule(peak, peak / 10, settings.steps - rising),
        "constant": optax.constant_schedule(peak),
    }[settings.schedule]
    return optax.join_schedules([optax.linear_schedule(peak / (rising + 1), peak, rising), after], [rising])(step)


@dataclass(frozen=True)
class Lean:
    """AdamW and SGD as Optax has them, in as few passes over the weights as they allow. They may come in stacks."""

    settings: Hyperparameters

    def nested(self, params: Params) -> Params:
        return params

    def init(self, params: Params) -> Any:
        return (), self._averaging.init(params)  # in the second place, where checkpoints have it

    def rate_at(self, step: jax.Array) -> jax.Array:
        return learning_rate(self.settings, step)

    def advance(self, moments: Any, params: Params, signal: Signal) -> tuple[Any, Updates]:
        gradients, (_, old) = signal.gradients, moments
        if self.settings.clip_norm:
            gradients = optax.tree.scale(jnp.minimum(1, self.settings.clip_norm / signal.norm), gradients)
        # The skip comes before the descent reads them. After it, XLA would have to keep a copy of the old ones.
        new = select_tree(signal.is_finite, self._averaging.update(gradients, old)[1], old)
        return ((), new), lambda rate: optax.tree.scale(-rate, self._descent(new, params))

    @property
    def _averaging(self) -> optax.GradientTransformation:
        if self.settings.optimizer == "sgd":
            return optax.trace(self.settings.beta1)
        return optax.scale_by_adam(self.settings.beta1, self.settings.beta2)

    def _descent(self, averages: Any, params: Params) -> Params:
        """An update, but for the learning rate and the sign."""
        settings = self.settings
        if settings.optimizer == "adamw":
            mean = optax.tree.bias_correction(averages.mu, settings.beta1, averages.count)
            square = optax.tree.bias_correction(averages.nu, settings.beta2, averages.count)
            direction = jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + settings.eps), mean, square)
        else:
            direction = averages.trace

        def decayed(direction: Any, weight: Any) -> Any:
            is_matrix = weight.array.ndim > 2 if is_stack(weight) else weight.ndim > 1
            return optax.tree.add_scale(direction, settings.weight_decay, weight) if is_matrix else direction

        return jax.tree.map(decayed, direction, params, is_leaf=is_stack)


def _clipped(make: Callable[..., Any], settings: Hyperparameters, rate: Any) -> optax.GradientTransformation:
    clipping = optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()
    return optax.chain(clipping, make(settings, rate))


def _matrices(params: Any) -> Any:
    return jax.tree.map(lambda x: x.ndim > 1, params)


def _muon(hidden: HiddenMatrices, settings: Hyperparameters, rate: Any) -> optax.GradientTransformation:
    """As its authors use it: for hidden layers, with AdamW for all else. Optax alone would give it every matrix."""

    def axes(params: Params) -> Any:
        by_inputs = {-1: optax.contrib.MuonDimensionNumbers(-1, -2), -2: optax.contrib.MuonDimensionNumbers(-2, -1)}
        return {name: by_inputs[hidden[name]] if name in hidden else None for name in params}

    common = {"eps": settings.eps, "weight_decay": settings.weight_decay}
    parts = {
        "muon": optax.contrib.muon(rate, muon_weight_dimension_numbers=axes, **common),
        "adamw": optax.adamw(rate, settings.beta1, settings.beta2, mask=_matrices, **common),
    }
    return optax.multi_transform(parts, lambda params: {name: "muon" if name in hidden else "adamw" for name in params})


def _adafactor(settings: Hyperparameters, rate: Any) -> optax.GradientTransformation:
    """Optax does not multiply its weight decay by the learning rate, as it does the others'."""
    return optax.adafactor(rate, weight_decay_rate=settings.weight_decay * rate, weight_decay_mask=_matrices)


def _lion(settings: Hyperparameters, rate: Any) -> optax.GradientTransformation:
    return optax.lion(rate, settings.beta1, settings.beta2, weight_decay=settings.weight_decay, mask=_matrices)


_FROM_OPTAX = {"adafactor": _adafactor, "lion": _lion}
