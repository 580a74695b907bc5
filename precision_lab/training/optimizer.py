"""What a train step asks of an optimizer, any of Optax's as one, and how it runs in a regime."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from precision_lab.gradients.backward import Params
from precision_lab.numerics.dtypes import at_least_float32, cast, is_narrow_float
from precision_lab.numerics.extremes import reduce_jointly
from precision_lab.numerics.formats import FP32
from precision_lab.numerics.loss_scale import select_tree
from precision_lab.numerics.policy import cast_floats, in_dtypes_of
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.sites import OPTIMIZER, Site
from precision_lab.training.nesting import Nesting
from precision_lab.transforms.autocast import walker_for
from precision_lab.transforms.markers import scope

_SITE = Site(OPTIMIZER, (OPTIMIZER, "matmul"))
_LONGEST_ROW = 2**14  # whose terms may be added one after another

Updates = Callable[[Any], Params]  # of the learning rate, so that they need be made only where they are read


class Signal(NamedTuple):
    """What an optimizer is told of one step."""

    gradients: Params  # unscaled
    norm: Any
    is_finite: Any
    rate: Any  # as the optimizer itself gave it for this step
    loss: Any
    loss_scale: Any
    loss_at: Callable[[Params], jax.Array]  # on the same batch, for a line search


class Optimizer(Protocol):
    def nested(self, params: Params) -> Any:
        """The parameters, in the tree that its state repeats."""

    def init(self, params: Params) -> Any: ...

    def rate_at(self, step: jax.Array) -> jax.Array:
        """The learning rate after so many steps, skipped ones included. NaN where it keeps that to itself."""

    def advance(self, moments: Any, params: Params, signal: Signal) -> tuple[Any, Updates]:
        """Its next state, which is the old one unless the signal is finite, and what to add to the weights."""


@dataclass(frozen=True)
class FromOptax:
    """`make` builds the transformation for a step's learning rate, and may ignore that."""

    make: Callable[[Any], optax.GradientTransformation]
    nesting: Nesting | None = None
    rate_at: Callable[[jax.Array], jax.Array] = lambda step: jnp.float32(jnp.nan)

    def nested(self, params: Params) -> Any:
        return self.nesting.nested(params) if self.nesting else params

    def init(self, params: Params) -> Any:
        return self.make(1.0).init(self.nested(params))

    def advance(self, moments: Any, params: Params, signal: Signal) -> tuple[Any, Updates]:
        def loss_at(tree: Any, loss_scale: Any = None) -> jax.Array:  # a line search hands on all that it is given
            return signal.loss_at(self._flat(tree))

        gradients, moments = self.nested(signal.gradients), self._as_it_keeps_them(moments, params)
        extras = {"value": signal.loss, "grad": gradients, "value_fn": loss_at, "loss_scale": signal.loss_scale}
        transformation = optax.with_extra_args_support(self.make(signal.rate))
        updates, advanced = transformation.update(gradients, moments, self.nested(params), **extras)
        return select_tree(signal.is_finite, advanced, moments), lambda rate: self._flat(updates)

    def _as_it_keeps_them(self, moments: Any, params: Params) -> Any:
        """A walk hands its state over in FP32, but `MultiSteps` takes none but its own `accumulator_dtype`."""
        chosen = jax.eval_shape(lambda params: self.init(cast_floats(params, FP32.dtype)), params)
        return jax.tree.map(lambda like, x: cast(x, like.dtype) if is_narrow_float(like) else x, chosen, moments)

    def _flat(self, tree: Any) -> Params:
        return self.nesting.flat(tree) if self.nesting else tree


def is_left_wide(regime: Regime) -> bool:
    """Whether `regime` has no say in the optimizer's arithmetic, as no preset has."""
    has_rule = any(rule.role == OPTIMIZER for rule in regime.rules)
    return not has_rule and regime.decide(_SITE).format == regime.exact_format and regime.matmul_precision == "highest"


def with_wide_optimizer(regime: Regime) -> Regime:
    roles = tuple((role, fmt) for role, fmt in regime.roles if role != OPTIMIZER)
    rules = tuple(rule for rule in regime.rules if rule.role != OPTIMIZER)
    return regime.model_copy(update={"roles": roles, "rules": rules})


def advance_in(regime: Regime, optimizer: Optimizer, moments: Any, params: Params, signal: Signal) -> Any:
    """`optimizer.advance`, in the format that `regime` gives the role `optimizer`."""
    if is_left_wide(regime):
        with scope(OPTIMIZER, role=OPTIMIZER), jax.default_matmul_precision("highest"):
            return optimizer.advance(moments, params, signal)
    advanced, updates = walker_for(regime).call(whole_update, params, moments, signal, optimizer)
    return select_tree(signal.is_finite, in_dtypes_of(moments, advanced), moments), lambda rate: updates


def whole_update(params: Params, moments: Any, signal: Signal, optimizer: Optimizer) -> tuple[Any, Params]:
    """The next state and the updates, as a function for the walker. It skips nothing."""
    with scope(OPTIMIZER, role=OPTIMIZER):
        advanced, updates = optimizer.advance(moments, params, signal._replace(is_finite=True))
        return advanced, updates(signal.rate)


def norm_and_finiteness(gradients: Params) -> tuple[jax.Array, jax.Array]:
    """The global norm, and whether every gradient is finite, which they may be though their norm is not.

    One joint reduction reads each row once. A CPU vectorises that, and cuts either half alone into slow windows.
    """

    def by_row(x: jax.Array) -> list[jax.Array]:
        axes = (x.ndim - 1,) if x.ndim and x.shape[-1] <= _LONGEST_ROW else ()
        return reduce_jointly([x * x, jnp.int32(~jnp.isfinite(x))], [jax.lax.add, jax.lax.max], axes)

    rows = zip(*(by_row(at_least_float32(x)) for x in jax.tree.leaves(gradients)), strict=True)
    squares, faults = (jnp.concatenate([x.ravel() for x in each]) for each in rows)
    return jnp.sqrt(squares.sum()), ~faults.any()
