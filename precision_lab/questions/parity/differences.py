"""Simple differences between the two sides, where they part. Each is checked on their values before it is reported."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from precision_lab.numerics.masks import MASK_BELOW, fill_of
from precision_lab.questions.parity.constants import Array, Number
from precision_lab.questions.parity.layouts import relative_gap
from precision_lab.questions.parity.matching import Matches, Values
from precision_lab.questions.parity.sharing import Change, Terms
from precision_lab.transforms.primitives import Kind, kind_of
from precision_lab.transforms.steps import Key, Step

_NEAR = 8  # so many values from the first that is lost are looked at
_MOST_FACTORS = 3  # each is tried by a run
_IN_PROPORTION = 1e-5
_TABLES_AGREE = 1e-2  # as they do in BF16


@dataclass(frozen=True)
class OtherNumber:
    candidate: float
    reference: float


@dataclass(frozen=True)
class Factor:
    factor: float  # the candidate's values over the reference's


@dataclass(frozen=True)
class LoneWeight:
    is_the_references: bool
    shape: tuple[int, ...]


@dataclass(frozen=True)
class OtherPadding:
    candidate: tuple[tuple[int, int], ...]
    reference: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Shifted:
    what: str  # mask, table or output


@dataclass(frozen=True)
class OtherTable:
    """One that the candidate computes from no input, as RoPE's cosines are."""


@dataclass(frozen=True)
class Transposed:
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Reordered:
    is_output: bool  # or else the operands are


Difference = OtherNumber | Factor | LoneWeight | OtherPadding | Shifted | OtherTable | Transposed | Reordered


@dataclass(frozen=True)
class Parted:
    """One side, with the values that it has lost for good. There is at least one."""

    values: Values
    matches: Matches
    lost: Sequence[Step]
    terms: Terms

    def numbers(self, step: Step) -> list[Number]:
        return [self.terms.constants.numbers[key] for key in step.constants if key in self.terms.constants.numbers]

    def arrays(self, step: Step) -> list[Array]:
        return [self.terms.constants.arrays[key] for key in step.constants if key in self.terms.constants.arrays]

    @property
    def operands(self) -> list[Step]:
        """Those of the first lost value that have fingerprints."""
        return [step for step in self.lost[0].parents if step in self.matches]

    @property
    def lone_arrays(self) -> list[Array]:
        return list(filter(self.terms.lacks_counterpart, self.arrays(self.lost[0])))

    @property
    def tables(self) -> list[np.ndarray]:
        return [x.entries for step in self.lost[:_NEAR] for x in self.arrays(step) if x.entries is not None]


@dataclass(frozen=True)
class Mending:
    """A change to the candidate that would undo a difference: to some constants, or to the size of some values."""

    changes: Mapping[Key, Change] = field(default_factory=dict)
    factors: Mapping[Key, float] = field(default_factory=dict)


def at_parting(reference: Parted, candidate: Parted, helps: Callable[[Mending], bool]) -> Difference | None:
    """`helps` runs the candidate with a mending, and tells whether it then agrees past the parting."""
    expected, found = reference.lost[0], candidate.lost[0]
    is_alike = expected.place.op == found.place.op and _read_the_same(reference, candidate)
    if is_alike and expected.padding and found.padding and expected.padding != found.padding:
        return OtherPadding(found.padding, expected.padding)
    if seen := _shift(reference, candidate) or _lone_weight(reference, candidate):
        return seen
    for difference, mending in _suspicions(reference, candidate):
        if helps(mending):
            return difference
    if is_alike and found.place.op == "dot_general" and not (candidate.lone_arrays or reference.lone_arrays):
        return Reordered(is_output=False)
    return OtherTable() if _reads_other_table(reference, candidate) else None


def in_outputs(expected: np.ndarray, found: np.ndarray, tolerance: float) -> Difference | None:
    if _is_shifted(expected, found, tolerance):
        return Shifted("output")
    is_reordered = relative_gap(np.sort(expected, axis=None), np.sort(found, axis=None)) <= tolerance
    return Reordered(is_output=True) if is_reordered else None


def _suspicions(reference: Parted, candidate: Parted) -> Iterator[tuple[Difference, Mending]]:
    expected, found = reference.lost[0], candidate.lost[0]
    if expected.place.op == found.place.op:
        for mine, theirs in zip(candidate.numbers(found), reference.numbers(expected), strict=False):
            if not math.isclose(wrong := candidate.terms.value_of(mine), right := reference.terms.value_of(theirs)):
                changes = {mine.key: functools.partial(np.full_like, fill_value=right, dtype=np.float64)}
                yield OtherNumber(wrong, right), Mending(changes)
    for factor in _factors(reference, candidate):
        yield Factor(factor), Mending(factors={found.key: 1 / factor})
    for weight in candidate.arrays(found) if kind_of(found.place.op) is Kind.MATMUL else ():
        if len(weight.shape) == 2 and weight.shape[0] == weight.shape[1]:
            yield Transposed(weight.shape), Mending({weight.key: np.matrix_transpose})


def _read_the_same(reference: Parted, candidate: Parted) -> bool:
    """Whether the operands of the two first lost values hold the same entries, in whatever order."""
    expected, found = reference.operands, candidate.operands

    def agree(mine: Step, theirs: Step) -> bool:
        tolerance = candidate.values.tolerance(mine, reference.values, theirs)
        return candidate.values[mine].distance(reference.values[theirs]) <= tolerance

    return len(expected) == len(found) and any(
        all(map(agree, found, turn)) for turn in itertools.permutations(expected[:3])
    )


def _lone_weight(reference: Parted, candidate: Parted) -> LoneWeight | None:
    for side, other in [(reference, candidate), (candidate, reference)]:
        weights = [x for x in side.lone_arrays if x.stored_as is not None]
        # A weight that the other side holds folded into another would have an array with no counterpart there.
        if weights and kind_of(side.lost[0].place.op) is Kind.ARITHMETIC and not other.lone_arrays:
            return LoneWeight(side is reference, weights[0].shape)
    return None


def _factors(reference: Parted, candidate: Parted) -> list[float]:
    """Either side may scale in several steps, so each is taken between the last two values that are in proportion."""

    def factor(found: Step, expected: Step) -> float | None:
        tolerance = candidate.values.tolerance(found, reference.values, expected)
        return candidate.values[found].factor_from(reference.values[expected], min(tolerance, _IN_PROPORTION))

    near, others = ([*side.operands, *side.lost[:_NEAR]] for side in (candidate, reference))
    lasts = dict.fromkeys(partners[-1] for a in near if (partners := [b for b in others if factor(a, b)]))
    factors = [[found for step in near if (found := factor(step, last))][-1] for last in lasts]
    return [each for each in factors if abs(each - 1) > _IN_PROPORTION][:_MOST_FACTORS]


def _shift(reference: Parted, candidate: Parted) -> Shifted | None:
    expected, found = (list(map(_as_table, side.tables)) for side in (reference, candidate))
    for table in found:
        alike = [other for other in expected if (other.shape, other.dtype) == (table.shape, table.dtype)]
        is_mask = table.dtype == bool
        if is_mask:  # which may be true where a key is seen, or where it is hidden
            alike += [~other for other in alike]
        tolerance = 0 if is_mask else _TABLES_AGREE
        is_known = any(relative_gap(other, table) <= tolerance for other in alike)
        if not is_known and any(_is_shifted(other, table, tolerance) for other in alike):
            return Shifted("mask" if is_mask else "table")
    return None


def _reads_other_table(reference: Parted, candidate: Parted) -> bool:
    """Tables are held against each other by their magnitudes' quantiles, which no layout or repetition moves."""

    def quantiles(side: Parted, steps: Sequence[Step]) -> list[np.ndarray]:
        arrays = (x for step in steps for x in side.arrays(step) if x.stored_as is None and not x.is_plain)
        entries = (abs(x.entries.astype(np.float64)) for x in arrays if x.entries is not None)
        return [np.quantile(x, np.linspace(0, 1, 101), method="inverted_cdf") for x in entries]

    expected, found = quantiles(reference, reference.lost[:_NEAR]), quantiles(candidate, candidate.lost[:1])
    return bool(expected) and any(all(relative_gap(a, b) > _TABLES_AGREE for a in expected) for b in found)


def _as_table(x: np.ndarray) -> np.ndarray:
    """Without the axes along which it only repeats. A mask that is added becomes a boolean one."""
    if x.dtype != bool:
        x = x.astype(np.float64)
        x = x > MASK_BELOW if fill_of(x) else x
    while x.ndim > 1 and (x == x[0]).all():
        x = x[0]
    return x.squeeze()


def _is_shifted(expected: np.ndarray, found: np.ndarray, tolerance: float) -> bool:
    lines = [(np.moveaxis(expected, axis, 0), np.moveaxis(found, axis, 0)) for axis in range(expected.ndim)]
    return any(
        min(relative_gap(a[1:], b[:-1]), relative_gap(a[:-1], b[1:])) <= tolerance for a, b in lines if len(a) > 2
    )
