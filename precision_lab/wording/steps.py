"""What is at fault in a train step's update, and what a fix changes, in sentences."""

import math

from precision_lab.analysis.ranges import UPDATE
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.sites import OPTIMIZER, Site
from precision_lab.questions.audit import Audit
from precision_lab.report.numbers import power, scientific
from precision_lab.subjects.causes.cause import (
    EPSILON,
    ERASED,
    LOSS_SCALE,
    NO_DECAY,
    STALLED,
    STORED_STATE,
    STORED_WEIGHTS,
    Cause,
)
from precision_lab.wording.operations import destroyed_constants, named_scope, place_of
from precision_lab.wording.verdicts import in_words

_TRIALS = {
    LOSS_SCALE: "A dynamic loss scale",
    **dict.fromkeys([ERASED, STORED_WEIGHTS], "FP32 for the weights alone"),
    **dict.fromkeys([NO_DECAY, STALLED, STORED_STATE], "FP32 for the state alone"),
}


def is_of_the_step(cause: Cause) -> bool:
    """Whether it is one that no row of the audit's operations stands for."""
    return cause.kind in (*_TRIALS, EPSILON) or (cause.phase == UPDATE and not cause.op)


def about_step_cause(found: Audit) -> str:
    cause = found.cause
    opening = "The fault is in the backward pass" if cause.kind == LOSS_SCALE else "The fault is in the update"
    where = f" of the step at {cause.line}" if cause.line else ""
    if cause.kind in (EPSILON, LOSS_SCALE) and cause.op:
        where = f", in {place_of(cause.op, cause.scope or '')}" + (f" at {cause.line}" if cause.line else "")
    if not cause.is_confirmed:
        return f"{opening}{where}. No cause was confirmed, as the roundings there add up."
    way_out = _without_rules(cause.kind) if cause.is_beyond_rules else _trial(cause.kind, cause.left)
    return in_words([f"{opening}{where}.", _why(found), way_out])


def _why(found: Audit) -> str:
    cause, regime = found.cause, found.regime
    is_finite = not math.isnan(found.measurement.error)
    weights, state = (
        ("their own dtype", "its own dtype") if regime.as_written else (regime.param_format, regime.optimizer_state)
    )
    if cause.kind == LOSS_SCALE:
        scaling = regime.loss_scale
        scale = "no loss scale" if scaling.kind == "none" else f"a loss scale of {power(scaling.initial)}"
        return f"Gradients {'underflow' if is_finite and not cause.op else 'overflow'} with {scale}."
    if cause.kind == EPSILON:
        rows = found.operations[(found.operations.scope == cause.scope) & (found.operations.op == cause.op)]
        row, epsilon = next((row, constant) for row, constant in destroyed_constants(rows) if constant.becomes == 0)
        return (
            f"The optimizer's epsilon of {epsilon.value:g} becomes zero in {row.format}, and it then divides by zero."
        )
    if cause.kind == NO_DECAY:
        return (
            f"A second moment, or another slow average, cannot decay: a step takes less from it than {state} can "
            "show, so rounding puts it back. Once gradients shrink, updates stay too small."
        )
    if cause.kind == STALLED:
        return (
            "A sum or a slow average in the optimizer's state stalls after many steps: a step then adds less to it "
            "than its format can show, so later gradients or weights no longer count."
        )
    if cause.kind == STORED_STATE:
        return f"The optimizer's state underflows, overflows or loses its digits as it is stored in {state}."
    if cause.kind == ERASED:
        worst = f", most of all in {named_scope(cause.scope)}" if cause.scope else ""
        return f"The updates are too small for weights in {weights}, and are erased{worst}."
    if cause.kind == STORED_WEIGHTS:
        return f"The weights of {cause.scope} overflow as they are stored in {weights}."
    return "The optimizer's own arithmetic is too narrow."


def _without_rules(kind: str) -> str:
    if kind == ERASED:
        return "No rule changes how weights are stored."
    return "The optimizer chooses that format itself, so give it FP32 as its accumulator_dtype, mu_dtype or the like."


def _trial(kind: str, left: float) -> str:
    if kind == EPSILON:
        return "With an epsilon that the format holds, the update is finite."
    trial = _TRIALS.get(kind, "FP32 there alone")
    if math.isnan(left):
        return f"{trial} is not enough."
    return f"{trial} leaves an error of {scientific(left)}."


def changes(base: Regime, fix: Regime) -> list[str]:
    """All that `fix` adds to `base`."""
    optimizer = Site(OPTIMIZER, (OPTIMIZER,))
    settings = {
        "an optimizer that computes in fp32": base.narrows(optimizer) and not fix.narrows(optimizer),
        f"{fix.optimizer_state} optimizer state": fix.optimizer_state != base.optimizer_state,
        f"{fix.param_format} master weights": fix.param_format != base.param_format,
        "Kahan summation of updates": fix.update_rounding == "kahan" != base.update_rounding,
        "a dynamic loss scale": fix.loss_scale != base.loss_scale,
    }
    rules = [str(rule) for rule in fix.rules if rule not in base.rules]
    return [*rules, *(setting for setting, is_changed in settings.items() if is_changed)]
