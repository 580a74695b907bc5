"""How a value enters a format, worked out on its bits. The same code serves NumPy and JAX.

Integer arithmetic flushes no subnormal, and no compiler can take it for a cast and drop it.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from precision_lab.numerics.formats import Format

Rounding = Literal["nearest", "toward_zero", "stochastic"]
Overflow = Literal["format", "saturate"]
Subnormals = Literal["keep", "flush"]


@dataclass(frozen=True)
class Conversion:
    """The defaults are IEEE 754's, and so those of a native cast."""

    rounding: Rounding = "nearest"
    overflow: Overflow = "format"
    subnormals: Subnormals = "keep"

    def apply(self, x: Any, fmt: Format, noise: Any = None) -> Any:
        """Float32 or float64 `x` as values of `fmt`, in the same dtype. Stochastic rounding needs random integers."""
        xp, integer = x.__array_namespace__(), np.dtype(f"i{x.dtype.itemsize}")

        def bits_of(value: float) -> Any:
            return np.array(value, x.dtype).view(integer)[()]

        raw, infinity, largest = x.view(integer), bits_of(math.inf), bits_of(fmt.max)
        magnitude = raw & np.iinfo(integer).max
        rounded = self._rounded(xp.minimum(magnitude, infinity), fmt, np.finfo(x.dtype), bits_of, noise)
        if self.subnormals == "flush":
            rounded = xp.where(rounded < bits_of(fmt.smallest_normal), 0, rounded)
        beyond = {"ieee": infinity, "nan": bits_of(math.nan), "none": largest}[fmt.specials]
        if self.overflow == "saturate":
            beyond = largest
        elif self.rounding == "toward_zero":  # nothing finite overflows
            beyond = xp.where(magnitude == infinity, beyond, largest)
        rounded = xp.where(rounded > largest, beyond, rounded)
        return xp.asarray(xp.where(magnitude > infinity, raw, rounded | (raw ^ magnitude))).view(x.dtype)

    def _rounded(self, magnitude: Any, fmt: Format, source: Any, bits_of: Any, noise: Any) -> Any:
        """Adds an increment and clears the low bits. A carry runs on into the exponent, as it should."""
        xp, width = magnitude.__array_namespace__(), source.nmant
        exponent = xp.maximum(magnitude >> width, 1) + (source.minexp - 1)
        excess = width - fmt.mantissa_bits + xp.maximum(fmt.min_exponent - exponent, 0)
        dropped = xp.minimum(excess, width)
        low_bits = (1 << dropped) - 1
        significand = (magnitude & (2**width - 1)) | 2**width

        # Under the smallest subnormal no bit is left to carry into, so there the choice is made outright.
        if self.rounding == "nearest":
            increment = (low_bits + ((significand >> dropped) & 1)) >> 1
            rises = magnitude > bits_of(fmt.smallest_subnormal / 2)
        elif self.rounding == "stochastic":
            increment = noise & low_bits
            rises = increment < significand >> xp.minimum(excess - dropped, width + 1)
        else:
            increment, rises = 0, False
        tiny = xp.where(rises, bits_of(fmt.smallest_subnormal), 0)
        return xp.where(excess > width, tiny, (magnitude + increment) & ~low_bits)

    def __str__(self) -> str:
        quirks = {
            f"rounds {self.rounding.replace('_', ' ')}": self.rounding != "nearest",
            "saturates": self.overflow == "saturate",
            "flushes subnormals": self.subnormals == "flush",
        }
        return ", ".join(quirk for quirk, holds in quirks.items() if holds)


IEEE = Conversion()


def overflows(x: Any, fmt: Format) -> Any:
    """Where `x`, rounded to nearest, would lie beyond the largest finite value of `fmt`."""
    return abs(x) >= fmt.overflow_tie if fmt.tie_overflows else abs(x) > fmt.overflow_tie


def encode(value: float, fmt: Format) -> int:
    """The bit pattern of a value that `fmt` holds."""
    sign, ones = int(math.copysign(1, value) < 0) << (fmt.bits - 1), 2 ** (fmt.bits - 1) - 1
    if not math.isfinite(value):
        return sign | (ones if math.isnan(value) else ones >> fmt.mantissa_bits << fmt.mantissa_bits)
    exponent = math.frexp(max(abs(value), fmt.smallest_normal))[1] - 1
    steps = int(math.ldexp(abs(value), fmt.mantissa_bits - exponent))  # with the leading 1 of a normal value
    return sign | ((exponent - fmt.min_exponent) << fmt.mantissa_bits) + steps
