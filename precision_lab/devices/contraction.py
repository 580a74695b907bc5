"""Keeps a 16-bit product from being contracted with the addition after it, which would skip a rounding.

LLVM does that wherever a device has the instruction, as CPUs with AVX512-FP16 do, and no option of XLA's forbids it.
So each such product passes through an integer operation that changes no number, and that LLVM cannot see through.
"""

import functools
import operator
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# Stands among XLA's options, so that the canaries choose it and a manifest records it. Its value names the dtypes.
FENCED = "precision_lab_fenced_products"
# LLVM makes a 16-bit product of a wide one that is cast down, and of a division by a power of two.
_MAY_BE_PRODUCTS = ("mul", "square", "integer_pow", "div", "convert_element_type")
_OWN_TYPES = ("shard_map", "pallas_call")  # a fence for their bodies cannot be traced from outside


def jit_with(options: Mapping[str, Any], fn: Callable[..., Any], **jit_options: Any) -> Any:
    """`jax.jit` under `options`, which may have `FENCED`."""
    for_xla = dict(options)
    if dtypes := for_xla.pop(FENCED, ""):
        fn = _with_fences(fn, dtypes.split(","))
    return jax.jit(fn, compiler_options=for_xla, **jit_options)


def _with_fences(fn: Callable[..., Any], dtypes: Container[str]) -> Callable[..., Any]:
    """It works on the jaxpr, so that it reaches the products of any gradient that `fn` takes."""

    @functools.wraps(fn, updated=())
    def fenced(*args: Any, **kwargs: Any) -> Any:
        given, structures = dict(enumerate(args)) | kwargs, []
        traced = [key for key, arg in given.items() if any(map(_is_traced, jax.tree.leaves(arg)))]  # the rest is static

        def flat(*values: Any) -> list[Any]:
            own = given | dict(zip(traced, values, strict=True))
            leaves, structure = jax.tree.flatten(fn(*map(own.get, range(len(args))), **{k: own[k] for k in kwargs}))
            structures.append(structure)
            return leaves

        values = [given[key] for key in traced]
        results = core.jaxpr_as_fun(_rewritten(jax.make_jaxpr(flat)(*values), dtypes))(*jax.tree.leaves(values))
        return jax.tree.unflatten(structures[0], results)

    fenced.__name__ = getattr(getattr(fn, "func", fn), "__name__", "program")
    return fenced


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _rewritten(held: Any, dtypes: Container[str]) -> Any:
    """`held` with its fences, if it is a jaxpr or a tuple of them. No type changes, so no loop or call notices."""
    if type(held) is tuple:
        return tuple(_rewritten(each, dtypes) for each in held)
    if not isinstance(held, core.Jaxpr | core.ClosedJaxpr):
        return held
    if not isinstance(held, core.Jaxpr):
        return held if (inner := _rewritten(held.jaxpr, dtypes)) is held.jaxpr else held.replace(jaxpr=inner)
    eqns = [new for eqn in held.eqns for new in _in_place_of(eqn, dtypes)]
    return held if list(map(id, eqns)) == list(map(id, held.eqns)) else held.replace(eqns=eqns)


def _in_place_of(eqn: Any, dtypes: Container[str]) -> list[Any]:
    if eqn.primitive.name in _MAY_BE_PRODUCTS and (result := eqn.outvars[0]).aval.dtype.name in dtypes:
        with eqn.ctx.manager:  # a new function each time, and so a new variable
            fence = jax.make_jaxpr(lambda x: _fence(x))(result.aval)
        return [eqn.replace(outvars=fence.jaxpr.invars), fence.eqns[0].replace(outvars=[result])]
    if eqn.primitive.name in _OWN_TYPES or not any(core.jaxprs_in_params(eqn.params)):
        return [eqn]
    params = {name: _rewritten(param, dtypes) for name, param in eqn.params.items()}
    is_same = all(map(operator.is_, core.jaxprs_in_params(params), core.jaxprs_in_params(eqn.params)))
    return [eqn if is_same else eqn.replace(params=params)]


@jax.jit  # so that it is one equation, and traced once for each shape
def _fence(x: jax.Array) -> jax.Array:
    """Turns one NaN into another. It needs no derivative, as JAX differentiates nothing that has compiler options."""
    return jnp.minimum(x.view(np.uint16), np.uint16(0xFFFE)).view(x.dtype)
