"""Matrix products as XLA's CPU backend runs them fastest. They round alike, and may add in another order."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from precision_lab.devices.instructions import lacks_bf16_products
from precision_lab.numerics.dtypes import is_float
from precision_lab.numerics.explicit_axes import has_explicit_axes
from precision_lab.transforms.walker import FLOAT32, Operation, Value


def quick_product(bind: Callable[..., jax.Array], numbers: Any, a: jax.Array, b: jax.Array) -> jax.Array:
    """`bind(a, b, result dtype)`, a `dot_general` of like floats with those dimension `numbers`, in their dtype.

    Given more than two axes, or asked for a 16-bit result, the CPU copies and widens both operands. Asked for its
    FP32 accumulator, it reads matrices as they lie, with BF16 instructions if it has any. If it has none, its FP32
    kernel is the faster by half, and widening changes no value.
    """
    dtype, wide, (summed, batches) = a.dtype, jnp.promote_types(a.dtype, FLOAT32), numbers
    if lacks_bf16_products():
        a, b = a.astype(wide), b.astype(wide)
    if batches[0] or has_explicit_axes(a, b) or not all(map(_is_a_matrix, (a, b), summed)):
        return bind(a, b, wide).astype(dtype)
    shape = [n for x, axes in zip((a, b), summed, strict=True) for axis, n in enumerate(x.shape) if axis not in axes]
    (a, i), (b, j) = map(_as_matrix, (a, b), summed)
    if a.dtype == jnp.bfloat16 and i == 0:
        # The BF16 kernel takes no transposed left operand, and XLA would fold a transpose of floats back in.
        a, i = a.view(jnp.uint16).T.view(a.dtype), 1
    return bind(a, b, wide, dimension_numbers=(((i,), (j,)), ((), ()))).astype(dtype).reshape(shape)


def as_matrices(op: Operation, operands: Sequence[Value]) -> list[Any]:
    """A handler for a whole program, which so reaches the products of its backward pass too."""
    arrays = op.as_traced([value.array for value in operands])
    is_dot = op.primitive == "dot_general" and isinstance(op.params["precision"], tuple)  # and asks for no algorithm
    is_alike = is_dot and is_float(op.results[0]) and len({x.dtype for x in (*op.operands, *op.results)}) == 1
    if not is_alike or (numbers := op.params["dimension_numbers"])[1][0]:
        return op.bind(arrays)

    def bind(a: jax.Array, b: jax.Array, dtype: Any, **others: Any) -> jax.Array:
        return op.bind([a, b], preferred_element_type=dtype, **others)[0]

    quick = functools.partial(quick_product, bind, numbers)
    return [jax.lax.platform_dependent(*arrays, cpu=quick, default=lambda a, b: op.bind([a, b])[0])]


def _is_a_matrix(x: jax.Array, summed: Sequence[int]) -> bool:
    """Whether the sum is over its first axes or its last, so that a reshape makes it one."""
    ends = tuple(range(len(summed))), tuple(range(x.ndim - len(summed), x.ndim))
    return bool(x.size) and tuple(summed) in ends


def _as_matrix(x: jax.Array, summed: Sequence[int]) -> tuple[jax.Array, int]:
    """`x` with two axes, and the one of them that is summed over."""
    terms = math.prod(x.shape[axis] for axis in summed)
    return (x.reshape(terms, -1), 0) if 0 in summed else (x.reshape(-1, terms), 1)
