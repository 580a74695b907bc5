"""Faults in a candidate's scales and zero points. One is named only where the original's weights bear it out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from precision_lab.models.checkpoint import Checkpoint
from precision_lab.models.staged import Weight, counterparts, weights_of
from precision_lab.models.stored import gptq, scales
from precision_lab.models.stored.formats import Reading
from precision_lab.models.stored.tensors import UNQUANTISED, Tensor
from precision_lab.report.numbers import percent
from precision_lab.streaming.weight_errors import HeldAgainst
from precision_lab.studies.candidates import Opened

_TRIED = 3  # of the tensors that lost most, under each other reading
_MUCH_NEARER = 0.5  # times the error. A zero point that is one off multiplies that of rounding by about 3.5
_LOST = 0.5  # a relative error below which no scale can be upside down
_NEGLIGIBLE = 0.1  # of a tensor's root mean square. A scale may underflow to zero over weights below that


@dataclass(frozen=True)
class _Suspicion:
    reading: Reading
    weights: list[Weight]  # those that it could mend, the worst first
    fault: str
    when_mended: str


def about_scales(candidate: Opened, original: Checkpoint) -> list[str]:
    if candidate.fused_from:  # whose own row has them
        return []
    if candidate.pretrained.source.ggufs:
        sentences = _about_blocks(candidate)
    else:
        with np.errstate(all="ignore"):  # a wrong reading may overflow
            sentences = [
                *scales.about_non_finite(candidate.pretrained.tensors.values()),
                *_about_zeros(candidate, original),
                *filter(None, (_tried(each, candidate, original) for each in _suspicions(candidate))),
            ]
    return [f"{candidate.name}: {sentence}" for sentence in sentences]


def _about_blocks(candidate: Opened) -> list[str]:
    """GGUF keeps scales within its blocks, whose codes are always finite."""
    for path, weight in weights_of(candidate.pretrained).items():
        tensor = candidate.pretrained.tensors[path]
        if tensor.dtype in UNQUANTISED or math.isfinite(candidate.model.relative_error(weight)):
            continue
        if not np.isfinite(tensor.read()).all():
            return [f"There are NaN or infinite scales in the blocks of {tensor.name}. Quantise the model again."]
    return []


def _suspicions(candidate: Opened) -> Iterator[_Suspicion]:
    settings, quantized = candidate.pretrained.quantization, _worst_first(candidate, lambda scale: True)
    if gptq.is_gptq(settings):
        (key, stated), (_, other) = scales.zero_point_setting(settings), scales.other_zero_point_setting(settings)
        yield _Suspicion(
            scales.with_other_zero_points,
            quantized,
            f"Its zero points are one off, since they are not stored as {key} {stated} says",
            f"with {key} {other}",
        )
    lost = [weight for weight in quantized if not candidate.model.relative_error(weight) < _LOST]
    yield _Suspicion(scales.with_scales_inverted, lost, "Scales are stored inverted", "with their reciprocals")
    signed = _worst_first(candidate, lambda scale: scales.holds(scale, lambda x: x < 0))
    yield _Suspicion(scales.with_scales_positive, signed, "Negative scales flip weights", "without their signs")


def _tried(suspicion: _Suspicion, candidate: Opened, original: Checkpoint) -> str | None:
    if not suspicion.weights:
        return None
    mended = HeldAgainst(candidate.pretrained.reread(suspicion.reading), original)
    for weight in suspicion.weights[:_TRIED]:
        before, after = candidate.model.relative_error(weight), mended.relative_error(weight)
        if after < min(_MUCH_NEARER * before, 1):  # zeros would give 1
            return (
                f"{suspicion.fault}. {candidate.pretrained.tensors[weight.path].name} lies {percent(before)} from "
                f"the original's, and {percent(after)} {suspicion.when_mended}."
            )
    return None


def _about_zeros(candidate: Opened, original: Checkpoint) -> list[str]:
    weights = _worst_first(candidate, lambda scale: scales.holds(scale, lambda x: x == 0))
    if not weights:
        return []
    marked = candidate.pretrained.reread(scales.with_zero_scales_marked)
    originals = {ours.path: theirs for theirs, ours in counterparts(original, marked)}
    for weight in weights[:_TRIED]:
        meant = np.abs(original.read(originals[weight.path]).astype(np.float32))
        is_lost = np.isnan(marked.read(weight)) & (meant > _NEGLIGIBLE * np.sqrt(np.mean(np.square(meant))))
        if is_lost.any():
            return [
                f"Scales of zero wipe out {is_lost.sum():,} weights of {marked.tensors[weight.path].name} that are "
                "not small in the original. Quantise the model again."
            ]
    return []


def _worst_first(candidate: Opened, test: Callable[[Tensor], bool]) -> list[Weight]:
    """The weights that have a scale which passes the test."""
    tensors, error = candidate.pretrained.tensors, candidate.model.relative_error
    weights = weights_of(candidate.pretrained).values()
    found = [weight for weight in weights if any(map(test, scales.scales_of([tensors[weight.path]])))]
    return sorted(found, key=lambda weight: np.nan_to_num(error(weight), nan=0), reverse=True)
