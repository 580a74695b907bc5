"""Which part of a subject is at fault, found by promoting it with a rule."""

import dataclasses
import math
from collections.abc import Sequence

import pandas as pd

from precision_lab.analysis.ranges import FAULTS
from precision_lab.numerics.formats import FP32
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.rules import Rule
from precision_lab.numerics.sites import Site
from precision_lab.subjects.causes.cause import NO_CAUSE, ROUNDING, Cause, Trial
from precision_lab.subjects.parts import errors_caused, parts_of, parts_to_try, promoted
from precision_lab.subjects.subject import Measure, Subject


def is_cure(before: float, left: float, budget: float) -> bool:
    """Whether the fault is gone, or most of the error. `before` is infinite where an output was not finite."""
    return left <= budget or left < before / 2


def overflowing(operations: pd.DataFrame) -> pd.DataFrame:
    """The operations that overflow, or that would once those before them no longer did."""
    return operations[operations.overflow.isin(FAULTS) | (operations.matters & (operations.headroom < 1))]


def try_overflow(subject: Subject, regime: Regime, operations: pd.DataFrame, first: pd.Series) -> Cause:
    """`first` is a row of `operations`. There is no trial if no rule reaches it, as where it is in FP32 already."""
    budget = subject.limits.budget
    sites = list(subject.survey(regime).sites)
    narrow = list(filter(regime.narrows, sites))
    if not (at_fault := sites_of(first, narrow)):
        return Cause.seen(first)
    measure = subject.trials(regime)
    if (before := measure([regime])[0]) <= budget:  # the fault lies in text that the trials' sample leaves out
        measure = subject.errors
        before = measure([regime])[0]

    def trial(parts: Sequence[Rule]) -> Trial:
        (left,) = measure([promoted(regime, parts)])
        return Trial(parts, math.nan if math.isinf(left) else left, is_cure(before, left, budget))

    rows = overflowing(operations).drop_duplicates(["scope", "roles"])
    all_at_fault = [site for _, row in rows.iterrows() for site in sites_of(row, narrow)]
    in_all_layers = parts_of(at_fault, sites, subject.layer_of)
    layers = {subject.layer_of(site.scope).number for site in all_at_fault if in_all_layers[0].matches(site)}
    alone = trial(parts_of(at_fault, sites)) if len(layers) == 1 else None
    if alone is None or not alone.cures:
        alone = trial(in_all_layers)
    everything = parts_of([*at_fault, *all_at_fault], sites, subject.layer_of)
    has_more = len(everything) > len(in_all_layers)
    together = trial(everything) if has_more and not alone.left <= budget else None
    return dataclasses.replace(
        Cause.seen(first), left=alone.left, is_confirmed=alone.cures, alone=alone, together=together
    )


def blame_rounding(subject: Subject, regime: Regime, operations: pd.DataFrame, error: float) -> Cause:
    """The part that helps most when it alone is in FP32, the subject's own casts there included."""
    if math.isnan(error):
        return NO_CAUSE
    survey, measure = subject.survey(regime), subject.trials(regime)
    narrow, sites = [*filter(regime.narrows, survey.sites), *survey.written], [*survey.sites, *survey.written]
    part, left = _most_helpful(regime, parts_to_try(subject, narrow, sites), measure)
    if isinstance(part, Rule) and not subject.is_staged:
        members = parts_of(list(filter(part.matches, narrow)), sites)
        if len(members) > 1:
            part, left = _most_helpful(regime, members, measure)
    if part is None:
        return NO_CAUSE
    cause = Cause(ROUNDING, op="convert_element_type", left=left, is_confirmed=left <= error / 2)
    if isinstance(part, str):
        return dataclasses.replace(cause, scope=part)
    scopes = [site.scope for site in sites if part.matches(site)]
    inside = operations.op[operations.scope.isin(scopes) & operations.matters]
    scope = part.selector if subject.is_staged else scopes[0]
    return dataclasses.replace(cause, scope=scope, op=next(iter(inside), cause.op))


def _most_helpful(regime: Regime, parts: Sequence[Rule], measure: Measure) -> tuple[Rule | str | None, float]:
    """The part whose promotion alone lowers the error most, if there is any part, and the error that is left.

    Rounding that no rule reaches is named `parameters` or `outputs`.
    """
    options: dict[Rule | str, Regime] = {part: promoted(regime, [part]) for part in parts}
    for name, field in (("parameters", "param_dtype"), ("outputs", "output_dtype")):
        if getattr(regime.policy, field).itemsize < 4:
            policy = dataclasses.replace(regime.policy, **{field: FP32})
            options[name] = regime.model_copy(update={"policy": policy})
    errors = dict(zip(options, measure(list(options.values())), strict=True))
    best = min(errors, key=errors.__getitem__, default=None)
    if best is not None and len(parts) > 1 and errors[best] >= 0.99 * measure([regime])[0]:
        caused = errors_caused(regime, parts, measure)  # parts share the fault, so that no one promotion helps
        best = max(caused, key=caused.__getitem__)
    return best, math.nan if best is None else errors[best]


def sites_of(row: pd.Series, sites: Sequence[Site]) -> list[Site]:
    """Those of an operation. The edge of a fused kernel may have other roles than any operation in its scope."""
    in_scope = [site for site in sites if site.scope == row.scope]
    return [site for site in in_scope if site.roles == tuple(row.roles.split())] or in_scope
