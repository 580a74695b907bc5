"""From a row for each position to a row for each regime."""

import math
from typing import Any

import numpy as np
import pandas as pd

from precision_lab.analysis.intervals import mean_interval, rate_interval, resampling_groups

HEADLINE = ["regime", "positions", "nonfinite_positions", "kl_mean", "kl_mean_low", "kl_mean_high", "top1_flips"]


def summarise(positions: pd.DataFrame) -> pd.DataFrame:
    """KL is in nats, over all positions. Perplexity and probabilities are over those with a next token.

    One non-finite position makes every average NaN, since leaving it out would flatter the regime;
    only `kl_mean_finite` and the counts pass over it. `_low` and `_high` bound a 95% interval.
    """
    by_regime = positions.groupby("regime", sort=False, observed=True)
    return pd.DataFrame([{"regime": regime, **_summarise(rows)} for regime, rows in by_regime])


@np.errstate(over="ignore")
def _summarise(rows: pd.DataFrame) -> dict[str, Any]:
    groups, unit = resampling_groups(rows.window.to_numpy())
    kl, flips, finite, predicts = (rows[name].to_numpy() for name in ("kl", "flip", "finite", "has_target"))
    nll, nll_fp32 = rows.nll.to_numpy()[predicts], rows.nll_fp32.to_numpy()[predicts]
    probability_change = np.exp(-nll) - np.exp(-nll_fp32)

    kl_low, kl_high = mean_interval(kl, groups)
    flip_low, flip_high = rate_interval(flips, groups) if finite.all() else (math.nan, math.nan)
    ratio_low, ratio_high = np.exp(mean_interval(nll - nll_fp32, groups[predicts]))
    return {
        "positions": len(rows),
        "nonfinite_positions": int((~finite).sum()),
        "kl_mean": kl.mean(),
        "kl_mean_low": kl_low,
        "kl_mean_high": kl_high,
        **kl_quantiles(kl),
        "kl_mean_finite": _mean(kl[finite]),
        "top1_flips": int(flips.sum()),
        "top1_tied_flips": int(rows.tied_flip.sum()),
        "top1_ties": int(rows.tie.sum()),
        "top1_flip_rate": flips.mean() if finite.all() else math.nan,
        "top1_flip_rate_low": flip_low,
        "top1_flip_rate_high": flip_high,
        "top5_overlap": rows.top5_overlap.to_numpy().mean(),
        "perplexity": np.exp(_mean(nll)),
        "perplexity_ratio": np.exp(_mean(nll - nll_fp32)),
        "perplexity_ratio_low": ratio_low,
        "perplexity_ratio_high": ratio_high,
        "true_prob_change_mean": _mean(probability_change),
        "true_prob_change_rms": math.sqrt(_mean(probability_change**2)),
        "resampled": unit,
    }


def kl_quantiles(kl: np.ndarray) -> dict[str, Any]:
    return {"kl_median": np.median(kl), "kl_p99": np.quantile(kl, 0.99), "kl_max": kl.max()}


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else math.nan
