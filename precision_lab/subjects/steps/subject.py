"""A train step as a `Subject`. Its passes are judged as any function is, and then its update."""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd

from precision_lab.analysis.budgets import Limits
from precision_lab.analysis.outputs import Distance
from precision_lab.analysis.ranges import BACKWARD, FAULTS, FORWARD
from precision_lab.analysis.ranking import nan_as_worst
from precision_lab.analysis.steps import Aspect, StepDistance, with_figures, worst
from precision_lab.analysis.verdicts import first_fault
from precision_lab.errors import Reason
from precision_lab.gradients.backward import arithmetic_of
from precision_lab.numerics.formats import FP32
from precision_lab.numerics.loss_scale import DynamicLossScale, LossScale, initial_scale
from precision_lab.numerics.regime import Regime, Scaling
from precision_lab.numerics.rules import Rule
from precision_lab.numerics.sites import InLayer, split_layer
from precision_lab.profiling.costs import Costs
from precision_lab.subjects.causes.by_part import blame_rounding, try_overflow
from precision_lab.subjects.causes.cause import LOSS_SCALE, Cause, Diagnosis
from precision_lab.subjects.function import FunctionSubject
from precision_lab.subjects.steps.exact import MOST_STEPS, ExactUpdates
from precision_lab.subjects.steps.passes import PassesCall, PassesReference
from precision_lab.subjects.steps.updates import Updates
from precision_lab.subjects.subject import Evidence, Measure, Measurement
from precision_lab.subjects.witnesses import InJax
from precision_lab.training.case import Case
from precision_lab.transforms.probes import Trace
from precision_lab.transforms.survey import Survey
from precision_lab.transforms.widening import Widening


@dataclass(frozen=True)
class NotFiniteInFP32(Reason):
    what: str

    def __str__(self) -> str:
        return f"The step's {self.what} not finite in FP32 either, so no regime is to blame."


@dataclass(frozen=True)
class NoUpdate(Reason):
    def __str__(self) -> str:
        return f"In FP32 no weight changes in {MOST_STEPS:,} steps, so no update was judged. Check the learning rate."


@dataclass(frozen=True)
class OtherFault(Reason):
    """The lesser, where both the passes and the update are over the budget."""

    distance: Distance

    def __str__(self) -> str:
        return f"There is another fault. {self.distance.statement}."


@dataclass(frozen=True)
class ScaleFell(Reason):
    skipped: int
    scale: float

    def __str__(self) -> str:
        steps = "one step" if self.skipped == 1 else f"{self.skipped} steps"
        return f"It is judged at a loss scale of {self.scale:,g}, to which the dynamic one falls by skipping {steps}."


class StepSubject:
    is_staged = False
    positions: int | None = None

    def __init__(self, case: Case, limits: Limits, *, as_written: bool = False) -> None:
        self.case, self.limits = case, limits
        self._exact = ExactUpdates(case)
        self._use(PassesCall.of_case(case, as_written=as_written))
        self.truth = PassesReference(self._call, limits.budget, self._exact)

    def _use(self, call: PassesCall) -> None:
        self._call = call
        self._settled, self._at = functools.cache(self._settle), functools.cache(self._subject_at)

    @functools.cached_property
    def updates(self) -> Updates:
        return Updates(self._exact, self.truth.outputs, self.truth.reading.vanishing, self.limits.budget)

    @functools.cached_property
    def fault_in_fp32(self) -> Reason | None:
        if not all(np.isfinite(x).all() for x in self.truth.outputs.values()):
            return NotFiniteInFP32("loss or gradients are")
        return None if self.updates.is_finite_in_fp32 else NotFiniteInFP32("update is")

    def layer_of(self, scope: str) -> InLayer:
        return split_layer(scope)

    def survey(self, regime: Regime) -> Survey:
        survey = Survey(regime)
        self._call.show(regime, survey)
        if regime.as_written and not self.fault_in_fp32:  # where a rule may name a line of the optimizer
            self.updates.call(regime).show(regime, survey)
        survey.check_rules()
        return survey

    def compare(self, regimes: Sequence[Regime]) -> Evidence:
        fp32, *others = regimes
        (reference,) = self._passes(fp32).compare([fp32]).measurements
        return Evidence([self._with_update(reference), *self.measure(others)])

    def measure(self, regimes: Sequence[Regime]) -> list[Measurement]:
        return list(map(self._measure, regimes))

    def errors(self, regimes: Sequence[Regime]) -> list[float]:
        return [max(self.passes_error(regime), self.update_error(regime)) for regime in regimes]

    def passes_distance(self, regime: Regime) -> Distance:
        return self._run(regime)[0]

    def passes_error(self, regime: Regime) -> float:
        return nan_as_worst(self.passes_distance(regime).error)

    def needs_dynamic_scale(self, regime: Regime) -> bool:
        """Whether its passes are over the budget, and within it with one."""
        scaled, budget = with_dynamic_scale(regime), self.limits.budget
        return scaled is not None and self.passes_error(regime) > budget >= self.passes_error(scaled)

    def update_error(self, regime: Regime) -> float:
        return nan_as_worst(self.updates.distance(regime).error)

    def trials(self, base: Regime) -> Measure:
        return self._passes(base).trials(base)

    def tensor_errors(self, regime: Regime) -> dict[str, float]:
        return {}

    def operations(self, regimes: Sequence[Regime]) -> list[pd.DataFrame]:
        return [self._with_optimizer(regime, *self._passes(regime).operations([regime])) for regime in regimes]

    def fp32_ranges(self, regime: Regime) -> Trace:
        return self._passes(regime).fp32_ranges(regime)

    def diagnose(self, measured: Measurement, *, by_witness: bool) -> Diagnosis:
        regime, distance = measured.regime, cast(StepDistance, measured.distance)
        if distance.aspect.is_of_the_update and not by_witness:
            return Diagnosis(self.updates.cause(regime), *self.operations([regime]))
        passes = self._passes(regime, leaves_room=False)
        if by_witness and measured.witness:
            distance = cast(StepDistance, measured.witness.distance)
            cause, table = passes.diagnose(measured, by_witness=True)
        else:
            cause, table = self._diagnose_passes(passes, measured)
        # What is lost on the way forward may do no harm until a derivative divides by it.
        is_latent = distance.aspect is Aspect.GRADIENT and distance.nonfinite and cause.kind not in FAULTS
        if is_latent and cause.phase == FORWARD:
            cause = dataclasses.replace(cause, phase=BACKWARD, is_latent=True)
        return Diagnosis(cause, self._with_optimizer(regime, table))

    def price(self, part: Rule) -> float:
        return self._plain.price(part)

    def costs(self) -> Costs:
        return self._plain.costs()

    def unaided(self, base: Regime) -> "StepSubject":
        """It shares the reference and the updates."""
        subject = copy.copy(self)
        subject._use(cast(PassesCall, self._passes(base).unaided(base).call))
        return subject

    def real_error(self, regime: Regime) -> float | None:
        return self._passes(regime).real_error(regime)

    def lines_widened(self, base: Regime, parts: Sequence[Rule]) -> tuple[str, ...]:
        return self._plain.lines_widened(base, parts)

    @property
    def _plain(self) -> FunctionSubject:
        return self._at(Scaling(kind="none"), 1.0)

    def _scale_of(self, scaling: Scaling) -> LossScale:
        """A dynamic one goes on from where the caller's state has it."""
        scale, carried = initial_scale(scaling), self.case.state.scale
        if isinstance(scale, DynamicLossScale) and isinstance(carried, DynamicLossScale):
            return dataclasses.replace(scale, loss_scale=carried.loss_scale)
        return scale

    def _run(self, regime: Regime) -> tuple[Distance, float]:
        """The distance of its passes, and the loss scale that they ran at."""
        return self._settled(arithmetic_of(regime).model_copy(update={"widened_lines": ()}), regime.loss_scale)

    def _settle(self, regime: Regime, scaling: Scaling) -> tuple[Distance, float]:
        outputs, scale = dataclasses.replace(self._call, scale=self._scale_of(scaling)).settled(regime)
        return self.truth.distance(outputs), scale

    def _passes(self, regime: Regime, *, leaves_room: bool = True) -> FunctionSubject:
        """A dynamic scale lives near overflow by design, so headroom is measured at a lower one."""
        scaling = regime.loss_scale
        if scaling.kind != "dynamic":
            return self._at(scaling, float(initial_scale(scaling).loss_scale))
        room = 2 * self.limits.headroom if leaves_room else 1
        return self._at(scaling, max(self._run(regime)[1] / room, scaling.floor))

    def _subject_at(self, scaling: Scaling, watched_scale: float) -> FunctionSubject:
        call = dataclasses.replace(self._call, scale=self._scale_of(scaling), watched_scale=watched_scale)
        return FunctionSubject(self.truth, InJax(call), self.limits, call)

    def _measure(self, regime: Regime) -> Measurement:
        (measured,) = self._passes(regime).measure([regime])
        start, scale = float(self._scale_of(regime.loss_scale).loss_scale), self._loss_scale(regime)
        if scale < start and not measured.distance.nonfinite:
            skipped = math.ceil(math.log(start / scale, regime.loss_scale.factor) - 1e-6)
            measured = dataclasses.replace(measured, remarks=[*measured.remarks, ScaleFell(skipped, scale)])
        return self._with_update(measured)

    def _loss_scale(self, regime: Regime) -> float:
        scaling = regime.loss_scale
        return self._run(regime)[1] if scaling.kind == "dynamic" else float(initial_scale(scaling).loss_scale)

    def _with_update(self, measured: Measurement) -> Measurement:
        regime, of_passes = measured.regime, cast(StepDistance, measured.distance)
        figures = {**of_passes.figures, "update_error": math.nan, "loss_scale": self._loss_scale(regime)}
        if self.fault_in_fp32:
            distance = with_figures(of_passes, figures)
            return Measurement(regime, distance, [self.fault_in_fp32], is_fp32s_fault=True)
        of_update = self.updates.distance(regime)
        headline = worst(of_passes, of_update)
        other = of_update if headline is of_passes else of_passes
        peaks = filter(None, [measured.peak, self.updates.least_room(regime)])
        return dataclasses.replace(
            measured,
            distance=with_figures(headline, figures | {"update_error": of_update.error}),
            doubts=measured.doubts if self.updates.moves else [*measured.doubts, NoUpdate()],
            remarks=measured.remarks if other.error <= self.limits.budget else [OtherFault(other), *measured.remarks],
            cause=measured.cause if headline is of_passes else None,
            peak=min(peaks, key=lambda peak: peak.headroom, default=None),
        )

    def _with_optimizer(self, regime: Regime, table: pd.DataFrame) -> pd.DataFrame:
        return pd.concat([table, self.updates.operations(regime)], ignore_index=True)

    def _diagnose_passes(self, passes: FunctionSubject, measured: Measurement) -> Diagnosis:
        regime, (table,) = measured.regime, passes.operations([measured.regime])
        overflow = first_fault(measured.error, table)
        # Under too high a scale a whole backward pass overflows, and to widen it line by line would take long.
        if overflow is not None and overflow.phase == BACKWARD and (cause := self._blame_scale(regime)):
            place = {"scope": overflow.scope, "op": overflow.op, "line": overflow.line or cause.line}
            return Diagnosis(dataclasses.replace(cause, **place), table)
        if cause := self._blame_line(passes, measured, table) or self._blame_scale(regime):
            return Diagnosis(cause, table)
        if overflow is not None:
            return Diagnosis(try_overflow(passes, regime, table, overflow), table)
        return Diagnosis(blame_rounding(passes, regime, table, measured.error), table)

    def _blame_line(self, passes: FunctionSubject, measured: Measurement, table: pd.DataFrame) -> Cause | None:
        """Lines are tried on the walked derivative, which must first be seen to have the fault."""
        if not (table.line != "").any():  # as in a built-in model, which is mended by its scopes
            return None
        regime = measured.regime
        watched = self.truth.distance(passes.call.outputs(regime, Widening(regime, (), None))).error
        has_fault = math.isnan(watched) if math.isnan(measured.error) else watched > measured.error / 2
        return passes.cause_by_line(regime, watched) if has_fault else None

    def _blame_scale(self, regime: Regime) -> Cause | None:
        if not self.needs_dynamic_scale(regime):
            return None
        left = self.passes_error(with_dynamic_scale(regime) or regime)
        return Cause(LOSS_SCALE, line=self.case.line or None, phase=BACKWARD, left=left, is_confirmed=True)


def with_dynamic_scale(regime: Regime) -> Regime | None:
    """None if it has one, or has FP32's range throughout and no scale that could be too high."""
    encodings = filter(None, (recipe.gradients for recipe in regime.recipes))
    formats = [*regime.formats, *(encoding.cast_to for encoding in encodings if encoding.cast_to)]
    has_range = all(fmt.exponent_bits >= FP32.exponent_bits for fmt in formats) and not regime.as_written
    if regime.loss_scale.kind == "dynamic" or (has_range and regime.loss_scale.kind == "none"):
        return None
    return regime.model_copy(update={"loss_scale": Scaling(kind="dynamic")})
