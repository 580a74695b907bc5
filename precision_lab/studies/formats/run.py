import math
from typing import Any

import numpy as np
import pandas as pd

from precision_lab.numerics.conversion import Conversion, encode, overflows
from precision_lab.numerics.formats import FP64, Format
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.commands import next_step
from precision_lab.studies.formats.findings import brief, display, findings
from precision_lab.studies.formats.keys import Config


def run(config: Config, context: Context) -> Outcome:
    conversion = Conversion(config.rounding, config.overflow, config.subnormals)
    summary = pd.DataFrame(map(_limits, config.formats))
    values = pd.DataFrame(_rounded(value, fmt, conversion) for value in config.values for fmt in config.formats)
    step = next_step("see what these formats do to a model", "format_ladder", config)
    return Outcome(
        tables={"summary": summary, "values": values},
        display=display(summary, values),
        brief=brief(summary, values),
        answer=findings(values),
        next_steps=[step],
    )


def _limits(fmt: Format) -> dict[str, Any]:
    fields = "bits exponent_bits mantissa_bits specials max smallest_normal smallest_subnormal epsilon"
    return {"format": fmt.name} | {field: getattr(fmt, field) for field in fields.split()}


def _rounded(value: float, fmt: Format, conversion: Conversion) -> dict[str, Any]:
    """`step` is the gap between the format's values where `value` lies, and errors are signed."""
    rounded = value if fmt == FP64 else float(conversion.apply(np.array(value), fmt))
    code = encode(rounded, fmt)
    bits, split = f"{code:0{fmt.bits}b}", 1 + fmt.exponent_bits
    binade = 2.0 ** (math.frexp(max(abs(value), fmt.smallest_normal))[1] - 1)
    return {
        "value": value,
        "format": fmt.name,
        "rounded": rounded,
        "hex": f"0x{code:0{math.ceil(fmt.bits / 4)}X}",
        "bits": f"{bits[0]} {bits[1:split]} {bits[split:]}",
        "error": rounded - value,
        "relative_error": (rounded - value) / abs(value) if value else 0.0,
        "step": binade * fmt.epsilon if abs(value) <= fmt.max else math.nan,
        "fate": _fate(value, rounded, fmt),
    }


def _fate(value: float, rounded: float, fmt: Format) -> str:
    if rounded == value:
        return "exact"
    if not math.isfinite(rounded):
        return "overflows"
    if overflows(value, fmt):
        return "saturates"
    return "becomes zero" if not rounded else "subnormal" if abs(rounded) < fmt.smallest_normal else "rounded"
