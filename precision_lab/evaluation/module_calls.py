"""A PyTorch module as a `Call`, which is held against PyTorch itself before anything is measured on it."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from precision_lab.analysis.outputs import Distance, Outputs, Reading
from precision_lab.errors import InputError
from precision_lab.evaluation.calls import Call, named
from precision_lab.models.pytorch import is_module, require_torch
from precision_lab.numerics.presets import get_regime
from precision_lab.transforms.twins import absorbing_masks, uncast

if TYPE_CHECKING:
    from precision_lab.models.pytorch.bridge import Invocation, ModuleFunction

_TOLERANCE = 1e-4  # or ten times FP32's own distance from FP64, where that is more


def invocation_of(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Invocation | None":
    """The call, if `fn` is a PyTorch module or one of its methods, or a function whose first argument is a module."""
    if is_module(fn):
        call, module = operator.call, fn
    elif is_module(module := getattr(fn, "__self__", None)):
        call = functools.partial(_call_method, fn.__name__)
    elif args and is_module(args[0]):
        call, module, args = fn, args[0], args[1:]
    else:
        return None
    from precision_lab.models.pytorch.bridge import Invocation

    return Invocation(call, module, tuple(args), dict(kwargs))


def required_invocation(what: str, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Invocation":
    require_torch(what)
    if not (invocation := invocation_of(fn, args, kwargs)):
        raise InputError(f"{what} takes a torch.nn.Module first, not a {type(fn).__name__}.")
    return invocation


def _call_method(name: str, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs) if name == "forward" else getattr(module, name)(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class Bridged:
    """A module in FP32. `distance` is the largest relative error of an output from PyTorch's, ‖y − yₜ‖ / ‖yₜ‖."""

    invocation: "Invocation"
    fn: "ModuleFunction"
    call: Call
    distance: float

    @classmethod
    def of(cls, invocation: "Invocation") -> "Bridged":
        twin = invocation.copied(np.float32)
        fn, call = _exported(twin)
        call = dataclasses.replace(call, in_dtype=functools.cache(functools.partial(_as_written, invocation)))
        return cls(invocation, fn, call, _held_against(named(twin.outputs()), call))

    def as_written(self) -> Call:
        """In the dtypes that the module and its inputs have."""
        return _as_written(self.invocation, None) if self.invocation.is_narrow else self.call


def _exported(invocation: "Invocation", *, as_written: bool = False) -> tuple["ModuleFunction", Call]:
    from precision_lab.models.pytorch.bridge import ModuleFunction

    fn = ModuleFunction(invocation)
    return fn, Call.of(fn.on_arrays, [fn.params, *fn.arrays], as_written=as_written)


def _as_written(invocation: "Invocation", dtype: Any) -> Call:
    return _exported(invocation.copied(dtype), as_written=True)[1]


def _held_against(expected: Outputs, call: Call) -> float:
    fp64, found = get_regime("fp64"), call.outputs(get_regime("fp32"))
    distance = _distance(expected, found)
    if not distance.error <= _TOLERANCE:
        floor = _distance(call.outputs(fp64, uncast(fp64), absorbing_masks), found)
        if not distance.error <= 10 * floor.error:
            raise InputError(
                f"The module's exported graph does not give PyTorch's own FP32 output, so nothing was measured. "
                f"{distance.statement}. Look for a step that is random, that breaks ties, that needs 64-bit numbers "
                "or that differs under torch.export, and pass a submodule that leaves it out."
            )
    return distance.error


def _distance(expected: Outputs, found: Outputs) -> Distance:
    """A NaN that both have is no difference between them."""
    shared = {path: np.isnan(y) & np.isnan(found[path]) for path, y in expected.items()}
    sides = [
        {path: np.where(shared[path], y.dtype.type(0), y) for path, y in side.items()} for side in (expected, found)
    ]
    return Reading(logits=False).distance(*sides)
