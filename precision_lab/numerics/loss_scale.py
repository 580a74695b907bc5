"""Loss scales, as pytrees with jmp's names and methods. They need nothing else from this package.

>>> scale, weight = DynamicLossScale(), jnp.float32(3)
>>> gradient = scale.unscale(jax.grad(lambda w: scale.scale(w * w))(weight))
>>> finite = all_finite(gradient)
>>> weight, scale = select_tree(finite, weight - gradient / 4, weight), scale.adjust(finite)
>>> float(weight), float(scale.loss_scale)
(1.5, 65536.0)
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from jax.typing import ArrayLike

from precision_lab.errors import InputError
from precision_lab.numerics.dtypes import at_least_float32, is_inexact
from precision_lab.numerics.policy import Tree
from precision_lab.numerics.regime import FACTOR, FIRST_SCALE, FLOOR, PERIOD, Scaling


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NoOpLossScale:
    """Changes nothing, so that one training loop serves with and without scaling."""

    @property
    def loss_scale(self) -> float:
        return 1.0

    def scale(self, tree: Tree) -> Tree:
        return tree

    def unscale(self, tree: Tree) -> Tree:
        return tree

    def adjust(self, grads_finite: ArrayLike) -> Self:
        return self


class _Multiplier:
    """Results are at least FP32. In FP16, 2¹⁶ is infinite, and unscaling would undo what scaling saved."""

    loss_scale: Any

    def __post_init__(self) -> None:
        for name, value in _state(self).items():
            if isinstance(value, np.generic):  # which Orbax does not save
                object.__setattr__(self, name, np.asarray(value))

    def scale(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: at_least_float32(x) * self.loss_scale, tree)

    def unscale(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: at_least_float32(x) / self.loss_scale, tree)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StaticLossScale(_Multiplier):
    """Multiplies by a fixed `loss_scale`."""

    loss_scale: Any

    def adjust(self, grads_finite: ArrayLike) -> Self:
        return self


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DynamicLossScale(_Multiplier):
    """Shrinks by `factor` at each overflow, and grows by it after `period` finite steps in a row.

    Above `min_loss_scale` it follows torch's GradScaler step for step: bit for bit where `factor` is
    a power of two. `counter` is the number of finite steps since the last change.
    """

    loss_scale: Any = np.float32(FIRST_SCALE)  # noqa: RUF009 (immutable)
    counter: Any = np.int32(0)  # noqa: RUF009
    period: int = field(default=PERIOD, metadata={"static": True})
    factor: float = field(default=FACTOR, metadata={"static": True})
    min_loss_scale: float = field(default=FLOOR, metadata={"static": True})

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "min_loss_scale", float(self.min_loss_scale))  # jmp's users pass an array
        if not (self.period >= 1 and self.factor > 1 and self.min_loss_scale >= 0):
            raise InputError("A dynamic loss scale needs period ≥ 1, factor > 1 and min_loss_scale ≥ 0.")

    def adjust(self, grads_finite: ArrayLike) -> Self:
        if jnp.ndim(grads_finite):
            raise InputError("adjust takes one boolean for the whole step, such as all_finite(gradients).")
        scale = jnp.asarray(self.loss_scale, jnp.float32)
        counter = jnp.where(grads_finite, self.counter + 1, 0)
        is_due = counter >= self.period
        grown = jnp.where(is_due & jnp.isfinite(scale * self.factor), scale * self.factor, scale)
        shrunk = jnp.clip(self.min_loss_scale, scale * (1 / self.factor), scale)
        return replace(self, loss_scale=jnp.where(grads_finite, grown, shrunk), counter=jnp.where(is_due, 0, counter))


LossScale = NoOpLossScale | StaticLossScale | DynamicLossScale


def _state(scale: Any) -> dict[str, Any]:
    return {each.name: getattr(scale, each.name) for each in fields(scale) if not each.metadata.get("static")}


def _restored(scale: Any, state: dict[str, Any]) -> Any:
    if state.keys() != _state(scale).keys():
        raise InputError(f"The saved loss scale is no {type(scale).__name__}. Restore it into the kind that was saved.")
    return replace(scale, **state)


for _kind in (NoOpLossScale, StaticLossScale, DynamicLossScale):
    serialization.register_serialization_state(_kind, _state, _restored)


def initial_scale(scaling: Scaling) -> LossScale:
    """The loss scale with which a regime starts to train."""
    if scaling.kind == "none":
        return NoOpLossScale()
    if scaling.kind == "static":
        return StaticLossScale(np.float32(scaling.initial))
    return DynamicLossScale(np.float32(scaling.initial), np.int32(0), scaling.period, scaling.factor, scaling.floor)


def all_finite(tree: Any) -> jax.Array:
    """One boolean: whether no float in `tree` is infinite or NaN."""
    floats = filter(is_inexact, (jnp.asarray(leaf) for leaf in jax.tree.leaves(tree) if not callable(leaf)))
    return jnp.array([jnp.isfinite(x).all() for x in floats], bool).all()


def select_tree(pred: ArrayLike, a: Tree, b: Tree) -> Tree:
    """`a` if the one boolean `pred` holds, or else `b`. It works under `jit`.

    A Python value that both share, such as an Equinox layer's activation or dropout rate, stays as it is.
    """
    if jnp.ndim(pred):
        raise InputError("select_tree takes one boolean for the whole tree, such as all_finite(gradients).")

    def select(x: Any, y: Any) -> Any:
        is_setting = type(x) is type(y) and not hasattr(x, "shape") and x == y
        return x if is_setting else jnp.where(pred, x, y)

    return jax.tree.map(select, a, b)
