"""Tensors as they were before the conversion. Each is made from the file's as it is read, a few rows at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from precision_lab.errors import InputError
from precision_lab.models.stored.experts import StackedExperts
from precision_lab.models.stored.gguf.blocks import experts_of
from precision_lab.models.stored.tensors import Decoded, Tensor


@dataclass(frozen=True)
class Rearranged(Decoded):
    """Its `bytes` are its share of those that the file spends, and its `dtype` is that of its first part."""

    rows_between: Callable[[int, int], np.ndarray] = field(compare=False)
    made_from: tuple[str, ...]

    @property
    def stored_names(self) -> tuple[str, ...]:
        return self.made_from

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        stop = self.shape[0] if stop is None else min(stop, self.shape[0])
        if stop <= start:
            return np.empty((0, *self.shape[1:]), np.float32)
        return np.ascontiguousarray(self.rows_between(start, stop))


def mapped(tensor: Tensor, change: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    """With a `change` that treats each row by itself."""
    shape = tensor.shape[0], *change(np.empty((0, *tensor.shape[1:]), np.float32)).shape[1:]
    return _view([tensor], shape, lambda start, stop: change(_floats(tensor, start, stop)))


def less_one(gain: Tensor) -> Tensor:
    """For a model that adds one to it. The file has already added it."""
    return mapped(gain, lambda values: values - 1)


def reordered(tensor: Tensor, order: np.ndarray) -> Tensor:
    _check_length(tensor, len(order))
    return _rows_of(tensor, order)


def with_columns_reordered(tensor: Tensor, order: np.ndarray) -> Tensor:
    _check_length(tensor, len(order), axis=-1)
    return mapped(tensor, lambda rows: rows[..., order])


def split(tensor: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """Into runs of so many rows."""
    _check_length(tensor, sum(counts))
    return [_rows_of(tensor, rows) for rows in np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])]


def concatenated(first: Tensor, second: Tensor) -> Tensor:
    _check_alike(first, second)
    count = first.shape[0]

    def rows_between(start: int, stop: int) -> np.ndarray:
        of_first = _floats(first, min(start, count), min(stop, count))
        return np.concatenate([of_first, _floats(second, max(start - count, 0), max(stop - count, 0))])

    return _view([first, second], (2 * count, *first.shape[1:]), rows_between)


def alternating(even: Tensor, odd: Tensor) -> Tensor:
    """With the columns of the two in turn."""
    _check_alike(even, odd)

    def rows_between(start: int, stop: int) -> np.ndarray:
        pairs = np.stack([_floats(even, start, stop), _floats(odd, start, stop)], axis=-1)
        return pairs.reshape(*pairs.shape[:-2], -1)

    return _view([even, odd], (*even.shape[:-1], 2 * even.shape[-1]), rows_between)


def transposed(matrix: Tensor) -> Tensor:
    return _view([matrix], matrix.shape[::-1], lambda start, stop: _floats(matrix, 0, matrix.shape[0]).T[start:stop])


def by_expert(*tensors: Tensor, make: Callable[..., Tensor] = lambda matrix: matrix) -> Tensor:
    """Of tensors [experts, outputs, inputs]. Each expert is what `make` gives for its matrices, and is read alone."""
    first = tensors[0]
    if len(first.shape) != 3:
        raise InputError(f"{first.name} has shape {first.shape}, and should have a matrix for each expert.")
    _check_alike(*tensors)
    experts = tuple(map(make, *map(experts_of, tensors)))
    shape, size = (len(experts), *experts[0].shape), sum(tensor.bytes for tensor in tensors)
    return StackedExperts(experts[0].name, first.path, first.dtype, shape, first.offset, size, experts)


def _rows_of(tensor: Tensor, order: np.ndarray) -> Tensor:
    def rows_between(start: int, stop: int) -> np.ndarray:
        wanted = order[start:stop]
        first, last = int(wanted.min()), int(wanted.max())
        return _floats(tensor, first, last + 1)[wanted - first]

    return _view([tensor], (len(order), *tensor.shape[1:]), rows_between)


def _check_length(tensor: Tensor, length: int, axis: int = 0) -> None:
    if tensor.shape[axis] != length:
        raise InputError(f"{tensor.name} has shape {tensor.shape}, but the metadata implies a length of {length}.")


def _check_alike(first: Tensor, *others: Tensor) -> None:
    for other in others:
        if other.shape != first.shape:
            raise InputError(f"{other.name} has shape {other.shape}, but {first.name} has {first.shape}.")


def _view(
    parts: Sequence[Tensor], shape: tuple[int, ...], rows_between: Callable[[int, int], np.ndarray]
) -> Rearranged:
    stored, values = sum(part.stored_bytes for part in parts), sum(math.prod(part.shape) for part in parts)
    name, first = " + ".join(part.name for part in parts), parts[0]
    share = stored * math.prod(shape) // values
    made_from = tuple(each for part in parts for each in part.stored_names)
    return Rearranged(name, first.path, first.dtype, shape, first.offset, share, rows_between, made_from)


def _floats(tensor: Tensor, start: int, stop: int) -> np.ndarray:
    return tensor.read(start, stop).astype(np.float32, copy=False)
