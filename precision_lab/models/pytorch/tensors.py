"""PyTorch's tensors, and whatever holds them, on their way into JAX."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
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
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        mapped: Any = copy.copy(tree)
        for key, item in tree.items():
            mapped[key] = map_tensors(fn, item)
        return mapped
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        mapped = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(mapped, field.name, map_tensors(fn, getattr(tree, field.name)))
        return mapped
    return tree


def tensors_in(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, tree)  # type: ignore[func-returns-value]
    return found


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
