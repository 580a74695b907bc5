"""The cheapest fix for a regime. It must hold with no guess, pass its witness, and hold on what it was not found on."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from precision_lab.analysis.budgets import FEWEST_POSITIONS
from precision_lab.errors import Reason
from precision_lab.numerics.formats import Format
from precision_lab.numerics.presets import automatic_cast, get_regime, plain_cast
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.rules import Rule
from precision_lab.profiling.costs import Costs
from precision_lab.questions.judge import Judged
from precision_lab.questions.reasons import ShortSearch
from precision_lab.questions.search import Search
from precision_lab.questions.tensors import Piece
from precision_lab.subjects.subject import Evidence, Subject

_WORTH_CONFINING = 0.01  # of a checkpoint's matmul FLOPs

# Measures FP32, the base and the fix on what the search did not see. It may add what other software makes of the fix.
HeldOut = Callable[[Sequence[Regime]], Evidence]


@dataclass(frozen=True)
class Checked:
    """A regime, on what the search saw and on what it did not."""

    regime: Regime
    search_error: float  # NaN if an output is not finite, or if the search did not run it
    meets_budget: bool  # on both, and with no doubt
    doubts: Sequence[Reason] = ()
    held_out: Judged | None = None

    def also_on(self, held_out: Judged) -> "Checked":
        meets_budget = self.meets_budget and held_out.verdict.meets_budget
        return Checked(self.regime, self.search_error, meets_budget, [*held_out.verdict.doubts, *self.doubts], held_out)


@dataclass(frozen=True)
class Fix:
    fp32: Checked
    base: Checked
    fixed: Checked
    variants: Sequence[Checked]  # what the held-out check added
    parts: Sequence[Rule]  # that were promoted
    caused: Mapping[Rule, float]  # for a checkpoint, the error of each part with it alone narrow
    scores: Mapping[Piece, float]  # the estimated error of each of a checkpoint's tensors
    costs: Costs
    tight: pd.DataFrame  # the operations that other inputs could still overflow
    examined: Judged | None  # the fix on what the search saw, for a subject that has guesses and witnesses

    @property
    def rows(self) -> tuple[Checked, Checked, Checked]:
        return self.fp32, self.base, self.fixed

    @property
    def regime(self) -> Regime:
        return self.fixed.regime

    @property
    def must_be_applied(self) -> bool:
        """It needs no rule, but the code fails when it is merely cast."""
        return self.regime.applied and not self.base.regime.applied


def find_fix(subject: Subject, base: Regime, to: Format, held_out: HeldOut | None = None) -> Fix:
    """Promotes parts of `base` `to` a format."""
    limits, fp32, costs = subject.limits, get_regime("fp32"), subject.costs()
    predicting = Search(subject.unaided(base), base, to)
    search, parts, regime = _search(subject, predicting, costs)

    floor, examined, holds = 0.0, None, predicting.error(parts) <= limits.budget
    if not subject.is_staged:
        reference, measured = subject.compare([fp32, regime]).measurements
        floor, examined = reference.error, Judged.of(measured, limits)
        holds = examined.verdict.meets_budget
    doubts = list(examined.verdict.doubts) if examined else []
    if subject.positions is not None and subject.positions < FEWEST_POSITIONS:
        doubts.append(ShortSearch(subject.positions))
    is_base = not parts and regime.applied == base.applied
    base_doubts = doubts if is_base or not examined else []  # what was examined is the fix
    fp32_row = Checked(fp32, floor, floor <= limits.budget)
    base_row = Checked(base, _nan_for_infinity(predicting.error([])), is_base and holds and not doubts, base_doubts)
    fixed_row = Checked(regime, _nan_for_infinity(predicting.error(parts)), holds and not doubts, doubts)

    variants = []
    if held_out:
        unseen = [Judged.of(measured, limits) for measured in held_out([fp32, base, regime]).measurements]
        fp32_row, base_row, fixed_row = map(Checked.also_on, [fp32_row, base_row, fixed_row], unseen)
        variants = [Checked(row.regime, math.nan, not doubts, doubts).also_on(row) for row in unseen[3:]]
    caused = search.caused if subject.is_staged else {}  # for a function, each part would be a compilation
    tight = search.near_the_ceiling(parts)
    return Fix(fp32_row, base_row, fixed_row, variants, parts, caused, search.scores, costs, tight, examined)


def _nan_for_infinity(error: float) -> float:
    return math.nan if math.isinf(error) else error


def _search(subject: Subject, search: Search, costs: Costs) -> tuple[Search, list[Rule], Regime]:
    """The search that had the last word, its parts, and their regime."""
    unaided, base, budget = search.subject, search.base, subject.limits.budget

    def fails_really(regime: Regime) -> bool:
        return (subject.real_error(regime) or 0) > budget

    def is_costly(part: Rule) -> bool:
        return not subject.is_staged or costs.flop_share(part) > _WORTH_CONFINING or part.role == "kv_cache"

    def outcome(search: Search) -> tuple[Search, list[Rule], Regime]:
        parts = search.cheapest(is_costly)
        regime = search.fixed(parts).model_copy(update={"widened_lines": unaided.lines_widened(base, parts)})
        return search, parts, _applied(regime) if not parts and fails_really(base) else regime

    @functools.cache
    def worse_of_both(regime: Regime) -> float:
        return max(*unaided.errors([regime]), subject.real_error(_applied(regime)) or 0)

    _, _, regime = predicted = outcome(search)
    if not fails_really(regime) or subject.errors([regime])[0] > budget:
        return predicted
    # A real run takes far longer than a prediction, so it joins the search only now.
    return outcome(Search(unaided, base, search.to, lambda regimes: list(map(worse_of_both, regimes))))


def _applied(regime: Regime) -> Regime:
    """The same arithmetic, run by `autocast` or `apply_to_torch`, and not by a mere cast."""
    return regime.model_copy(update={"applied": True}) if plain_cast(regime) or automatic_cast(regime) else regime
