"""Which weights are the matrices of hidden layers, which Muon is meant for. Embeddings and the head are not."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from precision_lab.gradients.backward import Params
from precision_lab.models.staged import Architecture, weights_of
from precision_lab.transforms.primitives import Kind
from precision_lab.transforms.walker import Operation, flow

# By name, the axis of its inputs: -1 or -2. The other of the two is that of its outputs.
HiddenMatrices = Mapping[str, int]


def hidden_in_model(model: Architecture) -> HiddenMatrices:
    weights = weights_of(model).values()
    layers = [weight.path for weight in weights if weight.role in ("linear", "cross", "experts")]
    return {path: -1 for path in layers if path != model.head.weight.path}


@dataclass(frozen=True)
class _Flow:
    """Each is a set of matrices, by their names and an axis."""

    matrices: frozenset[tuple[str, int]] = frozenset()  # that the value is, with the axis that now comes last
    latest: frozenset[tuple[str, int]] = frozenset()  # of the last layers on the way to it, with the axis of inputs

    def __or__(self, other: "_Flow") -> "_Flow":
        return _Flow(self.matrices | other.matrices, self.latest | other.latest)


def hidden_in_function(predict: Callable[[Params], Any], params: Params) -> HiddenMatrices:
    """Those that multiply something, are not looked up, and have another layer between them and each output."""
    multiplied: dict[str, int] = {}
    looked_up: set[str] = set()

    def after(op: Operation, operands: Sequence[_Flow]) -> _Flow:
        known = functools.reduce(operator.or_, operands, _Flow())
        if op.kind is Kind.LOOKUP:
            looked_up.update(name for name, _ in operands[0].matrices)
        if op.primitive == "dot_general" and known.matrices:
            summed = op.params["dimension_numbers"][0]
            layers = {
                name: last if axes == (1,) else _other(last)
                for operand, axes in zip(operands, summed, strict=True)
                for name, last in operand.matrices
            }
            multiplied.update(layers)
            return _Flow(latest=frozenset(layers.items()))
        if op.primitive == "transpose" and tuple(op.params["permutation"]) == (1, 0):
            return _Flow(frozenset((name, _other(last)) for name, last in known.matrices), known.latest)
        is_same_matrix = op.kind is not Kind.LOOKUP and not known.latest and op.results and op.results[0].ndim == 2
        return known if is_same_matrix else _Flow(latest=known.latest)

    inputs = [_Flow(frozenset([(name, -1)] if params[name].ndim == 2 else [])) for name in sorted(params)]
    outputs = flow(jax.make_jaxpr(predict)(params), inputs, after, lambda constant: _Flow())
    heads = {name for output in outputs for name, _ in output.latest}
    return {name: axis for name, axis in multiplied.items() if name not in heads | looked_up}


def _other(axis: int) -> int:
    return -2 if axis == -1 else -1
