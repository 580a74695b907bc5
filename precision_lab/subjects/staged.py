"""A staged model with a text, as a `Subject`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from precision_lab.analysis.budgets import Limits
from precision_lab.analysis.divergence import HEADLINE, summarise
from precision_lab.analysis.outputs import Distance
from precision_lab.analysis.ranges import operations
from precision_lab.analysis.ranking import nan_as_worst
from precision_lab.analysis.verdicts import Peak, first_fault, least_room
from precision_lab.data.windows import Window
from precision_lab.gradients.sensitivity import Change, score_weights
from precision_lab.models.staged import HEAD, StagedModel, layer_of
from precision_lab.numerics.presets import fp32_like, get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.rules import Rule
from precision_lab.numerics.sites import InLayer
from precision_lab.profiling.costs import Costs, count_costs
from precision_lab.streaming.headroom import Gauge, GaugedPrograms
from precision_lab.streaming.probing import probe_regimes
from precision_lab.streaming.programs import Programs
from precision_lab.streaming.regime_sources import Candidate, compare_regimes
from precision_lab.streaming.threads import Progress, ignore
from precision_lab.subjects.causes.by_part import blame_rounding, is_cure, try_overflow
from precision_lab.subjects.causes.cause import Diagnosis
from precision_lab.subjects.long_sums import about_long_sums
from precision_lab.subjects.reasons import LogitsNotFiniteInFP32
from precision_lab.subjects.subject import Evidence, Measure, Measurement, Sample
from precision_lab.transforms.probes import Trace
from precision_lab.transforms.survey import Survey

_SAMPLE_TOKENS = 2048


class StagedSubject:
    """Regimes that are asked for together share a pass over the weights.

    `progress` follows `compare` and the probes. `candidates` are run in `compare` too.
    """

    is_staged = True

    def __init__(
        self,
        model: StagedModel,
        windows: Sequence[Window],
        programs: Programs,
        limits: Limits,
        progress: Progress = ignore,
        candidates: Sequence[Candidate] = (),
    ) -> None:
        self._model, self._windows, self._programs, self._progress = model, windows, programs, progress
        self._candidates, self.limits = candidates, limits
        self.positions: int | None = sum(len(window.scored) for window in windows)
        self._gauge = Gauge(
            model, windows, programs.backend, programs if isinstance(programs, GaugedPrograms) else None
        )
        self._fp32 = get_regime("fp32")
        self._errors = {self._fp32: 0.0}
        self._traces: dict[Regime, Trace] = {}
        self._operations: dict[Regime, pd.DataFrame] = {}

    @functools.cached_property
    def sample(self) -> Sequence[Window]:
        """The first windows, for what takes many further passes."""
        ends = np.cumsum([len(window.text) for window in self._windows])
        return self._windows[: max(1, int(np.searchsorted(ends, _SAMPLE_TOKENS, side="right")))]

    def layer_of(self, scope: str) -> InLayer:
        return layer_of(self._model, scope)

    def survey(self, regime: Regime) -> Survey:
        return Survey(regime, dict.fromkeys(self._programs.sites), uncovered=self._programs.uncovered, has_kernels=True)

    def compare(self, regimes: Sequence[Regime]) -> Evidence:
        """Its tables are `summary`, `positions` and `layers`, and for a mixture of experts `routing`."""
        model, windows, programs, candidates = self._model, self._windows, self._programs, self._candidates
        run = compare_regimes(model, windows, regimes, programs, self._progress, candidates=candidates, routed=True)
        tables = {"summary": summarise(run.positions), "positions": run.positions, "layers": run.layers}
        if run.routing is not None:
            tables["routing"] = run.routing
        measured = self.measurements(tables["summary"], regimes, [candidate.regime for candidate in candidates])
        peak_finders = [self._peak for _ in regimes]
        peak_finders += [Gauge(candidate.model, windows, programs.backend).peak for candidate in candidates]
        return Evidence(list(map(self._with_peak, measured, peak_finders)), tables)

    def measure(self, regimes: Sequence[Regime]) -> list[Measurement]:
        compared = list(dict.fromkeys([self._fp32, *regimes]))
        positions = compare_regimes(self._model, self._windows, compared, self._programs).positions
        by_regime = dict(zip(compared, self.measurements(summarise(positions), compared), strict=True))
        return [self._with_peak(by_regime[regime], self._peak) for regime in regimes]

    def measurements(
        self, summary: pd.DataFrame, regimes: Sequence[Regime], candidates: Sequence[Regime] = ()
    ) -> list[Measurement]:
        """From a comparison's summary: its rows for `regimes`, FP32's first, and then those of other checkpoints.

        A text is a sample, even where it shows no error at all. Only a regime that rounds nothing needs none.
        """
        rows, found = summary[HEADLINE].to_dict("records"), []
        for number, (row, regime) in enumerate(zip(rows, [*regimes, *candidates], strict=True)):
            is_fp32s_fault = number > 0 and bool(rows[0]["nonfinite_positions"])
            doubts = [LogitsNotFiniteInFP32()] if is_fp32s_fault else self.survey(regime).about_uncovered()
            is_exact = number < len(regimes) and _is_as_wide_as_fp32(regime)
            sample = None if is_exact else Sample(row["positions"], row["kl_mean_high"])
            distance = Distance(row["kl_mean"], row)
            remarks = about_long_sums(regime, self.costs)
            found.append(Measurement(regime, distance, doubts, remarks, is_fp32s_fault=is_fp32s_fault, sample=sample))
        return found

    def errors(self, regimes: Sequence[Regime]) -> list[float]:
        if new := list(dict.fromkeys(regime for regime in regimes if regime not in self._errors)):
            numbered = [regime.model_copy(update={"name": str(i)}) for i, regime in enumerate(new)]
            positions = compare_regimes(self._model, self._windows, [self._fp32, *numbered], self._programs).positions
            means = (positions.kl[positions.regime == regime.name].to_numpy().mean() for regime in numbered)
            self._errors |= zip(new, map(nan_as_worst, means), strict=True)
        return [self._errors[regime] for regime in regimes]

    def trials(self, base: Regime) -> Measure:
        return StagedSubject(self._model, self.sample, self._programs, self.limits).errors

    def tensor_errors(self, regime: Regime) -> dict[str, float]:
        (scores,) = score_weights(self._model, self._windows, [Change(self._model, regime)], self._programs)
        by_scope = {HEAD: scores.pop(self._model.head.weight)}
        for weight, score in scores.items():
            if weight.role in ("linear", "cross", "experts"):
                by_scope[weight.scope] = by_scope.get(weight.scope, 0) + score
        return by_scope

    def operations(self, regimes: Sequence[Regime]) -> list[pd.DataFrame]:
        self._probe([*regimes, *map(fp32_like, regimes)])
        for regime in regimes:
            if regime not in self._operations:
                self._operations[regime] = operations(self.fp32_ranges(regime), self._traces[regime])
        return [self._operations[regime] for regime in regimes]

    def fp32_ranges(self, regime: Regime) -> Trace:
        self._probe([fp32_like(regime)])
        return self._traces[fp32_like(regime)]

    def diagnose(self, measured: Measurement, *, by_witness: bool) -> Diagnosis:
        regime, error = measured.regime, measured.error
        (table,) = self.operations([regime])
        if (overflow := first_fault(error, table)) is not None:
            return Diagnosis(try_overflow(self, regime, table, overflow), table)
        cause = blame_rounding(self, regime, table, error)
        return Diagnosis(dataclasses.replace(cause, is_confirmed=is_cure(error, cause.left, self.limits.budget)), table)

    def price(self, part: Rule) -> float:
        return self._costs.price(part)

    def costs(self) -> Costs:
        return self._costs

    def unaided(self, base: Regime) -> "StagedSubject":
        return self

    def real_error(self, regime: Regime) -> None:
        return None

    def lines_widened(self, base: Regime, parts: Sequence[Rule]) -> tuple[str, ...]:
        return ()

    @functools.cached_property
    def _costs(self) -> Costs:
        return count_costs(self._model, max(self._windows, key=lambda window: len(window.text)))

    def _probe(self, regimes: Sequence[Regime]) -> None:
        if new := [regime for regime in dict.fromkeys(regimes) if regime not in self._traces]:
            self._traces |= probe_regimes(self._model, self._windows, new, self._programs.backend, self._progress)

    def _peak(self, regime: Regime) -> Peak | None:
        return least_room(self._operations[regime]) if regime in self._operations else self._gauge.peak(regime)

    def _with_peak(self, measured: Measurement, peak_of: Callable[[Regime], Peak | None]) -> Measurement:
        """Over the budget, no peak would change the verdict."""
        is_within = measured.error <= self.limits.budget
        return dataclasses.replace(measured, peak=peak_of(measured.regime)) if is_within else measured


def _is_as_wide_as_fp32(regime: Regime) -> bool:
    is_wide = all(fmt.bits >= 32 for fmt in regime.formats)
    return is_wide and not regime.recipes and regime.matmul_precision == "highest"
