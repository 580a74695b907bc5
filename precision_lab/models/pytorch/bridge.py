"""A call of a PyTorch module, as a pure JAX function with its arguments."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from precision_lab.errors import InputError
from precision_lab.models.pytorch.graph import fill, run
from precision_lab.models.pytorch.invocation import Invocation
from precision_lab.models.pytorch.tensors import leaves_of, to_numpy
from precision_lab.numerics.dtypes import is_float
from precision_lab.numerics.formats import BF16, FP16


class ModuleFunction:
    """`fn(params, *args, **kwargs)`: the module's call, for the shapes and options that it was exported with.

    On 16-bit floats it is the module after `.to()` that dtype, so that it follows its arguments as JAX code does.
    """

    def __init__(self, invocation: Invocation, *, has_roles: bool = True) -> None:
        # A role asks a regime to keep something wide, and a mere cast keeps nothing.
        self._cast_to = functools.cache(lambda dtype: ModuleFunction(invocation.cast(dtype), has_roles=False))
        self._is_wide = not invocation.narrow_dtypes
        self._graph = graph = invocation.exported()
        self._nodes = [node if has_roles else dataclasses.replace(node, roles=(), guessed=()) for node in graph.nodes]
        self._example = leaves_of((invocation.args, invocation.kwargs))
        self._paths = [path for path, leaf in self._example.items() if isinstance(leaf, torch.Tensor)]
        self._buffers = {name: _to_jax(tensor.clone()) for name, tensor in graph.buffers.items()}
        self.params = {path: _to_jax(tensor) for path, tensor in graph.parameters.items()}
        self.frozen = {path for path, tensor in graph.parameters.items() if not tensor.requires_grad}
        self.arrays = [_to_jax(self._example[path]) for path in self._paths]

    def __call__(self, params: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        given = leaves_of((args, kwargs))
        if missing := [path for path in self._paths if path not in given]:
            raise InputError(f"The module was exported with {_spelt(missing[0])}, which this call lacks.")
        for path, leaf in given.items():
            if path not in self._paths and not _is_same_option(leaf, self._example.get(path)):
                raise InputError(f"The module was not exported with this {_spelt(path)}. Call from_torch with it.")
        arrays = [given[path] for path in self._paths]
        return self.on_arrays(params, *(_to_jax(x) if isinstance(x, torch.Tensor) else x for x in arrays))

    def on_arrays(self, params: Mapping[str, Any], *arrays: Any) -> Any:
        """The same, on the call's tensors alone and in order."""
        for path, x, spec in zip(self._paths, arrays, self._graph.inputs.values(), strict=True):
            if np.shape(x) != spec.shape:
                raise InputError(
                    f"The module was exported with {_spelt(path)} of shape {spec.shape}, not {np.shape(x)}. "
                    "Call from_torch for each shape, or use jax.vmap."
                )
        dtypes = {x.dtype for x in map(jax.numpy.asarray, [*params.values(), *arrays]) if is_float(x)}
        if self._is_wide and dtypes in ({BF16.dtype}, {FP16.dtype}):
            return self._cast_to(dtypes.pop()).on_arrays(params, *arrays)
        values = jax.tree.map(jax.numpy.asarray, {**params, **dict(zip(self._graph.inputs, arrays, strict=True))})
        return fill(self._graph.outputs, run(self._nodes, self._buffers | values))


def _to_jax(tensor: torch.Tensor) -> jax.Array:
    with jax.ensure_compile_time_eval():  # a cast module is exported while JAX traces
        return jax.device_put(to_numpy(tensor))


def _is_same_option(given: Any, example: Any) -> bool:
    return given is example or (type(given) is type(example) and given == example)


def _spelt(path: Sequence[Any]) -> str:
    is_keyword, first, *rest = path
    return functools.reduce("{}[{!r}]".format, rest, f"argument {first if is_keyword else first + 1}")
