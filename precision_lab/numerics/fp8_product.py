"""A product that hands the device FP8 operands, and applies their scales to its FP32 result."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from precision_lab.numerics.formats import Format
from precision_lab.numerics.quantizer import Quantizer


class Factor(NamedTuple):
    """An operand. As in an einsum, each axis has a letter, and one that the result lacks is summed."""

    values: jax.Array  # in an FP8 dtype
    multipliers: jax.Array  # with the same axes, of length one wherever a scale spans them
    letters: str


def factor(quantizer: Quantizer, x: jax.Array, letters: str) -> Factor:
    """`x` with the very values that emulation gives it. Its encoding may have no blocks."""
    assert quantizer.encoding and not quantizer.encoding.block and isinstance(quantizer.encoding.format, Format)
    values, multipliers, _ = quantizer.quantize(x)
    multipliers = jnp.reshape(multipliers, jnp.shape(multipliers)[::2] or (1,) * x.ndim)
    return Factor(values.reshape(x.shape).astype(quantizer.encoding.format.dtype), multipliers, letters)


def fp8_product(a: Factor, b: Factor, letters: str) -> jax.Array:
    """The product whose axes are `letters`.

    A scale must be the same all along the device's sum. A weight's gradient adds up windows that each have their
    own, so there each window gets a product of its own, and those are scaled and added in FP32.
    """
    varying = {letter for f in (a, b) for letter, n in zip(f.letters, f.multipliers.shape, strict=True) if n > 1}
    shared = [letter for letter in a.letters if letter in b.letters]
    batch = [letter for letter in shared if letter in letters or letter in varying]
    summed = [letter for letter in shared if letter not in batch]
    made = [*batch, *(letter for letter in a.letters + b.letters if letter not in shared)]

    numbers = tuple((_places(axes, a.letters), _places(axes, b.letters)) for axes in (summed, batch))
    # At any lower precision, XLA lets cuBLAS keep the whole sum in the tensor cores' narrow accumulators.
    result = jax.lax.dot_general(a.values, b.values, numbers, jax.lax.Precision.HIGHEST, jnp.float32)  # type: ignore[arg-type]
    for each in (a, b):  # one at a time, since the product of two multipliers may overflow
        kept = [letter for letter in made if letter in each.letters]
        multipliers = _arranged(each.multipliers, each.letters, kept)
        result /= jnp.expand_dims(multipliers, [i for i, letter in enumerate(made) if letter not in kept])
    return _arranged(result, made, letters)


def _arranged(x: jax.Array, letters: Sequence[str], wanted: Sequence[str]) -> jax.Array:
    """`x` with the axes `wanted`, summed along any other."""
    x = x.sum([i for i, letter in enumerate(letters) if letter not in wanted])
    return x.transpose(_places(wanted, [letter for letter in letters if letter in wanted]))


def _places(some: Sequence[str], letters: Sequence[str]) -> list[int]:
    return [letters.index(letter) for letter in some]
