"""Outputs that are new values of arguments, judged by their change. They stay near FP32's even if all of it is lost."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from precision_lab.analysis.outputs import Distance, Outputs, Reading
from precision_lab.analysis.ranking import nan_as_worst
from precision_lab.analysis.steps import Arrays, Aspect, StepDistance, update_distance, worst
from precision_lab.numerics.formats import BF16, FP16, FP32


@dataclass(frozen=True)
class ChangeDistance(Distance):
    relative: float = 0.0

    def in_words(self, noun: str = "output") -> str:
        what = f"{noun} {self.output!r}" if self.output else f"the {noun}"
        return (
            f"The change from an argument to {what} is off by {self.relative:.2g} of its size, "
            f"which counts as an error of {self.error:.3g}"
        )


@dataclass(frozen=True)
class ChangeReading(Reading):
    """Each of `groups` gives, for the outputs that are judged together, the arguments that they replace."""

    groups: Sequence[Arrays] = field(kw_only=True)
    noise: Collection[str] = field(kw_only=True)  # the outputs whose change is zero in exact arithmetic

    def distance(self, reference: Outputs, found: Outputs) -> Distance:
        by_value, by_change = super().distance(reference, found), self.of_changes(reference, found)
        figures = {**by_value.figures, "update_error": by_change.error}
        if nan_as_worst(by_value.error) >= nan_as_worst(by_change.error):
            return replace(by_value, figures=figures)
        figures |= {"worst_output": f"update {by_change.output}".strip(), "worst_error": by_change.error}
        return ChangeDistance(by_change.error, figures, output=by_change.output, relative=by_change.relative)

    def of_changes(self, reference: Outputs, found: Outputs) -> StepDistance:
        def of_group(before: Arrays) -> StepDistance:
            expected = {name: reference[name] - x for name, x in before.items()}
            made = {name: change_made(x, reference[name], found[name]) for name, x in before.items()}
            return update_distance(Aspect.UPDATE, expected, made, self.noise)

        return worst(*map(of_group, self.groups))


@np.errstate(all="ignore")
def change_made(before: np.ndarray, expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    """A value that comes back in 16 bits is kept in them from step to step, so it has changed from its own rounding.

    In FP32, a last digit is no error, however small the change beside it.
    """
    if dtype := narrow_dtype(expected, found):
        return found - before.astype(dtype).astype(np.float64)
    return np.where(abs(found - expected) <= 2 * FP32.epsilon * abs(expected), expected, found) - before


@np.errstate(all="ignore")
def narrow_dtype(expected: np.ndarray, found: np.ndarray) -> Any:
    """The 16-bit one that `found` has been rounded to, if any."""
    if np.array_equal(found, expected):
        return None
    return next((fmt.dtype for fmt in (BF16, FP16) if (found.astype(fmt.dtype) == found).all()), None)


def erased_share(before: np.ndarray, expected: np.ndarray, found: np.ndarray) -> float:
    """Of the squared size of the change, the share in entries that stay as they were."""
    power = (expected - before) ** 2
    total = float(power.sum())
    return float(power[change_made(before, expected, found) == 0].sum()) / total if 0 < total < math.inf else 0.0
