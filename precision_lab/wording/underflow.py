"""What becomes of gradients, in sentences."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from precision_lab.analysis.underflow import lost_by_scope
from precision_lab.gradients.windows import VANISHING
from precision_lab.report.numbers import percent, power, scientific
from precision_lab.report.tables import by_row
from precision_lab.runs.findings import Finding

NOTABLE = 1e-3  # a share of zeroed gradients that is worth a sentence


def display(summary: pd.DataFrame) -> pd.DataFrame:
    rows = {f"{row.format} × {power(row.loss_scale)} {row.kind}": _row(row) for row in summary.itertuples()}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("predicted (realised)")


def brief(summary: pd.DataFrame) -> pd.DataFrame:
    """A row for each format and loss scale. Shares are predicted, and the error is of real weight gradients."""
    rows: dict[str, dict[str, str]] = {}
    for row in summary.sort_values(["format", "loss_scale", "kind"], ascending=[False, True, False]).itertuples():
        cells = rows.setdefault(f"{row.format} × {power(row.loss_scale)}", {})
        cells[f"{row.kind}s zeroed"] = percent(row.to_zero_fraction)
        if row.kind == "weight" and isinstance(row.regime, str):
            cells["real error"] = scientific(row.relative_error)
    return by_row(rows, "gradients in").sort_index(
        axis="columns", key=lambda names: names == "real error", kind="stable"
    )


def answer(tables: Mapping[str, pd.DataFrame], max_lost: float) -> list[str]:
    return [Finding(_usable_scales(usable, max_lost), row=usable.format) for usable in tables["windows"].itertuples()]


def details(tables: Mapping[str, pd.DataFrame]) -> list[str]:
    sentences = []
    for fmt in tables["windows"].format:
        sentences += _losses(fmt, tables["summary"], tables["scopes"])
    for regime, rows in tables["realised"].groupby("regime", sort=False):
        sentences.append(_realised(str(regime), rows))
    return sentences


def _row(row: Any) -> dict[str, str]:
    has_run = isinstance(row.regime, str)

    def both(column: str) -> str:
        realised = f" ({percent(getattr(row, f'realised_{column}'))})" if has_run else ""
        return percent(getattr(row, column)) + realised

    return {
        "to zero": both("to_zero_fraction"),
        "subnormal": both("subnormal_fraction"),
        "overflow": both("overflow_fraction"),
        "rel. error": scientific(row.relative_error) if has_run else "-",
        "cosine": f"{row.cosine:.6f}".replace("nan", "NaN") if has_run else "-",
    }


def _losses(fmt: Any, summary: pd.DataFrame, scopes: pd.DataFrame) -> list[str]:
    """Where the zeros come from, at the lowest scale that was asked for."""
    scale, sentences = summary.loss_scale.min(), []
    for total in summary[(summary.format == fmt) & (summary.loss_scale == scale)].to_dict("records"):
        if total["to_zero_fraction"] >= NOTABLE:
            rows = scopes[(scopes.format == fmt) & (scopes.loss_scale == scale) & (scopes.kind == total["kind"])]
            zeros = lost_by_scope(rows)
            sentences.append(
                f"{percent(total['to_zero_fraction'])} of {total['kind']} gradients "
                f"({zeros.max() / zeros.sum():.0%} of those in {zeros.idxmax()})"
            )
    return [f"At loss scale {power(scale)}, {fmt} sends to zero {' and '.join(sentences)}."] if sentences else []


def _usable_scales(row: Any, max_lost: float) -> str:
    if row.fault:
        return f"{row.format} has no usable loss scale. {_refutation(row)}"
    low, high = power(row.min_loss_scale), power(row.max_loss_scale)
    vanishing = f"{_values(row.min_kind, row.min_scope)} lose over {percent(max_lost)} of their sum{_in(row.min_pass)}"
    overflowing = f"{_values(row.max_kind, row.max_scope)} overflow{_in(row.max_pass)}"
    if not row.usable:
        return f"{row.format} has no usable loss scale: below {low} {vanishing}, and above {high} {overflowing}."
    if row.min_loss_scale <= 1 <= row.max_loss_scale:
        return f"{row.format} needs no loss scale here; any from {low} to {high} is usable."
    return f"{row.format} can use loss scales from {low} to {high}. Below that {vanishing}; above it {overflowing}."


def _refutation(row: Any) -> str:
    """What real passes made of the scales that FP32's gradients would allow."""
    scale = power(row.fault_scale)
    if row.fault == VANISHING:
        reason = f"the highest that is finite{_in(row.max_pass)}" if row.max_pass else "the highest that fits"
        return (
            f"Even at {scale}, {reason}, {_values(row.min_kind, row.min_scope)} lose "
            f"{percent(row.lost_share)} of their sum{_in(row.min_pass)}."
        )
    seen = "the loss itself is not finite"
    if row.phase == "backward":
        seen = f"the loss is finite and {_values(row.max_kind, row.max_scope)} are not"
    low, high = power(row.predicted_min_loss_scale), power(row.predicted_max_loss_scale)
    cause = "No line was confirmed as the cause."
    if row.lines:
        cause = f"Widening {row.lines} to FP32, with its derivative, was tried and makes that pass finite."
    return (
        f"FP32's gradients would fit from {low} to {high}, but no scale that was tried there gives a finite result. "
        f"At scale {scale}{_in(row.max_pass)}, {seen}. {cause}"
    )


def _values(kind: str, scope: str) -> str:
    return f"the {kind} gradients of {scope}"


def _in(real_pass: str) -> str:
    return f" in the real pass of {real_pass}" if real_pass else ""


def _realised(regime: str, rows: pd.DataFrame) -> str:
    broken = rows.loss_scale[rows.relative_error.isna() & (rows.nonzero > 0)].unique()
    errors = rows[(rows.kind == "weight") & ~rows.loss_scale.isin(broken)]
    parts = [
        f"{scientific(error)} at scale {power(s)}"
        for s, error in zip(errors.loss_scale, errors.relative_error, strict=True)
    ]
    clauses = [f"gives weight gradients with a relative error of {', '.join(parts)}"] if parts else []
    clauses += [f"overflows at scale {', '.join(map(power, broken))}"] if len(broken) else []
    return f"The real backward pass of {regime} {', and '.join(clauses)}."
