"""What a verdict is made of: a grade for an error, the operations near their ceiling, and the first overflow."""

import math
from typing import NamedTuple

import pandas as pd

from precision_lab.analysis.budgets import BROKEN_KL
from precision_lab.analysis.ranges import FATAL, FAULTS
from precision_lab.numerics.formats import get_format


class Peak(NamedTuple):
    """The largest magnitude that an operation has to hold, and its format's largest value over that."""

    scope: str
    op: str
    size: float
    headroom: float

    @classmethod
    def of(cls, row: pd.Series) -> "Peak":
        return cls(row.scope, row.op, row.peak, row.headroom)


def grade(error: float, budget: float) -> str:
    """The budget decides first, so one of 0.5 passes what would otherwise be broken. NaN is broken."""
    return "safe" if error <= budget else "degraded" if error < BROKEN_KL else "broken"


def first_fault(error: float, operations: pd.DataFrame) -> pd.Series | None:
    """The first overflow that could account for `error`, which is NaN for outputs that are not finite."""
    faults = operations[operations.overflow.isin(FAULTS)]
    if math.isnan(error) and (faults.overflow == FATAL).any():
        faults = faults[faults.overflow == FATAL]
    return faults.iloc[0] if len(faults) else None


def least_room(operations: pd.DataFrame) -> Peak | None:
    """Of the operations that matter, the one nearest its ceiling, in any format. FP32's infinities are by design."""
    rows = by_headroom(operations[operations.peak != math.inf])
    return Peak.of(rows.iloc[0]) if len(rows) else None


def by_headroom(operations: pd.DataFrame) -> pd.DataFrame:
    """The operations that matter, the one nearest its ceiling first."""
    return operations[operations.matters].sort_values("headroom", kind="stable")


def near_ceiling(operations: pd.DataFrame, headroom: float) -> pd.DataFrame:
    """Those of `by_headroom` that are within the factor `headroom` of their ceiling, in any format."""
    return by_headroom(operations[operations.headroom < headroom])


def tightest(operations: pd.DataFrame) -> pd.Series | None:
    """Of the operations that matter, the one nearest its ceiling: among the narrow ones, if there are any.

    The squares inside an FP32 norm are left out. They would top every table, and are in no danger.
    """
    rows = by_headroom(operations[(operations.format != "") & operations.headroom.notna()])
    is_narrow = rows.format.map(lambda name: get_format(name).bits < 32).astype(bool)
    rows = rows[is_narrow] if is_narrow.any() else rows[~rows.roles.str.contains("norm")]
    return rows.iloc[0] if len(rows) else None
