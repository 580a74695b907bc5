"""A fix's held-out check and its costs, as a table and in sentences."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from precision_lab.questions.fixes import Checked, Fix
from precision_lab.report.numbers import scientific
from precision_lab.report.tables import Cells, by_column
from precision_lab.wording.verdicts import in_words


def _checks(rows: Sequence[Checked], error: str) -> pd.DataFrame:
    """The held-out figures, among which the column `error` is the one that a budget bounds."""

    def columns(row: Checked) -> dict[str, Any]:
        figures = row.held_out.measurement.figures if row.held_out else {error: math.nan}
        return {"regime": row.regime.name, **figures, "meets_budget": row.meets_budget, "reason": in_words(row.doubts)}

    return pd.DataFrame(map(columns, rows))


def summary_of(fix: Fix, error: str) -> pd.DataFrame:
    """A row each for FP32, the base and the fix: its held-out figures, its error in the search, and its costs."""
    rows, costs = fix.rows, fix.costs
    regimes = [row.regime for row in rows]
    table = _checks(rows, error).assign(**{f"{error}_search": [row.search_error for row in rows]})
    return table.join(pd.DataFrame(map(costs.of, regimes))).assign(
        quantized_weight_share=[costs.weight_share(regime.weight_encoding) for regime in regimes],
        bits_per_weight=list(map(costs.bits_per_multiplied_weight, regimes)),
    )


def whether_it_meets(checked: Checked, budget: float) -> str:
    if checked.meets_budget:
        return "yes"
    errors = [checked.search_error, *([checked.held_out.measurement.error] if checked.held_out else [])]
    return "unverified" if checked.doubts and all(error <= budget for error in errors) else "no"


def display(fix: Fix, summary: pd.DataFrame, budget: float, *, label: str, seen: str, unit: str) -> pd.DataFrame:
    """`label` names the error, `seen` what it was measured on, and `unit` what the activations are counted for."""

    def column(checked: Checked, row: Any) -> Cells:
        cells: Cells = {f"{label}, search {seen}": scientific(checked.search_error)}
        if checked.held_out:
            cells[f"{label}, unseen {seen}"] = scientific(checked.held_out.measurement.error)
        cells["meets the budget"] = whether_it_meets(checked, budget)
        if not math.isnan(row.fp32_flop_share):
            cells["matmul FLOPs in FP32"] = f"{row.fp32_flop_share:.1%}"
        if summary.quantized_weight_share.any():
            cells["weights quantised"] = f"{row.quantized_weight_share:.1%}"
            cells["bits a weight"] = f"{row.bits_per_weight:.2f}"
        cells["matmul weights, MB"] = f"{row.weight_bytes / 1e6:,.1f}"
        cells[f"activations, kB a {unit}"] = f"{row.activation_bytes_per_token / 1e3:,.1f}"
        return cells

    return by_column({row.regime: column(fix.rows[row.Index], row) for row in summary.itertuples()})
