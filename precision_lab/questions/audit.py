"""A verdict on a subject under each regime, with the range of every operation, and what is to blame."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from precision_lab.analysis.budgets import Limits
from precision_lab.analysis.verdicts import Peak, least_room, tightest
from precision_lab.numerics.regime import Regime
from precision_lab.progress import announce
from precision_lab.questions.fusion import with_fused_twins
from precision_lab.questions.judge import Judged, judge
from precision_lab.subjects.causes.cause import LOGIC, NARROWED, NO_CAUSE, Cause, first_overflow
from precision_lab.subjects.subject import Measurement, Subject


@dataclass(frozen=True)
class Audit(Judged):
    operations: pd.DataFrame  # of what the witness ran, if the verdict is the witness's
    peak: Peak | None  # the one that is too near its ceiling, or else the nearest of the narrow ones
    cause: Cause

    @property
    def has_a_fix(self) -> bool:
        """No rule mends a formula, gives a constant back the digits that it lost before tracing, or stores a state."""
        lost_for_good = self.cause.kind == NARROWED and not self.verdict.by_witness
        is_beyond_rules = self.cause.kind == LOGIC or lost_for_good or self.cause.is_beyond_rules
        return self.verdict.is_over_budget and not is_beyond_rules


def audit(subject: Subject, regimes: Sequence[Regime]) -> list[Audit]:
    probed = functools.partial(_probed, subject)
    audits = with_fused_twins(subject, probed(regimes), ["tight", "degraded", "broken"], probed)
    return [_diagnosed(subject, found) for found in audits]


def _probed(subject: Subject, regimes: Sequence[Regime]) -> list[Audit]:
    tables = subject.operations(regimes)  # first, as it takes the most memory: what cannot fit is then refused at once
    measurements = subject.measure(regimes)
    return [_judged(measured, table, subject.limits) for measured, table in zip(measurements, tables, strict=True)]


def _judged(measured: Measurement, operations: pd.DataFrame, limits: Limits) -> Audit:
    peaks = filter(None, [least_room(operations), measured.peak])
    nearest = min(peaks, key=lambda peak: peak.headroom, default=None)
    verdict = judge(dataclasses.replace(measured, peak=nearest), limits)
    shown = tightest(operations)
    peak = verdict.peak or (None if shown is None else Peak.of(shown))
    suspected = NO_CAUSE if verdict.by_witness else first_overflow(measured.error, operations)
    return Audit(measured, verdict, operations, peak, measured.cause or suspected)


def _diagnosed(subject: Subject, found: Audit) -> Audit:
    if not found.verdict.is_over_budget or found.cause.is_confirmed:
        return found
    announce(f"finding the cause in {found.regime.name}")
    cause, operations = subject.diagnose(found.measurement, by_witness=found.verdict.by_witness)
    return dataclasses.replace(found, cause=cause, operations=operations)
