"""A caller's function with its arguments, as a `Subject`."""

import functools
from collections.abc import Callable, Sequence

from precision_lab.analysis.ranking import nan_as_worst
from precision_lab.evaluation.calls import Call
from precision_lab.evaluation.references import Reference, RegimeRun, describe
from precision_lab.evaluation.subjects import Measure, Measurement
from precision_lab.numerics.presets import fp32_like, fused_twin, get_regime
from precision_lab.numerics.regime import Regime
from precision_lab.numerics.sites import split_layer
from precision_lab.transforms.probes import Trace
from precision_lab.transforms.survey import Survey, spell
from precision_lab.transforms.twins import likeness, merely_cast, uncast
from precision_lab.transforms.walker import Interceptor


class FunctionSubject:
    """Each regime that it is asked about is a compilation."""

    is_staged = False
    layer_of = staticmethod(split_layer)  # a function has nothing but its scopes' names

    def __init__(self, truth: Reference, budget: float) -> None:
        self._truth, self._call, self._budget = truth, truth.call, budget
        self._errors = self._measurer(lambda regime: None)

    def survey(self, regime: Regime) -> Survey:
        self._call.show(regime, survey := Survey(regime))
        regime.check_rules(survey.sites)
        return survey

    def measure(self, regimes: Sequence[Regime]) -> list[Measurement]:
        return list(map(self._measure, regimes))

    def errors(self, regimes: Sequence[Regime]) -> list[float]:
        return self._errors(regimes)

    def trials(self, base: Regime) -> Measure:
        def lifting_own_casts(trial: Regime) -> Interceptor:
            added = [rule for rule in trial.rules if rule not in base.rules]
            return uncast(trial, lambda op: any(rule.matches(op.site) for rule in added))

        return self._measurer(lifting_own_casts)

    def ranges(self, regimes: Sequence[Regime]) -> list[Trace]:
        return [self._call.trace(regime) for regime in regimes]

    def fp32_ranges(self, regime: Regime) -> Trace:
        return self._call.trace(fp32 := fp32_like(regime), uncast(fp32))

    def _measurer(self, intercept_for: Callable[[Regime], Interceptor | None]) -> Measure:
        @functools.cache
        def error(regime: Regime) -> float:
            return nan_as_worst(self._truth.distance(self._call.outputs(regime, intercept_for(regime))).error)

        return lambda regimes: list(map(error, regimes))

    def _measure(self, regime: Regime) -> Measurement:
        found, remarks = self._truth.run(regime), self._truth.about_fp32()
        figures = found.distance.figures
        measurement = functools.partial(Measurement, found.distance.error, found.distance.statement, figures)
        if found.distance.error <= self._budget:
            if changed := figures["integers_changed"]:
                remarks.append(f"{changed:,} of {figures['integers']:,} integer outputs change.")
            doubts = found.doubts + (self._about_mere_casts(regime, found) or self._about_cast_module(regime, found))
            return measurement(doubts, remarks, bool(changed))
        if self._truth.reading.distance(self._truth.fp32, found.outputs).error <= self._budget:
            return measurement(found.doubts, remarks, is_fp32s_fault=True)
        if found.constant and not any(describe(found.constant) in doubt for doubt in found.doubts):
            remarks.append(describe(found.constant))
        return measurement(found.doubts, remarks + self._about_upcasts(regime), constant=found.constant)

    def _about_mere_casts(self, regime: Regime, found: RegimeRun) -> list[str]:
        """A regime keeps totals and constants in FP32. Code that is merely cast to 16 bits need not."""
        cast = self._merely_cast(regime)
        constants = [op for op in cast[1].narrow_constants if regime.narrows(op.site)] if cast else []
        if not (wide := [*found.survey.wide_sums, *constants]):
            return []
        by_hand = self._truth.distance(self._call.outputs(regime, merely_cast(regime, set(map(likeness, constants)))))
        if by_hand.error <= max(self._budget, 2 * found.distance.error):
            return []
        what = " and ".join(["sums"] * bool(found.survey.wide_sums) + ["arithmetic on constants"] * bool(constants))
        return [
            f"It holds only because {regime.name} keeps {what} in FP32: {spell(wide)}. {by_hand.statement} if they "
            "take the dtype of the data, as JAX's do. Give them dtype=float32, and keep that scope in FP32 with a rule."
        ]

    def _about_cast_module(self, regime: Regime, found: RegimeRun) -> list[str]:
        """A 16-bit preset is taken for `module.half()`, in which a norm that is written by hand is not in FP32."""
        is_preset = fused_twin(regime) or (regime.fused and not regime.rules and not regime.recipes)
        if not (self._call.in_dtype and is_preset) or not (cast := self._merely_cast(regime)):
            return []
        really = self._truth.distance(cast[0].outputs(get_regime("fp32")))
        if really.error <= max(self._budget, 2 * found.distance.error):
            return []
        return [
            f"It holds only because {regime.name} keeps norms, losses and positions in FP32, as apply_to_torch would. "
            f'{really.statement} if the module is cast to {regime.policy.compute_dtype}. Audit that with "as_written".'
        ]

    def _about_upcasts(self, regime: Regime) -> list[str]:
        """In a function that is traced in FP32, a cast to FP32 leaves no mark."""
        cast = self._merely_cast(regime)
        if not cast or not cast[1].has_upcasts:
            return []
        if not self._truth.distance(cast[0].outputs(get_regime("fp32"))).error <= self._budget:
            return []
        return [
            f"As written, on {regime.policy.compute_dtype} arguments, it is within the budget: it computes parts in "
            'FP32 itself, which a regime cannot see. Keep their scopes in FP32 with a rule, or use regime="as_written".'
        ]

    def _merely_cast(self, regime: Regime) -> tuple[Call, Survey] | None:
        """The function on arguments of the regime's compute format, if that has 16 bits and they are taken."""
        if regime.policy.compute_dtype.itemsize != 2:
            return None
        try:
            call, survey = self._call.cast_to(regime.policy.compute_dtype), Survey(get_regime("fp32"))
            call.show(survey.regime, survey)
        except (TypeError, ValueError, AssertionError, NotImplementedError):  # it refuses them, as an FFT does
            return None
        return call, survey
