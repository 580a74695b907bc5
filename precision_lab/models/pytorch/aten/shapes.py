"""Operations that rearrange values, and those that make them from nothing."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from precision_lab.models.pytorch.aten.table import aten

move = functools.partial(aten, only_moves=True)
make = functools.partial(aten, takes_result=True)

move("getitem")(lambda results, index: results[index])
move("detach")(lax.stop_gradient)
move("permute")(jnp.transpose)
move("flip")(jnp.flip)
move("repeat")(jnp.tile)
move("diagonal")(jnp.diagonal)
aten("tril")(jnp.tril)
aten("triu")(jnp.triu)


@move("alias clone _to_copy lift_fresh_copy")
def unchanged(x: Array, **options: Any) -> Array:
    """Every result is cast to the dtype that PyTorch gives it."""
    return x


@move("view.default _unsafe_view squeeze unsqueeze", takes_result=True)
def reshape(result: ShapeDtypeStruct, x: Array, *options: Any) -> Array:
    return x.reshape(result.shape)


@move("expand", takes_result=True)
def expand(result: ShapeDtypeStruct, x: Array, size: Any, implicit: bool = False) -> Array:
    return jnp.broadcast_to(x, result.shape)


@move("copy")
def copy(x: Array, source: Array, non_blocking: bool = False) -> Array:
    return jnp.broadcast_to(source, x.shape)


@move("slice")
def slice_(x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


@move("select")
def select(x: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)


@move("split_with_sizes")
def split(x: Array, sizes: Sequence[int], dim: int = 0) -> Sequence[Array]:
    return jnp.split(x, list(itertools.accumulate(sizes))[:-1], dim)


@move("cat")
def cat(tensors: Sequence[Array], dim: int = 0) -> Array:
    """A tensor of shape (0,) goes with any other, as an empty KV cache does."""
    return jnp.concatenate([x for x in tensors if x.shape != (0,)] or tensors, dim)


@aten("constant_pad_nd")
def pad(x: Array, widths: Sequence[int], value: float = 0) -> Array:
    last_first = [(before, after, 0) for before, after in zip(widths[::2], widths[1::2], strict=True)]
    return lax.pad(x, np.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(last_first)) + last_first[::-1])


@make("full full_like")
def full(result: ShapeDtypeStruct, size: Any, value: Any, **options: Any) -> Array:
    return jnp.full(result.shape, value, jax.dtypes.canonicalize_dtype(result.dtype))


@make("scalar_tensor")
def scalar(result: ShapeDtypeStruct, value: Any, **options: Any) -> Array:
    return full(result, (), value)


@make("empty empty_like empty_strided empty_permuted")
def empty(result: ShapeDtypeStruct, *size: Any, **options: Any) -> Array:
    return full(result, size, 0)


@make("arange")
def arange(result: ShapeDtypeStruct, *bounds: float, **options: Any) -> Array:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return start + step * jnp.arange(result.shape[0])
