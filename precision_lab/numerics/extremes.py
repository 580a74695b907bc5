"""Joint reductions, and by one of them the least and greatest values of an array, found on their bits.

On a CPU, XLA vectorises a joint reduction of integers, and cuts any other into slow windows.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SIZE_BITS = np.int32(2**31 - 1)


def reduce_jointly(
    terms: list[jax.Array], operations: list[Callable[..., Any]], axes: Sequence[int] | None = None
) -> list[jax.Array]:
    """Reductions that start from zero, over `axes` or else all."""
    zeros, axes = [np.zeros((), term.dtype) for term in terms], range(terms[0].ndim) if axes is None else axes
    return jax.lax.reduce(terms, zeros, lambda a, b: list(map(operator.call, operations, a, b)), axes)


def ordered(x: jax.Array) -> jax.Array:
    """Integers in the order of the float32 values of `x`. A NaN lies beyond the infinity of its sign."""
    return _mirror_negatives(x.astype(jnp.float32).view(jnp.int32))


def integer_range(x: jax.Array, axes: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    return jax.lax.reduce(
        (x, x), (_SIZE_BITS, ~_SIZE_BITS), lambda a, b: (jax.lax.min(a[0], b[0]), jax.lax.max(a[1], b[1])), tuple(axes)
    )


def extremes(x: jax.Array, axes: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """The float32 minimum and maximum along `axes`, which must not be empty. A NaN makes both NaN."""
    low, high = (_mirror_negatives(end).view(jnp.float32) for end in integer_range(ordered(x), axes))
    has_nan = jnp.isnan(low) | jnp.isnan(high)
    return jnp.where(has_nan, jnp.nan, low), jnp.where(has_nan, jnp.nan, high)


def maximum(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    return extremes(x, axes)[1]


def largest_magnitude(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Along `axes`, which are kept with a length of one."""
    return jnp.expand_dims(maximum(abs(x), axes), tuple(axes))


def _mirror_negatives(bits: jax.Array) -> jax.Array:
    return bits ^ ((bits >> 31) & _SIZE_BITS)
