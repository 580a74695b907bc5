"""Whether two rows that read the same text differ in their mean KL by more than chance.

Some passages are far harder than others, which cancels between a pair. Neighbouring tokens are not independent, so
the units of the test are documents or windows, and never tokens.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from precision_lab.analysis.intervals import BLOCK, UPPER_QUANTILE

_FEWEST_UNITS = 4  # with fewer, the t distribution's tails hide all but the largest gaps
_STRETCH_COUNT = 5
STRETCHES = "stretches of the text"  # the units of a short text


class Gap(NamedTuple):
    """A difference of means, with its 95% interval and its two-sided p-value. Those are NaN with a single unit."""

    mean: float
    low: float
    high: float
    p_value: float


def paired_units(documents: np.ndarray, windows: np.ndarray) -> tuple[np.ndarray, str]:
    """A unit for each position, and their name: the largest that there are enough of."""
    for units, name in ((documents, "documents"), (windows, "windows")):
        if _effective_count(np.unique(units, return_counts=True)[1]) >= _FEWEST_UNITS:
            return units, name
    count = min(_STRETCH_COUNT, max(len(windows) // BLOCK, 1))
    return np.arange(len(windows)) * count // len(windows), STRETCHES


def paired_gap(differences: np.ndarray, units: np.ndarray) -> Gap:
    """A t test of the mean over positions, whose error comes from leaving out one unit at a time.

    On units of one length, that is the paired t test of their means. On others, a long unit counts for more.
    """
    _, units = np.unique(units, return_inverse=True)
    sums, sizes = np.bincount(units, differences), np.bincount(units)
    mean, count = float(sums.sum() / sizes.sum()), len(sums)
    if count < 2 or not math.isfinite(mean):
        return Gap(mean, math.nan, math.nan, math.nan)
    without_each = (sums.sum() - sums) / (sizes.sum() - sizes)
    error = math.sqrt((count - 1) * without_each.var())
    if not error:
        return Gap(mean, mean, mean, 0.0 if mean else 1.0)
    freedom = max(_effective_count(sizes) - 1, 1)
    margin = float(stdtrit(freedom, UPPER_QUANTILE)) * error
    return Gap(mean, mean - margin, mean + margin, float(2 * stdtr(freedom, -abs(mean) / error)))


def neighbours(positions: pd.DataFrame) -> pd.DataFrame:
    """Each finite row of `positions` against the next closer one, in order of mean KL."""
    by_row = dict(list(positions.groupby("regime", sort=False, observed=True)))
    kl = {name: rows.kl.to_numpy(np.float64) for name, rows in by_row.items()}
    ranked = sorted((name for name in kl if np.isfinite(kl[name]).all()), key=lambda name: kl[name].mean())
    pairs = []
    for closer, name in itertools.pairwise(ranked):
        units, paired_by = paired_units(by_row[name].document.to_numpy(), by_row[name].window.to_numpy())
        gap = paired_gap(kl[name] - kl[closer], units)
        pairs.append((name, closer, *gap, gap.low > 0, paired_by, len(np.unique(units))))
    columns = ["regime", "closer", "kl_gap", "kl_gap_low", "kl_gap_high", "p_value", "differs", "paired_by", "units"]
    return pd.DataFrame(pairs, columns=columns).astype({"differs": bool})


def _effective_count(sizes: np.ndarray) -> float:
    """So many units of one length would say as much. Where a few long ones make the mean, that is only a few."""
    return float(sizes.sum() ** 2 / np.square(sizes).sum())
