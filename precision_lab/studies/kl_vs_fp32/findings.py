import math
from typing import Any

import pandas as pd

from precision_lab.analysis.budgets import BROKEN_KL
from precision_lab.report.numbers import scientific
from precision_lab.report.tables import Cells, by_column
from precision_lab.studies.kl_vs_fp32 import routing


def display(summary: pd.DataFrame) -> pd.DataFrame:
    return by_column({row.regime: column(row) for row in summary.itertuples()})


def findings(summary: pd.DataFrame, layers: pd.DataFrame) -> list[str]:
    reference, *rows = summary.itertuples()
    if reference.nonfinite_positions:
        return [f"{_non_finite(reference, layers)} With no reference there, the fault is in the checkpoint."]
    sentences = [_about(row, layers) for row in rows]
    if reference.resampled != "windows":
        sentences.insert(0, f"With under 8 windows, intervals resample {reference.resampled} and may be too narrow.")
    return sentences + _closeness(summary.set_index("regime"))


def column(row: Any) -> Cells:
    def span(low: float, high: float, spell: Any) -> str:
        return "-" if math.isnan(low) or row.Index == 0 else f"{spell(low)} to {spell(high)}"

    def fixed(value: float, spec: str) -> str:
        return format(value, spec) if abs(value) < 1e5 else scientific(value)

    bits: Cells = {"bits a weight": f"{row.bits_per_weight:.3g}"} if hasattr(row, "bits_per_weight") else {}
    return bits | {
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


def _about(row: Any, layers: pd.DataFrame) -> str:
    if row.nonfinite_positions:
        return _non_finite(row, layers)
    if row.regime == "fp64":
        return f"fp64 puts the noise floor of FP32 itself at {scientific(row.kl_mean)} nats."
    tied = f" ({row.top1_tied_flips:,} by a tie)" if row.top1_tied_flips else ""
    flips = f"changes the top token at {row.top1_flips:,} of {row.positions:,} positions{tied}"
    if row.kl_mean >= BROKEN_KL:
        return f"{row.regime} fails silently: no NaN, but a mean KL of {scientific(row.kl_mean)} nats. It {flips}."
    sentence = f"{row.regime} lies {scientific(row.kl_mean)} nats from fp32, and {flips}."
    if row.positions >= 16 and row.kl_max > 0.25 * row.kl_mean * row.positions:
        sentence += f" One position makes {row.kl_max / (row.kl_mean * row.positions):.0%} of that mean."
    return sentence


def _non_finite(row: Any, layers: pd.DataFrame) -> str:
    scopes = layers.scope[(layers.regime == row.regime) & (layers.nonfinite_positions > 0)]
    return (
        f"{row.regime} gives non-finite logits at {row.nonfinite_positions:,} of {row.positions:,} positions, "
        f"starting in {scopes.iloc[0] if len(scopes) else 'head'}."
    )


def _closeness(summary: pd.DataFrame) -> list[str]:
    """FP16 against BF16 where both ran, or else the closest regime against the farthest."""
    means = summary.kl_mean[summary.kl_mean > 0].drop("fp64", errors="ignore")
    if {"bf16", "fp16"} <= set(means.index):
        means = means[["bf16", "fp16"]]
    if len(means) < 2:
        return []
    near, far = means.sort_values().index[[0, -1]]
    if not summary.kl_mean_high[near] < summary.kl_mean_low[far] and means[far] < 2 * means[near]:
        return [f"{near} and {far} are about equally close to fp32: this text does not tell them apart."]
    ratio = float(f"{means[far] / means[near]:.2g}")
    return [f"{near} is about {ratio:,.10g} times closer to fp32 than {far} is, in mean KL."]
