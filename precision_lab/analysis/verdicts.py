"""A regime's verdict. It comes from the outputs of a real run; the probes only say why."""

import math
from collections.abc import Collection
from typing import Any

import pandas as pd

from precision_lab.analysis.budgets import BROKEN_KL
from precision_lab.analysis.ranges import FATAL, FAULTS
from precision_lab.numerics.formats import get_format


def grade(error: float, budget: float) -> str:
    """The budget decides first, so one of 0.5 passes what would otherwise be broken. NaN is broken."""
    return "safe" if error <= budget else "degraded" if error < BROKEN_KL else "broken"


def doubted(verdict: str, doubts: Collection[str]) -> str:
    """A fault that was seen stays a fault, but a pass with no grounds is no pass."""
    return "unverified" if doubts and verdict in ("safe", "tight") else verdict


def judge(error: float, operations: pd.DataFrame, budget: float, headroom: float) -> dict[str, Any]:
    """The verdict on a mean KL of `error`, NaN for non-finite outputs, with the peak and the first fault."""
    faults = operations[operations.overflow.isin(FAULTS)]
    if math.isnan(error) and (faults.overflow == FATAL).any():
        faults = faults[faults.overflow == FATAL]
    first = faults.iloc[0] if len(faults) else None
    verdict, peak = grade(error, budget), tightest(operations)
    if verdict == "safe" and len(at_risk := near_ceiling(operations, headroom)):
        verdict, peak = "tight", at_risk.iloc[0]
    return {
        "verdict": verdict,
        "peak": math.nan if peak is None else peak.peak,
        "peak_scope": None if peak is None else peak.scope,
        "peak_op": None if peak is None else peak.op,
        "headroom": math.nan if peak is None else peak.headroom,
        "first_scope": None if first is None else first.scope,
        "first_op": None if first is None else first.op,
        "cause": None if first is None else first.overflow,
    }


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
