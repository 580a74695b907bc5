"""What a format does to gradients, from the counts and sums that the device has made of them.

Each fraction is of the entries that are nonzero in FP32: a zero is not an underflow.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from precision_lab.errors import InputError
from precision_lab.numerics.formats import FP32, Format, get_format
from precision_lab.records import comma_listed, listed

OUTCOMES = ("to_zero", "subnormal", "overflow")

_EXPONENTS = np.arange(-149, 129)  # FP32's, and one more
_POWERS = np.ldexp(1.0, _EXPONENTS)
_BINARY_EDGES = np.union1d(_POWERS, np.nextafter(_POWERS, np.inf))


def formats_and_scales(formats: Any, loss_scales: Any, *, fewest_scales: int = 1) -> tuple[list[Format], list[float]]:
    """As a caller gives them, alone or in lists, and each once."""
    scales = list(dict.fromkeys(map(float, listed(loss_scales))))
    if not comma_listed(formats) or len(scales) < fewest_scales:
        needed = "one format and one loss scale" if fewest_scales else "one format"
        raise InputError(f"Give at least {needed}.")
    if unusable := [scale for scale in scales if not FP32.smallest_normal <= scale <= FP32.max]:
        raise InputError(f"Loss scales are positive and within FP32's range, and {unusable[0]:g} is not.")
    return list(dict.fromkeys(map(get_format, comma_listed(formats)))), scales


class Thresholds(NamedTuple):
    """The least magnitudes that, rounded to nearest, are nonzero, normal, and too large."""

    nonzero: float
    normal: float
    overflow: float


def thresholds(fmt: Format, scale: float = 1.0) -> Thresholds:
    """Those of a value that is multiplied by `scale` and then cast to `fmt`. Ties go to the even code."""
    half_step = fmt.smallest_subnormal / 2
    tie = fmt.overflow_tie / scale
    overflow = tie if fmt.tie_overflows else math.nextafter(tie, math.inf)
    return Thresholds(math.nextafter(half_step / scale, math.inf), (fmt.smallest_normal - half_step) / scale, overflow)


@dataclass(frozen=True)
class Spectrum:
    """A cumulative histogram of nonzero magnitudes. Its edges are the powers of two and any limits of interest.

    So one pass over the FP32 gradients gives the exact count for each format and scale.
    """

    edges: np.ndarray
    below: np.ndarray  # for each edge, the number of entries under it
    sum_below: np.ndarray  # and the sum of their magnitudes
    nonzero: int = 0  # non-finite entries included
    peak: float = 0.0

    @classmethod
    def empty(cls, wanted: Iterable[Thresholds]) -> "Spectrum":
        edges = np.union1d(_BINARY_EDGES, [edge for each in wanted for edge in each])
        return cls(edges, np.zeros(len(edges), np.int64), np.zeros(len(edges)))

    @staticmethod
    def bins(limits: int) -> int:
        return len(_BINARY_EDGES) + limits + 1

    @property
    def limits(self) -> np.ndarray:
        """The edges other than each power of two and the value just above it."""
        return np.setdiff1d(self.edges, _BINARY_EDGES)

    def filled(self, counts: np.ndarray, fractions: np.ndarray, peak: float) -> "Spectrum":
        """`counts[i]` entries reach i of the edges, so the first are the zeros. Each entry is a power of two
        times 1 + f, and `fractions[i]` is the sum of their f."""
        counts = np.concatenate([[0], counts[1:]])
        sums = np.ldexp(counts[1:-1] + fractions[1:-1], np.frexp(self.edges[:-1])[1] - 1)
        return Spectrum(self.edges, counts[:-1].cumsum(), np.append(0, sums.cumsum()), int(counts.sum()), peak)

    def __add__(self, other: "Spectrum") -> "Spectrum":
        below, sum_below = self.below + other.below, self.sum_below + other.sum_below
        peak = float(np.maximum(self.peak, other.peak))  # which keeps a NaN
        return Spectrum(self.edges, below, sum_below, self.nonzero + other.nonzero, peak)

    def predict(self, at: Thresholds) -> dict[str, int]:
        zero, small, fitting = self.below[np.searchsorted(self.edges, at)].tolist()
        return {"nonzero": self.nonzero, "to_zero": zero, "subnormal": small - zero, "overflow": self.nonzero - fitting}

    def histogram(self) -> pd.DataFrame:
        """`count` entries lie from 2^`exponent` up to twice that. Empty bins are left out."""
        counts = np.diff(self.below[np.searchsorted(self.edges, _POWERS)])
        return pd.DataFrame({"exponent": _EXPONENTS[:-1], "count": counts})[counts > 0]

    def lowest_scale(self, fmt: Format, max_lost: float) -> float:
        """The least power of two at which entries that become zero hold at most `max_lost` of the summed magnitude."""
        up_to = self.sum_below[np.searchsorted(self.edges, np.nextafter(_POWERS, np.inf))]
        expendable = _POWERS[up_to <= max_lost * up_to[-1]].max(initial=_POWERS[0] / 2)
        return fmt.smallest_subnormal / 2 / float(expendable)

    def highest_scale(self, fmt: Format) -> float:
        """The greatest power of two that FP32 holds and at which no entry overflows, or 0 if there is none."""
        scales = _POWERS[:-1]
        with np.errstate(over="ignore"):
            return float(scales[self.peak * scales < thresholds(fmt).overflow].max(initial=0))


Spectra = Mapping[tuple[str, str], Spectrum]  # by kind and scope


def predicted_counts(spectra: Spectra, formats: Sequence[Format], scales: Sequence[float]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "format": fmt.name,
            "loss_scale": scale,
            "kind": kind,
            "scope": scope,
            **spectrum.predict(thresholds(fmt, scale)),
        }
        for fmt in formats
        for scale in scales
        for (kind, scope), spectrum in spectra.items()
    )


def histograms(spectra: Spectra) -> pd.DataFrame:
    frames = [spectrum.histogram().assign(kind=kind, scope=scope) for (kind, scope), spectrum in spectra.items()]
    return pd.concat(frames, ignore_index=True)[["kind", "scope", "exponent", "count"]]


def usable_scales(spectra: Spectra, formats: Sequence[Format], max_lost: float) -> pd.DataFrame:
    """For each format, the powers of two that suit every scope, and the scopes that set the two ends."""
    rows = []
    for fmt in formats:
        low = {place: spectrum.lowest_scale(fmt, max_lost) for place, spectrum in spectra.items()}
        high = {place: spectrum.highest_scale(fmt) for place, spectrum in spectra.items()}
        smallest, largest = max(low, key=low.__getitem__), min(high, key=lambda p: (high[p], -spectra[p].peak))
        rows.append([fmt.name, low[smallest] <= high[largest], low[smallest], *smallest, high[largest], *largest])
    ends = [f"{end}_{part}" for end in ("min", "max") for part in ("loss_scale", "kind", "scope")]
    return pd.DataFrame(rows, columns=["format", "usable", *ends])


def realised_row(counts: np.ndarray, sums: np.ndarray, *, is_finite: bool) -> dict[str, Any]:
    """Figures that set a regime's gradient y against FP32's x, both scaled. They add up over arrays.

    `counts` are of the nonzero x and of each of `OUTCOMES`, and `sums` are of x², y², xy and (y − x)²,
    and then of the unscaled |x|, everywhere and where y is zero.
    """
    exact_square, square, product, error_square, magnitude, lost_magnitude = sums.tolist()
    if error_square < exact_square / 4:  # a cosine near 1 would drown in the rounding of the sum of xy
        product = (exact_square + square - error_square) / 2
    row = dict(zip(("nonzero", *OUTCOMES), counts.tolist(), strict=True))
    sums_by_name = {"exact_square": exact_square, "square": square, "product": product, "error_square": error_square}
    return row | sums_by_name | {"magnitude": magnitude, "lost_magnitude": lost_magnitude, "nonfinite": not is_finite}


def lost_shares(counts: pd.DataFrame) -> pd.Series:
    """By kind and scope, the share of FP32's summed |gradient| that lies where a real pass has zeros."""
    sums = counts.groupby(["kind", "scope"], sort=False)[["magnitude", "lost_magnitude"]].sum()
    return (sums.lost_magnitude / sums.magnitude).fillna(0)


def fractions(counts: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Sums predicted or realised counts within the groups `by`, and turns them into metrics.

    `nonzero` counts the entries that are nonzero in FP32, and is the denominator of `to_zero_fraction`,
    `subnormal_fraction` (nonzero, and under the smallest normal) and `overflow_fraction`. Realised counts
    also give `relative_error`, ‖g − g₃₂‖ / ‖g₃₂‖, and the `cosine` of g and g₃₂. Both are unitless, and
    NaN where g is not finite.
    """
    sums = counts.groupby(list(by), sort=False).sum(numeric_only=True)
    table = sums[["nonzero"]].assign(**{f"{outcome}_fraction": sums[outcome] / sums.nonzero for outcome in OUTCOMES})
    if "product" in sums:
        is_finite = sums.nonfinite == 0  # pandas has skipped any NaN
        table["relative_error"] = np.sqrt(sums.error_square / sums.exact_square).where(is_finite)
        table["cosine"] = (sums["product"] / np.sqrt(sums.exact_square * sums.square)).where(is_finite)
    return table.reset_index()


def lost_by_scope(rows: pd.DataFrame, fraction: str = "to_zero_fraction", count: str = "nonzero") -> pd.Series:
    """A column of fractions as numbers of entries again, which add up over rows as fractions do not."""
    return (rows[fraction] * rows[count]).groupby(rows.scope, sort=False).sum()
