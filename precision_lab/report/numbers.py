"""Numbers, as reports spell them."""

import math
from typing import Any


def scientific(value: float) -> str:
    """Three significant figures, with no padding in the exponent."""
    if not math.isfinite(value) or value == 0 or 0.01 <= abs(value) < 999.5:  # from there it rounds to 1000
        return "NaN" if math.isnan(value) else f"{value:.3g}"
    return f"{value:.2e}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def magnitude(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else scientific(value)


def power(scale: Any) -> str:
    """A large or small power of two as `2^16`, and any other number as it is."""
    mantissa, exponent = math.frexp(scale)
    return f"2^{exponent - 1}" if mantissa == 0.5 and not 1 <= scale <= 8 else f"{scale:g}"


def percent(fraction: float) -> str:
    return "-" if math.isnan(fraction) else f"{scientific(100 * fraction)}%"


def megabytes(count: float) -> str:
    """Of 10⁶ bytes, to a tenth, or to three figures for a small one."""
    return f"{count / 1e6:,.1f}" if count >= 1e7 else f"{count / 1e6:.3g}"


def count_of(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
