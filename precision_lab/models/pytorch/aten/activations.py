"""Activations and softmax."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from precision_lab.models.pytorch.aten.table import aten

activation = functools.partial(aten, role="activation", is_kernel=True)

activation("relu")(jax.nn.relu)
activation("silu")(jax.nn.silu)
activation("mish")(jax.nn.mish)
activation("sigmoid")(jax.nn.sigmoid)
activation("tanh")(jnp.tanh)
activation("hardswish")(jax.nn.hard_swish)
activation("hardsigmoid")(jax.nn.hard_sigmoid)
activation("log_sigmoid")(jax.nn.log_sigmoid)
activation("glu")(jax.nn.glu)


@activation("gelu")
def gelu(x: Array, approximate: str = "none") -> Array:
    return jax.nn.gelu(x, approximate=approximate == "tanh")


@activation("leaky_relu")
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    return jnp.where(x > 0, x, x * negative_slope)


@activation("hardtanh")
def hardtanh(x: Array, min_val: float = -1, max_val: float = 1) -> Array:
    return jnp.where(x <= min_val, min_val, jnp.where(x >= max_val, max_val, x))


@activation("elu")
def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


@activation("softplus")
def softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


@aten("softmax _softmax", role="softmax", is_kernel=True)
def softmax(x: Array, dim: int, dtype: Any = None) -> Array:
    return jax.nn.softmax(x, dim)


@aten("log_softmax _log_softmax", role="softmax", is_kernel=True)
def log_softmax(x: Array, dim: int, dtype: Any = None) -> Array:
    return jax.nn.log_softmax(x, dim)
