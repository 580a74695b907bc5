"""Compiling in haste. On a CPU such a program compiles about five times sooner, and runs as much slower."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax

from precision_lab.devices import compiler
from precision_lab.devices.canaries import Options, elementwise_canaries
from precision_lab.numerics.formats import BF16, FP16

_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
_CANDIDATES = [_UNOPTIMISED | {"xla_cpu_use_fusion_emitters": False}, _UNOPTIMISED]


def hasty_jit(fn: Callable[..., Any]) -> Any:
    """Strict `jit`, for a program with little work to do."""
    device = compiler.default_device()
    return compiler.jit(fn, compiler_options=hasty_options(device) if device.platform == "cpu" else None)


@functools.cache
def hasty_options(device: Any) -> Options:
    """The first that this JAX accepts on top of the strict ones, and under which the rounding canaries still pass."""
    canaries = [*elementwise_canaries(BF16), *elementwise_canaries(FP16)]
    for options in _CANDIDATES:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            if all(canary.run({**compiler.strict_options(device), **options})["passed"] for canary in canaries):
                return options
    return {}
