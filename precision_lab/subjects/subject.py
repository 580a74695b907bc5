"""The seam between the questions and whatever they are asked of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pandas as pd

from precision_lab.analysis.budgets import Limits
from precision_lab.analysis.outputs import Distance
from precision_lab.analysis.verdicts import Peak
from precision_lab.errors import Reason
from precision_lab.gradients.backward import StepGradients
from precision_lab.gradients.passes import PassesOf
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.rules import Rule
from precision_lab.numerics.sites import InLayer
from precision_lab.profiling.costs import Costs
from precision_lab.subjects.causes.cause import Cause, Diagnosis
from precision_lab.subjects.guesses import Unaided
from precision_lab.transforms.probes import Trace
from precision_lab.transforms.survey import Survey

# For each regime, its error, such as the mean KL from FP32; infinite where any output is not finite.
Measure = Callable[[Sequence[Regime]], list[float]]


@dataclass(frozen=True)
class Sample:
    """An error that is a mean over a text, which stands for other texts."""

    positions: int
    upper: float  # the upper end of its 95% interval


@dataclass(frozen=True)
class Testimony:
    """What a witness gave: the caller's code, really run as they would run it."""

    distance: Distance
    how: str  # as in `on float16 arguments`

    @property
    def error(self) -> float:
        return self.distance.error


@dataclass(frozen=True)
class Measurement:
    """All that the judge is told of one regime. What does not apply to a subject is None."""

    regime: Regime
    distance: Distance
    doubts: Sequence[Reason] = ()  # each a reason for which a small error proves nothing
    remarks: Sequence[Reason] = ()
    changes_decisions: bool = False  # an integer output differs
    is_fp32s_fault: bool = False  # the error is large or unknown, and FP32 is to blame
    is_reference: bool = False  # it is FP32's own, and FP64 answers any doubt about it
    cause: Cause | None = None  # one that the reference has shown, such as a constant that was narrowed before tracing
    sample: Sample | None = None
    peak: Peak | None = None  # of the operation with the least headroom
    unaided: Unaided | None = None
    witness: Testimony | None = None

    @property
    def error(self) -> float:
        """What a budget bounds. It is NaN if an output is not finite."""
        return self.distance.error

    @property
    def figures(self) -> Mapping[str, Any]:
        """The subject's own columns."""
        return self.distance.figures


@dataclass(frozen=True)
class Evidence:
    """A measurement for each regime that was asked about, and then for any other checkpoints that were run too."""

    measurements: Sequence[Measurement]
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # what else the run showed, as by position


class Comparable(Protocol):
    """All that `compare` needs."""

    limits: Limits

    def compare(self, regimes: Sequence[Regime]) -> Evidence:
        """The first of `regimes` is FP32."""

    def measure(self, regimes: Sequence[Regime]) -> list[Measurement]: ...

    def survey(self, regime: Regime) -> Survey: ...


class Subject(Comparable, Protocol):
    """What can be audited and repaired too."""

    is_staged: bool  # a checkpoint, whose layers are alike, and which has neither guesses nor witnesses
    positions: int | None  # that are scored, if it is judged on a text

    def layer_of(self, scope: str) -> InLayer: ...

    def errors(self, regimes: Sequence[Regime]) -> list[float]:
        """A `Measure`, which does no more work than the error needs."""

    def trials(self, base: Regime) -> Measure:
        """For finding what is to blame. It may use a sample, and a rule that `base` lacks lifts any cast in its way."""

    def tensor_errors(self, regime: Regime) -> Mapping[str, float]:
        """By the scope of each layer with weights, an estimate of its error with all else in FP32. It may give none."""

    def operations(self, regimes: Sequence[Regime]) -> list[pd.DataFrame]:
        """For each regime, the table of `analysis.ranges.operations`."""

    def fp32_ranges(self, regime: Regime) -> Trace:
        """FP32's, for the very operations that `regime` has."""

    def diagnose(self, measured: Measurement, *, by_witness: bool) -> Diagnosis:
        """Seeks the cause of an error that is over the budget: in the regime, or in what a worse witness ran."""

    def price(self, part: Rule) -> float:
        """What promoting it costs, for ranking."""

    def costs(self) -> Costs: ...

    def unaided(self, base: Regime) -> "Subject":
        """With all withdrawn that would be doubted of a fix for `base`."""

    def real_error(self, regime: Regime) -> float | None:
        """That of its witness, if it has one. It is infinite where that crashes, or an output is not finite."""

    def lines_widened(self, base: Regime, parts: Sequence[Rule]) -> tuple[str, ...]:
        """Those of the caller's code that round narrowly in `base`, and that `parts` take in."""


@dataclass(frozen=True)
class Loss:
    """The subject of a question about gradients: FP32's, and each way in which a regime's are really computed."""

    step: StepGradients
    passes: PassesOf
