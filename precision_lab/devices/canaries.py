"""Small programs with known answers, which a compiler gets wrong when it does not compute as asked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from precision_lab.devices.contraction import jit_with
from precision_lab.numerics.formats import BF16, FP16, FP32, FP64, Format

SIZE = 4096  # smaller arrays escape the fusions that drop roundings

Options = Mapping[str, Any]


@dataclass(frozen=True)
class Canary:
    """`program` reads arrays filled with `inputs`, and each value of its result must be `expected`."""

    name: str
    format: Format
    program: Callable[..., jax.Array]
    inputs: tuple[np.ndarray, ...]
    expected: float

    def run(self, options: Options) -> dict[str, Any]:
        result = execute(self.program, self.inputs, options)
        wrong = result[result != self.expected]
        return {
            "name": self.name,
            "format": self.format.name,
            "expected": repr(float(self.expected)),
            "got": repr(float(wrong[0] if wrong.size else self.expected)),
            "passed": not wrong.size,
        }


def execute(program: Callable[..., jax.Array], inputs: Sequence[np.ndarray], options: Options) -> np.ndarray:
    """The flattened result of `program` on the default device, even in the middle of someone's trace."""
    with jax.enable_x64(any(x.dtype == FP64.dtype for x in inputs)):
        compiled = jit_with(options, program).lower(*inputs).compile()
        return np.asarray(compiled(*inputs)).astype(np.float64).ravel()


def full(value: float, fmt: Format, shape: tuple[int, ...] = (SIZE,)) -> np.ndarray:
    return np.full(shape, value, fmt.dtype)


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    """A matrix product as `autocast` asks for it."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST, preferred_element_type=a.dtype)


def rounding_canaries(fmt: Format) -> list[Canary]:
    if fmt not in (BF16, FP16):
        return []
    step = fmt.epsilon
    last_integer = 2 / step  # adding 1 to it is a tie, which rounds back down
    big = 2.0 ** (fmt.max_exponent - 7)
    canaries: list[tuple[str, Callable[..., jax.Array], list[np.ndarray], float]] = [
        ("a round trip rounds", lambda x: x.astype(fmt.dtype).astype(x.dtype).sum(), [full(1 + step / 8, FP32)], SIZE),
        ("a square is rounded", lambda x: (x * x).astype(FP32.dtype), [full(1 + step, fmt)], 1 + 2 * step),
        ("additions keep their order", lambda x: (x + 1) + 1, [full(last_integer, fmt)], last_integer),
        ("an overflow is kept", lambda x: x * 1024 / 1024, [full(big, fmt)], np.inf),
    ]
    if fmt == FP16:  # the reciprocal of 1e-5 overflows
        canaries.append(("a division stays one", lambda x: x / 1e-5, [full(0, fmt)], 0))
    return [Canary(name, fmt, program, tuple(inputs), answer) for name, program, inputs, answer in canaries]


def fusion_canaries(fmt: Format) -> list[Canary]:
    """For devices with 16-bit arithmetic of their own, which may contract two operations into one."""
    if fmt not in (BF16, FP16):
        return []
    step = fmt.epsilon
    inputs = full(1 + step, fmt), full(1 + 2 * step, fmt)
    return [Canary("a square is rounded before a difference", fmt, lambda x, y: x * x - y, inputs, 0)]


def library_canaries(fmt: Format) -> list[Canary]:
    """For devices whose matmul kernels may round the parts of a long sum, or take over the operation that follows."""
    if fmt not in (BF16, FP16):
        return []
    step = fmt.epsilon
    # However the sum is cut, the part that holds the odd term is too large to keep it in 16 bits.
    terms = full(1, fmt, (16, SIZE))
    terms[:, SIZE // 2 :], terms[:, 0] = -1, 1 + step
    diagonal = np.eye(64, dtype=fmt.dtype) * full(1 + step, fmt, (64, 64))
    operands = full(1 + step, fmt, (64, 64)), diagonal, full(-1 - 2 * step, fmt, (64, 64))

    ties = full(0, fmt, (64, 64))  # each row sums to a tie, which rounds down to 1
    ties[:, 0], ties[:, 1] = 1, step / 2
    summing = ties, full(1, fmt, (64, 64))

    return [
        Canary("matmul keeps partial sums wide", fmt, product, (terms, full(1, fmt, (SIZE, 16))), step),
        Canary("matmul is rounded before its bias", fmt, lambda a, b, bias: product(a, b) + bias, operands, 0),
        Canary("matmul is rounded before its scale", fmt, lambda a, b: product(a, b) * 1.5, summing, 1.5),
    ]


def elementwise_canaries(fmt: Format) -> list[Canary]:
    return [*rounding_canaries(fmt), *fusion_canaries(fmt)]


def accelerator_canaries(fmt: Format) -> list[Canary]:
    return [*elementwise_canaries(fmt), *library_canaries(fmt)]


def matmul_canaries(fmt: Format) -> list[Canary]:
    last_bit = (full(1 + fmt.epsilon, fmt, (64, 64)), np.eye(64, dtype=fmt.dtype))
    ones = (full(1, fmt, (16, SIZE)), full(1, fmt, (SIZE, 16)))
    canaries = [Canary("matmul reads every bit", fmt, product, last_bit, 1 + fmt.epsilon)]
    if fmt.bits < 32:
        canaries.append(Canary("matmul accumulates widely", fmt, product, ones, SIZE))
    return canaries
