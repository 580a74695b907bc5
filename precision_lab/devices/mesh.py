"""Where arrays lie: on one device, or over a `data` by `model` mesh of them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from precision_lab.devices.stacks import is_stack
from precision_lab.errors import InputError
from precision_lab.numerics.dtypes import is_prng_key


@dataclass(frozen=True)
class Partitioner:
    """Examples are split along `data`, and weights along `model`. XLA works out all that lies between.

    With no mesh, every method leaves its argument as it would be without this class.
    """

    mesh: Mesh | None = None

    @property
    def data(self) -> int:
        return self.mesh.shape["data"] if self.mesh else 1

    @property
    def model(self) -> int:
        return self.mesh.shape["model"] if self.mesh else 1

    def whole(self) -> NamedSharding | None:
        """A copy on every device, which every host can read."""
        return self._along()

    def of_weights(self, tree: Any) -> Any:
        """A matrix is split along its first axis that divides evenly. Vectors, and any other, stay whole.

        Each weight in a stack is split as it would be by itself.
        """

        def sharding(x: Any, first: int = 0) -> Any:
            if is_stack(x):
                return replace(x, array=sharding(x.array, first=1))
            even = [axis for axis in range(first, x.ndim) if x.ndim > first + 1 and x.shape[axis] % self.model == 0]
            return self._along(*[None] * even[0], "model") if even and self.model > 1 else self.whole()

        return jax.tree.map(sharding, tree, is_leaf=is_stack)

    def shapes_of_weights(self, tree: Any) -> Any:
        """Stand-ins for what `put_weights` would give, to compile with."""
        shardings = self.of_weights(tree)
        return jax.tree.map(lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), tree, shardings)

    def put_whole(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: _put(x, self.whole()), tree) if self.mesh else jax.device_put(tree)

    def put_weights(self, tree: Any) -> Any:
        """Each host must pass the same values. It sends its own devices their parts, and nothing more."""
        return jax.tree.map(_put, tree, self.of_weights(tree)) if self.mesh else jax.device_put(tree)

    def split_weights(self, tree: Any) -> Any:
        """For use under jit."""
        return jax.lax.with_sharding_constraint(tree, self.of_weights(tree)) if self.mesh else tree

    def split_rows(self, tree: Any, axis: int = 0) -> Any:
        """For use under jit. `axis` counts the examples, and need not divide evenly."""
        return jax.lax.with_sharding_constraint(tree, self._along(*[None] * axis, "data")) if self.mesh else tree

    def fetch(self, tree: Any) -> Any:
        """`tree` as this host's own arrays. On a mesh every host must ask at the same point."""
        return jax.tree.map(self._fetch, tree) if self.mesh else tree

    def _fetch(self, x: Any) -> Any:
        if is_prng_key(x):
            return jax.random.wrap_key_data(self._fetch(jax.random.key_data(x)), impl=jax.random.key_impl(x))
        # One array at a time, so that no device ever holds the whole model.
        return np.asarray(x if getattr(x, "is_fully_addressable", True) else whole(x))

    def _along(self, *axes: str | None) -> NamedSharding | None:
        return NamedSharding(self.mesh, PartitionSpec(*axes)) if self.mesh else None


def partitioner_for(devices: Sequence[Any], data: int, model: int) -> Partitioner:
    """The first `data` × `model` of `devices`. Neighbours share a model, since they talk most."""
    if data * model > len(devices):
        platform = devices[0].platform
        hint = f" JAX_NUM_CPU_DEVICES={data * model} splits a CPU into that many." if platform == "cpu" else ""
        raise InputError(
            f"mesh.data={data} and mesh.model={model} need {data * model} devices, and there "
            f"{'is' if len(devices) == 1 else 'are'} {len(devices)} ({platform}). Lower one of them.{hint}"
        )
    return Partitioner(Mesh(np.array(devices[: data * model]).reshape(data, model), ("data", "model")))


def _put(x: Any, sharding: Any) -> jax.Array:
    if is_prng_key(x):
        bits = _put(jax.random.key_data(x), NamedSharding(sharding.mesh, PartitionSpec()))
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(x))
    if isinstance(x, jax.Array) and isinstance(x.sharding, NamedSharding) and x.sharding.mesh == sharding.mesh:
        return jax.device_put(x, sharding)
    # `device_put` would compare the hosts' copies over the network, and take a NaN for a difference.
    return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)


def whole(x: Any) -> Any:
    """`x` on each device of its mesh, if it has one."""
    if getattr(x, "is_fully_replicated", True):
        return x
    return _gather(x, NamedSharding(x.sharding.mesh, PartitionSpec())).block_until_ready()  # one exchange at a time


@functools.partial(jax.jit, static_argnums=1)
def _gather(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, sharding)
