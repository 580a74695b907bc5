"""What language models need beyond the common operations: experts' products, Mamba's scan, and padding."""

import jax.numpy as jnp
from jax import Array, lax

from precision_lab.models.pytorch.aten.products import matmul
from precision_lab.models.pytorch.aten.table import Unsupported, aten

# [1, rows, inputs] times [experts, outputs, inputs]
_BY_EXPERT = lax.RaggedDotDimensionNumbers((((2,), (2,)), ((), ())), (1,), (0,))


@aten("_grouped_mm transformers.grouped_mm_fallback.default", role="linear", is_kernel=True)
def grouped_product(x: Array, weights: Array, offs: Array | None = None) -> Array:
    """Rows that are sorted by expert, each times its expert's [inputs, outputs]. `offs` are where each one's end."""
    if offs is None or (x.ndim, weights.ndim) != (2, 3):
        raise Unsupported("groups other than runs of rows")
    return lax.ragged_dot_general(x[None], weights.mT, jnp.diff(offs, prepend=0)[None], _BY_EXPERT)[0]


@aten("histc")
def histogram(x: Array, bins: int = 100, min: float = 0, max: float = 0) -> Array:
    if min == max:
        raise Unsupported("a range that depends on the data")
    places = jnp.minimum(((x.ravel() - min) * bins / (max - min)).astype(int), bins - 1)
    return jnp.zeros(bins, int).at[places].add(((x >= min) & (x <= max)).ravel())


@aten("cummax")
def running_maximum(x: Array, dim: int) -> tuple[Array, Array]:
    axis, values = dim % x.ndim, lax.cummax(x, dim % x.ndim)
    return values, lax.cummax(jnp.where(x == values, lax.broadcasted_iota(int, x.shape, axis), 0), axis)


# Some models write RoPE as a complex product.
aten("polar")(lambda length, angle: lax.complex(length * jnp.cos(angle), length * jnp.sin(angle)))
aten("view_as_complex")(lambda x: lax.complex(x[..., 0], x[..., 1]))
aten("view_as_real")(lambda x: jnp.stack([x.real, x.imag], -1))


@aten("repeat_first")
def repeat_first(x: Array, positions: Array) -> Array:
    """No operation of PyTorch's: `x` [batch, time, …], in which padding has the values of its window's first token."""
    return x[jnp.arange(len(x))[:, None], positions]


@aten("precision_lab.scan.default", is_kernel=True)
def selective_scan(x: Array, dt: Array, A: Array, B: Array, C: Array) -> Array:
    """Mamba's. `x` and `dt` are [batch, channels, time], `A` [channels, size], and `B` and `C` [batch, size, time]."""

    def step(state: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        x, dt, b, c = token
        state = jnp.exp(A * dt[..., None]) * state + dt[..., None] * b[:, None] * x[..., None]
        return state, matmul(state, c[..., None])[..., 0]

    by_token = tuple(jnp.moveaxis(each, 2, 0) for each in (x, dt, B, C))
    return jnp.moveaxis(lax.scan(step, jnp.zeros((len(x), *A.shape), x.dtype), by_token)[1], 0, 2)
