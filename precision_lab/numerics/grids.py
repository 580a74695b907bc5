"""Sets of values that are no floating-point format, and mean something only under a scale."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Integers:
    """From −2ⁿ⁻¹ to 2ⁿ⁻¹ − 1."""

    bits: int

    @property
    def min(self) -> float:
        return -(2.0 ** (self.bits - 1))

    @property
    def max(self) -> float:
        """What a block's largest magnitude is scaled to: half the grid's width, as in compressed-tensors."""
        return 2 ** (self.bits - 1) - 0.5

    def nearest(self, x: Any) -> Any:
        xp = x.__array_namespace__()
        return xp.clip(xp.round(x), self.min, -self.min - 1)

    def __str__(self) -> str:
        return f"int{self.bits}"


@dataclass(frozen=True)
class Codebook:
    name: str
    levels: tuple[float, ...]  # rising

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def max(self) -> float:
        return self.levels[-1]

    def nearest(self, x: Any) -> Any:
        """A tie goes down."""
        xp, levels = x.__array_namespace__(), np.array(self.levels, np.float32)
        found = levels[0]
        for lower, upper in itertools.pairwise(levels):
            found = xp.where(x > (lower + upper) / 2, upper, found)
        return found

    def __str__(self) -> str:
        return self.name


Grid = Integers | Codebook

# QLoRA's NormalFloat: quantiles of the normal distribution, with an exact zero.
NF4 = Codebook("nf4", (
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
))  # fmt: skip

GRIDS: dict[str, Grid] = {f"int{bits}": Integers(bits) for bits in range(2, 9)} | {"nf4": NF4}
