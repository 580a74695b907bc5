from typing import Any

import pandas as pd

from precision_lab.report.numbers import scientific
from precision_lab.report.tables import Cells, by_column, by_row

_MOST_VALUES = 4  # that fit across a terminal


def display(summary: pd.DataFrame, values: pd.DataFrame) -> pd.DataFrame:
    def column(row: Any) -> Cells:
        cells: Cells = {
            "sign, exponent, mantissa": f"1, {row.exponent_bits}, {row.mantissa_bits}",
            "largest": f"{row.max:,g}" if row.max < 1e6 else scientific(row.max),
            "smallest normal": scientific(row.smallest_normal),
            "smallest subnormal": scientific(row.smallest_subnormal),
            "step at 1": scientific(row.epsilon),
            "infinity, NaN": {"ieee": "both", "nan": "NaN only", "none": "neither"}[row.specials],
        }
        for number in values[values.format == row.format].itertuples():
            cells[value := f"{_spelt(number.value)} becomes"] = f"{number.rounded:.9g}"
            cells[value, "bits"], cells[value, "relative error"] = number.hex, scientific(number.relative_error)
        return cells

    return by_column({row.format: column(row) for row in summary.itertuples()})


def brief(summary: pd.DataFrame, values: pd.DataFrame) -> pd.DataFrame:
    """From the widest format to the narrowest: what a few values become, or for more of them its limits."""
    widest_first = summary.sort_values("bits", ascending=False, kind="stable").format
    if values.value.nunique() > _MOST_VALUES:
        limits = ["sign, exponent, mantissa", "largest", "smallest normal", "step at 1"]
        return display(summary, values).loc[limits, list(widest_first)].T.rename_axis("format")
    rows: dict[str, dict[str, str]] = {name: {} for name in widest_first}
    for number in values.itertuples():
        rows[number.format][f"{_spelt(number.value)} becomes"] = f"{number.rounded:.9g}"
    return by_row(rows, "format")


def findings(values: pd.DataFrame) -> list[str]:
    sentences = []
    for value, rows in values.groupby("value", sort=False):
        verbs = rows.fate.replace({"exact": "is exact", "rounded": "is rounded", "subnormal": "is subnormal"})
        clauses = [f"{verb} in {', '.join(group.format)}" for verb, group in rows.groupby(verbs, sort=False)]
        sentences.append(f"{_spelt(value)} {'; '.join(clauses)}.")
    return sentences


def _spelt(value: float) -> str:
    return repr(float(value)).removesuffix(".0")
