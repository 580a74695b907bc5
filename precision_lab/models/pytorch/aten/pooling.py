"""Pooling over the last one, two or three axes."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from precision_lab.models.pytorch.aten.products import per_axis
from precision_lab.models.pytorch.aten.table import Unsupported, aten


def max_pool(
    rank: int,
    result: ShapeDtypeStruct,
    x: Array,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Array:
    window, stride, padding, dilation = (
        per_axis(n, rank) for n in (kernel_size, stride or kernel_size, padding, dilation)
    )
    if set(dilation) != {1}:  # JAX has no gradient for it
        raise Unsupported("a dilation")
    return _pooled(x, -np.inf, lax.max, result.shape, window, stride, padding)


def avg_pool(
    rank: int,
    result: ShapeDtypeStruct,
    x: Array,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    window, stride, padding = (per_axis(n, rank) for n in (kernel_size, stride or kernel_size, padding))
    totals = _pooled(x, 0.0, lax.add, result.shape, window, stride, padding)
    counts = []
    for size, steps, width, step, pad in zip(
        x.shape[-rank:], result.shape[-rank:], window, stride, padding, strict=True
    ):
        starts, margin = np.arange(steps) * step - pad, pad * count_include_pad
        counts.append(np.minimum(starts + width, size + margin) - np.maximum(starts, -margin))
    return totals / (divisor_override or jnp.asarray(functools.reduce(np.multiply.outer, counts)))


for _rank in (1, 2, 3):
    aten(f"max_pool{_rank}d", takes_result=True)(functools.partial(max_pool, _rank))
    aten(f"avg_pool{_rank}d", takes_result=True, is_kernel=True)(functools.partial(avg_pool, _rank))


def _pooled(x: Array, start: float, combine: Any, shape: Sequence[int], *by_axis: tuple[int, ...]) -> Array:
    """The far side is padded for as many windows as `shape` has, which sees to `ceil_mode`."""
    window, stride, padding = (
        np.array((unit,) * (x.ndim - len(sizes)) + sizes) for unit, sizes in zip((1, 1, 0), by_axis, strict=True)
    )
    reach = (np.array(shape) - 1) * stride + window
    pads = list(zip(padding.tolist(), np.maximum(reach - padding - x.shape, 0).tolist(), strict=True))
    return lax.reduce_window(x, start, combine, window.tolist(), stride.tolist(), pads)
