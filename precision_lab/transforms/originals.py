"""The digits that constants lose before tracing, read from a tracing of the same code in FP32."""

import collections
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from precision_lab.numerics.dtypes import is_narrow_float, is_wide_float
from precision_lab.numerics.formats import BF16, FP16
from precision_lab.transforms.walker import Handler, Interceptor, Operation, Value


class Originals:
    """An interceptor for the FP32 tracing, which notes its literals and the arrays that it closes over.

    JAX makes a 1 of 0.999 where it meets a BF16 array, and no later widening brings the digits back.
    """

    def __init__(self) -> None:
        self._literals: dict[Hashable, set[float]] = collections.defaultdict(set)
        self._tables: dict[int, Any] = {}
        self.restored: list[tuple[Operation, Any]] = []  # each reader so far, with what it was given back

    def __call__(self, handler: Handler, op: Operation, operands: Sequence[Value]) -> Sequence[Any]:
        for place, value in enumerate(operands):
            if value.literal is not None:
                for key in _uses(op, place):
                    self._literals[key].add(value.literal)
            elif is_known(value) and is_wide_float(value.array):
                self._tables[id(value.array)] = value.array
        return handler(op, operands)

    def restoring(self, where: Callable[[Operation], bool] = lambda op: True) -> Interceptor:
        """Gives operations their constants in full. Only one that is also widened can tell."""

        def intercept(handler: Handler, op: Operation, operands: Sequence[Value]) -> Sequence[Any]:
            if where(op):
                operands = [self._in_full(op, place, value) for place, value in enumerate(operands)]
            return handler(op, operands)

        return intercept

    def _in_full(self, op: Operation, place: int, value: Value) -> Value:
        if value.literal is not None:
            literal = self._literal(op, place, value.literal)
            original = None if literal is None else np.full(np.shape(value.array), literal, np.float32)
        else:
            original = self._table(value.array) if is_known(value) and is_narrow_float(value.array) else None
        if original is None:
            return value
        self.restored.append((op, original))
        return replace(value, array=original)

    @np.errstate(over="ignore")
    def _literal(self, op: Operation, place: int, narrowed: float) -> float | None:
        candidates = next((self._literals[key] for key in _uses(op, place) if key in self._literals), set())
        if narrowed in candidates:
            return None
        fitting = [x for x in sorted(candidates) if narrowed in (float(BF16.dtype.type(x)), float(FP16.dtype.type(x)))]
        return fitting[0] if fitting else None

    @np.errstate(over="ignore")
    def _table(self, narrowed: Any) -> Any:
        alike = (np.asarray(table) for table in self._tables.values() if table.shape == narrowed.shape)
        return next((table for table in alike if np.array_equal(table.astype(narrowed.dtype), narrowed)), None)


def is_known(value: Value) -> bool:
    """Whether its array was there before tracing."""
    return not isinstance(value.array, jax.core.Tracer)


def _uses(op: Operation, place: int) -> list[Hashable]:
    """By its line if that has such a use, since the FP32 code may be another function."""
    return [(op.line, op.primitive, place), (op.primitive, place)]
