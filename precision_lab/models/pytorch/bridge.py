"""A call of a PyTorch module, as a pure JAX function with its arguments."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from precision_lab.errors import InputError
from precision_lab.models.pytorch.exporting import copy_of, export, first_line
from precision_lab.models.pytorch.graph import Graph, fill, run
from precision_lab.models.pytorch.tensors import as_plain, leaves_of, map_tensors, tensors_in, to_numpy


@dataclasses.dataclass(frozen=True)
class Invocation:
    """`call(module, *args, **kwargs)`. Only copies of them are ever run."""

    call: Callable[..., Any]
    module: torch.nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def is_narrow(self) -> bool:
        tensors = [*self.module.parameters(), *tensors_in((self.args, self.kwargs))]
        return any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in tensors)

    def copied(self, dtype: Any = None) -> "Invocation":
        """On the CPU, with its floats in `dtype` if there is one. As when a model is loaded in 16 bits, a buffer
        that is not part of the saved state is not narrowed."""
        saved = {id(tensor) for tensor in self.module.state_dict(keep_vars=True).values()}
        derived = {buffer.data_ptr() for buffer in self.module.buffers() if id(buffer) not in saved}

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
                raise InputError(f"{type(self.module).__name__} has tensors with no values yet. Load or run it first.")
            wanted = getattr(torch, np.dtype(dtype).name) if dtype and tensor.is_floating_point() else tensor.dtype
            stays = tensor.data_ptr() in derived and wanted.itemsize < 4
            return tensor.detach().to("cpu", tensor.dtype if stays else wanted, copy=True)

        args, kwargs = map_tensors(convert, (self.args, self.kwargs))
        return Invocation(self.call, copy_of(self.module, convert), args, kwargs)

    def exported(self) -> Graph:
        try:
            return export(self.module, *self._inputs(), self.call)
        except InputError as error:
            if error.__cause__:  # the module may not take these inputs at all, which is the better thing to say
                self.outputs()
            raise

    def outputs(self) -> Any:
        """PyTorch's own, in plain containers."""
        args, kwargs = self._inputs()
        try:
            # Any function mode, as the device's is, turns off nn.TransformerEncoder's path that skips padding.
            with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
                return jax.tree.map(to_numpy, as_plain(self.call(self.module, *args, **kwargs)))
        except Exception as error:
            name = type(self.module).__name__
            raise InputError(f"{name} fails on these inputs in PyTorch itself: {first_line(error)}") from error

    def _inputs(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        return copy.deepcopy((self.args, self.kwargs))  # a module may write to them, as to a KV cache


class ModuleFunction:
    """`fn(params, *args, **kwargs)`: the module's call, for the shapes and options that it was exported with."""

    def __init__(self, invocation: Invocation) -> None:
        self._graph = graph = invocation.exported()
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
        values = jax.tree.map(jax.numpy.asarray, {**params, **dict(zip(self._graph.inputs, arrays, strict=True))})
        return fill(self._graph.outputs, run(self._graph.nodes, self._buffers | values))


def _to_jax(tensor: torch.Tensor) -> jax.Array:
    return jax.device_put(to_numpy(tensor))


def _is_same_option(given: Any, example: Any) -> bool:
    return given is example or (type(given) is type(example) and given == example)


def _spelt(path: Sequence[Any]) -> str:
    is_keyword, first, *rest = path
    return functools.reduce("{}[{!r}]".format, rest, f"argument {first if is_keyword else first + 1}")
