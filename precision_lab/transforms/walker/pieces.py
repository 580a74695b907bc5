"""Running a program once, without compiling all of it.

XLA takes far longer over a deep model than one pass through it does. So its jaxpr is cut after each matrix product,
where nothing would have been fused, and pieces that are alike share one compilation: those of a model's layers, and
those that two regimes have in common.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from precision_lab.devices.compiler import jit
from precision_lab.devices.haste import hasty_jit
from precision_lab.transforms.primitives import Kind, kind_of
from precision_lab.transforms.walker.origins import DERIVATIVE_RULES, body_of, opened
from precision_lab.transforms.walker.values import bind

_DEEP = 24  # products. A program with fewer compiles soon enough whole
_LARGE = 2**23  # values in one array, from which on code that was compiled in haste loses more than it saved


class _Piece(NamedTuple):
    """It has the fields of a jaxpr."""

    invars: Sequence[Any]
    eqns: Sequence[Any]
    outvars: Sequence[Any]


class Piecewise:
    """`jit(fn)(arrays)`, for variants of one function that are each called once. It keeps what it has compiled.

    The first decides whether all are cut, by what it computes and not by how that is wrapped. For the choice moves
    the last bits of FP32's results.
    """

    def __init__(self) -> None:
        self._programs: dict[Hashable, Callable[..., Any]] = {}
        self._is_deep: bool | None = None
        self._jit_whole: Callable[..., Any] = jit

    def __call__(self, fn: Callable[[Sequence[Any]], Any], arrays: Sequence[Any]) -> Any:
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(arrays)
        jaxpr, structure = opened(traced), jax.tree.structure(shapes)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *arrays], strict=True))
        if self._is_deep is None:
            self._is_deep = sum(map(_is_product, _within(jaxpr.eqns))) >= _DEEP
            self._jit_whole = _jit_for(jaxpr.eqns) if self._is_deep else jit
        if jaxpr.effects or not self._is_deep:
            whole = functools.partial(_evaluate, _Piece(list(values), jaxpr.eqns, jaxpr.outvars))
            return jax.tree.unflatten(structure, self._jit_whole(whole)(*values.values()))
        pieces = list(_cut(jaxpr))[::-1]
        last_readers = {var: piece for piece in pieces for var in piece.invars}
        last_readers |= dict.fromkeys(_variables(jaxpr.outvars))
        for piece, program in zip(pieces, self._compile(pieces), strict=True):
            inputs = [values.pop(var) if last_readers[var] is piece else values[var] for var in piece.invars]
            values.update(zip(piece.outvars, program(*inputs), strict=True))
        return jax.tree.unflatten(structure, [_read(values, var) for var in jaxpr.outvars])

    def _compile(self, pieces: Sequence[_Piece]) -> list[Callable[..., Any]]:
        """XLA compiles the new ones in threads while this one lowers the next. Their first calls find that done."""
        keys = list(map(_Forms().of_jaxpr, pieces))
        with ThreadPoolExecutor() as pool:
            for key, piece in zip(keys, pieces, strict=True):
                if key not in self._programs:
                    self._programs[key] = program = _jit_for(piece.eqns)(functools.partial(_evaluate, piece))
                    avals = [var.aval for var in piece.invars]
                    if all(aval.sharding.mesh.empty for aval in avals):  # only arrays tell a mesh's devices
                        pool.submit(program.lower(*avals).compile)
        return [self._programs[key] for key in keys]


def _jit_for(eqns: Sequence[Any]) -> Callable[..., Any]:
    """In a language model only the head's piece is large."""
    is_small = all(getattr(var.aval, "size", 0) < _LARGE for eqn in _within(eqns) for var in eqn.outvars)
    return hasty_jit if is_small else jit


def _cut(jaxpr: Any) -> Iterator[_Piece]:
    """From the last piece to the first, without the equations that no result needs."""
    needed = dict.fromkeys(_variables(jaxpr.outvars))

    def piece(eqns: list[Any], needed_later: dict[Any, None]) -> _Piece:
        made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
        inputs = dict.fromkeys(var for eqn in eqns for var in _variables(eqn.invars) if var not in made)
        return _Piece(list(inputs), eqns, [var for var in made if var in needed_later])

    read_here: dict[Any, None] = {}
    eqns: list[Any] = []
    for eqn in reversed(jaxpr.eqns):
        if not any(var in needed or var in read_here for var in eqn.outvars):
            continue
        if eqns and any(map(_is_product, _within([eqn]))):
            yield piece(eqns[::-1], needed)
            needed, read_here, eqns = needed | read_here, {}, []
        eqns.append(eqn)
        read_here |= dict.fromkeys(_variables(eqn.invars))
    yield piece(eqns[::-1], needed)


def _within(eqns: Sequence[Any]) -> Iterator[Any]:
    """These equations, and all that they hold."""
    for eqn in eqns:
        yield eqn
        for jaxpr in core.jaxprs_in_params(eqn.params):
            yield from _within(jaxpr.eqns)


def _is_product(eqn: Any) -> bool:
    return kind_of(eqn.primitive.name) is Kind.MATMUL


class _Forms:
    """Values that are equal for jaxprs only if they compute the same."""

    def __init__(self) -> None:
        self._known: dict[int, Hashable] = {}  # by id: calls of one jitted function share their jaxpr

    def of_jaxpr(self, jaxpr: Any) -> Hashable:
        variables = [*getattr(jaxpr, "constvars", ()), *jaxpr.invars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
        numbers = {var: i for i, var in enumerate(variables)}

        def wiring(atoms: Sequence[Any]) -> Hashable:
            return tuple((x.aval, _bytes(x.val)) if isinstance(x, core.Literal) else numbers[x] for x in atoms)

        eqns = tuple((eqn.primitive, self._of_params(eqn), eqn.ctx, wiring(eqn.invars)) for eqn in jaxpr.eqns)
        return tuple(var.aval for var in variables), eqns, wiring(jaxpr.outvars)

    def _of_params(self, eqn: Any) -> Hashable:
        # Nothing is differentiated any more, so the rules do not count.
        return self._of(body_of(eqn) if eqn.primitive.name in DERIVATIVE_RULES else tuple(eqn.params.items()))

    def _of(self, value: Any) -> Hashable:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            if id(value) not in self._known:
                # A compiled piece keeps its constants alive, so no other array can come to have their ids.
                self._known[id(value)] = self.of_jaxpr(opened(value)), *map(id, getattr(value, "consts", ()))
            return self._known[id(value)]
        if isinstance(value, tuple | list):
            return tuple(map(self._of, value))
        return (type(value), value) if isinstance(value, Hashable) else id(value)


def _evaluate(piece: _Piece, *arrays: Any) -> list[Any]:
    values = dict(zip(piece.invars, arrays, strict=True))
    for eqn in piece.eqns:
        with eqn.ctx.manager:
            values.update(zip(eqn.outvars, bind(eqn, [_read(values, var) for var in eqn.invars]), strict=True))
    return [_read(values, var) for var in piece.outvars]


def _read(values: dict[Any, Any], var: Any) -> Any:
    return var.val if isinstance(var, core.Literal) else values[var]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _bytes(literal: Any) -> bytes:
    return np.asarray(literal).tobytes()
