"""The operations at which a function's weights first meet its data."""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from precision_lab.numerics.dtypes import is_float
from precision_lab.transforms.primitives import Kind, Origin
from precision_lab.transforms.walker import Handler, Interceptor, Operation, Value


class Use(NamedTuple):
    key: str  # of the weight
    turn: int  # among that weight's uses


# Is shown an operation with its operands and its result, and gives the result that the function goes on with.
Visit = Callable[[Use, Operation, Sequence[Value], Any], Any]


def at_each_use(weights: Mapping[str, Any], visit: Visit) -> Interceptor:
    """For one walk of a function that is given these very arrays.

    A weight is followed through whatever reads no data, such as a transpose or Gemma's 1 + w, but not into a loop.
    """
    followed = {id(array): (key, array) for key, array in weights.items()}  # holding an array keeps its id its own
    turns: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)

    def is_data(value: Value) -> bool:
        return id(value.array) not in followed and value.origin is not Origin.CONSTANT

    def intercept(handler: Handler, op: Operation, operands: Sequence[Value]) -> Sequence[Any]:
        results = handler(op, operands)
        keys = [followed[id(value.array)][0] for value in operands if id(value.array) in followed]
        if not keys or not is_float(results[0]):
            return results
        if op.kind is Kind.LOOKUP or any(map(is_data, operands)):
            return [visit(Use(keys[0], next(turns[keys[0]])), op, operands, results[0]), *results[1:]]
        followed.update({id(array): (keys[0], array) for array in results})
        return results

    return intercept
