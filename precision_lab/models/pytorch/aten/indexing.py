"""Reading and writing by index."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from precision_lab.models.pytorch.aten.table import Unsupported, aten


@aten("embedding")
def embedding(weight: Array, indices: Array, padding_idx: int = -1, *options: Any) -> Array:
    rows = weight[indices]
    return rows if padding_idx < 0 else jnp.where((indices == padding_idx)[..., None], lax.stop_gradient(rows), rows)


@aten("index_select")
def index_select(x: Array, dim: int, index: Array) -> Array:
    return x[_along(x, dim, index.reshape(-1))]


@aten("index.Tensor _unsafe_index")
def index(x: Array, indices: Sequence[Array | None]) -> Array:
    return x[_subscript(indices)]


@aten("gather")
def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    return x[_each_element(dim, index)]


@aten("unfold", only_moves=True)
def unfold(x: Array, dim: int, size: int, step: int) -> Array:
    windows = jnp.arange(0, x.shape[dim] - size + 1, step)[:, None] + jnp.arange(size)
    return jnp.moveaxis(x[_along(x, dim, windows)], dim % x.ndim + 1, -1)


@aten("index_put _unsafe_index_put")
def index_put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False) -> Array:
    *skipped, mask = indices
    if mask is not None and mask.dtype == bool and values.size == 1 and all(axis is None for axis in skipped):
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - len(skipped) - mask.ndim))
        return jnp.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    places = x.at[_subscript(indices)]
    return places.add(values) if accumulate else places.set(values)


@aten("slice_scatter")
def slice_scatter(x: Array, source: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    return x.at[_along(x, dim, slice(*slice(start, end, step).indices(x.shape[dim])))].set(source)


@aten("select_scatter")
def select_scatter(x: Array, source: Array, dim: int, index: int) -> Array:
    return x.at[_along(x, dim, index)].set(source)


@aten("scatter.src scatter.value")
def scatter(x: Array, dim: int, index: Array, source: Any) -> Array:
    values = source[tuple(map(slice, index.shape))] if jnp.ndim(source) else jnp.asarray(source, x.dtype)
    return x.at[_each_element(dim, index)].set(values)


@aten("scatter_add", is_kernel=True)
def scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    return x.at[_each_element(dim, index)].add(source[tuple(map(slice, index.shape))])


def _along(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (dim % x.ndim), index)


def _subscript(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype == bool for index in indices):
        raise Unsupported("a boolean mask, which picks a number of elements that depends on the data")
    return tuple(slice(None) if index is None else index for index in indices)


def _each_element(dim: int, index: Array) -> tuple[Array, ...]:
    """The subscript that takes `index` along `dim`, and each element's own place along the other axes."""
    places = list(jnp.indices(index.shape, sparse=True))
    places[dim] = index
    return tuple(places)
