"""Narrow accumulators, emulated. Asked for one, a device may well use FP32 and say nothing.

That covers products, convolutions, their reverse-mode gradients and plain sums. Cumulative sums, and the gradients of
biases and embeddings, are left to the device's own 16-bit additions. An operation in FP32 still accumulates in FP32.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from precision_lab.errors import InputError
from precision_lab.numerics.conversion import IEEE, Conversion
from precision_lab.numerics.formats import Format
from precision_lab.numerics.rounding import as_linear


@dataclass(frozen=True)
class Accumulator:
    """Adds `every` terms in FP32, rounds their sum to `format`, adds that to the total, and rounds again.

    So with `every=1` each product and each sum is rounded. All arrays are float32.
    """

    format: Format
    every: int
    conversion: Conversion = IEEE

    def sum(self, x: jax.Array, axes: Sequence[int]) -> jax.Array:
        """A total whose gradient is that of the exact sum."""

        def gather(rows: jax.Array) -> jax.Array:  # each row's total in its first place, so that the sum below is exact
            return jnp.where(jnp.arange(rows.shape[1]) == 0, self.total(lambda run: run.sum(-1), rows)[:, None], 0)

        totals = as_linear(_grouped(x, [], axes)[0], gather, transpose=jnp.asarray).sum(-1)
        return totals.reshape([n for i, n in enumerate(x.shape) if i not in axes])

    def dot(self, a: jax.Array, b: jax.Array, dimension_numbers: Any) -> jax.Array:
        """`lax.dot_general`. The backward products use this accumulator too."""
        summed, batch = dimension_numbers
        shape = jax.eval_shape(functools.partial(jax.lax.dot_general, dimension_numbers=dimension_numbers), a, b).shape
        return _product(self, *map(_grouped, (a, b), batch, summed)).reshape(shape)

    def convolve(self, images: jax.Array, kernel: jax.Array, params: dict[str, Any]) -> jax.Array:
        """A convolution, as a product with the patches of `images`."""
        layout, batch_groups = params["dimension_numbers"], params["batch_group_count"]
        kernel, channel = kernel.transpose(layout.rhs_spec), layout.out_spec[1]
        options = {key: params[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")}
        patches = jax.lax.conv_general_dilated_patches(
            images, kernel.shape[2:], dimension_numbers=layout, precision=jax.lax.Precision.HIGHEST, **options
        )
        groups, terms = params["feature_group_count"] * batch_groups, kernel[0].size
        patches = jnp.moveaxis(patches, (layout.out_spec[0], channel), (0, -1))  # [batch, …, channels × taps]
        if batch_groups > 1:
            patches = patches.reshape(groups, -1, *patches.shape[1:])
        else:
            patches = jnp.moveaxis(patches.reshape(*patches.shape[:-1], groups, terms), -2, 0)
        result = self.dot(patches, kernel.reshape(groups, -1, terms), (((patches.ndim - 1,), (2,)), ((0,), (0,))))
        result = jnp.moveaxis(result, 0, -2).reshape(*result.shape[1:-1], len(kernel))
        return jnp.moveaxis(result, (0, -1), (layout.out_spec[0], channel))

    def ragged_dot(self, a: jax.Array, b: jax.Array, group_sizes: jax.Array, *, numbers: Any) -> jax.Array:
        """`lax.ragged_dot_general`, as a whole product for each group, with the rows of the other groups zeroed."""
        (summed, batch), (ragged,) = numbers.dot_dimension_numbers, numbers.lhs_ragged_dimensions
        if ragged in batch[0]:
            return self.dot(a, b, (summed, batch))
        if group_sizes.ndim > 1:
            raise InputError(
                "A ragged product with batched group sizes cannot take a narrow accumulator. Give it fp32."
            )
        groups = jnp.searchsorted(jnp.cumsum(group_sizes), jax.lax.broadcasted_iota(int, a.shape, ragged), side="right")
        rows = [jnp.where(groups == group, a, 0) for group in range(len(group_sizes))]
        if ragged in summed[0]:
            return jnp.stack([self.dot(x, b, (summed, batch)) for x in rows])
        (axis,) = numbers.rhs_group_dimensions
        weights = jnp.split(b, len(rows), axis)  # each keeps its axis of groups, so it is summed with one added to `a`
        summed = (*summed[0], a.ndim), (*summed[1], axis)
        parts = [self.dot(x[..., None], w, (summed, batch)) for x, w in zip(rows, weights, strict=True)]
        return jnp.stack(parts).sum(0)

    def total(self, partial_sum: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        """Accumulates `partial_sum` over runs of the last axis."""
        every = max(1, min(self.every, arrays[0].shape[-1]))
        padded = [jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % every)]) for x in arrays]
        runs = [jnp.moveaxis(x.reshape(*x.shape[:-1], x.shape[-1] // every, every), -2, 0) for x in padded]
        round_ = functools.partial(self.conversion.apply, fmt=self.format)
        zeros = jnp.zeros_like(jax.eval_shape(partial_sum, *arrays))
        return jax.lax.scan(lambda total, run: (round_(total + round_(partial_sum(*run))), None), zeros, runs)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(accumulator: Accumulator, a: jax.Array, b: jax.Array) -> jax.Array:
    """[batch, m, k] by [batch, n, k]."""
    return accumulator.total(lambda a, b: jnp.einsum("bmk,bnk->bmn", a, b, precision="highest"), a, b)


def _backward(accumulator: Accumulator, saved: Any, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    a, b = saved
    return _product(accumulator, g, b.mT), _product(accumulator, g.mT, a.mT)


_product.defvjp(lambda accumulator, a, b: (_product(accumulator, a, b), (a, b)), _backward)


def _grouped(x: jax.Array, batch: Sequence[int], summed: Sequence[int]) -> jax.Array:
    """`x` as [batch, kept, summed]."""
    groups = batch, [i for i in range(x.ndim) if i not in (*batch, *summed)], summed
    shape = [math.prod(x.shape[i] for i in group) for group in groups]
    return x.transpose([i for group in groups for i in group]).reshape(shape)
