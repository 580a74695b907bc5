import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from precision_lab.devices.compiler import Backend
from precision_lab.errors import InputError
from precision_lab.numerics.chips import FP8, Chip
from precision_lab.numerics.conversion import IEEE
from precision_lab.numerics.formats import E4M3, FP32, FP64, NATIVE, Format
from precision_lab.numerics.tensor_cores import tensor_core_dot
from precision_lab.studies.accumulation.findings import DEVICE, brief, display, findings
from precision_lab.studies.accumulation.keys import Config
from precision_lab.studies.base import Context, Outcome
from precision_lab.studies.commands import next_step
from precision_lab.transforms.accumulators import Accumulator, NarrowAccumulator


class _Method(NamedTuple):
    """A way to find the dot product of each pair of rows."""

    name: str
    operands: Format
    dots: Callable[[np.ndarray, np.ndarray], Any]
    emulated: bool = True
    chip: str = ""


def run(config: Config, context: Context) -> Outcome:
    if FP64 in (config.format, *config.accumulators):
        raise InputError("fp64 is the exact answer here. Choose narrower formats.")
    methods, frames, rows = list(_methods(config, context.backend)), [], []
    for length in sorted(config.lengths):
        vectors = functools.cache(functools.partial(_vectors, config, length))
        for method in methods:
            a, b = vectors(method.operands)
            exact = np.einsum("tk,tk->t", a.astype(np.float64), b.astype(np.float64))
            dots, keys = np.asarray(method.dots(a, b), np.float64), {"accumulator": method.name, "length": length}
            frames.append(pd.DataFrame(keys | {"trial": range(config.trials), "dot": dots, "exact": exact}))
            about = {"emulated": method.emulated, "chip": method.chip, "operands": method.operands.name}
            rows.append(keys | about | _errors(dots, exact))
        context.progress(1 / len(config.lengths))
    summary = pd.DataFrame(rows)
    tables = {"summary": summary, "dots": pd.concat(frames, ignore_index=True)}
    purpose = "see what FP16 accumulators do to a model"
    steps = [next_step(purpose, "kl_vs_fp32", config, regimes=["fp16_naive", "fp16_pure"])]
    if config.terms == "normal" and summary.chip.any():
        steps.append(next_step("see what the chips lose of sums of one sign", "accumulation", config, terms="positive"))
    answer, details = findings(summary)
    return Outcome(tables, display(summary), answer, details=details, next_steps=steps, brief=brief(summary))


def _vectors(config: Config, length: int, fmt: Format) -> tuple[np.ndarray, np.ndarray]:
    """Trial t draws its two from NumPy's default_rng(2t) and default_rng(2t + 1)."""
    generators = map(np.random.default_rng, range(2 * config.trials))
    draws = np.array(
        [rng.standard_normal(length) if config.terms == "normal" else rng.random(length) for rng in generators]
    )
    draws = (draws if fmt in NATIVE else IEEE.apply(draws, fmt)).astype(fmt.dtype)
    return draws[0::2], draws[1::2]


def _methods(config: Config, backend: Backend) -> Iterator[_Method]:
    operands = config.format
    for accumulator in config.accumulators:
        if isinstance(accumulator, Chip):
            yield from _on_chip(accumulator, config)
            continue
        for every in config.accumulate_every if accumulator != FP32 else (1,):
            name = f"{accumulator} every {every}" if accumulator != FP32 else accumulator.name
            yield _Method(
                name, operands, backend.jit(functools.partial(_emulated, NarrowAccumulator(accumulator, every)))
            )

    def on_device(a: jax.Array, b: jax.Array, result: Format) -> jax.Array:
        """A matrix product, since that is what reaches a tensor core. Its diagonal holds the trials."""
        return jnp.matmul(a, b.T, preferred_element_type=result.dtype).diagonal()

    for result in dict.fromkeys([FP32, operands if operands in NATIVE else FP32]):
        name = DEVICE if result == FP32 else f"{DEVICE}, {result} result"
        yield _Method(name, operands, backend.jit(functools.partial(on_device, result=result)), emulated=False)


def _on_chip(chip: Chip, config: Config) -> Iterator[_Method]:
    """In the operands' format and in FP8. Where an instruction keeps fewer bits than FP32, also with promotion."""
    if config.changed(["accumulators"]):  # one that was asked for may not be left out in silence
        chip.instruction_for(config.format)
    wanted = [config.format] if config.format in FP8 else [config.format, E4M3]
    for fmt in (fmt for fmt in wanted if fmt in chip.operand_formats):
        is_short = chip.instruction_for(fmt).fraction_bits < FP32.mantissa_bits
        for every in (None, *config.promote_every) if is_short else (None,):
            name = chip.name if fmt == config.format else f"{chip} in {fmt}"
            name += f", promoted every {every}" if every else ""
            dot = functools.partial(tensor_core_dot, hardware=chip.name, format=fmt, promote_every=every)
            yield _Method(name, fmt, functools.partial(_padded, dot, max(config.lengths)), chip=chip.name)


def _padded(dot: Callable[..., jax.Array], length: int, *operands: np.ndarray) -> jax.Array:
    """Zeros take no part in a tensor core's sum, so one compilation serves every length."""
    return dot(*(np.pad(x.astype(np.float32), [(0, 0), (0, length - x.shape[1])]) for x in operands))


def _emulated(accumulator: Accumulator, a: jax.Array, b: jax.Array) -> jax.Array:
    return accumulator.dot(a.astype(FP32.dtype), b.astype(FP32.dtype), (((1,), (1,)), ((0,), (0,))))


def _errors(dots: np.ndarray, exact: np.ndarray) -> dict[str, float]:
    """`relative_error` is the errors' root mean square over that of the exact products, across the trials."""
    return {
        "relative_error": float(np.linalg.norm(dots - exact) / np.linalg.norm(exact)),
        "max_abs_error": abs(dots - exact).max(),
        "first_dot": dots[0],
        "first_exact": exact[0],
    }
