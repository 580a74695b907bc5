"""Which equations a framework with fused kernels would run as one.

A kernel is known by a marker, by a role, or by the library function that the equation was traced in.
It is never guessed from the arithmetic: `x @ w + b`, written out, is two kernels in PyTorch too.
"""

import functools
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

from precision_lab.numerics.sites import Site
from precision_lab.transforms.markers import kernel_marked
from precision_lab.transforms.walker.frames import frames_of
from precision_lab.transforms.walker.values import Operation

_FUSED = re.compile(
    r"^jax/.*:([cgs]?elu|glu|leaky_relu|mish|(hard_)?silu|(hard|log)_sigmoid|(log_)?softmax|soft_sign|softplus)$"
    r"|^jax/.*:(squareplus|sparse_plus|sparse_sigmoid)$"
    r"|^(jax|flax|equinox)/.*:dot_product_attention$"
    r"|^(flax|equinox)/.*(?P<linear>linear|conv)\.py:_?(Dense|Linear|Conv|Einsum)\w*\.__call__$"
)
_STATISTICS = re.compile(r"^jax/.*:_?(nan)?(mean|var|std)$")


class Kernel(NamedTuple):
    call: Hashable  # the same for all its equations, and for those of its gradient
    is_linear: bool = False  # it has one product, so a second one begins another kernel


@functools.cache
def _fused(frame: str) -> re.Match[str] | None:
    return _FUSED.search(frame)


def kernel_of(eqn: Any, site: Site) -> Kernel | None:
    if marked := kernel_marked(str(eqn.source_info.name_stack)):
        return Kernel(marked, is_linear=marked[-1].endswith("linear"))
    if {"scores", "softmax"} & set(site.roles):
        return Kernel("attention")
    frames = frames_of(eqn)
    for depth, (frame, _) in enumerate(frames):
        if match := _fused(frame):
            return Kernel((site.scope, frame, *frames[:depth]), is_linear=bool(match["linear"]))
    return None


def is_in_library_function(eqn: Any) -> bool:
    """Whether it is part of a stock activation, attention or linear layer."""
    return any(_fused(frame) for frame, _ in frames_of(eqn))


def is_in_statistic(op: Operation) -> bool:
    """Whether it is part of a mean or a variance, which JAX computes in FP32 whatever the dtype of its input."""
    return any(_STATISTICS.search(frame) for frame, _ in frames_of(op.equation))
