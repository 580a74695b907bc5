"""Arithmetic, comparisons and selections, element by element."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from precision_lab.models.pytorch.aten.table import aten

_AS_IN_NUMPY = """
    abs acos acosh asin asinh atan atanh atan2 ceil copysign cos cosh exp exp2 expm1 floor log log1p log2 log10 sign
    sin sinh sqrt square tan trunc reciprocal maximum minimum fmax fmin isinf isnan isfinite
    logical_and logical_not logical_or logical_xor bitwise_and bitwise_not bitwise_or bitwise_xor"""
_OTHERS: dict[str, Any] = {
    "neg": jnp.negative,
    "rsqrt": lambda x: lax.rsqrt(x.astype(jnp.result_type(x, float))),
    "erf": jax.scipy.special.erf,
    "erfc": jax.scipy.special.erfc,
    "erfinv": jax.scipy.special.erfinv,
    "round": jnp.round,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "where.self where.ScalarSelf where.ScalarOther where.Scalar": jnp.where,
    "masked_fill": lambda x, mask, value: jnp.where(mask, jnp.asarray(value, x.dtype), x),
    "bitwise_left_shift __lshift__": jnp.left_shift,
    "bitwise_right_shift __rshift__": jnp.right_shift,
}
for _names, _apply in ({name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()} | _OTHERS).items():
    aten(_names)(_apply)
aten("mul", takes_scalars=True)(jnp.multiply)
aten("remainder", takes_scalars=True)(jnp.remainder)
aten("fmod", takes_scalars=True)(jnp.fmod)


@aten("add", takes_scalars=True)
def add(x: Any, other: Any, alpha: float = 1) -> Array:
    return jnp.add(x, other if alpha == 1 else alpha * other)


@aten("sub", takes_scalars=True)
def sub(x: Any, other: Any, alpha: float = 1) -> Array:
    return jnp.subtract(x, other if alpha == 1 else alpha * other)


@aten("div", takes_scalars=True)
def div(x: Any, other: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "trunc":
        is_whole = jnp.issubdtype(jnp.result_type(x, other), jnp.integer)
        return jnp.floor_divide(x - jnp.fmod(x, other), other) if is_whole else jnp.trunc(x / other)
    return jnp.floor_divide(x, other) if rounding_mode else jnp.divide(x, other)


@aten("pow", is_kernel=True)
def power(x: Any, exponent: Any) -> Array:
    if isinstance(exponent, float) and exponent.is_integer():  # so that a negative base has a gradient
        return jnp.power(x.astype(jnp.result_type(x, float)), int(exponent))
    return jnp.power(x, exponent)


@aten("clamp")
def clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    """At a bound the whole gradient goes to `x`, where `jnp.clip` would halve it."""
    x = x if min is None else jnp.where(x < min, min, x)
    return x if max is None else jnp.where(x > max, max, x)
