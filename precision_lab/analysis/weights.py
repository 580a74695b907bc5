"""What a cast would do to stored values, counted exactly. It runs on the host, where nothing flushes subnormals."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from precision_lab.devices.instructions import VALUES_IN_CACHE
from precision_lab.numerics.formats import Format

COUNTS = ("overflow", "below_normal", "to_zero", "changed")

_EXPONENT_BITS = np.uint64(0x7FF << 52)


@np.errstate(over="ignore", invalid="ignore")
def count_casts(chunks: Iterable[np.ndarray], formats: Sequence[Format]) -> list[dict[str, Any]]:
    """For each format, how many of the elements in `chunks` a cast to nearest, ties to even, would harm.

    `overflow` counts those that round beyond the largest finite value, `below_normal` the nonzero ones
    under the smallest normal, `to_zero` those of them that become zero, and `changed` all that differ
    afterwards. Elements stored as NaN or infinity count in `nonfinite` and `elements` alone.
    """
    counts = np.zeros((len(formats), len(COUNTS)), np.int64)
    elements, nonfinite, largest = 0, 0, 0.0
    for values, repeats in _tallied(chunks):
        sizes = abs(values.astype(np.float64))
        is_finite = np.isfinite(sizes)
        sizes[~is_finite] = 0
        elements += len(sizes) if repeats is None else int(repeats.sum())
        nonfinite += _count(~is_finite, repeats)
        largest = float(sizes.max(initial=largest))
        counts += [[_count(fate, repeats) for fate in _fates(sizes, fmt)] for fmt in formats]
    shared = {"elements": elements, "max_abs": largest}
    return [
        {"format": fmt.name, **shared, **dict(zip(COUNTS, row, strict=True)), "nonfinite": nonfinite}
        for fmt, row in zip(formats, counts.tolist(), strict=True)
    ]


def _fates(sizes: np.ndarray, fmt: Format) -> tuple[np.ndarray, ...]:
    """Masks in the order of `COUNTS`. Steps are powers of two, so only `rint` rounds."""
    binade = (sizes.view(np.uint64) & _EXPONENT_BITS).view(np.float64)
    step = np.maximum(binade, fmt.smallest_normal) * fmt.epsilon
    rounded = np.rint(sizes / step) * step
    overflow, below_normal = rounded > fmt.max, (sizes > 0) & (sizes < fmt.smallest_normal)
    return overflow, below_normal, below_normal & (rounded == 0), overflow | (rounded != sizes)


def _tallied(chunks: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Values, and how often each occurs if not once. A narrow type has few values, so each is judged once."""
    tallies: dict[np.dtype, np.ndarray] = {}
    for chunk in chunks:
        if chunk.itemsize > 2:
            yield from (
                (chunk[start : start + VALUES_IN_CACHE], None) for start in range(0, len(chunk), VALUES_IN_CACHE)
            )
        else:
            tally = np.bincount(chunk.view(f"u{chunk.itemsize}"), minlength=256**chunk.itemsize)
            tallies[chunk.dtype] = tallies.get(chunk.dtype, 0) + tally
    for dtype, tally in tallies.items():
        codes = np.flatnonzero(tally)
        yield codes.astype(f"u{dtype.itemsize}").view(dtype), tally[codes]


def _count(mask: np.ndarray, repeats: np.ndarray | None) -> int:
    return int(np.count_nonzero(mask) if repeats is None else repeats[mask].sum())
