"""A caller's function with its arguments, as a `Subject`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from precision_lab.analysis.budgets import Limits
from precision_lab.analysis.outputs import Distance, Outputs, has_nan
from precision_lab.analysis.ranges import operations
from precision_lab.analysis.ranking import nan_as_worst
from precision_lab.analysis.verdicts import Peak, least_room_under
from precision_lab.errors import InputError
from precision_lab.numerics.presets import fp32_like, get_regime, plain_cast
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.rules import Rule
from precision_lab.numerics.sites import InLayer, short_line, split_layer
from precision_lab.profiling.costs import Costs
from precision_lab.streaming.headroom import can_overflow
from precision_lab.subjects.calls import Call
from precision_lab.subjects.causes.by_line import Experiments
from precision_lab.subjects.causes.by_part import blame_rounding
from precision_lab.subjects.causes.cause import ARGUMENTS, NO_CAUSE, Cause, Diagnosis, first_overflow
from precision_lab.subjects.guesses import Guesses, Unaided
from precision_lab.subjects.long_sums import about_long_sums
from precision_lab.subjects.reasons import Crash, IntegersChange, KernelsNotAudited, NaNInFP32, WidensForItself
from precision_lab.subjects.references import Reference, RegimeRun
from precision_lab.subjects.subject import Evidence, Measure, Measurement, Testimony
from precision_lab.subjects.witnesses import Replica, Witness, Witnesses
from precision_lab.transforms.counterfactuals import uncast
from precision_lab.transforms.originals import Originals
from precision_lab.transforms.probes import Trace
from precision_lab.transforms.survey import Survey
from precision_lab.transforms.walker import Handler, Interceptor, Operation, Value
from precision_lab.transforms.widening import rounds_narrowly


class FunctionSubject:
    """Each regime that it is asked about is a compilation. `call` is a variant of the call that `truth` was made of."""

    is_staged = False
    positions: int | None = None

    def __init__(self, truth: Reference, witnesses: Witnesses, limits: Limits, call: Call | None = None) -> None:
        self.truth, self.witnesses, self.limits = truth, witnesses, limits
        self.call = call or truth.call
        self._errors = self._measurer(lambda regime: None)
        self._operations = functools.cache(lambda regime: operations(self.fp32_ranges(regime), self.call.trace(regime)))
        self._fp32_trace = functools.cache(lambda fp32: self.call.trace(fp32, uncast(fp32)))

    def layer_of(self, scope: str) -> InLayer:
        return split_layer(scope)  # a function has nothing but its scopes' names

    def survey(self, regime: Regime) -> Survey:
        self.call.show(regime, survey := Survey(regime))
        survey.check_rules()
        return survey

    def compare(self, regimes: Sequence[Regime]) -> Evidence:
        fp32, *others = regimes
        distance = self._with_columns(self.truth.distance(self.truth.fp32), None)
        return Evidence(
            [Measurement(fp32, distance, self.truth.about_fp32(), is_reference=True), *self.measure(others)]
        )

    def measure(self, regimes: Sequence[Regime]) -> list[Measurement]:
        return list(map(self._measure, regimes))

    def errors(self, regimes: Sequence[Regime]) -> list[float]:
        return self._errors(regimes)

    def trials(self, base: Regime) -> Measure:
        def lifting_own_casts(trial: Regime) -> Interceptor:
            added = [rule for rule in trial.rules if rule not in base.rules]
            return uncast(trial, lambda op: any(rule.matches(op.site) for rule in added))

        return self._measurer(lifting_own_casts)

    def tensor_errors(self, regime: Regime) -> dict[str, float]:
        return {}  # a function need have neither logits nor a derivative

    def operations(self, regimes: Sequence[Regime]) -> list[pd.DataFrame]:
        return list(map(self._operations, regimes))

    def fp32_ranges(self, regime: Regime) -> Trace:
        return self._fp32_trace(fp32_like(regime))

    def diagnose(self, measured: Measurement, *, by_witness: bool) -> Diagnosis:
        regime, error = measured.regime, measured.error
        table = self._operations(regime)
        if by_witness:
            return self._diagnose_witness(regime) or Diagnosis(NO_CAUSE, table)
        cause = self.cause_by_line(regime, error) or first_overflow(error, table)
        return Diagnosis(blame_rounding(self, regime, table, error) if cause is NO_CAUSE else cause, table)

    def price(self, part: Rule) -> float:
        return self._prices.price(part)

    def costs(self) -> Costs:
        return self._counted(Costs(counts_passes=True))

    def unaided(self, base: Regime) -> "FunctionSubject":
        guesses = self._guesses(self.survey(base), is_witnessed=self.witnesses.runs_any_fix)
        return self._of(guesses.withdrawn_from(self.call))

    def real_error(self, regime: Regime) -> float | None:
        witness = self.witnesses.of(regime)
        if isinstance(witness, Crash):
            return math.inf
        distance = self._distance_of(witness) if witness else None
        return nan_as_worst(distance.error) if distance else None

    def lines_widened(self, base: Regime, parts: Sequence[Rule]) -> tuple[str, ...]:
        lines: dict[str, None] = {}

        def note(handler: Handler, op: Operation, operands: Sequence[Value]) -> Sequence[Any]:
            if op.line and rounds_narrowly(base, op, operands) and any(part.matches(op.site) for part in parts):
                lines[short_line(op.line)] = None
            return handler(op, operands)

        if parts:
            self.call.show(base, note)
        return tuple(lines)

    @functools.cached_property
    def _prices(self) -> Costs:
        return self._counted(Costs())

    def _counted(self, costs: Costs) -> Costs:
        self.truth.call.show(get_regime("fp32"), costs.count)
        return costs

    def _of(self, call: Call) -> "FunctionSubject":
        return type(self)(self.truth, self.witnesses, self.limits, call)

    def _error_of(self, outputs: Outputs) -> float:
        return self.truth.distance(outputs).error

    def _measurer(self, intercept_for: Callable[[Regime], Interceptor | None]) -> Measure:
        @functools.cache
        def error(regime: Regime) -> float:
            return nan_as_worst(self._error_of(self.call.outputs(regime, intercept_for(regime))))

        return lambda regimes: list(map(error, regimes))

    def _measure(self, regime: Regime) -> Measurement:
        truth, budget = self.truth, self.limits.budget
        run = truth.run(self.call, regime)
        witness, doubts = self._testimony(regime, run), list(run.doubts)
        if isinstance(crash := self.witnesses.of(regime), Crash):
            doubts.append(crash)
        remarks = [*truth.about_fp32(), *self.call.padding.remarks()]
        remarks += about_long_sums(regime, self.costs, casts_itself=run.survey.has_narrow_product)
        if run.survey.written_kernels:
            remarks.append(KernelsNotAudited(tuple(run.survey.written_kernels)))
        measured = Measurement(regime, self._with_columns(run.distance, witness), doubts, remarks, witness=witness)
        if has_nan(truth.outputs):
            return dataclasses.replace(measured, doubts=[*doubts, NaNInFP32()], is_fp32s_fault=True)
        if measured.error <= budget:
            return self._cross_examined(measured, run) if not witness or witness.error <= budget else measured
        if truth.reading.distance(truth.fp32, run.outputs).error <= budget:
            return dataclasses.replace(measured, is_fp32s_fault=True)
        if witness and witness.error <= budget and plain_cast(regime):
            remarks = [*remarks, WidensForItself(witness.how, witness.error)]
        return dataclasses.replace(measured, remarks=remarks, cause=run.cause)

    def _with_columns(self, distance: Distance, witness: Testimony | None) -> Distance:
        columns = {"real_error": witness.error if witness else math.nan, "reference": self.truth.name}
        if (gap := self.truth.fp32_gap) is not None:
            columns["fp32_gap"] = gap
        return dataclasses.replace(distance, figures={**distance.figures, **columns})

    def _cross_examined(self, measured: Measurement, run: RegimeRun) -> Measurement:
        """For a run that is within the budget: whether it is so without guesses, and how near it is to overflow."""
        regime, subject, unaided, holds = measured.regime, self, None, True
        changed = run.distance.figures["integers_changed"]
        if guesses := self._guesses(run.survey, is_witnessed=bool(measured.witness)):
            subject = self._of(guesses.withdrawn_from(self.call))
            distance = self.truth.distance(subject.call.outputs(regime))
            holds = distance.error <= self.limits.budget
            unaided = Unaided(distance, guesses if holds else self._most_needed(guesses), self.witnesses.is_pytorch)
            changed = changed or distance.figures["integers_changed"]
        remarks = list(measured.remarks)
        if changed:
            remarks.append(IntegersChange(changed, run.distance.figures["integers"]))
        if not measured.witness:
            remarks += self.witnesses.about_absence(regime)
        peaks = []
        if holds and (can_overflow(regime) or run.survey.written):
            peaks.append(subject._least_room(regime))
        if holds and can_overflow(regime) and measured.witness:
            peaks.append(self._least_room_in_witness(regime))
        peak = min(filter(None, peaks), key=lambda each: each.headroom, default=None)
        return dataclasses.replace(
            measured, remarks=remarks, changes_decisions=bool(changed), unaided=unaided, peak=peak
        )

    def _guesses(self, survey: Survey, *, is_witnessed: bool) -> Guesses:
        return Guesses.of(survey, self.witnesses.narrow_tracing(survey.regime), is_witnessed=is_witnessed)

    def _most_needed(self, guesses: Guesses) -> Guesses:
        """The first kind without which it fails, if one is enough."""
        kinds = guesses.apart()
        for kind in kinds if len(kinds) > 1 else ():
            if not self._error_of(kind.withdrawn_from(self.call).outputs(guesses.regime)) <= self.limits.budget:
                return kind
        return guesses

    def _least_room(self, regime: Regime) -> Peak | None:
        probed = functools.partial(self._operations, regime)
        return least_room_under(regime, self.fp32_ranges(regime), probed, self.limits.headroom)

    def _least_room_in_witness(self, regime: Regime) -> Peak | None:
        witness = self.witnesses.of(regime)
        replica = self._replica(regime) if isinstance(witness, Witness) and witness.rounds_more else None
        return self._of(replica.call)._least_room(replica.regime) if replica else None

    def _testimony(self, regime: Regime, run: RegimeRun) -> Testimony | None:
        if not isinstance(witness := self.witnesses.of(regime), Witness):
            return None
        distance = self._distance_of(witness) or run.distance
        says_nothing = not witness.is_narrow and distance.error <= self.limits.budget
        return None if says_nothing else Testimony(distance, witness.how)

    def _distance_of(self, witness: Witness) -> Distance | None:
        if witness.outputs is None:
            return None
        return self.truth.reading.distance(witness.reference or self.truth.outputs, witness.outputs)

    def _replica(self, regime: Regime) -> Replica | None:
        witness = self.witnesses.of(regime)
        try:
            return witness.replica() if isinstance(witness, Witness) and witness.replica else None
        except InputError:  # in that dtype it does not export
            return None

    def cause_by_line(self, regime: Regime, error: float, originals: Originals | None = None) -> Cause | None:
        return Experiments(self.call, regime, self._operations(regime), self._error_of, originals).cause(error)

    def _diagnose_witness(self, regime: Regime) -> Diagnosis | None:
        """None if the witness's fault cannot be reproduced."""
        if not (replica := self._replica(regime)):
            return None
        if (error := self._error_of(replica.call.outputs(replica.regime))) <= self.limits.budget:
            return None
        subject = self._of(replica.call)
        cause = subject.cause_by_line(replica.regime, error, self.witnesses.originals)
        cause = cause or self._blame_arguments(regime, error)
        if cause.table is not None:
            cause = dataclasses.replace(cause, buffer=self.witnesses.buffer_holding(cause.table))
        return Diagnosis(cause, subject._operations(replica.regime))

    def _blame_arguments(self, regime: Regime, error: float) -> Cause:
        """If the FP32 function, on weights and inputs that were rounded, is most of the way to `error`."""
        if not (fmt := plain_cast(regime)):
            return NO_CAUSE
        alone = self._error_of(self.call.rounded_to(fmt.dtype).outputs(get_regime("fp32")))
        return Cause(ARGUMENTS, is_confirmed=True) if math.isnan(alone) or alone > error / 2 else NO_CAUSE
