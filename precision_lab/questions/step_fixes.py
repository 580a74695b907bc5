"""The cheapest fix for a train step. Beside wider scopes, it may change what a regime says of training."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from precision_lab.numerics.formats import BF16, FP16, FP32, Format
from precision_lab.numerics.presets import AS_WRITTEN, get_regime, regime_for_function
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.rules import Rule
from precision_lab.questions.fixes import Checked, Fix, HeldOut, find_fix
from precision_lab.questions.search import Search
from precision_lab.subjects.parts import promoted
from precision_lab.subjects.steps.by_hand import HandStepSubject
from precision_lab.subjects.steps.subject import StepSubject, with_dynamic_scale
from precision_lab.subjects.subject import Subject
from precision_lab.training.optimizer import with_wide_optimizer

Remedy = Callable[[Regime], Regime]


def find_step_fix(subject: StepSubject, base: Regime, to: Format, held_out: HeldOut | None = None) -> Fix:
    """`mended`, put to the checks of any other fix."""
    regime, parts = mended(subject, base, to)
    check = held_out and (lambda regimes: held_out([regimes[0], base, regimes[2]]))
    fix = find_fix(subject, regime, to, check)
    parts = [*parts, *fix.parts]
    fixed = fix.regime.model_copy(update={"widened_lines": subject.lines_widened(base, parts)})
    if regime != base:
        (error,) = subject.errors([base])
        row = Checked(base, math.nan if math.isinf(error) else error, False, held_out=fix.base.held_out)
        fix = dataclasses.replace(fix, base=row)
    return dataclasses.replace(fix, fixed=dataclasses.replace(fix.fixed, regime=fixed), parts=parts)


def mendable_base(subject: Subject, base: Regime) -> Regime:
    """`base`, unless it is a train step that no addition to that could mend.

    A preset's rules leave the code's own narrow types alone, and those of `as_written` leave its 16-bit weights. So
    where one of these is at fault, the search starts from the other.
    """
    budget, as_written = subject.limits.budget, regime_for_function(AS_WRITTEN)
    if isinstance(subject, HandStepSubject) and not base.as_written:
        survey = subject.survey(base)
        fails_anyway = survey.has_gradient and survey.written and subject.errors([get_regime("fp32")])[0] > budget
        return as_written if fails_anyway else base
    if not isinstance(subject, StepSubject):
        return base
    if not base.as_written:
        widest = get_regime({"base": "fp32", "loss_scale": "dynamic"})
        fails_anyway = subject.survey(base).written and subject.passes_error(widest) > budget
        return as_written.model_copy(update={"loss_scale": base.loss_scale}) if fails_anyway else base
    dtypes = {x.dtype for x in subject.case.state.params.values()}
    narrow = [fmt for fmt in (BF16, FP16) if fmt.dtype in dtypes]
    return get_regime(f"{narrow[0].name}_naive") if narrow and subject.update_error(base) > budget else base


def mended(subject: StepSubject, base: Regime, to: Format) -> tuple[Regime, Sequence[Rule]]:
    """`base` with what it takes to meet the budget, or else the best that was found, and the parts that it widens."""
    budget, regime = subject.limits.budget, _with_sound_update(subject, base)
    if subject.errors([regime])[0] <= budget:
        return regime, []
    scaled = with_dynamic_scale(regime) or regime
    parts = [] if subject.errors([scaled])[0] <= budget else Search(subject.unaided(scaled), scaled, to).cheapest()
    unscaled, scaled = promoted(regime, parts, to), promoted(scaled, parts, to)
    needs_scale = subject.errors([unscaled])[0] > max(budget, *subject.errors([scaled]))
    return scaled if needs_scale else unscaled, parts


def _with_sound_update(subject: StepSubject, base: Regime) -> Regime:
    """All remedies together, less each that can be done without. Master weights come in where Kahan's sum fails."""

    def error(remedies: Sequence[Remedy]) -> float:
        return subject.update_error(_applied(base, remedies))

    budget = subject.limits.budget
    if base.as_written or error([]) <= budget:
        return base
    remedies = [_with_kahan, _with_wide_state, with_wide_optimizer]  # the dearest first
    if error(remedies) > budget:
        remedies[0] = _with_master_weights
    target = max(budget, error(remedies))
    for remedy in list(remedies):
        if error(fewer := [other for other in remedies if other is not remedy]) <= target:
            remedies = fewer
    return _applied(base, remedies)


def _applied(regime: Regime, remedies: Sequence[Remedy]) -> Regime:
    for remedy in remedies:
        regime = remedy(regime)
    is_rounded = regime.optimizer_state.bits < 32 and regime.update_rounding != "kahan"
    if regime.param_format.bits < 32 or is_rounded:
        return regime
    return regime.model_copy(update={"update_rounding": "nearest"})


def _with_kahan(regime: Regime) -> Regime:
    return regime.model_copy(update={"update_rounding": "kahan"}) if regime.param_format.bits < 32 else regime


def _with_master_weights(regime: Regime) -> Regime:
    policy = dataclasses.replace(regime.policy, param_dtype=FP32.dtype)
    return regime.model_copy(update={"policy": policy}) if regime.param_format.bits < 32 else regime


def _with_wide_state(regime: Regime) -> Regime:
    return regime.model_copy(update={"optimizer_state": FP32}) if regime.optimizer_state.bits < 32 else regime
