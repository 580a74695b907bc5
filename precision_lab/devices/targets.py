"""Devices that can be compiled for and not run on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import pandas as pd
from jax.experimental import topologies

from precision_lab.devices.canaries import Options, elementwise_canaries
from precision_lab.devices.compiler import Backend, candidates
from precision_lab.devices.hlo import Program
from precision_lab.devices.mesh import partitioner_for
from precision_lab.devices.offline import prepare_tpu_compiler
from precision_lab.errors import InputError
from precision_lab.numerics.formats import BF16, FP16, Format


@dataclass(frozen=True)
class Target(Backend):
    """No canary can run on it, so it takes the options that a run would try first."""

    @property
    def options(self) -> Options:
        return candidates(self.device.platform)[0] if self.strict else {}

    def lower(self, jitted: Any, *args: Any) -> Any:
        """`args` give shapes and dtypes. Those with no sharding are put whole on this target."""
        whole = self.partitioner.whole() or partitioner_for([self.device], 1, 1).whole()

        def placed(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=getattr(x, "sharding", None) or whole)

        return jitted.lower(*jax.tree.map(placed, args))

    def read(self, fn: Callable[..., Any], *args: Any) -> Program:
        return Program(self.lower(self.jit(fn), *args).compile().as_text())


def tpu_devices(target: str) -> list[Any]:
    """The chips of a topology such as `v5e:2x2`."""
    prepare_tpu_compiler(target)
    jax.config.update("jax_platforms", "cpu")  # JAX may have read the environment already
    try:
        return topologies.get_topology_desc(target, "tpu").devices
    except RuntimeError as error:
        reason = str(error).splitlines()[0][:160]
        raise InputError(f"The TPU compiler refuses target={target} ({reason}). Try v5e:2x2 or v6e:2x2.") from None


def read_canaries(device: Any) -> pd.DataFrame:
    """How many canaries come out right when their compiled programs are worked through on the host."""

    def kept(fmt: Format, target: Target) -> str:
        canaries = elementwise_canaries(fmt)
        passed = [
            target.read(each.program, *each.inputs).evaluate([float(x.flat[0]) for x in each.inputs]) == each.expected
            for each in canaries
        ]
        return f"{sum(passed)} of {len(passed)}"

    targets = {"roundings kept, strict": Target(device), "roundings kept, plain jax.jit": Target(device, strict=False)}
    return pd.DataFrame({fmt.name: {row: kept(fmt, each) for row, each in targets.items()} for fmt in (BF16, FP16)})
