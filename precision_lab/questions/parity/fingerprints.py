"""What is kept of a value: enough to know it again among another implementation's, in whatever layout."""

import math
from dataclasses import dataclass

import numpy as np

from precision_lab.numerics.masks import MASK_BELOW

_QUANTILES = (np.arange(62) + 0.5) / 62
_POWERS = 1.1 * 2.0 ** np.arange(-24, 16, 0.5)
_ANCHORS = np.concatenate([[-np.inf], -_POWERS[::-1], _POWERS])
_RUN = 8  # entries kept above each anchor
_SAMPLES = 256
_FLAT = 1e-9  # a value whose entries differ by less, as the sums of a softmax do, would match by accident


@dataclass(frozen=True)
class Fingerprint:
    """Zeros, masks and entries that are not finite are left out, as ports pad and mask in their own ways.

    `sketch` is the same in any order of the entries, and however often all are repeated. `runs` holds every entry from
    each anchor up to its `ends`, so that a part of the value can be known too. `samples` are at fixed places.
    """

    size: int
    sketch: np.ndarray
    spread: float
    runs: np.ndarray
    ends: np.ndarray
    samples: np.ndarray

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")
    def of(cls, x: np.ndarray) -> "Fingerprint | None":
        """None for a value that says nothing."""
        entries = np.sort(x[(x > MASK_BELOW) & (x < np.inf) & (x != 0)].astype(np.float64, copy=False), axis=None)
        if not entries.size:
            return None
        # The moments notice a change to a few entries, which leaves most quantiles as they were.
        moments = [entries.mean(), math.sqrt(np.square(entries).mean())]
        sketch = np.concatenate([entries[(_QUANTILES * entries.size).astype(int)], moments])
        is_single = x.size == 1
        spread = abs(entries[0]) if is_single else max(sketch[:-2].std(), (entries[-1] - entries[0]) / entries.size)
        if not _FLAT * moments[1] < spread < np.inf:
            return None
        places = np.searchsorted(entries, _ANCHORS)[:, None] + np.arange(_RUN)
        ends = np.concatenate([entries, [np.inf]])[places[:, -1].clip(max=entries.size)]
        return cls(entries.size, sketch, spread, entries[np.unique(places[places < entries.size])], ends, samples_of(x))

    def distance(self, other: "Fingerprint") -> float:
        """About the relative error between the two, or less."""
        return math.sqrt(np.square(self.sketch - other.sketch).mean()) / self.spread

    def factor_from(self, other: "Fingerprint", tolerance: float) -> float | None:
        """The number by which all of `other` is multiplied here, if there is one."""
        factor = self.sketch[-1] / other.sketch[-1]
        misfit = math.sqrt(np.square(self.sketch - factor * other.sketch).mean()) / self.spread
        return float(factor) if self.size > 4 and misfit <= tolerance else None

    def is_part_of(self, whole: "Fingerprint", tolerance: float) -> bool:
        """Whether `whole` has all its entries, as far as runs show, and too many of them for an accident."""
        slack = tolerance * max(self.spread, whole.spread)
        anchors = np.searchsorted(_ANCHORS, self.runs, side="right") - 1
        shown = self.runs[self.runs < whole.ends[anchors] - slack]
        is_accident = min(tolerance * whole.size, 1) ** len(np.unique(shown)) > 1e-7
        return not is_accident and bool((abs(whole.runs[nearest(whole.runs, shown)] - shown) <= slack).all())


def sample_places(size: int) -> np.ndarray:
    """Spread by the golden ratio, so that they keep step with no axis."""
    if size <= _SAMPLES:
        return np.arange(size)
    return (np.arange(_SAMPLES) * (math.sqrt(5) - 1) / 2 % 1 * size).astype(int)


def samples_of(x: np.ndarray) -> np.ndarray:
    return x.flat[sample_places(x.size)].astype(np.float64)


def nearest(ordered: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The place in `ordered` of the entry that is nearest to each of `wanted`."""
    above = np.searchsorted(ordered, wanted).clip(max=len(ordered) - 1)
    below = (above - 1).clip(min=0)
    return np.where(abs(ordered[above] - wanted) <= abs(ordered[below] - wanted), above, below)


def without_padding(x: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """With zeros at the padding of a [batch, time] mask, along each axis that is as long as time."""
    if mask is None or not x.ndim:
        return x
    if len(x) != len(mask):
        is_flattened = len(x) == mask.size
        return np.where(mask.reshape(-1, *[1] * (x.ndim - 1)), x, 0) if is_flattened else x
    for axis in range(1, x.ndim):
        if x.shape[axis] == mask.shape[1]:
            x = np.where(np.expand_dims(mask, [i for i in range(1, x.ndim) if i != axis]), x, 0)
    return x
