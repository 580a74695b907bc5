"""How a served model rounds an activation, or what its KV cache holds. Unlike a recipe's, its scales may be stored."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from precision_lab.numerics.conversion import Conversion
from precision_lab.numerics.extremes import extremes
from precision_lab.numerics.formats import E4M3, Format

# stored: the checkpoint's. fp32: the values' range fills the format. ceil: that, raised to a power of two.
# near: compressed-tensors' MX rule, a power of two from the largest value rounded to one bit of mantissa.
# e4m3: an E4M3 scale, under a stored global scale.
Scale = Literal["stored", "fp32", "ceil", "near", "e4m3"]

_SATURATING = Conversion(overflow="saturate")
_EXPONENT = np.int32(0xFF << 23)


@dataclass(frozen=True)
class Scheme:
    """A scale that is not stored is found for each `group` of the last axis, for each token, or for each window."""

    format: Format | int  # or the bits of a signed integer
    scale: Scale
    group: int | Literal["token", "window"] = "window"
    is_symmetric: bool = True
    ceiling: float | None = None  # on the magnitude that a scale is found from

    def __str__(self) -> str:
        if isinstance(self.format, int):
            return f"INT{self.format}"
        is_mx = self.scale in ("ceil", "near") and self.group == 32
        return f"{'NV' if self.scale == 'e4m3' else 'MX' * is_mx}FP{self.format.bits}"

    def round_trip(self, x: jax.Array, scale: Any = None, zero_point: Any = None, global_scale: Any = None) -> jax.Array:
        """The values that stand for float32 `x` [windows, …]. What is stored broadcasts against it."""
        if self.scale == "stored":
            return self._through(x, scale, zero_point)
        length = self.group if isinstance(self.group, int) else x.shape[-1]
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % length)])
        groups = padded.reshape(*x.shape[:-1], -1, length)
        axes = tuple(range(1 if self.group == "window" else x.ndim, groups.ndim))
        low, high = (jnp.expand_dims(end, axes) for end in extremes(groups, axes))
        outer = None if global_scale is None else global_scale[..., None]
        values = self._through(groups, *self._fitted(jnp.minimum(low, 0), jnp.maximum(high, 0), outer))
        return values.reshape(padded.shape)[..., : x.shape[-1]]

    @property
    def _range(self) -> tuple[float, float]:
        if isinstance(self.format, int):
            return -(2.0 ** (self.format - 1)), 2.0 ** (self.format - 1) - 1
        return -self.format.max, self.format.max

    def _fitted(self, low: jax.Array, high: jax.Array, global_scale: Any) -> tuple[jax.Array, Any]:
        """The scale and the zero point for values between `low` and `high`."""
        least, most = self._range
        if not self.is_symmetric:
            scale = _nonzero((high - low) / (most - least))
            return scale, jnp.round(jnp.clip(least - low / scale, least, most))
        largest = jnp.maximum(-low, high)
        scale = jnp.minimum(largest, self.ceiling or np.inf) / ((most - least) / 2)
        if self.scale == "ceil":
            scale = _power_of_two(scale, 2**23 - 1)
        elif self.scale == "near":
            scale = _power_of_two(largest, 2**21) / 2.0 ** np.floor(np.log2(most))
        elif self.scale == "e4m3":
            scale = _nonzero(_SATURATING.apply(scale * global_scale, E4M3), E4M3.epsilon) / global_scale
        return _nonzero(scale), None

    def _through(self, x: jax.Array, scale: Any, zero_point: Any) -> jax.Array:
        scaled = x / scale if zero_point is None else x / scale + zero_point
        if isinstance(self.format, int):
            codes = jnp.round(jnp.clip(scaled, *self._range))
        else:
            codes = _SATURATING.apply(scaled, self.format)
        return (codes if zero_point is None else codes - zero_point) * scale


def _power_of_two(x: jax.Array, increment: int) -> jax.Array:
    """The greatest that is at most `x`, once `increment` is added to its bits."""
    return ((x.view(jnp.int32) + increment) & _EXPONENT).view(jnp.float32)


def _nonzero(scale: jax.Array, otherwise: float = 1.0) -> jax.Array:
    return jnp.where(scale == 0, otherwise, scale)
