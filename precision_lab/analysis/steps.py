"""How far a train step lies from FP32's: in its loss, its gradients and the change in its weights.

A budget is one of KL, which is second order in a model's error. So here it bounds the square of a relative error, in
the worst scope. What shortens or lengthens a gradient or an update always counts so. Noise across it only slows
training, and counts for less from a tenth on, so that it is `broken` once it is as large as what it is added to.
"""

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from precision_lab.analysis.budgets import BROKEN_KL
from precision_lab.analysis.outputs import Distance, Outputs, Reading
from precision_lab.analysis.ranking import nan_as_worst
from precision_lab.numerics.formats import FP16
from precision_lab.numerics.sites import TOP
from precision_lab.transforms.modules import scope_of

LOSS = ""  # among a step's outputs. Its gradients go by their parameters' names

_FEW = 64  # values. So few can all be near zero by chance, as the gradient of a last bias often is
_FEW_LOST = 8  # a tensor with as many values has to move, however small its updates are beside the others'
_DECAYED = 0.25  # a moment that cannot decay is judged at the time when it should have fallen by this share

Arrays = Mapping[str, np.ndarray]


class Aspect(enum.Enum):
    LOSS = enum.auto()
    GRADIENT = enum.auto()
    UNDERFLOW = enum.auto()  # of the update that zeroed gradients would have given
    UPDATE = enum.auto()
    STATE = enum.auto()
    DECAY = enum.auto()
    STALL = enum.auto()  # of the optimizer's state, after many steps

    @property
    def is_of_the_update(self) -> bool:
        return self in (Aspect.UPDATE, Aspect.STATE, Aspect.DECAY, Aspect.STALL)


_NOUNS = {
    Aspect.GRADIENT: "the gradient of {}",
    Aspect.UPDATE: "the change in {}",
    Aspect.STATE: "the optimizer's {}",
}


@dataclass(frozen=True)
class StepDistance(Distance):
    aspect: Aspect = Aspect.LOSS
    relative: float = 0.0  # the error of a gradient or an update, before it is put in the terms of a budget
    steps: int = 0  # after which a state has stalled that far

    def in_words(self, noun: str = "output") -> str:
        what, error = self.output or TOP, f"{self.error:.3g}"
        is_off = f"is off by {self.relative:.2g} of its size, which counts as an error of {error}"
        if self.aspect is Aspect.LOSS:
            return "The loss is not finite" if self.nonfinite else f"The error of the loss is {error}"
        if self.aspect is Aspect.UNDERFLOW:
            return f"Gradients underflow to zero, so that the update of {what} {is_off}"
        if self.aspect is Aspect.DECAY:
            share = self.error / _DECAYED**2
            return f"{share:.0%} of the optimizer's {what} cannot decay, which counts as an error of {error}"
        if self.aspect is Aspect.STALL:
            fate = f"has stalled, and {is_off}" if math.isfinite(self.relative) else "overflows"
            return f"After {self.steps:,} steps on gradients like these, the optimizer's {what} {fate}"
        what = _NOUNS[self.aspect].format(what)
        if self.nonfinite:
            return f"{self.nonfinite:,} of the {self.size:,} values of {what} are not finite"
        return f"{what[0].upper()}{what[1:]} {is_off}"


def worst(*distances: StepDistance) -> StepDistance:
    """Of equal ones, the first."""
    return max(distances, key=lambda distance: nan_as_worst(distance.error))


def distance_by_scope(
    aspect: Aspect, reference: Arrays, found: Arrays, vanishing: Collection[str], usual: Arrays | None = None
) -> StepDistance:
    """That of the worst scope, relative to its own size, or to its `usual` one where that is larger."""
    return _of_worst_part(aspect, reference, found, vanishing, usual or reference, scope_of, _FEW)


def update_distance(aspect: Aspect, reference: Arrays, found: Arrays, vanishing: Collection[str]) -> StepDistance:
    """A tensor that loses most of its updates is also judged alone, as a bias is little beside its layer's matrix."""

    def kept(name: str) -> np.ndarray:
        x, is_lost = reference[name], found[name] == 0
        return np.where(is_lost, 0, x) if np.linalg.norm(x[is_lost]) > np.linalg.norm(x[~is_lost]) else x

    left = {name: kept(name) for name in reference}
    alone = _of_worst_part(aspect, reference, left, vanishing, reference, lambda name: name, _FEW_LOST)
    return worst(distance_by_scope(aspect, reference, found, vanishing), alone)


@np.errstate(all="ignore")
def _of_worst_part(
    aspect: Aspect,
    reference: Arrays,
    found: Arrays,
    vanishing: Collection[str],
    usual: Arrays,
    part_of: Callable[[str], str],
    few: int,
) -> StepDistance:
    """A part with under `few` values is given the size of the others' values, where its own is less."""
    if faults := first_nonfinite(aspect, reference, found):
        return faults
    sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(5))
    for name in sorted(reference.keys() - set(vanishing)):
        x, error = reference[name], found[name] - reference[name]
        typical = np.nan_to_num(usual[name], posinf=0, neginf=0)
        sums[part_of(name)] += (error**2).sum(), (error * x).sum(), (x**2).sum(), (typical**2).sum(), x.size
    *_, total_power, total_size = sum(sums.values(), np.zeros(5))

    def of_part(part: str) -> StepDistance:
        noise, overlap, power, usual_power, size = sums[part]
        yardstick = max(power, usual_power)
        if size < few or not yardstick:
            yardstick = max(yardstick, size * total_power / total_size)
        relative = math.sqrt(noise and noise / yardstick)
        along = float(power and overlap**2 / power / yardstick)
        error = max(along, min(relative**2, BROKEN_KL * relative))
        return StepDistance(error, {}, output=part, aspect=aspect, relative=relative)

    return worst(StepDistance(0.0, {}, aspect=aspect), *map(of_part, sums))


def first_nonfinite(aspect: Aspect, reference: Arrays, found: Arrays) -> StepDistance | None:
    for name, expected in reference.items():
        if count := int((np.isfinite(expected) & ~np.isfinite(found[name])).sum()):
            return StepDistance(math.nan, {}, output=name, nonfinite=count, size=expected.size, aspect=aspect)
    return None


def stuck_state(before: Arrays, expected: Arrays, found: Arrays) -> StepDistance:
    """From a step with no gradient. It costs that step nothing, so even a whole moment is not yet `broken`."""

    def error(name: str) -> float:
        decays = abs(expected[name]) < abs(before[name])
        return _DECAYED**2 * float((decays & (found[name] == before[name])).sum() / max(decays.sum(), _FEW))

    errors = (StepDistance(error(name), {}, output=name, aspect=Aspect.DECAY) for name in before)
    return worst(StepDistance(0.0, {}, aspect=Aspect.UPDATE), *errors)


@np.errstate(all="ignore")
def stalled_state(sizes: Arrays) -> StepDistance:
    """From each step of a long run: a state's error where it has stalled, and the way that FP32's has come.

    How much harm it does hangs on gradients that are yet to come, so like `stuck_state` it is never `broken`.
    """

    def of_state(name: str) -> StepDistance:
        errors, ways = sizes[name].T
        if not (np.isfinite(ways).all() and ways.any()):
            return StepDistance(0.0, {}, aspect=Aspect.UPDATE)
        # An accumulator is emptied now and then, and an average may pass where it began.
        relative = np.nan_to_num(errors / np.maximum(ways, ways.mean()), nan=math.inf, posinf=math.inf)
        step = int(relative.argmax())
        error = min(float(relative[step]), _DECAYED) ** 2
        return StepDistance(error, {}, output=name, aspect=Aspect.STALL, relative=float(relative[step]), steps=step + 1)

    return worst(StepDistance(0.0, {}, aspect=Aspect.UPDATE), *map(of_state, sizes))


@dataclass(frozen=True)
class GradientReading(Reading):
    """`update_from` gives the update that the optimizer makes of gradients. Adam makes much of the smallest.

    On a batch that has been learnt the examples' gradients cancel, and any rounding is large beside what is left. The
    `usual` gradients have the size that another batch's would, or that the optimizer remembers and divides by.
    """

    usual: Arrays = field(kw_only=True)
    update_from: Callable[[Arrays], Arrays] = field(kw_only=True)

    @np.errstate(all="ignore")
    def distance(self, reference: Outputs, found: Outputs) -> StepDistance:
        exact, gradients = ({name: x for name, x in each.items() if name != LOSS} for each in (reference, found))
        loss_error = abs(float(found[LOSS] - reference[LOSS])) / max(abs(float(reference[LOSS])), 1)
        loss = StepDistance(loss_error, {}) if math.isfinite(loss_error) else StepDistance(math.nan, {}, nonfinite=1)
        by_scope = distance_by_scope(Aspect.GRADIENT, exact, gradients, self.vanishing, self.usual)
        headline = worst(loss, by_scope)
        if not headline.nonfinite:
            headline = worst(headline, self._underflow(exact, gradients))
        figures = {
            **Reading(logits=False).distance(exact, gradients).figures,
            "nonfinite": sum(int((~np.isfinite(x)).sum()) for x in found.values()),
            "loss_error": loss.error,
            "gradient_error": by_scope.error,
        }
        return with_figures(headline, figures)

    def _underflow(self, exact: Arrays, found: Arrays) -> StepDistance:
        """A rounding that switches a ReLU off makes zeros too, but of gradients that are not tiny."""
        kept = {name: np.where((found[name] == 0) & (abs(x) < FP16.smallest_normal), 0, x) for name, x in exact.items()}
        if all(np.array_equal(kept[name], x) for name, x in exact.items() if name not in self.vanishing):
            return StepDistance(0.0, {})
        return update_distance(Aspect.UNDERFLOW, self.update_from(exact), self.update_from(kept), self.vanishing)


def with_figures(distance: StepDistance, figures: Mapping[str, object]) -> StepDistance:
    """With the columns of `compare`, of which the worst are its own."""
    name = " ".join(filter(None, [distance.aspect.name.lower(), distance.output]))
    return replace(distance, figures={**figures, "worst_output": name, "worst_error": distance.error})
