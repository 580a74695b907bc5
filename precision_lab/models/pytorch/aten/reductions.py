"""Sums, statistics, extremes and sorting."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from precision_lab.models.pytorch.aten.table import aten


def _axes(x: Array, dim: Any) -> Any:
    return None if dim == () or not x.ndim else dim


def _over_axes(reduce: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, dim=None, keepdim=False, dtype=None: reduce(x, axis=_axes(x, dim), keepdims=keepdim)


aten("logsumexp", is_kernel=True)(_over_axes(jax.nn.logsumexp))
for _name in ("sum", "mean", "prod"):
    aten(_name, is_kernel=True)(_over_axes(getattr(jnp, _name)))
for _name in ("any", "all", "argmax", "argmin"):
    aten(_name)(_over_axes(getattr(jnp, _name)))
aten("amax max.default")(_over_axes(jnp.max))
aten("amin min.default")(_over_axes(jnp.min))
aten("cumsum", is_kernel=True)(lambda x, dim, dtype=None: jnp.cumsum(x, dim))
aten("cumprod", is_kernel=True)(lambda x, dim, dtype=None: jnp.cumprod(x, dim))


@aten("var.correction", is_kernel=True)
def var(x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Array:
    return jnp.var(x, _axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)


@aten("var_mean.correction", is_kernel=True)
def var_mean(x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False) -> tuple[Array, Array]:
    return var(x, dim, correction, keepdim), jnp.mean(x, _axes(x, dim), keepdims=keepdim)


@aten("linalg_vector_norm", is_kernel=True)
def vector_norm(x: Array, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
    """A vector of zeros has a gradient of zeros."""
    axes = _axes(x, dim)
    is_zero = (x == 0).all(axes, keepdims=True) if ord > 0 else jnp.zeros((), bool)
    norm = jnp.where(is_zero, 0, jnp.linalg.vector_norm(jnp.where(is_zero, 1, x), axis=axes, keepdims=True, ord=ord))
    return norm if keepdim else norm.squeeze(axes)


def _with_index(find: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    def extreme(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
        index = find(x, dim, keepdims=True)
        value = jnp.take_along_axis(x, index, dim)
        return (value, index) if keepdim else (value.squeeze(dim), index.squeeze(dim))

    return extreme


aten("max.dim")(_with_index(jnp.argmax))
aten("min.dim")(_with_index(jnp.argmin))


@aten("sort")
def sort(x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[Array, Array]:
    order = jnp.argsort(x, dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


@aten("topk")
def topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Array, Array]:
    order = jax.lax.slice_in_dim(jnp.argsort(x, dim, descending=largest), 0, k, axis=dim % x.ndim)
    return jnp.take_along_axis(x, order, dim), order
