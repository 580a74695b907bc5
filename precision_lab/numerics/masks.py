"""The values with which masks are filled, which stand for "never" and not for a number."""

from typing import Any

import numpy as np

from precision_lab.numerics.formats import BF16, FP16, FP32, Format

MASK_BELOW = -9000.0  # the mildest mask in use is −10,000
LIMIT_BELOW = -FP32.max / 2  # libraries take up to half of `finfo.min` for a margin


def is_limit(x: Any) -> Any:
    """Where `x` is FP32's `finfo.min`, with or without a margin, or its `finfo.max`."""
    return ((x <= LIMIT_BELOW) & (x >= -FP32.max)) | (x == FP32.max)


def limit_in(fmt: Format, limit: Any) -> Any:
    """What stands in `fmt` for a `limit` of FP32, which is an array of any library."""
    # A format with FP32's exponents lacks only the last few digits, and its own limits must stay as they are.
    has_fp32s_range = fmt.exponent_bits >= FP32.exponent_bits
    return limit.clip(-fmt.max, fmt.max) if has_fp32s_range else limit * (fmt.max / FP32.max)


def has_limits_to_move(dtype: Any, fmt: Format) -> bool:
    """Whether values of `dtype` can hold a limit of FP32 that is not yet `fmt`'s. Those of BF16 can."""
    return fmt.bits < 32 and dtype != FP16.dtype and not (fmt == BF16 and dtype == BF16.dtype)


def with_limits_of(fmt: Format, x: Any) -> Any:
    """`x` as code that asks for `finfo(dtype)` would have it in `fmt`. Traced in FP32, it got FP32's limits."""
    if not has_limits_to_move(x.dtype, fmt):
        return x
    xp, wide = x.__array_namespace__(), x.astype(np.promote_types(x.dtype, np.float32))
    return xp.where(is_limit(wide), limit_in(fmt, wide), wide)
