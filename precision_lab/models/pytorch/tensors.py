"""PyTorch's tensors, and whatever holds them, on their way into JAX."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch


def dtype_of(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def spec_of(tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(tensor.shape), dtype_of(tensor.dtype))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """In the same dtype, and on the CPU in the same memory."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy()


def map_tensors(fn: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """Through sequences, mappings and dataclasses, which keep their classes."""
    if isinstance(tree, torch.Tensor):
        return fn(tree)
    if isinstance(tree, list | tuple):
        items = [map_tensors(fn, item) for item in tree]
        if all(map(operator.is_, items, tree)):
            return tree
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        mapped: Any = copy.copy(tree) if isinstance(tree, MutableMapping) else dict(tree)
        for key, item in tree.items():
            mapped[key] = map_tensors(fn, item)
        return mapped
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        mapped = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(mapped, field.name, map_tensors(fn, getattr(tree, field.name)))
        return mapped
    return tree


def leaves_of(tree: Any) -> dict[tuple[Any, ...], Any]:
    """By their paths, in the order of `map_tensors`."""
    if isinstance(tree, list | tuple):
        tree = dict(enumerate(tree))
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type | Mapping):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if not isinstance(tree, Mapping):
        return {(): tree}
    return {(key, *path): leaf for key, item in tree.items() for path, leaf in leaves_of(item).items()}


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(tree).values() if isinstance(leaf, torch.Tensor)]


def as_plain(tree: Any) -> Any:
    """Its tensors in dicts, lists and tuples. Fields that hold none, or hide them as a KV cache does, are left out."""
    if hasattr(tree, "_asdict"):
        tree = tree._asdict()
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, Mapping):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    if isinstance(tree, Mapping):
        return {key: as_plain(item) for key, item in tree.items() if tensors_in(item)}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map(as_plain, tree))
    return tree if isinstance(tree, torch.Tensor) else None
