"""How far a candidate's weights lie from the original's, noted while a pass reads them anyway."""

import math
from collections import defaultdict

import numpy as np

from precision_lab.devices.instructions import VALUES_IN_CACHE
from precision_lab.models.staged import StagedModel, Weight, counterparts

_VALUES_AT_ONCE = 2 * VALUES_IN_CACHE  # of float32


class HeldAgainst:
    """`model` as a `StagedModel` that also compares what is read of it with `original`.

    Decoding is most of what a candidate costs, so no weight is decoded a second time for this.
    """

    def __init__(self, model: StagedModel, original: StagedModel) -> None:
        self.stages, self.head, self.module_name = model.stages, model.head, model.module_name
        self.unwatched, self._original = model, original
        self._originals: dict[str, Weight] = {}
        for expected, weight in counterparts(original, model):
            self._originals.setdefault(weight.path, expected)
        self._squares: dict[str, dict[range, np.ndarray]] = defaultdict(dict)  # by path, and then by rows

    def read(self, weight: Weight, rows: slice | np.ndarray = slice(None)) -> np.ndarray:
        values = self.unwatched.read(weight, rows)
        if weight.path in self._originals and isinstance(rows, slice):
            seen, span = self._squares[weight.path], _all_rows(weight)[rows]
            if span and span not in seen:
                seen[span] = _squares(values, self._original.read(self._originals[weight.path], rows))
        return values

    def relative_error(self, weight: Weight) -> float:
        """‖W − W₀‖ / ‖W₀‖ over the whole of one of its weights, in the Frobenius norm."""
        seen, count = self._squares[weight.path], len(_all_rows(weight))
        if sorted(row for span in seen for row in span) != list(range(count)):  # an embedding is only looked up
            seen.clear()
            step = max(1, 2**6 * _VALUES_AT_ONCE // math.prod(weight.shape[1:]))
            for start in range(0, count, step):
                self.read(weight, slice(start, start + step) if count > step else slice(None))
        error, length = np.sum([seen[span] for span in sorted(seen, key=min)], axis=0)
        return 0.0 if error == 0 else math.sqrt(error / length) if length else math.inf


def _all_rows(weight: Weight) -> range:
    """A scalar counts as one."""
    return range(weight.shape[0] if weight.shape else 1)


@np.errstate(over="ignore", invalid="ignore")
def _squares(values: np.ndarray, original: np.ndarray) -> np.ndarray:
    """The sums of the squares of the difference, and of `original`."""
    values, original, total = np.ravel(values), np.ravel(original), np.zeros(2)
    for start in range(0, len(values), _VALUES_AT_ONCE):
        part, expected = (x[start : start + _VALUES_AT_ONCE].astype(np.float32, copy=False) for x in (values, original))
        total += [np.einsum("i,i", x, x) for x in (part - expected, expected)]
    return total
