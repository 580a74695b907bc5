"""The jmp-style policy: one dtype for parameters, one for computation and one for outputs."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from precision_lab.errors import InputError, unknown
from precision_lab.numerics.formats import BF16, FP16, FP32, Format, get_format, get_native_format

Tree = TypeVar("Tree")

_KEYS = {"p": "p", "params": "p", "c": "c", "compute": "c", "o": "o", "output": "o"}


@dataclasses.dataclass(frozen=True)
class Policy:
    """Three dtypes, and a verb for each that casts the floating-point arrays of a pytree.

    >>> policy = get_policy("p=f32,c=f16,o=f32")
    >>> policy.cast_to_compute({"w": np.ones(2, np.float32), "step": np.ones(2, np.int32)})
    {'step': array([1, 1], dtype=int32), 'w': array([1., 1.], dtype=float16)}
    """

    param_dtype: Any
    compute_dtype: Any
    output_dtype: Any

    def __post_init__(self) -> None:
        # One spelling of each dtype, so that equal policies hash alike.
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, get_native_format(getattr(self, field.name)).dtype)

    def cast_to_param(self, tree: Tree) -> Tree:
        return cast_floats(tree, self.param_dtype)

    def cast_to_compute(self, tree: Tree) -> Tree:
        return cast_floats(tree, self.compute_dtype)

    def cast_to_output(self, tree: Tree) -> Tree:
        return cast_floats(tree, self.output_dtype)

    def with_output_dtype(self, output_dtype: Any) -> "Policy":
        return dataclasses.replace(self, output_dtype=output_dtype)

    def __str__(self) -> str:
        return "p={},c={},o={}".format(*map(get_format, dataclasses.astuple(self))).replace("fp", "f")


def get_policy(text: str) -> Policy:
    """Reads one of jmp's strings, such as "params=float32,compute=bfloat16,output=float32".

    Keys shorten to `p`, `c` and `o`. Parameters default to FP32, computation to the parameters'
    dtype and outputs to the computation's. A bare dtype sets all three. As in jmp, `half` is
    bfloat16 on a TPU and float16 elsewhere.
    """
    return parse_policy(text, _format_on_this_device)


def parse_policy(text: str, read_format: Callable[[str], Format] = get_format) -> Policy:
    if "=" not in text:
        return Policy(*[read_format(text)] * 3)
    given: dict[str, Format] = {}
    for part in text.lower().split(","):
        key, _, value = (word.strip() for word in part.partition("="))
        if key not in _KEYS:
            raise unknown("policy key", key, ("params", "compute", "output"))
        if _KEYS[key] in given:
            raise InputError(f"The policy {text!r} sets {key!r} twice.")
        given[_KEYS[key]] = read_format(value)
    param = given.get("p", FP32)
    compute = given.get("c", param)
    return Policy(param, compute, given.get("o", compute))


def cast_floats(tree: Tree, dtype: Any) -> Tree:
    import jax

    def cast(leaf: Any) -> Any:
        is_float = isinstance(leaf, np.ndarray | jax.Array) and jax.dtypes.issubdtype(leaf.dtype, np.floating)
        return leaf.astype(dtype) if is_float else leaf

    return jax.tree.map(cast, tree)


def in_dtypes_of(like: Tree, tree: Tree) -> Tree:
    import jax

    return jax.tree.map(lambda model, leaf: cast_floats(leaf, model.dtype), like, tree)


def _format_on_this_device(name: str) -> Format:
    if name.strip().lower() != "half":
        return get_format(name)
    import jax

    return BF16 if jax.default_backend() == "tpu" else FP16
