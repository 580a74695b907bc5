"""The real backward passes that a window of loss scales is put to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from precision_lab.gradients.backward import GradientsAt, StepGradients, gradient_format
from precision_lab.numerics.formats import NATIVE, Format
from precision_lab.numerics.presets import get_regime
from precision_lab.numerics.regime import Regime


@dataclass(frozen=True)
class RealPass:
    """One way of really computing a step's gradients.

    For a scale at which they are not finite, `cure` gives the caller's lines that were seen to mend that in FP32.
    """

    name: str
    formats: tuple[Format, ...]  # whose windows it bears on. The one with the least range is first
    gradients: GradientsAt
    cure: Callable[[float], Sequence[str]] = lambda scale: ()
    needs_x64: bool = False


# For a regime, its own pass, and then those that it is held against.
PassesOf = Callable[[Regime], Sequence[RealPass]]


def pass_of(step: StepGradients, regime: Regime) -> RealPass:
    return RealPass(regime.name, (gradient_format(regime),), step.gradients_in(regime), needs_x64=regime.needs_x64)


def passes_for(fmt: Format, regimes: Sequence[Regime], passes_of: PassesOf) -> list[RealPass]:
    """Those that the window of a format is put to. Regimes may share a witness."""
    asked = [regime for regime in regimes if _speaks_for(regime, fmt) and fmt in passes_of(regime)[0].formats]
    return list({each.name: each for regime in asked or [_stand_in(fmt)] for each in passes_of(regime)}.values())


def _speaks_for(regime: Regime, fmt: Format) -> bool:
    """What a recipe does to gradients is not the doing of the format around it."""
    return not regime.recipes or fmt not in regime.formats


def _stand_in(fmt: Format) -> Regime:
    """The regime in which a format is tried if none was asked for: its preset, or else FP32 with products in it."""
    if fmt in NATIVE:
        return get_regime(fmt.name)
    return get_regime({"name": f"{fmt} products", "base": "fp32", "roles": {"matmul": fmt.name}})
