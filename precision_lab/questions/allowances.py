"""How much estimated error a fix may leave. Estimates are off by a factor, which each measurement corrects."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from precision_lab.numerics.rules import Rule

AIM = 0.8  # of the budget. The rest is kept for other text, on which the whole interval must fit
_CLOSE = 0.75  # of that aim. A fix with less error is dearer than it need be
_MOST_ATTEMPTS = 6
_BLIND = 4  # a fix that leaves so many times its estimated error has met something that scores do not see


class Attempt(NamedTuple):
    rules: list[Rule]
    price: float
    left: float  # the estimated error of all that it does not promote
    error: float  # as measured


def belie_the_scores(attempts: Sequence[Attempt], budget: float) -> bool:
    """As where a softmax is saturated: it has no gradient there, though rounding its queries may upset it."""
    return any(each.error > max(budget, _BLIND * each.left) for each in attempts)


def next_allowance(attempts: Sequence[Attempt], budget: float) -> float | None:
    """What the next attempt may leave, or None if no other is worth making. The first promoted no more than it must."""
    *earlier, last = attempts
    target = AIM * budget
    is_repeated = any(each.left == last.left for each in earlier)
    if last.error <= target and (not earlier or last.error >= _CLOSE * target):
        return None
    if is_repeated and any(each.error <= target for each in attempts):
        return None
    if math.isinf(last.error) or (last.error > target and not last.left) or len(attempts) == _MOST_ATTEMPTS:
        return None
    wanted = (1 + _CLOSE) / 2 * target
    allowance = last.left * wanted / last.error if last.left and last.error else wanted
    if not earlier:
        # The worst tensors are far from small changes, and say little of the factor for the rest. Those that are left
        # are the ones that the estimate's noise has flattered, so they cause up to twice their score.
        allowance = min(allowance, wanted / 2)
    elif len(earlier) > 1 and (last.error - earlier[-1].error) * (last.left - earlier[-1].left) > 0:
        # A line through two attempts allows for the error that no promotion removes.
        slope = (last.error - earlier[-1].error) / (last.left - earlier[-1].left)
        allowance = last.left + (wanted - last.error) / slope
    least_failing = min(each.left for each in attempts if each.error > target)
    return max(min(allowance, 0.95 * least_failing), 0)
