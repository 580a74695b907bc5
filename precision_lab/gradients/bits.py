"""Floats as integers, in which a subnormal can be counted on any device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def bits_of(x: jax.Array) -> jax.Array:
    """Those of its values as FP32, or as FP64 if they are that."""
    if x.dtype == jnp.bfloat16:  # a conversion may flush its subnormals
        return x.view(jnp.uint16).astype(jnp.int32) << 16
    return x.view(jnp.int64) if x.dtype.itemsize == 8 else x.astype(jnp.float32).view(jnp.int32)


def float_dtype(bits: jax.Array) -> np.dtype:
    return np.dtype(f"f{bits.dtype.itemsize}")


def magnitude_of(bits: jax.Array) -> jax.Array:
    return bits & np.iinfo(bits.dtype).max


def infinity_like(bits: jax.Array) -> np.ndarray:
    return np.array(np.inf, float_dtype(bits)).view(bits.dtype)


def bits_at_least(values: Any, dtype: Any) -> np.ndarray:
    """Those of the least floats of `dtype` that are no less than the positive `values`."""
    with np.errstate(over="ignore"):
        nearest = np.asarray(values).astype(dtype)
    return np.asarray(nearest.view(f"i{nearest.itemsize}") + (nearest.astype(np.float64) < values))
