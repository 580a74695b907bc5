"""Meshes with explicit axes, on which how an array is split is part of its type."""

from typing import Any

import jax
from jax.sharding import PartitionSpec


def has_explicit_axes(*arrays: Any) -> bool:
    """Whether the mesh in force has any, or that of one of `arrays`."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return any(mesh.explicit_axes for mesh in meshes)


def unsplit(x: Any) -> Any:
    """A traced array whole on every device, if its type says that it is split. It can then be reshaped freely."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x


def split_like(x: Any, aval: Any) -> Any:
    return jax.sharding.reshard(x, aval.sharding) if any(aval.sharding.spec) else x
