"""What the report says of a comparison, beyond its answer."""

import math
from typing import Any

import pandas as pd

from precision_lab.analysis.budgets import BROKEN_KL, KL_BUDGET
from precision_lab.analysis.intervals import FEWEST_WINDOWS, WINDOWS
from precision_lab.report.numbers import magnitude, megabytes, percent, scientific
from precision_lab.report.tables import Cells, by_column
from precision_lab.runs.findings import Finding
from precision_lab.studies.kl_vs_fp32 import routing


def display(summary: pd.DataFrame) -> pd.DataFrame:
    has_peaks = "peak" in summary and summary.peak.notna().any()
    return by_column({row.regime: column(row) | (_peak(row) if has_peaks else {}) for row in summary.itertuples()})


def details(summary: pd.DataFrame, layers: pd.DataFrame, budget: float) -> list[Finding]:
    reference, *rows = summary.itertuples()
    if reference.nonfinite_positions:
        return []
    finite = [row for row in rows if row.regime != "fp64" and not row.nonfinite_positions]
    causes = [_growth(row, layers) for row in finite if row.kl_mean > budget]
    return [*(_figures(row) for row in finite), *filter(None, causes)]


def notes(summary: pd.DataFrame, budget: float) -> list[str]:
    reference, *rows = summary.itertuples()
    if reference.nonfinite_positions:
        return []
    measured = sorted((row.kl_mean, row.regime) for row in rows if row.kl_mean > 0)
    names = {"fp64": "FP32's own noise (fp64)"}
    points = [f"{names.get(name, name)} {scientific(kl)}" for kl, name in measured]
    if math.isfinite(reference.perplexity):
        points.append(f"the model's whole loss on this text {scientific(math.log(reference.perplexity))}")
    whose = "The default budget" if budget == KL_BUDGET else "Your budget"
    sentences = [f"For scale, in nats a token: {', '.join(points)}."] if points else []
    sentences.append(
        f"{whose}, {budget:g} nats, is the KL that raises perplexity by {percent(math.expm1(min(budget, 99)))} on text "
        f"that the FP32 model writes. A row over it is degraded. From {max(budget, BROKEN_KL):g} on, tables and "
        "fail_on call it broken, though it is finite. kl_budget= sets it."
    )
    if near := [row.regime for row in rows if row.kl_mean_low < budget < row.kl_mean]:
        sentences.append(f"The budget lies within the interval of {', '.join(near)}: more text could turn the verdict.")
    if reference.resampled != WINDOWS:
        sentences.append(
            f"With under {FEWEST_WINDOWS} windows, intervals resample {reference.resampled} and may be too narrow."
        )
    return sentences


def column(row: Any) -> Cells:
    def span(low: float, high: float, spell: Any) -> str:
        return "-" if math.isnan(low) or row.Index == 0 else f"{spell(low)} to {spell(high)}"

    def fixed(value: float, spec: str) -> str:
        return format(value, spec) if abs(value) < 1e5 else scientific(value)

    size: Cells = {}
    if hasattr(row, "bytes"):
        size = {"MB": megabytes(row.bytes), "bits a weight": f"{row.bits_per_weight:.3g}"}
    return {
        "verdict": row.verdict if row.Index or row.nonfinite_positions else "reference",
        **size,
        "KL mean (nats)": scientific(row.kl_mean),
        ("KL mean (nats)", "95% interval"): span(row.kl_mean_low, row.kl_mean_high, scientific),
        "KL median": scientific(row.kl_median),
        "KL p99": scientific(row.kl_p99),
        "KL max": scientific(row.kl_max),
        **routing.cells(row),
        "top-1 flips": f"{row.top1_flips:,} of {row.positions - row.nonfinite_positions:,}",
        ("top-1 flips", "95% interval"): span(row.top1_flip_rate_low, row.top1_flip_rate_high, "{:.2%}".format),
        ("top-1 flips", "by a tie"): f"{row.top1_tied_flips:,}",
        "top-5 overlap": fixed(row.top5_overlap, ".2%"),
        "perplexity": fixed(row.perplexity, ".4f"),
        ("perplexity", "ratio to fp32"): fixed(row.perplexity_ratio, ".5f"),
        ("ratio to fp32", "95% interval"): span(
            row.perplexity_ratio_low, row.perplexity_ratio_high, lambda x: fixed(x, ".4f")
        ),
        "Δp(true token), RMS": scientific(row.true_prob_change_rms),
        "non-finite positions": f"{row.nonfinite_positions:,}",
    }


def _peak(row: Any) -> Cells:
    if math.isnan(row.peak):
        return {"peak": "-", ("peak", "headroom"): "-"}
    return {"peak": magnitude(row.peak), ("peak", "headroom"): scientific(row.headroom)}


def _figures(row: Any) -> Finding:
    tied = f" ({row.top1_tied_flips:,} by a tie)" if row.top1_tied_flips else ""
    sentences = [
        f"{row.regime} lies {scientific(row.kl_mean)} nats from fp32, and changes the top token at "
        f"{row.top1_flips:,} of {row.positions:,} positions{tied}."
    ]
    if row.positions >= 16 and row.kl_max > 0.25 * row.kl_mean * row.positions:
        sentences.append(f"One position makes {row.kl_max / (row.kl_mean * row.positions):.0%} of its mean KL.")
    return Finding(" ".join(sentences), row=row.regime)


def _growth(row: Any, layers: pd.DataFrame) -> Finding | None:
    errors = layers[layers.regime == row.regime].set_index("scope").relative_error_mean
    if not errors.max() > 0:
        return None
    before = errors.shift(fill_value=0)
    scope = (errors - before).idxmax()
    return Finding(
        f"The error of {row.regime}'s hidden states grows most in {scope}, from {percent(before[scope])} to "
        f"{percent(errors[scope])} of their size, and reaches the head at {percent(errors.iloc[-1])}.",
        row=row.regime,
    )
