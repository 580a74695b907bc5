"""The figures that `diff` compares, and when one has moved."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from precision_lab.analysis.budgets import DIFF_TOLERANCE
from precision_lab.report.pairing import Paired

# Over many positions, a pair shows even the trifle that another order of summation makes.
PAIRED_TOLERANCE = 0.05
_SHIFT = 1.5  # the factor by which both ends of an interval move, on the same tokens, for its figure to have moved

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Figure:
    column: str
    label: str
    floor: float = 0  # a gap below it is FP32's own noise
    more_is_better: bool = False

    def of(self, row: Row, suffix: str = "") -> float:
        value = row.get(self.column + suffix)
        return math.nan if value is None or pd.isna(value) else float(value)


FIGURES = (
    Figure("kl_mean", "mean KL", 1e-7),
    Figure("top1_flip_rate", "share of top-1 flips"),
    Figure("nonfinite_positions", "number of positions that are not finite"),
    Figure("worst_error", "error", 1e-5),
    Figure("real_error", "error when it really runs", 1e-5),
    Figure("relative_error", "relative error", 1e-5),
    Figure("integers_changed", "number of integers that change"),
    Figure("nonfinite", "number of values that are not finite"),
    Figure("logprob_rmse", "error in log-probability", 1e-4),
    Figure("nonfinite_tokens", "number of tokens that are not finite"),
    Figure("identical", "number of prompts that it continues as fp32 does", more_is_better=True),
    Figure("nonfinite_prompts", "number of continuations that are not finite"),
    Figure("meets_budget", "meeting the budget", more_is_better=True),
    Figure("fp32_flop_share", "share of FLOPs in FP32"),
    Figure("difference", "held-out loss less fp32's", 1e-5),
    Figure("usable", "having a usable loss scale", more_is_better=True),
    Figure("to_zero_fraction", "share of gradients that become zero", 1e-5),
    Figure("overflow_fraction", "share of gradients that overflow"),
    Figure("realised_to_zero_fraction", "share of gradients that its backward pass zeroes", 1e-5),
    Figure("realised_overflow_fraction", "share of gradients that overflow in its backward pass"),
    Figure("overflow", "number of weights that overflow"),
    Figure("to_zero", "number of weights that become zero"),
    Figure("step_seconds", "time of a step"),
    Figure("forward_tokens_per_second", "speed of a forward pass", more_is_better=True),
)


@dataclass(frozen=True)
class Yardstick:
    """What two runs are compared with."""

    tolerance: float | None  # the user's, for paired figures and for those with no interval
    same_tokens: bool
    pairs: Mapping[tuple[str, str], Paired]  # by the name of a row and the column of a figure

    def worsening(self, name: str, figure: Figure, old: Row, new: Row) -> tuple[int, str]:
        """1 for worse, -1 for better and 0 for neither, with the grounds in words. Any sign of worse decides."""
        was, now = figure.of(old), figure.of(new)
        if not (math.isfinite(was) and math.isfinite(now)):
            return math.isfinite(was) - math.isfinite(now), ""
        if isinstance(old[figure.column], bool):
            return int(was - now), ""
        signs = [self._apart(figure, old, new)]
        if paired := self.pairs.get((name, figure.column)):
            signs.insert(0, self._in_pairs(figure, paired))
        if self.same_tokens and figure.column == "kl_mean":
            signs.append(_shifted(figure, old, new, max(_SHIFT, 1 + (self.tolerance or 0))))
        return max((sign for sign in signs if sign[0]), key=lambda sign: sign[0], default=(0, ""))

    def _apart(self, figure: Figure, old: Row, new: Row) -> tuple[int, str]:
        """By the margins of two 95% intervals, added in quadrature, or else by the tolerance."""
        lower, upper = sorted([old, new], key=figure.of)
        rising = figure.of(lower, "_high") - figure.of(lower)
        falling = figure.of(upper) - figure.of(upper, "_low")
        allowed, grounds = math.hypot(rising, falling), ", beyond the 95% intervals"
        was, now = figure.of(old), figure.of(new)
        if not math.isfinite(allowed):
            share = DIFF_TOLERANCE if self.tolerance is None else self.tolerance
            allowed, grounds = share * min(abs(was), abs(now)), f", by more than {share:.0%}"
        if abs(now - was) <= max(allowed, figure.floor):
            return 0, ""
        return -1 if (now > was) == figure.more_is_better else 1, grounds

    def _in_pairs(self, figure: Figure, paired: Paired) -> tuple[int, str]:
        was, now = (errors.mean() ** (1 / paired.power) for errors in (paired.old, paired.new))
        if abs(now - was) <= figure.floor:
            return 0, ""
        share = PAIRED_TOLERANCE if self.tolerance is None else self.tolerance
        return paired.direction(share), f", by more than {share:.0%} on the same {len(paired.old):,} positions"


def _shifted(figure: Figure, old: Row, new: Row, factor: float) -> tuple[int, str]:
    """This needs no stored positions. Both bootstraps drew the same windows, so their ends are a pair too."""
    ends = [(figure.of(old, suffix), figure.of(new, suffix)) for suffix in ("_low", "", "_high")]
    grounds = f", and like both ends of its interval by over {factor:g} times, on the same tokens"
    if all(now > factor * was + figure.floor for was, now in ends):
        return 1, grounds
    return -1 if all(was > factor * now + figure.floor for was, now in ends) else 0, grounds
