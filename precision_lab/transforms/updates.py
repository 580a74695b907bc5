"""Which results of a function are new values of its arguments, as a train step's weights are. No name is read."""

import enum
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from precision_lab.numerics.dtypes import is_float
from precision_lab.numerics.sites import OPTIMIZER
from precision_lab.transforms.primitives import Kind
from precision_lab.transforms.walker import Operation, flow, is_in_apply_updates

_ADDING = ("add", "sub", "scatter-add", "scatter-sub")
_SCALING = ("mul", "div")
_CHOOSING = ("select_n", "max", "min", "clamp", "concatenate", "stack", "dynamic_update_slice", "scatter")

_TABLE = 1  # the bit of any array that the function closes over. Those of its arguments follow


class Proof(enum.IntEnum):
    """What shows that a result is an update. A later one says more."""

    NONE = enum.auto()  # it is an argument plus something, as a residual block's result is too
    GRADIENT = enum.auto()  # it takes in a gradient, or is made in the role `optimizer`
    DIFFERENTIATED = enum.auto()  # and a gradient reads that argument, so it is a weight and no optimizer's state
    APPLIED = enum.auto()  # Optax has added it to the weights


@dataclass(frozen=True)
class Update:
    """A result may be the new value of the argument at `place`. Only their values can tell whether it is."""

    place: int
    proof: Proof
    line: str  # at which something was last added to it


@dataclass(frozen=True)
class _Flow:
    """What is known of a value. Each set of arguments is an integer, with a bit for each."""

    reads: int = 0
    follows: int = 0  # those that reach it by no product, and not by way of a gradient
    holds: int = 0  # those of them that were only scaled by a number, and added to
    differentiated: int = 0  # those that a gradient in it reads
    has_gradient: bool = False
    has_product: bool = False
    is_declared: bool = False
    is_applied: bool = False
    line: str = ""

    def __or__(self, other: "_Flow") -> "_Flow":
        theirs = vars(other)
        joined = {name: fact | theirs[name] for name, fact in vars(self).items() if name != "line"}
        return _Flow(**joined, line=self.line or other.line)


def possible_updates(
    fn: Callable[[Sequence[Any]], Mapping[str, Any]], arrays: Sequence[Any], parameters: int
) -> dict[str, list[Update]]:
    """For each of the named results of `fn(arrays)` that has any. So many of the first `arrays` are its parameters."""
    jaxpr, results = jax.make_jaxpr(fn, return_shape=True)(arrays)
    shapes = {x.shape for x in arrays if is_float(x)}
    if not any(is_float(y) and y.shape in shapes for y in results.values()):
        return {}

    bits = [_TABLE << (1 + place) for place in range(len(arrays))]
    inputs = [_Flow(bit, bit, bit) if is_float(x) else _Flow(bit) for bit, x in zip(bits, arrays, strict=True)]
    flows = flow(jaxpr, inputs, _after, lambda constant: _Flow(_TABLE if getattr(constant, "shape", ()) else 0))

    def updates_by(result: Any, known: _Flow) -> list[Update]:
        alike = [place for place, x in enumerate(arrays) if x.shape == result.shape]
        proofs = {place: _proof(known, bits[place], is_parameter=place < parameters) for place in alike}
        return [Update(place, proof, known.line) for place, proof in proofs.items() if proof]

    by_name = jax.tree.unflatten(jax.tree.structure(results), flows)
    return {name: updates for name, y in results.items() if (updates := updates_by(y, by_name[name]))}


def _proof(known: _Flow, bit: int, *, is_parameter: bool) -> Proof | None:
    if not known.follows & bit:
        return None
    if known.is_applied:
        return Proof.APPLIED
    if known.has_gradient or known.is_declared:
        return Proof.DIFFERENTIATED if known.differentiated & bit else Proof.GRADIENT
    is_residual = known.has_product and not is_parameter  # an input, and what layers make of it
    return Proof.NONE if known.holds & bit and known.reads != bit and not is_residual else None


def _after(op: Operation, operands: Sequence[_Flow]) -> _Flow:
    known = functools.reduce(operator.or_, operands, _Flow())
    if not any(map(is_float, op.results)):  # a decision, such as whether to skip a step
        return _Flow(known.reads)
    if op.is_backward:
        return _Flow(known.reads, differentiated=known.reads, has_gradient=True)
    if op.kind is Kind.MATMUL:
        return replace(known, follows=0, holds=0, has_product=True, is_declared=False, is_applied=False)
    known = replace(known, holds=_held(op, operands))
    if op.primitive not in _ADDING or not known.follows:
        return known
    is_applied = known.is_applied or is_in_apply_updates(op.equation)
    return replace(known, is_declared=op.site.guard == OPTIMIZER, is_applied=is_applied, line=op.line)


def _held(op: Operation, operands: Sequence[_Flow]) -> int:
    if "norm" in op.site.roles:  # its running statistics move a little in each forward pass
        return 0
    if op.primitive in _SCALING:
        operands = [known for known, other in zip(operands, op.operands[::-1], strict=True) if other.size == 1]
    elif not (op.kind.only_moves or op.primitive in (*_ADDING, *_CHOOSING)):
        return 0
    return functools.reduce(operator.or_, (known.holds for known in operands), 0)
