"""How far a function's outputs lie from a reference's. Every leaf counts, and no figure depends on their order."""

import enum
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from precision_lab.analysis.divergence import kl_quantiles
from precision_lab.analysis.logits import row_divergences
from precision_lab.analysis.ranking import nan_as_worst
from precision_lab.errors import InputError, unknown
from precision_lab.numerics.formats import FP32
from precision_lab.numerics.masks import LIMIT_BELOW, MASK_BELOW, is_limit

# By dotted path: float64, complex128, integers or booleans. A lone array has the path "".
Outputs = Mapping[str, np.ndarray]


class StatePath(str):
    """The path of what a function writes to a model, and does not return."""


class Metric(enum.IntEnum):
    """What an error is a figure of. Of equal errors, that with the later metric is reported."""

    NOTHING = enum.auto()
    KL_IF_LOGITS = enum.auto()
    KL = enum.auto()
    RELATIVE = enum.auto()
    CHANGED = enum.auto()


_OPENINGS = {
    Metric.NOTHING: "The error",
    Metric.KL_IF_LOGITS: "Read as logits (logits=False says otherwise), the mean KL",
    Metric.KL: "The mean KL",
    Metric.RELATIVE: "The relative error",
    Metric.CHANGED: "The share of changed values",
}


@dataclass(frozen=True)
class Distance:
    """`error` is the worst figure of any output, which is what a budget bounds. It is NaN if one is not finite."""

    error: float
    figures: Mapping[str, Any]  # the columns of `compare`
    metric: Metric = Metric.KL
    output: str = ""  # the path of the worst
    nonfinite: int = 0  # of that output's `size` values
    size: int = 0

    @property
    def statement(self) -> str:
        return self.in_words()

    def in_words(self, noun: str = "output") -> str:
        of_output = _of(self.output, noun)
        if self.nonfinite:
            return f"{self.nonfinite:,} of the {self.size:,} values{of_output} are not finite"
        return f"{_OPENINGS[self.metric]}{of_output} is {self.error:.3g}"


@dataclass(frozen=True)
class Reading:
    """What outputs are taken for.

    `logits` is the path of the output that holds logits, True if it is the only one that can, or False.
    Where that leaves it open, an output must be close both as values and as logits.
    """

    logits: bool | str | None = None
    fills: Collection[float] = ()  # values with which the function may fill a mask
    vanishing: Collection[str] = ()  # outputs that are zero in exact arithmetic

    @np.errstate(all="ignore")
    def distance(self, reference: Outputs, found: Outputs) -> Distance:
        may_be_logits, are_logits = self._logits(reference)
        floats = {
            path: self._unmasked(expected, found[path], path in may_be_logits, path in are_logits)
            for path, expected in reference.items()
            if expected.dtype.kind in "fc"
        }
        changes = {path: reference[path] != found[path] for path in reference if path not in floats}
        divergences = {path: _divergence(reference[path], found[path]) for path in may_be_logits}
        relative = _relative_errors(floats, self.vanishing)

        kl = Metric.KL if are_logits else Metric.KL_IF_LOGITS
        errors = [
            (0.0, Metric.NOTHING, ""),
            *((error, Metric.RELATIVE, path) for path, error in relative.items() if path not in are_logits),
            *((moved.mean(), Metric.CHANGED, path) for path, moved in changes.items() if moved.size),
            *((row["kl_mean"], kl, path) for path, row in divergences.items()),
        ]
        error, metric, path = max(errors, key=lambda item: (nan_as_worst(item[0]), item[1]))

        nonfinite = {path: int((~np.isfinite(y)).sum()) for path, (_, y) in floats.items()}
        returned = [pair for path, pair in floats.items() if not isinstance(path, StatePath)]
        figures = {
            "nonfinite": sum(nonfinite.values()),
            "relative_error": _ratio(_norm([y - x for x, y in returned]), _norm([x for x, _ in returned])),
            "max_abs_error": float(np.max([0, *(abs(y - x).max(initial=0) for x, y in returned)])),
            **max(divergences.values(), key=lambda row: list(map(nan_as_worst, row.values())), default={}),
            "integers": sum(moved.size for moved in changes.values()),
            "integers_changed": sum(int(moved.sum()) for moved in changes.values()),
        }
        if figures["nonfinite"]:
            error, path = math.nan, max(sorted(nonfinite), key=nonfinite.__getitem__)
        figures |= {"worst_output": str(path), "worst_error": float(error)}
        size = floats[path][1].size if path in floats else 0
        return Distance(float(error), figures, metric, path, nonfinite.get(path, 0), size)

    def _logits(self, outputs: Outputs) -> tuple[list[str], list[str]]:
        """The outputs that may be logits, and those that are."""
        returned = {path: y for path, y in outputs.items() if not isinstance(path, StatePath)}
        have_classes = [path for path, y in returned.items() if y.dtype.kind == "f" and y.size and y.shape[-1:] > (1,)]
        if not isinstance(self.logits, str):
            candidates = have_classes if self.logits or self.logits is None else []
            return candidates, candidates if self.logits and len(candidates) == 1 else []
        if self.logits not in have_classes:
            raise unknown("output of logits", self.logits, filter(None, have_classes))
        return [self.logits], [self.logits]

    def _unmasked(self, expected: np.ndarray, found: np.ndarray, may_be_logits: bool, are_logits: bool) -> Any:
        """The entries that are numbers. An infinity that the reference has as well is by design, and so is a mask."""
        least_mask = min([-MASK_BELOW, *(0.99 * abs(fill) for fill in self.fills)])
        if abs(expected).max(initial=0) < least_mask:  # the usual case, and far quicker
            return expected.ravel(), found.ravel()
        by_design = np.isinf(expected) & (found == expected)
        if expected.dtype.kind != "f":
            return expected[~by_design], found[~by_design]
        is_no_overflow = np.isfinite(found) | np.isin(expected, [-FP32.max, *self.fills])
        by_design |= is_limit(expected) & (found * np.sign(expected) >= -MASK_BELOW) & is_no_overflow
        # Scores may have been added to a negative fill.
        near = [abs(expected - fill) <= max(-fill / 100, 0) for fill in filter(math.isfinite, self.fills)]
        is_fill = np.any([np.zeros(expected.shape, bool), *near], axis=0)
        if (abs(expected) < -MASK_BELOW / 2).any():
            # Left in, such values would be most of the norm and hide the others' error. Only right ones are left out.
            by_design |= (is_fill | (expected <= -1e9)) & (abs(found - expected) <= abs(expected) / 100)
        if may_be_logits:
            by_design |= _are_masked(expected, found) & (are_logits | is_fill)
        return expected[~by_design], found[~by_design]


def check_alike(outputs: Outputs, reference: Outputs) -> None:
    def forms(of: Outputs) -> dict[str, tuple[tuple[int, ...], bool]]:
        return {path: (y.shape, y.dtype.kind in "fc") for path, y in of.items()}

    found, expected = forms(outputs), forms(reference)
    if differing := sorted(path for path in found | expected if found.get(path) != expected.get(path)):
        raise InputError(
            f"`reference` must return what the function does, but differs in the shape or type{_of(differing[0])}."
        )


def has_nan(outputs: Outputs) -> bool:
    return any(np.isnan(y).any() for y in outputs.values())


def vanishing(fp32: Outputs, fp64: Outputs) -> frozenset[str]:
    """The outputs that hold nothing but rounding noise, as the gradient of a bias before a normalisation does.

    Such noise is 2²⁹ times smaller in FP64, where a true value would stay as it is.
    """
    sizes = {path: (_rms([fp32[path]]), _rms([y])) for path, y in fp64.items() if y.dtype.kind in "fc"}
    largest = max((size for _, size in sizes.values()), default=0)
    return frozenset(
        path
        for path, (single, double) in sizes.items()
        if double <= 1e-7 * single < math.inf or (single == 0 and double <= 1e-14 * largest)
    )


def _relative_errors(floats: Mapping[str, Any], vanishing: Collection[str]) -> dict[str, float]:
    """‖y − x‖ / ‖x‖. An output that vanishes has no size of its own, and is given that of the others."""
    others = _rms([x for path, (x, _) in floats.items() if path not in vanishing])
    return {
        path: _ratio(_rms([y - x]), others if path in vanishing and others else _rms([x]))
        for path, (x, y) in floats.items()
    }


def _divergence(reference: np.ndarray, logits: np.ndarray) -> dict[str, Any]:
    reference, logits = (x.reshape(-1, x.shape[-1]) for x in (reference, logits))
    if (reference <= MASK_BELOW).any():
        masked = _are_masked(reference, logits) | ((reference <= LIMIT_BELOW) & (logits <= MASK_BELOW))
        reference, logits = (np.where(masked, -1e30, x) for x in (reference, logits))
    kl = row_divergences(reference, logits)
    return {
        "kl_mean": kl.mean(),
        **kl_quantiles(kl),
        "top1_flips": int((np.isfinite(kl) & (reference.argmax(1) != logits.argmax(1))).sum()),
        "positions": len(kl),
        "nonfinite_positions": int(np.isnan(kl).sum()),
    }


def _are_masked(reference: np.ndarray, found: np.ndarray) -> np.ndarray:
    """A cast may make a finite mask infinite, or saturate an infinite one. Either way its probability is zero."""
    is_mask = (reference <= MASK_BELOW) & (reference.max(-1, keepdims=True) > MASK_BELOW / 2)
    return is_mask & (found <= MASK_BELOW)


def _norm(arrays: Collection[np.ndarray]) -> float:
    return math.sqrt(sum(sorted(float(np.vdot(x, x).real) for x in arrays)))


def _rms(arrays: Collection[np.ndarray]) -> float:
    return _norm(arrays) / math.sqrt(sum(x.size for x in arrays) or 1)


def _ratio(error: float, size: float) -> float:
    return float(error and np.float64(error) / size)


def _of(path: str, noun: str = "output") -> str:
    return f" of {noun} {path!r}" if path else ""
