"""From what a caller hands over to the subject that a question is asked of."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from precision_lab.analysis.budgets import Limits
from precision_lab.analysis.outputs import has_nan
from precision_lab.errors import InputError
from precision_lab.numerics.regime import Regime
from precision_lab.subjects.function import FunctionSubject
from precision_lab.subjects.own_model import Model
from precision_lab.subjects.reasons import NaNInFP32
from precision_lab.subjects.references import Reference
from precision_lab.subjects.steps.by_hand import as_hand_step
from precision_lab.subjects.steps.subject import StepSubject
from precision_lab.subjects.subject import Evidence, Measurement
from precision_lab.subjects.witnesses import InJax, InPyTorch
from precision_lab.transforms.survey import Survey


class OwnCode:
    """It is two subjects, each with its own reference: traced in FP32, or as it is written. `compare` may mix them."""

    def __init__(
        self, model: Model, limits: Limits, reference: Callable[..., Any] | None, logits: bool | str | None
    ) -> None:
        self.model, self.limits, self._reference, self._logits = model, limits, reference, logits
        self._subject = functools.cache(self._open)

    def under(self, regime: Regime) -> FunctionSubject | StepSubject:
        return self._subject(regime.as_written)

    def sound_under(self, regime: Regime) -> FunctionSubject | StepSubject:
        """For a question that has no answer where FP32 fails too."""
        subject = self.under(regime)
        if isinstance(subject, StepSubject) and subject.fault_in_fp32:
            raise InputError(str(subject.fault_in_fp32))
        if has_nan(subject.truth.outputs):
            raise InputError(str(NaNInFP32()))
        return subject

    def compare(self, regimes: Sequence[Regime]) -> Evidence:
        fp32, *others = regimes
        reference = self.under(others[0] if others else fp32).compare([fp32])
        return Evidence([*reference.measurements, *self.measure(others)])

    def measure(self, regimes: Sequence[Regime]) -> list[Measurement]:
        return [measured for regime in regimes for measured in self.under(regime).measure([regime])]

    def survey(self, regime: Regime) -> Survey:
        return self.under(regime).survey(regime)

    def _open(self, as_written: bool) -> FunctionSubject | StepSubject:
        if self.model.step and self._reference:
            raise InputError("A train step is held against itself in FP32. Leave reference= out.")
        if self.model.step:
            return StepSubject(self.model.step, self.limits, as_written=as_written)
        call, given = self.model.calls(self._reference, as_written=as_written)
        invocation = self.model.invocation
        if not invocation and (step := as_hand_step(call, given, self._logits, self.limits)):
            return step
        witnesses = InPyTorch(call, invocation) if invocation else InJax(call)
        return FunctionSubject(Reference(call, given, self._logits, self.limits.budget), witnesses, self.limits)
